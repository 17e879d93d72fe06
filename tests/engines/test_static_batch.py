import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from t2t_mtl.distributed.context import DistributedContext
from t2t_mtl.distributed.parallelize import parallelize_model
from t2t_mtl.engines import static
from t2t_mtl.engines.base import NO_TASK
from t2t_mtl.engines.static_batch import Bucket, pack_batch, round_up_to_bucket, unpack_batch
from t2t_mtl.engines.verification import build_probe_batch
from t2t_mtl.kernels.selection import create_dynamic_backend
from t2t_mtl.models.backbones.t5.backbone import T5Backbone
from t2t_mtl.models.families.text_to_text import TextToTextModel
from tests.support.models import build_tiny_model


@given(st.integers(0, 10**7))
def test_bucket_holds_the_count_with_bounded_padding(count):
    capacity = round_up_to_bucket(count, 128)
    assert count <= capacity < count + max(128, count / 8)
    assert round_up_to_bucket(capacity, 128) == capacity


def test_buckets_are_few():
    assert len({round_up_to_bucket(count, 128) for count in range(1, 2**16 + 1)}) == 56


@given(st.integers(0, 1000))
def test_unpack_batch_inverts_pack_batch(seed):
    batch = build_probe_batch(task_count=3, seed=seed)
    example_weights = np.random.default_rng(seed).random(len(batch))
    bucket = Bucket.from_batch(batch)
    buffer = pack_batch(bucket, batch, example_weights, batch.task_indices)
    unpacked = unpack_batch(bucket, buffer, 0, create_dynamic_backend(torch.device("cpu")))
    [segment] = unpacked.micro_batch.segments
    padding_row_count = bucket.row_capacity - len(batch)
    assert unpacked.example_weights.tolist() == [*example_weights, *[0] * padding_row_count]
    assert unpacked.loss_indices.tolist() == [*batch.task_indices, *[NO_TASK] * padding_row_count]
    assert segment.answer_spans[: len(batch)].tolist() == batch.answer_spans.tolist()
    for packed, expected in ((unpacked.micro_batch.inputs, batch.inputs), (segment.targets, batch.targets)):
        spans = zip(packed.layout.starts, packed.layout.ends, strict=True)
        rows = [packed.values[start:end].tolist() for start, end in spans]
        assert rows == expected.tolist() + [[]] * padding_row_count


def test_graph_count_is_bounded_without_changing_the_losses(monkeypatch):
    batch = build_probe_batch(task_count=1, seed=0)
    row_counts = range(1, len(batch) + 1)

    def compute_losses():
        model = TextToTextModel(T5Backbone.from_transformers(build_tiny_model()), None, None)
        engine = static.StaticEngine(parallelize_model(model, DistributedContext("fp32")), 2**16)
        losses = [
            engine.accumulate_gradients(
                batch.select_rows(np.arange(count)), np.ones(count), task_count=1
            ).item()
            for count in row_counts
        ]
        return losses, engine.graph_count

    expected_losses, unbounded_graph_count = compute_losses()
    monkeypatch.setattr(static, "MAX_GRAPH_COUNT", 1)
    losses, graph_count = compute_losses()
    assert unbounded_graph_count > 1
    assert graph_count == 1
    assert losses == pytest.approx(expected_losses, rel=1e-6)
