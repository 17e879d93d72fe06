"""Comparing an engine with the eager one on a small synthetic batch, before it computes any result."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.data.batch import Batch
from t2t_mtl.distributed.strategy import ReplicatedStrategy
from t2t_mtl.engines.base import ExecutionEngine
from t2t_mtl.engines.eager import EagerEngine
from t2t_mtl.generation.label_trie import LabelTrie
from t2t_mtl.kernels.base import WARMUP_CALL_COUNT
from t2t_mtl.kernels.packed import copy_to_device
from t2t_mtl.ragged import RaggedArray, compute_span_indices

# Rows within one tile of the attention kernels and across several, and offsets beyond T5's maximum of 128.
INPUT_LENGTHS = (150, 37, 9, 1, 66, 20)
TARGET_LENGTHS = (3, 40, 1, 5, 2, 18)
# Every vocabulary has these ids.
TOKEN_IDS = range(3, 24)
DECODE_STEP_COUNT = 5
# Relative to each tensor's norm. In fp32, a ReLU input within rounding of 0 can switch a unit.
TOLERANCES = {"fp32": 0.01, "bf16": 0.05}
# The rounding error of bf16 depends on the checkpoint, so that of the eager engine is the reference.
EAGER_ERROR_FACTOR = 5
REPLAY_TOLERANCE = 1e-4
# Enough for a replayable function to be captured.
CAPTURE_CALL_COUNT = WARMUP_CALL_COUNT + 1
GRADIENT_PREFIX = "the gradient of "

type NamedTensors = Iterator[tuple[str, Tensor]]


class EngineMismatchError(RuntimeError):
    pass


def verify_engine(engine: ExecutionEngine, *, needs_gradients: bool) -> None:
    """Raise `EngineMismatchError` unless `engine` matches the eager engine, and its replay its first run.

    Compares hidden states, label scores and decoding logits, and with `needs_gradients` the losses and every
    gradient. It runs on this rank alone, and leaves the weights and the random state unchanged.
    """
    model = engine.model
    was_training = model.training
    batch = build_probe_batch(_count_tasks(engine), seed=0)
    try:
        with engine.context.profile.fork_rng():
            model.eval()
            _compare_with_eager(engine, partial(_iterate_inference_results, batch=batch))
            if needs_gradients:
                _compare_with_eager(engine, partial(_iterate_training_results, batch=batch))
                model.train()
                _verify_replay(engine, batch)
    finally:
        model.train(was_training)


def build_probe_batch(task_count: int, seed: int) -> Batch:
    """Return rows of the first and the last task. `seed` changes their tokens and lengths, not the totals."""
    rng = np.random.default_rng(seed)
    half_count = len(INPUT_LENGTHS) // 2
    row_order = np.concatenate([rng.permutation(half_count), half_count + rng.permutation(half_count)])
    sides = []
    for lengths in (np.array(INPUT_LENGTHS)[row_order], np.array(TARGET_LENGTHS)[row_order]):
        sides.append(RaggedArray(rng.choice(TOKEN_IDS, lengths.sum()).astype(np.int32), lengths))
    inputs, targets = sides
    batch = Batch.from_text(np.repeat([0, task_count - 1], half_count), inputs, targets)
    context_spans = np.stack([np.zeros_like(inputs.lengths), inputs.lengths - 1], axis=1)
    # Groups of 4 tokens serve as options and as words.
    positions = compute_span_indices(np.zeros_like(inputs.lengths), inputs.lengths)
    return replace(
        batch,
        context_spans=context_spans,
        answer_spans=context_spans // 2,
        token_groups=RaggedArray(positions // 4, inputs.lengths),
        target_ids=RaggedArray(inputs.values % 2, inputs.lengths),
    )


def _count_tasks(engine: ExecutionEngine) -> int:
    return max(1, len(engine.model.get_heads()))


def _build_eager_engine(engine: ExecutionEngine, precision: Literal["fp32", "bf16"]) -> EagerEngine:
    context = engine.context.to_single_process()
    context.precision = precision
    return EagerEngine(ReplicatedStrategy(engine.model, context), engine.token_budget)


def _compare_with_eager(
    engine: ExecutionEngine, iterate_results: Callable[[ExecutionEngine], NamedTensors]
) -> None:
    precision = engine.context.precision
    expected = _copy_results(iterate_results(_build_eager_engine(engine, "fp32")))
    allowed_errors = dict.fromkeys(expected, TOLERANCES[precision])
    if precision != "fp32":
        eager_errors = _compute_errors(iterate_results(_build_eager_engine(engine, precision)), expected)
        # One tensor's error is a noisy estimate, so it counts as at least the mean.
        mean_error = statistics.fmean(eager_errors.values())
        for name, error in eager_errors.items():
            allowed_errors[name] += EAGER_ERROR_FACTOR * max(error, mean_error)
    _validate_errors(_compute_errors(iterate_results(engine), expected), allowed_errors, "the eager engine")


def _verify_replay(engine: ExecutionEngine, batch: Batch) -> None:
    """Capture on other rows of the same bucket, which reveals any value that a graph holds as a constant."""
    expected = _copy_results(_iterate_training_results(engine, batch))
    other_batch = build_probe_batch(_count_tasks(engine), seed=1)
    for _ in range(CAPTURE_CALL_COUNT - 1):
        _accumulate_gradients(engine, other_batch, np.ones(len(batch)))
    errors = _compute_errors(_iterate_training_results(engine, batch), expected)
    _validate_errors(errors, dict.fromkeys(errors, REPLAY_TOLERANCE), "its first run")


def _accumulate_gradients(engine: ExecutionEngine, batch: Batch, example_weights: np.ndarray) -> Tensor:
    strategy = engine.strategy.get_independent_strategy()
    return engine.accumulate_gradients(
        batch, example_weights, task_count=_count_tasks(engine), strategy=strategy
    )


def _iterate_training_results(engine: ExecutionEngine, batch: Batch) -> NamedTensors:
    engine.model.zero_grad()  # Another engine may have left its gradient tensors.
    engine.zero_gradients()
    torch.manual_seed(0)
    yield "losses", _accumulate_gradients(engine, batch, np.linspace(0.5, 1.5, len(batch)))
    for name, parameter in engine.model.named_parameters():
        if parameter.requires_grad:
            yield f"{GRADIENT_PREFIX}{name}", engine.get_gradient_buffers([parameter])[0]
    engine.zero_gradients()


def _iterate_inference_results(engine: ExecutionEngine, batch: Batch) -> NamedTensors:
    kernels = engine.kernels
    results = {}
    with torch.no_grad(), engine.enable_autocast():
        encoded = engine.encode_inputs(batch.inputs)
        results["hidden states"] = encoded.values
        for decoder in engine.model.get_decoders()[:1]:
            trie = LabelTrie(RaggedArray.from_lists([[3, 4, 1], [3, 5, 6, 1], [7, 1]]))
            results["label scores"] = copy_to_device(
                decoder.score_labels(encoded, trie).log_probabilities, kernels.device
            )
            state = decoder.create_decode_state(encoded, beam_count=1, max_length=DECODE_STEP_COUNT)
            token_ids = torch.full((len(batch),), TOKEN_IDS.start, device=kernels.device)
            compute_logits = kernels.build_replayable(partial(state.compute_next_logits, token_ids))
            for position in range(DECODE_STEP_COUNT):
                results[f"logits at position {position}"] = compute_logits().clone()
                token_ids += 1
    yield from results.items()


def _copy_results(results: NamedTensors) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in results}


def _compute_errors(results: NamedTensors, expected: dict[str, Tensor]) -> dict[str, float]:
    """Return the norm of each difference, relative to the norm of the expected tensor."""
    names = []
    norms = []
    for name, tensor in results:
        names.append(name)
        norms.append(torch.stack([(tensor - expected[name]).norm(), expected[name].norm()]).double())
    differences, expected_norms = torch.stack(norms).cpu().T
    # A gradient that is 0 by symmetry, such as that of a span head's bias, consists of rounding errors.
    is_gradient = torch.tensor([name.startswith(GRADIENT_PREFIX) for name in names])
    floors = torch.where(is_gradient, 1e-4 * expected_norms[is_gradient].norm(), 0)
    return dict(zip(names, (differences / (expected_norms + floors + 1e-30)).tolist(), strict=True))


def _validate_errors(errors: dict[str, float], allowed_errors: dict[str, float], reference_name: str) -> None:
    for name, error in errors.items():
        if not math.isfinite(error) or error > allowed_errors[name]:
            raise EngineMismatchError(
                f"{name} differs from {reference_name} by {error:.1e}, above {allowed_errors[name]:.1e}"
            )
