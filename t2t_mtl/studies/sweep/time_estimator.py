"""Estimate the duration of runs on this machine from a few timed steps."""

import math
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from t2t_mtl.commands.runtime import Runtime, build_runtime, prepare_tasks
from t2t_mtl.config.settings import RunSettings, Split, TrainConfig
from t2t_mtl.data.batch import Batch
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.sampling import build_sampler
from t2t_mtl.data.task import Task, get_training_tasks
from t2t_mtl.data.train_loader import TrainLoader
from t2t_mtl.engines.verification import CAPTURE_CALL_COUNT
from t2t_mtl.evaluation.error_examples import collect_error_examples
from t2t_mtl.evaluation.results import TaskResult
from t2t_mtl.training.gradient_conflict import CONFLICT_TIME_FRACTION, compute_sample_sizes
from t2t_mtl.training.train_step import TrainStep

_TIMED_EXAMPLE_COUNT = 32
_SAMPLED_STEP_COUNT = 8
# Label smoothing repeats each example of a small classification task.
_SMOOTHED_COPY_COUNT = 3


class _EvaluationCost(NamedTuple):
    """The seconds per example of one task."""

    prediction_seconds: float
    error_selection_seconds: float


class TaskNames(NamedTuple):
    """The resolved names of a config's `tasks` and `eval_tasks`."""

    trained: list[str]
    evaluated: list[str]


class Duration(NamedTuple):
    training_seconds: float
    """Includes the dev evaluations and conflict measurements during training."""
    scoring_seconds: dict[str, float]
    """The final evaluation, by task."""


class RunTimeEstimator:
    """A cost model of one model on a set of tasks, fitted on construction.

    A training step costs a fixed time plus a time per token. Evaluation costs a task-specific time per
    example.
    """

    def __init__(self, config: RunSettings):
        splits: list[Split] = ["train", "dev"] if isinstance(config, TrainConfig) else []
        runtime = build_runtime(prepare_tasks(config, [*splits, *config.eval_splits]))
        self._tasks = {task.name: task for task in runtime.tasks}
        # The first calls on an asynchronous device compile kernels and capture graphs.
        warmup_count = CAPTURE_CALL_COUNT if runtime.context.profile.is_asynchronous else 0
        if isinstance(runtime.config, TrainConfig):
            self._time_training(runtime, runtime.config, warmup_count)
        self._evaluation_costs = _time_evaluation(runtime, warmup_count)

    def _time_training(self, runtime: Runtime[RunSettings], config: TrainConfig, warmup_count: int) -> None:
        sampling_config = config.model_copy(update={"steps": _SAMPLED_STEP_COUNT, "epochs": None})
        loader = TrainLoader(runtime.tasks, sampling_config, runtime.featurizer)
        batches = [loader.get_batch(step) for step in range(1, _SAMPLED_STEP_COUNT + 1)]
        self._mean_token_counts = _compute_mean_token_counts(batches, loader.task_names)
        train_step = TrainStep(runtime.engine, loader.loss_weights, config)
        full_batch = batches[0]
        # The first step on any device allocates the optimizer state.
        full_step_seconds = _time_step(train_step, full_batch, max(1, warmup_count))
        self._seconds_per_step = _time_step(train_step, full_batch.select_rows(np.arange(1)), warmup_count)
        variable_seconds = max(0.0, full_step_seconds - self._seconds_per_step)
        self._seconds_per_token = variable_seconds / full_batch.token_counts.sum()

    def supports_tasks(self, tasks: TaskNames) -> bool:
        trainable_names = {name for name, task in self._tasks.items() if not task.is_evaluation_only}
        return trainable_names >= set(tasks.trained) and self._tasks.keys() >= set(tasks.evaluated)

    def estimate_duration(self, config: RunSettings, task_names: TaskNames) -> Duration:
        """Return the seconds of the run `config`, excluding start-up and saving."""
        tasks = [self._tasks[task_name] for task_name in task_names.trained]
        scored_tasks = [*tasks, *(self._tasks[task_name] for task_name in task_names.evaluated)]
        scoring_seconds = {task.name: self._estimate_scoring(config, task) for task in scored_tasks}
        if not isinstance(config, TrainConfig):
            return Duration(0.0, scoring_seconds)
        training_tasks = get_training_tasks(tasks)
        row_counts = [len(task.splits["train"]) for task in training_tasks]
        config = config.model_copy(update={"steps": build_sampler(config).count_steps(row_counts)})
        seconds = self._estimate_training(config, training_tasks)
        if config.eval_every:
            # The last of these passes is also reported.
            pass_count = math.ceil(config.steps / config.eval_every) - ("dev" in config.eval_splits)
            seconds += pass_count * sum(self._estimate_pass(config, task, "dev") for task in tasks)
        if config.eval_untrained:
            seconds += sum(
                self._estimate_pass(config, task, split)
                for task in scored_tasks
                for split in config.eval_splits
            )
        return Duration(seconds, scoring_seconds)

    def _estimate_training(self, config: TrainConfig, tasks: list[Task]) -> float:
        """Return the seconds of all training steps and conflict measurements."""
        token_counts = np.array([self._mean_token_counts[task.name] for task in tasks])
        row_counts = [len(task.splits["train"]) for task in tasks]
        sampling_weights = [task.definition.batch_share for task in tasks]
        sampler = build_sampler(config)
        batch_sizes = sampler.compute_single_task_batch_sizes(row_counts, sampling_weights)
        copy_counts = [
            _SMOOTHED_COPY_COUNT if is_smoothed and task.definition.classes else 1
            for task, is_smoothed in zip(tasks, sampler.find_smoothed_tasks(tasks), strict=True)
        ]
        step_token_count = token_counts @ (np.minimum(batch_sizes, row_counts) * copy_counts)
        seconds = config.steps * (self._seconds_per_step + self._seconds_per_token * step_token_count)
        measurement_count = len(config.compute_conflict_steps())
        if measurement_count:
            small_batch_counts, small_batch_sizes = compute_sample_sizes(tasks, config)
            measurement_token_count = token_counts @ (small_batch_counts * small_batch_sizes)
            seconds += measurement_count * self._seconds_per_token * measurement_token_count
        elif config.conflict_every is None and len(tasks) > 1:
            seconds *= 1 + CONFLICT_TIME_FRACTION
        return float(seconds)

    def _estimate_pass(self, config: RunSettings, task: Task, split: Split) -> float:
        """Return the seconds of predicting `split` of `task` once."""
        cost = self._evaluation_costs.get(task.name)
        return cost.prediction_seconds * _count_scored_rows(config, task, split) if cost else 0.0

    def _estimate_scoring(self, config: RunSettings, task: Task) -> float:
        """Return the seconds of the reported evaluation of `task`."""
        cost = self._evaluation_costs.get(task.name)
        if cost is None:
            return 0.0
        format_count = len(task.formats) if config.eval_templates == "all" else 1
        row_count = sum(_count_scored_rows(config, task, split) for split in config.eval_splits)
        return row_count * (format_count * cost.prediction_seconds + cost.error_selection_seconds)


def _count_scored_rows(config: RunSettings, task: Task, split: Split) -> int:
    return len(task.splits[split].sample_for_evaluation(config.eval_limit)) if split in task.splits else 0


def _compute_mean_token_counts(batches: list[Batch], task_names: list[str]) -> dict[str, float]:
    """Return the tokens per example of each task. A task absent from `batches` gets the overall mean."""
    task_indices = np.concatenate([batch.task_indices for batch in batches])
    token_counts = np.concatenate([batch.token_counts for batch in batches])
    mean_token_counts = {}
    for task_index, task_name in enumerate(task_names):
        task_token_counts = token_counts[task_indices == task_index]
        if len(task_token_counts) == 0:
            task_token_counts = token_counts
        mean_token_counts[task_name] = float(task_token_counts.mean())
    return mean_token_counts


def _time_call(function: Callable[[], object], warmup_count: int) -> float:
    """Return the seconds of one call of `function`, after `warmup_count` untimed calls."""
    for _ in range(warmup_count):
        function()
    start_time = perf_counter()
    function()
    return perf_counter() - start_time


def _time_step(train_step: TrainStep, batch: Batch, warmup_count: int) -> float:
    def run_step() -> None:
        # A learning rate of 0 preserves the weights, and so the output lengths in the timed evaluation.
        result = train_step.run_step(batch, learning_rate=0.0, step=1)
        result.read_values()  # Waits for the device.

    return _time_call(run_step, warmup_count)


def _time_evaluation(runtime: Runtime[RunSettings], warmup_count: int) -> dict[str, _EvaluationCost]:
    """Return the cost by task name, from a sample of its test or dev split."""
    example_count = min(_TIMED_EXAMPLE_COUNT, runtime.config.eval_limit or _TIMED_EXAMPLE_COUNT)
    costs: dict[str, _EvaluationCost] = {}
    for evaluation_set in runtime.build_evaluation_sets(["test", "dev"], example_count):
        if evaluation_set.task.name not in costs:
            costs[evaluation_set.task.name] = _time_evaluation_set(runtime, evaluation_set, warmup_count)
    return costs


def _time_evaluation_set(
    runtime: Runtime[RunSettings], evaluation_set: EvaluationSet, warmup_count: int
) -> _EvaluationCost:
    results: list[TaskResult] = []
    prediction_seconds = _time_call(
        lambda: results.extend(runtime.evaluate_sets([evaluation_set])), warmup_count
    )
    selection_seconds = 0.0
    # Only incorrect classes take a second pass of the model.
    if evaluation_set.task.definition.classes:
        selection_seconds = _time_call(
            partial(collect_error_examples, results[-1:], runtime.evaluate_sets), warmup_count
        )
    return _EvaluationCost(prediction_seconds / len(evaluation_set), selection_seconds / len(evaluation_set))
