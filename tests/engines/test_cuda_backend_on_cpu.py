"""The CUDA backend without a GPU: its results under the Triton interpreter, and what graph capture requires.

A replay repeats the recorded operations on the recorded buffers. So a replayable function must read no tensor
on the host, and every call must have the same operations, scalar arguments, shapes and outside buffers.
"""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

triton = pytest.importorskip("triton")

from t2t_mtl.engines import static  # noqa: E402
from t2t_mtl.engines.verification import verify_engine  # noqa: E402
from t2t_mtl.generation.beam_search import search_beams  # noqa: E402
from t2t_mtl.generation.greedy_search import search_greedily  # noqa: E402
from t2t_mtl.kernels.cuda.backend import CudaBackend  # noqa: E402
from t2t_mtl.pretrained.model_source import resolve_model_source  # noqa: E402
from t2t_mtl.training.gradient_conflict import ConflictEstimator  # noqa: E402
from tests.contracts.implementations import Implementation  # noqa: E402
from tests.contracts.oracle import Checkpoint  # noqa: E402
from tests.contracts.training_case import EXAMPLE_WEIGHTS, TEXT_FAMILIES, TrainingCase  # noqa: E402
from tests.kernels.cuda.interpreter import interpret_kernels  # noqa: E402
from tests.support.models import build_tiny_model  # noqa: E402

HOST_READ_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class OperationRecorder(TorchDispatchMode):
    """Records torch operations and Triton launches. The Triton kernels are not executed."""

    def __init__(self):
        super().__init__()
        self.operations = []
        # Kept alive, so that their addresses are not reused.
        self._intermediates = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        is_integer_indexing = operation is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype != torch.bool for index in args[1]
        )
        assert is_integer_indexing or not HOST_READ_TAGS & set(operation.tags), (
            f"{operation} reads on the host"
        )
        assert operation is not torch.ops.aten.lift_fresh.default, "a tensor is built from host data"
        arguments = tree_leaves((args, kwargs))
        self.record_operation(operation, arguments)
        result = operation(*args, **(kwargs or {}))
        input_addresses = {get_address(argument) for argument in arguments if torch.is_tensor(argument)}
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if get_address(tensor) not in input_addresses:
                self._intermediates[get_address(tensor)] = tensor
        return result

    def record_operation(self, operation, arguments):
        self.operations.append((operation, [self._describe_argument(argument) for argument in arguments]))

    def _describe_argument(self, argument):
        if not torch.is_tensor(argument):
            return argument
        address = get_address(argument)
        storage = "intermediate" if address in self._intermediates else address
        return argument.shape, argument.stride(), argument.storage_offset(), storage


def get_address(tensor):
    return tensor.untyped_storage().data_ptr()


class TracedFunction:
    """Stands in for a graph: the first call warms up, and every later one must have the same trace."""

    def __init__(self, function):
        self.function = function
        self.call_count = 0
        self.trace = None

    def __call__(self):
        self.call_count += 1
        if self.call_count == 1:
            return self.function()
        recorder = OperationRecorder()

        def record_launch(kernel, *arguments, grid, warmup, **keywords):
            recorder.record_operation(kernel.fn, [grid, *arguments, *keywords.values()])

        with recorder, patch.object(triton.JITFunction, "run", record_launch):
            result = self.function()
        self.trace = self.trace or recorder.operations
        assert recorder.operations == self.trace, "the operations depend on the call"
        return result


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    model = build_tiny_model("v1.1")
    directory = tmp_path_factory.mktemp("checkpoint")
    model.save_pretrained(directory)
    return Checkpoint(model, resolve_model_source(str(directory)))


@pytest.fixture
def build_case(checkpoint, monkeypatch):
    monkeypatch.setattr(static, "create_static_backend", CudaBackend)
    return lambda family, **options: TrainingCase(
        Implementation("t5", "static", "cpu"), checkpoint, family, **options
    )


@pytest.fixture
def traced_functions(monkeypatch):
    functions = []

    def build_traced_function(kernels, function):
        functions.append(TracedFunction(function))
        return functions[-1]

    monkeypatch.setattr(CudaBackend, "build_replayable", build_traced_function)
    monkeypatch.setattr(triton.JITFunction, "run", lambda *arguments, **keywords: None)
    return functions


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_batches_of_one_bucket_have_one_trace(family, precision, build_case, traced_functions, monkeypatch):
    def add_mixed_precision_product(accumulator, left, right, *, out_dtype, out):
        """Stand in for the overload of `addmm` that exists on CUDA only."""
        assert (accumulator.dtype, left.dtype, right.dtype) == (out_dtype, torch.bfloat16, torch.bfloat16)
        return torch.add(accumulator, left @ right, out=out)

    monkeypatch.setattr(torch, "addmm", add_mixed_precision_product)
    case = build_case(family, dropout=0.1, precision=precision)
    for seed in range(3):
        case.engine.accumulate_gradients(
            case.generate_batch(seed), EXAMPLE_WEIGHTS * (1 + seed), task_count=5
        )
        case.engine.zero_gradients()
    assert {function.call_count for function in traced_functions} == {3}
    assert all(len(function.trace) > 100 for function in traced_functions)


def test_trace_check_detects_a_host_read(build_case, traced_functions, monkeypatch):
    case = build_case("text-to-text")
    case.engine.accumulate_gradients(case.generate_batch(), EXAMPLE_WEIGHTS)
    monkeypatch.setattr(static, "sum_losses_by_task", lambda losses, *_: losses[0].item())
    with pytest.raises(AssertionError, match="reads on the host"):
        case.engine.accumulate_gradients(case.generate_batch(), EXAMPLE_WEIGHTS)


@pytest.mark.parametrize("beam_count", [1, 3])
def test_decoding_steps_have_one_trace(beam_count, build_case, traced_functions, monkeypatch):
    case = build_case("text-to-text")
    decoder = case.model.eval().backbone.decoder
    decoder.eos_token_id = -1
    # The kernels do not run, so their outputs would be uninitialized memory.
    monkeypatch.setattr(decoder, "compute_logits", lambda states, kernels: torch.rand(len(states), 60))
    with torch.no_grad(), case.engine.enable_autocast():
        encoded = case.engine.encode_inputs(case.generate_batch().inputs)
        if beam_count == 1:
            search_greedily(decoder, encoded, 6)
        else:
            search_beams(decoder, encoded, max_length=6, beam_count=beam_count, length_penalty=1.0)
    assert [function.call_count for function in traced_functions] == [6]


def test_conflict_passes_have_one_trace(build_case, traced_functions):
    case = build_case("text-to-text")
    estimator = ConflictEstimator(case.engine)
    samples = [case.generate_batch(seed) for seed in range(2)]
    with np.errstate(all="ignore"), patch("t2t_mtl.training.gradient_conflict.ConflictStatistics"):
        estimator.measure_samples(samples, np.array([15, 15]), np.array([1, 1]))
    assert max(function.call_count for function in traced_functions) >= 15


@pytest.mark.slow
def test_interpreted_kernels_pass_the_startup_check(build_case, monkeypatch):
    monkeypatch.setattr(CudaBackend, "build_replayable", lambda kernels, function: function)
    monkeypatch.setattr("t2t_mtl.engines.verification.INPUT_LENGTHS", (25, 3, 1, 6))
    monkeypatch.setattr("t2t_mtl.engines.verification.TARGET_LENGTHS", (2, 5, 1, 3))
    monkeypatch.setattr("t2t_mtl.engines.verification.TOLERANCES", {"fp32": 1e-4})
    monkeypatch.setattr("t2t_mtl.engines.verification._verify_replay", lambda *arguments: None)
    engine = build_case("text-to-text").engine
    assert isinstance(engine.kernels, CudaBackend)
    with interpret_kernels():
        verify_engine(engine, needs_gradients=True)
