"""Few-shot trials on text tasks: first-order MAML, joint training, and the unmodified checkpoint."""

import json
import logging
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch

from t2t_mtl.commands.parent_run import resolve_model
from t2t_mtl.commands.runtime import Runtime, build_runtime, prepare_tasks
from t2t_mtl.config.base import get_literal_values
from t2t_mtl.config.registry import AUTO, FAMILY_SPECS
from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.config.transfer import FewshotConfig, TextMethod
from t2t_mtl.data.batch import Batch, split_micro_batches
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.task import Task, get_training_tasks, log_data_warnings
from t2t_mtl.data.train_loader import TaskLoader, build_examples
from t2t_mtl.distributed.context import translate_runtime_errors
from t2t_mtl.errors import UserError
from t2t_mtl.evaluation.results import TaskResult
from t2t_mtl.kernels.device import retain_heap_memory
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.models.micro_batch import MicroBatch, Segment
from t2t_mtl.pretrained.model_source import has_seen_tasks
from t2t_mtl.progress import track_progress
from t2t_mtl.runs.provenance import compute_provenance
from t2t_mtl.studies.fewshot.first_order_maml import (
    INNER_LEARNING_RATE,
    Episode,
    compute_inner_gradients,
    run_meta_step,
    use_adapted_parameters,
)
from t2t_mtl.studies.fewshot.trial import (
    Trial,
    TrialRecord,
    get_support_size,
    resolve_choices,
    sample_row_order,
)
from t2t_mtl.training.checkpoint import Weights, copy_weights, restore_weights
from t2t_mtl.training.schedules import compute_learning_rate
from t2t_mtl.training.train_step import TrainStep

logger = logging.getLogger(__name__)

ADAPTATION_LEARNING_RATES = (0.03, 0.1, 0.3, 1.0)
"""The candidates for the single adaptation step. With a clipped gradient, each bounds the step's norm."""
VALIDATION_ROW_COUNT = 32
VALIDATION_REPEAT_COUNT = 3


class TextStudy:
    """The trials of a few-shot study on text tasks. They take turns with one model."""

    def __init__(self, config: FewshotConfig):
        if config.engine not in (None, AUTO, "eager"):
            logger.warning(
                "Ignoring engine=%s: few-shot adaptation requires the eager engine.", config.engine
            )
        self._config = config
        self._support_size = get_support_size(config)
        self._prepared = prepare_tasks(_build_train_config(config), ["train", "test"])
        self._train_config = self._prepared.config
        self._tasks = {task.name: task for task in get_training_tasks(self._prepared.tasks)}
        log_data_warnings(self._tasks.values())

    @property
    def seen_benchmarks(self) -> bool:
        source = self._prepared.source
        return source is not None and has_seen_tasks(self._tasks, seen_benchmarks=source.seen_benchmarks)

    def build_trials(self) -> list[Trial]:
        """Validate the held-out tasks, and return a trial for each of them and each method."""
        if len(self._tasks) < 2:
            raise UserError(
                "Few-shot evaluation needs at least two tasks with a training split, because one is held "
                "out. Add tasks to --tasks."
            )
        task_names = resolve_choices("--hold-out", self._config.hold_out, self._tasks)
        methods = resolve_choices("--methods", self._config.methods, get_literal_values(TextMethod))
        for name in task_names:
            self._validate_held_out_task(self._tasks[name])
        provenance = compute_provenance(self._prepared.tasks, self._prepared.source, self._train_config)
        data_fingerprint = json.dumps([provenance.to_dict(), self._prepared.context.precision])
        return [
            Trial(
                method=method,
                group=name,
                data_fingerprint=data_fingerprint,
                compute_records=partial(self._run_trial, method, self._tasks[name]),
            )
            for name in task_names
            for method in methods
        ]

    def _validate_held_out_task(self, task: Task) -> None:
        if "test" not in task.splits or not task.splits["test"].is_labeled:
            raise UserError(
                f"{task.name} has no labeled test split. Pass --hold-out with tasks that have one."
            )
        row_count = len(task.splits["train"])
        if row_count < self._support_size:
            raise UserError(
                f"{task.name} has {row_count} training examples, too few for k = {self._support_size}. "
                "Decrease --shots."
            )

    @cached_property
    def _runtime(self) -> Runtime[TrainConfig]:
        """Built on first use, so that a study whose trials are all cached loads no model."""
        return build_runtime(self._prepared)

    @cached_property
    def _initial_weights(self) -> Weights:
        return copy_weights(self._runtime.model)

    @translate_runtime_errors()
    @retain_heap_memory()
    def _run_trial(self, method: str, held_out_task: Task) -> list[TrialRecord]:
        config = self._config
        runtime = self._runtime
        training_tasks = [task for task in self._tasks.values() if task is not held_out_task]
        learning_rates = self._select_learning_rates(method, training_tasks)
        self._train_model(method, training_tasks)
        test_set = EvaluationSet.from_split(
            held_out_task,
            "test",
            held_out_task.formats[0],
            config.eval_limit,
            runtime.featurizer,
            self._train_config,
        )

        def evaluate_model() -> TaskResult:
            [result] = runtime.evaluate_sets([test_set])
            return result

        zero_shot_result = evaluate_model() if 0 in config.shots else None
        records = []
        with track_progress(f"Adapting to {held_out_task.name}", config.repeats) as progress_bar:
            for repeat in range(config.repeats):
                row_order = sample_row_order(len(held_out_task.splits["train"]), repeat, config)
                for k in config.shots:
                    if k == 0:
                        assert zero_shot_result is not None
                        records.append(_build_record(k, repeat, zero_shot_result, setting_name=""))
                        continue
                    support = self._build_batch(held_out_task, row_order[:k])
                    gradients = compute_inner_gradients(runtime.engine, support)
                    with use_adapted_parameters(runtime.model, gradients, learning_rates[k]):
                        result = evaluate_model()
                    records.append(
                        _build_record(k, repeat, result, setting_name=f"rate {learning_rates[k]:g}")
                    )
                progress_bar.advance()
        return records

    def _build_batch(self, task: Task, row_indices: np.ndarray) -> Batch:
        batch = build_examples(task, task.splits["train"].select_rows(row_indices), self._runtime.featurizer)
        return replace(batch, task_indices=np.full_like(batch.task_indices, self._get_task_index(task)))

    def _get_task_index(self, task: Task) -> int:
        """Return the index of `task` among all tasks of the study, which selects its head."""
        return list(self._tasks).index(task.name)

    def _train_model(self, method: str, tasks: list[Task]) -> None:
        """Reset the model to the checkpoint, and train it by `method`. All methods see the same examples."""
        runtime = self._runtime
        restore_weights(runtime.model, self._initial_weights)
        if method == "untouched" or not tasks:
            return
        config = self._train_config
        episode_size = self._support_size + config.batch_size
        loaders = [
            TaskLoader(
                self._get_task_index(task), task, episode_size * config.steps, config.seed, runtime.featurizer
            )
            for task in tasks
        ]
        train_step = TrainStep(runtime.engine, np.ones(len(self._tasks)), config)
        with track_progress(f"Training ({method})", config.steps) as progress_bar:
            for step in range(1, config.steps + 1):
                batches = [
                    loader.get_examples((step - 1) * episode_size, step * episode_size) for loader in loaders
                ]
                learning_rate = compute_learning_rate(step, config.steps, config.lr, config.warmup)
                if method == "joint":
                    result = train_step.run_step(Batch.concatenate(batches), learning_rate)
                    gradient_norm = result.read_values().gradient_norm
                else:
                    episodes = [Episode.from_batch(batch, self._support_size) for batch in batches]
                    gradient_norm = run_meta_step(train_step, episodes, learning_rate)
                if not np.isfinite(gradient_norm):
                    raise UserError(f"The gradient of {method} is not finite at step {step}. Decrease --lr.")
                progress_bar.advance()

    def _select_learning_rates(self, method: str, training_tasks: list[Task]) -> dict[int, float]:
        """Return the adaptation learning rate for each k > 0.

        The largest of `training_tasks` is held out for validation, and the rate with its lowest loss wins.
        """
        runtime = self._runtime
        validation_task = max(training_tasks, key=lambda task: len(task.splits["train"]))
        row_count = len(validation_task.splits["train"])
        shot_counts = [k for k in self._config.shots if k > 0]
        if row_count <= self._support_size:
            return dict.fromkeys(shot_counts, INNER_LEARNING_RATE)
        self._train_model(method, [task for task in training_tasks if task is not validation_task])
        losses = np.zeros((len(shot_counts), len(ADAPTATION_LEARNING_RATES)))
        description = f"Selecting learning rates on {validation_task.name}"
        with track_progress(description, VALIDATION_REPEAT_COUNT) as progress_bar:
            for repeat in range(VALIDATION_REPEAT_COUNT):
                row_order = sample_row_order(row_count, repeat, self._config)
                query = self._build_batch(
                    validation_task, row_order[self._support_size :][:VALIDATION_ROW_COUNT]
                )
                for shot_index, k in enumerate(shot_counts):
                    support = self._build_batch(validation_task, row_order[:k])
                    gradients = compute_inner_gradients(runtime.engine, support)
                    for rate_index, learning_rate in enumerate(ADAPTATION_LEARNING_RATES):
                        with use_adapted_parameters(runtime.model, gradients, learning_rate):
                            losses[shot_index, rate_index] += self._compute_total_loss(query)
                progress_bar.advance()
        best_indices = np.nan_to_num(losses, nan=np.inf).argmin(axis=1)
        return {
            k: ADAPTATION_LEARNING_RATES[index] for k, index in zip(shot_counts, best_indices, strict=True)
        }

    @torch.no_grad()
    def _compute_total_loss(self, batch: Batch) -> float:
        engine = self._runtime.engine
        total_loss = 0.0
        with engine.enable_autocast():
            for row_indices in split_micro_batches(batch.token_counts, engine.token_budget):
                rows = batch.select_rows(row_indices)
                inputs = PackedTensor.from_ragged(rows.inputs, engine.kernels)
                segment = Segment.from_batch(rows, engine.kernels, int(engine.model.assign_routes(rows)[0]))
                total_loss += float(engine.model(MicroBatch(inputs, [segment])).sum())
        return total_loss


def _build_train_config(config: FewshotConfig) -> TrainConfig:
    """Use the family of the model's run, or else the first one that suits the model's architecture."""
    default_config = config.build_train_config()
    source = resolve_model(default_config.model, default_config.model_revision)
    if not FAMILY_SPECS[source.family].has_backbone:
        raise UserError(f"{config.model} is a {source.family} model, which reads no text. Change --model.")
    family = next(
        name
        for name in (source.family, *FAMILY_SPECS)
        if source.architecture in FAMILY_SPECS[name].architectures
    )
    # Rank classification gives valid predictions even if the model has never generated a task's labels.
    scoring = "rank" if FAMILY_SPECS[family].has_verbalizers else default_config.scoring
    return config.build_train_config(family=family, seed=config.seed, scoring=scoring, engine="eager")


def _build_record(k: int, repeat: int, result: TaskResult, *, setting_name: str) -> TrialRecord:
    """Return a row of `fewshot.csv`. Its `score` is the primary metric, negated if lower is better."""
    scores = result.scores
    signed_score = scores.primary_score and result.primary_metric.sign * scores.primary_score
    score_columns = {name: value for name, value in scores.to_dict().items() if name != "n"}
    return {"k": k, "repeat": repeat, **score_columns, "score": signed_score, "setting": setting_name}
