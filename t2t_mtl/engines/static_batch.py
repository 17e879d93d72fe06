"""A micro-batch of one route as a single buffer, whose size depends on its bucket alone."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.data.batch import NO_GROUP, Batch
from t2t_mtl.engines.base import NO_TASK
from t2t_mtl.kernels.base import KernelBackend
from t2t_mtl.kernels.packed import PackedLayout, PackedTensor
from t2t_mtl.models.micro_batch import MicroBatch, Segment, expand_token_groups
from t2t_mtl.ragged import RaggedArray

MIN_TOKEN_STEP = 128
MIN_ROW_STEP = 16


def round_up_to_bucket(count: int, min_step: int) -> int:
    """Round up to one of 8 values for each power of two. Above `8 * min_step`, padding is under 1/8."""
    step = max(min_step, 2 ** max(0, count.bit_length() - 4))
    return -(-count // step) * step


class Bucket(NamedTuple):
    input_capacity: int
    target_capacity: int
    row_capacity: int
    label_capacity: int
    """For `Batch.target_ids`."""

    @classmethod
    def from_batch(cls, batch: Batch) -> "Bucket":
        """Depend on `batch` alone, so that a resumed run has the shapes, and the rounding, of the first."""
        input_capacity = round_up_to_bucket(len(batch.inputs.values), MIN_TOKEN_STEP)
        # Labels rarely outnumber the input tokens, so they rarely add a bucket.
        label_count = len(_get_target_ids(batch).values)
        return cls(
            input_capacity=input_capacity,
            target_capacity=round_up_to_bucket(len(batch.targets.values), MIN_TOKEN_STEP),
            row_capacity=round_up_to_bucket(len(batch), MIN_ROW_STEP),
            label_capacity=round_up_to_bucket(max(1, label_count), input_capacity),
        )

    @property
    def field_sizes(self) -> dict[str, int]:
        """The number of int64 entries of each field of the buffer, in order."""
        return {
            "input_ids": self.input_capacity,
            "target_ids": self.target_capacity,
            "input_lengths": self.row_capacity,
            "target_lengths": self.row_capacity,
            "task_indices": self.row_capacity,
            "loss_indices": self.row_capacity,
            "target_values": self.row_capacity,
            "example_weights": self.row_capacity,
            "context_spans": 2 * self.row_capacity,
            "answer_spans": 2 * self.row_capacity,
            "token_groups": self.input_capacity,
            "label_ids": self.label_capacity,
            "label_counts": self.row_capacity,
        }

    @property
    def buffer_size(self) -> int:
        return sum(self.field_sizes.values())


def _get_target_ids(batch: Batch) -> RaggedArray:
    return RaggedArray.from_empty_rows(len(batch)) if batch.target_ids is None else batch.target_ids


class StaticBatch(NamedTuple):
    micro_batch: MicroBatch
    example_weights: Tensor
    loss_indices: Tensor


def pack_batch(bucket: Bucket, batch: Batch, example_weights: np.ndarray, loss_indices: np.ndarray) -> Tensor:
    """Return the host buffer of `batch`. Floats are stored as the bits of a float64."""
    target_ids = _get_target_ids(batch)
    token_padding = (0, bucket.input_capacity - len(batch.inputs.values))
    fields = {
        "input_ids": batch.inputs.values,
        "target_ids": batch.targets.values,
        "input_lengths": batch.inputs.lengths,
        "target_lengths": batch.targets.lengths,
        "task_indices": batch.task_indices,
        "loss_indices": np.pad(loss_indices, (0, bucket.row_capacity - len(batch)), constant_values=NO_TASK),
        "target_values": batch.target_values.astype(np.float64).view(np.int64),
        "example_weights": example_weights.astype(np.float64).view(np.int64),
        "context_spans": batch.context_spans.ravel(),
        "answer_spans": batch.answer_spans.ravel(),
        "token_groups": np.pad(expand_token_groups(batch), token_padding, constant_values=NO_GROUP),
        "label_ids": target_ids.values,
        "label_counts": target_ids.lengths,
    }
    buffer = np.zeros(bucket.buffer_size, np.int64)
    start = 0
    for name, size in bucket.field_sizes.items():
        buffer[start : start + len(fields[name])] = fields[name]
        start += size
    return torch.from_numpy(buffer)


def unpack_batch(bucket: Bucket, buffer: Tensor, route: int, kernels: KernelBackend) -> StaticBatch:
    """Return views of a device `buffer` that `pack_batch` filled, without reading it."""
    sizes = bucket.field_sizes
    fields = dict(zip(sizes, buffer.split(list(sizes.values())), strict=True))
    input_layout = PackedLayout(kernels, fields["input_lengths"], bucket.input_capacity, host_lengths=None)
    target_layout = PackedLayout(kernels, fields["target_lengths"], bucket.target_capacity, host_lengths=None)
    label_layout = PackedLayout(kernels, fields["label_counts"], bucket.label_capacity, host_lengths=None)
    segment = Segment(
        route=route,
        input_layout=input_layout,
        targets=PackedTensor(fields["target_ids"], target_layout),
        task_indices=fields["task_indices"],
        target_values=fields["target_values"].view(torch.float64),
        context_spans=fields["context_spans"].view(-1, 2),
        answer_spans=fields["answer_spans"].view(-1, 2),
        token_groups=fields["token_groups"],
        target_ids=PackedTensor(fields["label_ids"], label_layout),
    )
    return StaticBatch(
        micro_batch=MicroBatch(PackedTensor(fields["input_ids"], input_layout), [segment]),
        example_weights=fields["example_weights"].view(torch.float64),
        loss_indices=fields["loss_indices"],
    )
