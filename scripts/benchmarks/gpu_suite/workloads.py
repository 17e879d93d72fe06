"""The work of each job. All sides of a case get the same weights and tokens from t2t-mtl's data pipeline.

A peer's batches are padded and pinned in advance, as by the workers of a data loader. t2t-mtl packs its
batches within the timed work.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from proofs import list_output_texts, summarize_gram_matrix, summarize_losses
from torch import Tensor

from gpu_suite.decoding_peer import (
    GraphedDecoder,
    SortedBatches,
    build_generate_decoder,
    collate_sorted_batches,
    decode_batches,
)
from gpu_suite.jobs import ENGINES_BY_SIDE, STATIC_SIDE, Job, SuiteOptions
from gpu_suite.training_peer import (
    GradientPeer,
    PaddedBatch,
    TrainingPeer,
    collate_micro_batches,
    load_model,
)
from t2t_mtl import EvaluateConfig, TrainConfig
from t2t_mtl.commands.runtime import PreparedTasks, Runtime, build_runtime, prepare_tasks
from t2t_mtl.data.batch import Batch
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.features.base import Featurizer
from t2t_mtl.data.features.builder import build_training_featurizer, load_featurizer
from t2t_mtl.data.train_loader import TaskLoader, TrainLoader
from t2t_mtl.training.gradient_conflict import ConflictEstimator
from t2t_mtl.training.task_gradients import compute_gram_matrix
from t2t_mtl.training.train_step import TrainStep

LEARNING_RATE = 5e-4
DISTINCT_BATCH_COUNT = 3
# The static engine, like Inductor's CUDA graphs, captures a shape when it occurs for the third time.
CAPTURE_ROUND_COUNT = 3
# GLUE's longest label, with its EOS token.
LABEL_TOKEN_COUNT = 6
GENERATION_TASKS = ("iwslt", "cnn_dailymail")
# The batch sizes that a decoding peer tries, in padded input tokens.
DECODING_TOKEN_BUDGETS = {"evaluation": (2**18, 2**17, 2**16), "generation": (2**18, 2**17)}
# `generate` compiles for each batch shape. This size separates the two generation tasks.
COMPILED_TOKEN_BUDGET = 2**17

type RunItem = Callable[[int], Any]
"""Queues the item with this index: a step, an evaluation or a measurement. Returns its output."""
type Summary = tuple[dict[str, float], list[str]]
"""The proof of equal work, and the decoded texts if there are any."""


@dataclass(frozen=True)
class Workload:
    variants: dict[int | None, RunItem]
    """By micro-batch count or batch size, of which the fastest is reported. The key is None if untuned."""
    summarize_outputs: Callable[[list[Any]], Summary]
    item_count: int = 1
    """A round runs each item once."""
    warm_up_round_count: int = 1
    proof_round_count: int = 1
    reset_state: Callable[[], None] = lambda: None
    """Restores the initial weights and optimizer state in place, so that the timed steps give the proof."""


class EngineFallbackError(RuntimeError):
    pass


def build_workload(job: Job, options: SuiteOptions) -> Workload:
    builders = {
        "step": _build_step_workload,
        "pcgrad": _build_step_workload,
        "conflict": _build_conflict_workload,
        "evaluation": _build_decoding_workload,
        "generation": _build_decoding_workload,
    }
    workload = builders[job.workload](job, options)
    if job.side in (STATIC_SIDE, "static-cache-compiled"):
        return replace(workload, warm_up_round_count=CAPTURE_ROUND_COUNT)
    return workload


def _get_settings(job: Job, options: SuiteOptions) -> dict[str, Any]:
    return {
        "model": options.get_model_directory(job),
        "tasks": options.list_task_paths(job),
        "precision": options.precision,
        "engine": ENGINES_BY_SIDE.get(job.side, "eager"),
    }


def _build_verified_runtime(prepared: PreparedTasks) -> Runtime:
    runtime = build_runtime(prepared)
    if runtime.engine.name != prepared.config.engine:
        raise EngineFallbackError(f"the {runtime.engine.name} engine ran: {runtime.engine.fallback_reason}")
    return runtime


def _get_peer_options(job: Job, options: SuiteOptions) -> dict[str, bool]:
    return {
        "use_bf16": options.precision == "bf16",
        "is_compiled": job.is_compiled,
        "uses_graphs": job.uses_graphs,
    }


def _collate_batch(batch: Batch, example_weights: np.ndarray, **split_options: int) -> list[PaddedBatch]:
    return collate_micro_batches(
        batch.inputs.split_rows(), batch.targets.split_rows(), example_weights, **split_options
    )


def _build_state_reset(optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    # On the host, so that the copy does not count as the side's memory.
    initial_weights = [parameter.detach().to("cpu", copy=True) for parameter in parameters]

    @torch.no_grad()
    def reset_state() -> None:
        for parameter, initial_weight in zip(parameters, initial_weights, strict=True):
            parameter.copy_(initial_weight)
            for state in optimizer.state[parameter].values():
                state.zero_()

    return reset_state


def _build_step_workload(job: Job, options: SuiteOptions) -> Workload:
    config = TrainConfig(
        **_get_settings(job, options),
        steps=DISTINCT_BATCH_COUNT,
        batch_size=options.batch_size,
        balancer="pcgrad" if job.workload == "pcgrad" else "sum",
    )
    prepared = prepare_tasks(config, ["train"])
    loader = TrainLoader(prepared.tasks, config, _build_training_featurizer(prepared))
    batches = [loader.get_batch(step) for step in range(1, DISTINCT_BATCH_COUNT + 1)]
    if job.side in ENGINES_BY_SIDE:
        train_step = TrainStep(_build_verified_runtime(prepared).engine, loader.loss_weights, config)
        optimizer = train_step.optimizer
        variants = {None: lambda index: train_step.run_step(batches[index], LEARNING_RATE, index)}

        def read_loss(result: Any) -> float:
            return sum(result.read_values().task_losses)

    else:
        model = load_model(options.get_model_directory(job), job.attention)
        peer = TrainingPeer(model, **_get_peer_options(job, options))
        optimizer = peer.optimizer
        variants = _build_peer_steps(peer, batches, job, options)
        read_loss = float
    return Workload(
        variants,
        summarize_outputs=lambda outputs: (summarize_losses([read_loss(output) for output in outputs]), []),
        item_count=len(batches),
        proof_round_count=2,
        reset_state=_build_state_reset(optimizer),
    )


def _build_training_featurizer(prepared: PreparedTasks) -> Featurizer:
    return build_training_featurizer(prepared.tasks, prepared.config, prepared.source)


def _compute_example_weights(batch: Batch) -> np.ndarray:
    """Return the weights under which the loss is the sum of each task's mean over its target tokens."""
    return 1 / np.bincount(batch.task_indices, batch.targets.lengths)[batch.task_indices]


def _build_peer_steps(
    peer: TrainingPeer, batches: Sequence[Batch], job: Job, options: SuiteOptions
) -> dict[int | None, RunItem]:
    def collate_sorted(batch: Batch, micro_batch_count: int) -> list[PaddedBatch]:
        return _collate_batch(
            batch,
            _compute_example_weights(batch),
            micro_batch_count=micro_batch_count,
            row_multiple=options.batch_size,
        )

    def run_step(steps: list[list[PaddedBatch]], index: int) -> Tensor:
        return peer.run_step(steps[index], LEARNING_RATE)

    if job.is_compiled:
        peer.compile_blocks(collate_sorted(batches[0], micro_batch_count=3)[1])
    if job.workload == "pcgrad":
        return {None: _build_pcgrad_step(peer, batches)}
    return {
        count: partial(run_step, [collate_sorted(batch, count) for batch in batches])
        for count in options.list_micro_batch_counts(job)
    }


def _build_pcgrad_step(peer: TrainingPeer, batches: Sequence[Batch]) -> RunItem:
    """Run a pass per task into one Jacobian, and weight its rows with TorchJD, as t2t-mtl does."""
    from torchjd.aggregation import PCGradWeighting  # Slow to import.

    task_count = int(batches[0].task_indices.max()) + 1
    steps = []
    for batch in batches:
        task_batches = map(batch.select_rows, np.split(np.arange(len(batch)), task_count))
        steps.append([_collate_batch(part, _compute_example_weights(part))[0] for part in task_batches])
    jacobian = peer.flat_gradient.new_zeros(task_count, len(peer.flat_gradient))
    weighting = PCGradWeighting()

    def run_step(index: int) -> Tensor:
        with peer.enable_autocast():
            for task_gradient, task_batch in zip(jacobian, steps[index], strict=True):
                peer.run_micro_batch(task_batch)
                task_gradient.copy_(peer.flat_gradient)
                peer.flat_gradient.zero_()
        task_weights = weighting(compute_gram_matrix(jacobian).cpu())
        torch.mv(jacobian.T, task_weights.to(jacobian), out=peer.flat_gradient)
        return peer.finish_step(LEARNING_RATE)

    return run_step


def _build_conflict_workload(job: Job, options: SuiteOptions) -> Workload:
    prepared = prepare_tasks(TrainConfig(**_get_settings(job, options)), ["train"])
    featurizer = _build_training_featurizer(prepared)
    sample_count = options.conflict_batch_count * options.batch_size
    samples = [
        TaskLoader(task_index, task, sample_count, 0, featurizer).get_examples(0, sample_count)
        for task_index, task in enumerate(prepared.tasks)
    ]
    if job.side in ENGINES_BY_SIDE:
        estimator = ConflictEstimator(_build_verified_runtime(prepared).engine)
        batch_counts = np.full(len(samples), options.conflict_batch_count)
        batch_sizes = np.full(len(samples), options.batch_size)

        def measure_conflict(_index: int) -> np.ndarray:
            return np.array(estimator.measure_samples(samples, batch_counts, batch_sizes)["gram"])

    else:
        measure_conflict = _build_peer_conflict(samples, job, options)
    return Workload({None: measure_conflict}, lambda outputs: (summarize_gram_matrix(outputs[0]), []))


def _build_peer_conflict(samples: Sequence[Batch], job: Job, options: SuiteOptions) -> RunItem:
    """Measure as the paper does: a pass per small batch, for the gradient of the encoder's matrices."""
    model = load_model(options.get_model_directory(job), job.attention)
    matrices = [parameter for parameter in model.encoder.block.parameters() if parameter.ndim == 2]
    # A compiled block computes every gradient that is required. The embedding keeps its flag, because the
    # first block would otherwise need a compilation of its own.
    model.requires_grad_(requires_grad=False)
    for parameter in [*matrices, model.encoder.embed_tokens.weight]:
        parameter.requires_grad = True
    peer = GradientPeer(model, matrices, accumulates=False, **_get_peer_options(job, options))
    batch_count = options.conflict_batch_count
    small_batches = []
    for sample in samples:
        example_weights = np.full(options.batch_size, batch_count / sample.targets.lengths.sum())
        parts = map(sample.select_rows, np.split(np.arange(len(sample)), batch_count))
        small_batches.append([_collate_batch(part, example_weights)[0] for part in parts])
    if job.is_compiled:
        peer.compile_blocks(small_batches[-1][0])

    def measure_conflict(_index: int) -> np.ndarray:
        gradient = peer.flat_gradient
        mean_gradients = gradient.new_zeros(len(samples), len(gradient))
        # For the noise scale, which t2t-mtl estimates too.
        squared_norms = gradient.new_zeros(len(samples))
        with peer.enable_autocast():
            for task_index, task_batches in enumerate(small_batches):
                for small_batch in task_batches:
                    peer.run_micro_batch(small_batch)
                    mean_gradients[task_index].add_(gradient, alpha=1 / batch_count)
                    squared_norms[task_index].add_(torch.linalg.vector_norm(gradient).square())
        return compute_gram_matrix(mean_gradients).cpu().numpy()

    return measure_conflict


def _build_decoding_workload(job: Job, options: SuiteOptions) -> Workload:
    """Decode a fixed number of tokens per row into text. The random models never emit the EOS token."""
    settings = _get_settings(job, options)
    new_token_count = LABEL_TOKEN_COUNT
    row_limit = options.eval_limit
    if job.workload == "generation":
        settings["tasks"] = [path for path in settings["tasks"] if Path(path).stem in GENERATION_TASKS]
        new_token_count = options.new_token_count
        row_limit //= 2
    config = EvaluateConfig(**settings)
    prepared = prepare_tasks(config, ["test"])
    featurizer = load_featurizer(prepared.tasks, config, prepared.source)
    evaluation_sets = [
        replace(
            EvaluationSet.from_split(task, "test", task.formats[0], row_limit, featurizer, config),
            max_output_length=new_token_count,
        )
        for task in prepared.tasks
    ]
    if job.side in ENGINES_BY_SIDE:
        runtime = _build_verified_runtime(prepared)
        variants = {None: lambda _index: list_output_texts(runtime.evaluate_sets(evaluation_sets))}
    else:
        inputs = [row for rows in evaluation_sets for row in rows.features.inputs.split_rows()]
        variants = _build_peer_decoders(inputs, featurizer, new_token_count, job, options)
    return Workload(variants, _summarize_texts)


def _summarize_texts(outputs: list[list[str]]) -> Summary:
    [texts] = outputs
    return {"tokens": sum(len(text.split()) for text in texts)}, texts


def _build_peer_decoders(
    inputs: Sequence[np.ndarray], featurizer: Any, new_token_count: int, job: Job, options: SuiteOptions
) -> dict[int | None, RunItem]:
    dtype = torch.bfloat16 if options.precision == "bf16" else torch.float32
    model = load_model(options.get_model_directory(job), job.attention, dtype)
    if job.uses_graphs:
        decode_batch = GraphedDecoder(model, new_token_count)
    else:
        decode_batch = build_generate_decoder(model, new_token_count, use_static_cache=job.is_compiled)

    def decode_texts(batches: SortedBatches, _index: int) -> list[str]:
        return featurizer.tokenizer.decode_sequences(decode_batches(batches, decode_batch, model.device))

    token_budgets = [COMPILED_TOKEN_BUDGET] if job.is_compiled else DECODING_TOKEN_BUDGETS[job.workload]
    variants = {
        budget: partial(decode_texts, collate_sorted_batches(inputs, budget)) for budget in token_budgets
    }
    if job.is_compiled:
        # In the set-up, because a warm-up would hold its memory reservation for the whole compilation.
        variants[COMPILED_TOKEN_BUDGET](0)
    return variants
