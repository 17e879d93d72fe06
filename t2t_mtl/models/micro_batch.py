"""The examples of one forward pass, on the device. An engine builds them from a host `Batch`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.data.batch import NO_GROUP, Batch
from t2t_mtl.kernels.base import KernelBackend
from t2t_mtl.kernels.packed import PackedLayout, PackedTensor, copy_to_device
from t2t_mtl.ragged import compute_span_indices


class Segment:
    """Consecutive rows of a micro-batch that have one *route*, which means that they run the same modules.

    The tensors are those of `Batch`. Padding rows hold zeros, and the engine gives them no weight.
    """

    def __init__(
        self,
        *,
        route: int,
        input_layout: PackedLayout,
        targets: PackedTensor,
        task_indices: Tensor,
        target_values: Tensor,
        context_spans: Tensor,
        answer_spans: Tensor,
        token_groups: Tensor | None,
        target_ids: PackedTensor | None,
    ):
        self.route = route
        self.input_layout = input_layout
        self.targets = targets
        self.task_indices = task_indices
        self.target_values = target_values
        self.context_spans = context_spans
        self.answer_spans = answer_spans
        self._token_groups = token_groups
        self._target_ids = target_ids

    @property
    def token_groups(self) -> Tensor:
        """`[token_capacity]`, in the layout of the inputs. Padding tokens have `NO_GROUP`."""
        if self._token_groups is None:
            return self.task_indices.new_full((self.input_layout.token_capacity,), NO_GROUP)
        return self._token_groups

    @property
    def target_ids(self) -> PackedTensor:
        """Has at least one value, which may be padding."""
        if self._target_ids is None:
            lengths = torch.zeros_like(self.input_layout.lengths)
            layout = PackedLayout(self.input_layout.kernels, lengths, 1, host_lengths=None)
            return PackedTensor(lengths.new_zeros(1), layout)
        return self._target_ids

    @classmethod
    def from_batch(cls, batch: Batch, kernels: KernelBackend, route: int = 0) -> "Segment":
        """Copy all the rows of `batch` but its inputs to the device, without padding."""
        token_groups = target_ids = None
        if batch.token_groups is not None:
            token_groups = copy_to_device(expand_token_groups(batch), kernels.device)
        if batch.target_ids is not None and len(batch.target_ids.values):
            target_ids = PackedTensor.from_ragged(batch.target_ids, kernels)
        return cls(
            route=route,
            input_layout=PackedLayout.from_lengths(batch.inputs.lengths, kernels),
            targets=PackedTensor.from_ragged(batch.targets, kernels),
            task_indices=copy_to_device(batch.task_indices, kernels.device),
            target_values=copy_to_device(batch.target_values, kernels.device),
            context_spans=copy_to_device(batch.context_spans, kernels.device),
            answer_spans=copy_to_device(batch.answer_spans, kernels.device),
            token_groups=token_groups,
            target_ids=target_ids,
        )


def expand_token_groups(batch: Batch) -> np.ndarray:
    """Return the group of every input token, with `NO_GROUP` in the rows of tasks that have no groups."""
    token_groups = np.full(len(batch.inputs.values), NO_GROUP, np.int64)
    if batch.token_groups is not None:
        token_indices = compute_span_indices(batch.inputs.starts, batch.token_groups.lengths)
        token_groups[token_indices] = batch.token_groups.values
    return token_groups


class MicroBatch:
    """The packed `inputs` of all rows, and the `segments` that partition those rows."""

    def __init__(self, inputs: PackedTensor, segments: Sequence[Segment]):
        self.inputs = inputs
        self.segments = segments

    def split_by_segment(self, packed: PackedTensor) -> list[PackedTensor]:
        """Split a tensor with the layout of `inputs`, such as the encoder's hidden states."""
        if len(self.segments) == 1:
            return [packed]
        layouts = [segment.input_layout for segment in self.segments]
        parts = packed.values.split([layout.token_capacity for layout in layouts])
        return [PackedTensor(values, layout) for values, layout in zip(parts, layouts, strict=True)]
