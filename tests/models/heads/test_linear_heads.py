import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from t2t_mtl.engines.static_batch import Bucket, pack_batch, unpack_batch
from t2t_mtl.engines.verification import build_probe_batch
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.kernels.selection import create_dynamic_backend
from t2t_mtl.models.backbones.head_layouts import CAUSAL_HEAD_LAYOUT, MEAN_HEAD_LAYOUT
from t2t_mtl.models.heads.builder import build_linear_head
from tests.contracts.training_case import LIST_HEAD_CONFIGS

HIDDEN_SIZE = 4


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        assert torch.Tag.data_dependent_output not in operation.tags
        self.operations.append((operation, getattr(result, "shape", None)))
        return result


def build_static_segment(batch):
    bucket = Bucket.from_batch(batch)
    buffer = pack_batch(bucket, batch, np.ones(len(batch)), batch.task_indices)
    kernels = create_dynamic_backend(torch.device("cpu"))
    return unpack_batch(bucket, buffer, 0, kernels).micro_batch.segments[0]


@pytest.mark.parametrize("layout", [MEAN_HEAD_LAYOUT, CAUSAL_HEAD_LAYOUT])
@pytest.mark.parametrize("config", LIST_HEAD_CONFIGS[:4], ids=lambda config: config["head"])
def test_head_has_equal_operations_and_no_host_read_within_a_bucket(config, layout):
    head = build_linear_head(config, HIDDEN_SIZE, layout)
    batch = build_probe_batch(task_count=1, seed=0)
    recordings = []
    for rows in (batch, batch.select_rows(np.argsort(batch.inputs.lengths)[2:])):
        segment = build_static_segment(rows)
        states = torch.randn(segment.input_layout.token_capacity, HIDDEN_SIZE, requires_grad=True)
        with OperationRecorder() as recorder:
            [gradient] = torch.autograd.grad(
                head(PackedTensor(states, segment.input_layout), segment).sum(), states
            )
        assert gradient.isfinite().all()
        recordings.append(recorder.operations)
    assert recordings[0] == recordings[1]


def test_option_head_of_a_causal_model_reads_the_last_token_of_each_option():
    head = build_linear_head({"head": "option-scorer"}, HIDDEN_SIZE, CAUSAL_HEAD_LAYOUT)
    batch = build_probe_batch(task_count=1, seed=0)
    segment = build_static_segment(batch)
    states = torch.randn(segment.input_layout.token_capacity, HIDDEN_SIZE)
    expected = []
    for start, length in zip(batch.inputs.starts, batch.inputs.lengths, strict=True):
        # The options of the batch have 4 tokens each, and the first one is correct.
        last_positions = start + np.minimum(np.arange(3, length + 3, 4), length - 1)
        expected.append(-head.linear(states[last_positions])[:, 0].log_softmax(0)[0])
    losses = head(PackedTensor(states, segment.input_layout), segment)
    torch.testing.assert_close(losses[: len(batch)], torch.stack(expected))
