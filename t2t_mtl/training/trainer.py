"""The training loop."""

import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.features.base import Featurizer
from t2t_mtl.data.task import Task, get_training_tasks
from t2t_mtl.data.train_loader import TrainLoader
from t2t_mtl.engines.base import ExecutionEngine
from t2t_mtl.errors import DivergenceError, SignalInterrupt, UserError
from t2t_mtl.evaluation.evaluator import evaluate_sets
from t2t_mtl.evaluation.results import TaskResult, collect_scores
from t2t_mtl.kernels.device import release_heap_memory
from t2t_mtl.progress import ProgressBar, track_progress
from t2t_mtl.runs.directory import Run
from t2t_mtl.runs.schema import JsonObject
from t2t_mtl.training.checkpoint import TrainState, load_checkpoint, restore_weights, save_checkpoint
from t2t_mtl.training.dev_loss import build_dev_batches, compute_mean_losses
from t2t_mtl.training.gradient_conflict import ConflictEstimator, build_log_columns
from t2t_mtl.training.schedules import compute_learning_rate
from t2t_mtl.training.selection import CheckpointSelector
from t2t_mtl.training.trackers import TrackerGroup
from t2t_mtl.training.train_step import StepResult, StepValues, TrainStep

logger = logging.getLogger(__name__)

LOG_WRITE_INTERVAL_SECONDS = 30
HEAP_RELEASE_INTERVAL_STEPS = 200
# With this much unsaved training, the last step gets a checkpoint too, in case the final evaluation fails.
MIN_SECONDS_FOR_FINAL_CHECKPOINT = 300
# No cross-entropy or squared z-score comes near this unless the weights have diverged.
DIVERGED_LOSS = 1e6


class _QueuedStep(NamedTuple):
    step: int
    learning_rate: float
    result: StepResult
    example_count: int


class Trainer:
    """Runs the steps, with their dev evaluations, conflict measurements and checkpoints.

    On an asynchronous device a step's losses are read after the next step has been queued, so the host
    prepares a batch while the device works. Every queued step is read and validated before the weights are
    evaluated or saved.
    """

    def __init__(
        self,
        engine: ExecutionEngine,
        tasks: list[Task],
        featurizer: Featurizer,
        config: TrainConfig,
        run: Run,
        dev_sets: Sequence[EvaluationSet],
    ):
        _validate_selection(config, dev_sets)
        if message := config.find_conflict_steps_error():
            raise UserError(message)
        self.loader = TrainLoader(tasks, config, featurizer)
        self.state = TrainState()
        self.trackers = TrackerGroup()
        self.dev_results: list[TaskResult] = []
        """The dev predictions of the last step's weights, if they have been computed."""
        self._engine = engine
        self._context = engine.context
        self._training_tasks = get_training_tasks(tasks)
        self._featurizer = featurizer
        self._config = config
        self._run = run
        self._dev_sets = dev_sets
        self._train_step = TrainStep(engine, self.loader.loss_weights, config)
        self._conflict_estimator = None
        self._conflict_steps = config.compute_conflict_steps()
        if self._conflict_steps:
            self._conflict_estimator = ConflictEstimator(engine, include_decoder=config.conflict_decoder)
        self._dev_batches = build_dev_batches(engine.model, featurizer, dev_sets)
        self._selector = CheckpointSelector(engine.model, config)
        self._queued_steps: deque[_QueuedStep] = deque()
        self._checkpoint_seconds = 0.0
        self._timer_start = 0.0
        self._log_write_time = 0.0

    def load_checkpoint(self) -> None:
        self.state, self._selector.weights_by_step = load_checkpoint(
            self._run.checkpoint_path, self._train_step
        )
        self._checkpoint_seconds = self.state.training_seconds

    def save_checkpoint(self) -> None:
        save_checkpoint(
            self._run.checkpoint_path, self._train_step, self.state, self._selector.weights_by_step
        )
        self._checkpoint_seconds = self.state.training_seconds

    def run_steps(self) -> None:
        """Train to the last step, and write the logs. After a `SignalInterrupt` the state can be saved."""
        state = self.state
        first_unlogged_step = state.step + 1 if state.is_measured else state.step
        self._context.run_on_main_rank(
            lambda: self.trackers.start_trackers(self._config, self._run, first_unlogged_step)
        )
        self._log_write_time = time.monotonic()
        try:
            with track_progress("Training", self._config.steps, state.step, unit="examples") as progress_bar:
                if not state.is_measured:
                    self._finish_step()
                self._run_remaining_steps(progress_bar)
        except BaseException:
            self._write_interim_log()
            raise
        self._context.run_on_main_rank(lambda: self._run.write_log(state.log_rows, state.conflict_records))

    @property
    def reported_step(self) -> int:
        """The step of the exported model."""
        return self.state.best_step or self.state.step

    def get_task_step(self, task: Task) -> int:
        """Return the step that is reported for `task`. Without a dev score, it follows its parent task."""
        task_steps = self.state.task_best_steps
        return task_steps.get(task.name) or task_steps.get(task.trained_as) or self.reported_step

    def restore_step(self, step: int) -> None:
        """After training, give the model the weights of `step`, which is a selected step or the last one."""
        if step in self._selector.weights_by_step:
            restore_weights(self._engine.model, self._selector.weights_by_step[step])

    def _run_remaining_steps(self, progress_bar: ProgressBar) -> None:
        read_delay = 1 if self._context.profile.is_asynchronous else 0
        for step in range(self.state.step + 1, self._config.steps + 1):
            if self._selector.should_stop(self.state):
                logger.info(
                    "Stopping early after step %d: the dev scores have not improved.", self.state.step
                )
                return
            try:
                self._context.check_stop_signal()
            except SignalInterrupt:
                self._read_queued_steps(progress_bar, retained_count=0)
                raise
            self._queue_step(step)
            self._read_queued_steps(
                progress_bar, retained_count=0 if self._needs_weights(step) else read_delay
            )

    def _needs_weights(self, step: int) -> bool:
        """Return whether the weights after `step` may be evaluated, measured or saved."""
        config = self._config
        if step == config.steps or step in self._conflict_steps:
            return True
        return _is_due(step, config.eval_every) or _is_due(step, config.checkpoint_every)

    def _queue_step(self, step: int) -> None:
        config = self._config
        if not self._queued_steps:
            self._timer_start = time.perf_counter()
        dropout_seed = np.random.SeedSequence([config.seed, step, self._context.rank]).generate_state(1)[0]
        self._context.profile.seed_rng(int(dropout_seed))
        learning_rate = compute_learning_rate(step, config.steps, config.lr, config.warmup, config.schedule)
        batch = self.loader.get_batch(step)
        result = self._train_step.run_step(batch, learning_rate, step, self.loader.get_loss_scales(step))
        self._queued_steps.append(_QueuedStep(step, learning_rate, result, len(batch.task_indices)))
        self.dev_results = []

    def _read_queued_steps(self, progress_bar: ProgressBar, *, retained_count: int) -> None:
        while len(self._queued_steps) > retained_count:
            queued = self._queued_steps.popleft()
            log_row = self._build_log_row(queued)
            self.state.log_rows.append(log_row)
            self.state.is_measured = False
            progress_bar.advance(note=f"loss {log_row['loss']:.3f}", unit_count=queued.example_count)
            self._finish_step()

    def _build_log_row(self, queued: _QueuedStep) -> JsonObject:
        values = queued.result.read_values()
        self._validate_values(values, queued.step)
        timer_end = time.perf_counter()
        log_row: JsonObject = {
            "step": queued.step,
            "seconds": round(self.state.training_seconds + timer_end - self._timer_start, 4),
            "loss": sum(loss or 0.0 for loss in values.task_losses),
            "lr": queued.learning_rate,
            "grad_norm": values.gradient_norm,
        }
        self._timer_start = timer_end
        task_names = self.loader.task_names
        log_row |= {f"{name}/loss": loss for name, loss in zip(task_names, values.task_losses, strict=True)}
        if (task_weights := queued.result.task_weights) is not None:
            log_row |= {f"{name}/weight": task_weights.get(index) for index, name in enumerate(task_names)}
        return log_row

    def _validate_values(self, values: StepValues, step: int) -> None:
        losses = {
            name: loss or 0.0 for name, loss in zip(self.loader.task_names, values.task_losses, strict=True)
        }
        has_bounded_losses = self._config.standardize_targets and self._config.family_spec.has_backbone
        non_finite_names = [name for name, loss in losses.items() if not math.isfinite(loss)]
        diverged_names = [
            name for name, loss in losses.items() if has_bounded_losses and loss > DIVERGED_LOSS
        ]
        if non_finite_names:
            problem = f"loss of {', '.join(non_finite_names)} is not finite"
        elif diverged_names:
            problem = f"loss of {', '.join(diverged_names)} has diverged, to {losses[diverged_names[0]]:.1e},"
        elif not math.isfinite(values.gradient_norm):
            problem = f"gradient of {', '.join(losses)} is not finite"
        else:
            return
        checkpoint_note = " The last checkpoint is kept." if self._run.checkpoint_path.exists() else ""
        raise DivergenceError(
            f"The {problem} at step {step}.{checkpoint_note} "
            "Train again with a lower --lr, in another --log-dir."
        )

    def _finish_step(self) -> None:
        """Do all that is due after the last logged step."""
        step = self.state.step
        self._measure_weights(step)
        if self._is_checkpoint_due(step):
            self.save_checkpoint()
        if _is_due(step, HEAP_RELEASE_INTERVAL_STEPS):
            release_heap_memory()
        if time.monotonic() - self._log_write_time > LOG_WRITE_INTERVAL_SECONDS:
            self._write_interim_log()

    def _measure_weights(self, step: int) -> None:
        """Evaluate on dev and measure conflict. If a signal interrupts this, the resumed run repeats it."""
        config = self._config
        state = self.state
        log_row = state.log_rows[-1]
        if self._dev_sets and (_is_due(step, config.eval_every) or step == config.steps):
            log_row |= self._evaluate_dev(step)
        if self._conflict_estimator and step in self._conflict_steps:
            start_time = time.perf_counter()
            record = self._conflict_estimator.measure_tasks(
                self._training_tasks, self._featurizer, config, config.seed, step
            )
            state.conflict_records.append(record)
            state.conflict_seconds += time.perf_counter() - start_time
            log_row |= build_log_columns(record)
        self.trackers.log_values(log_row, step)
        state.is_measured = True

    def _evaluate_dev(self, step: int) -> dict[str, float | None]:
        """Keep the weights if they are the best so far. Returns the columns of the log."""
        self.dev_results = evaluate_sets(self._engine, self._dev_sets)
        dev_losses = compute_mean_losses(self._engine, self._dev_batches)
        columns = {f"{task_name}/dev/loss": loss for task_name, loss in dev_losses.items()}
        descriptions = []
        for task_name, scores in collect_scores(self.dev_results)["dev"].items():
            columns |= {
                f"{task_name}/dev/{name}": value for name, value in scores.to_dict().items() if name != "n"
            }
            if scores.primary_score is not None:
                descriptions.append(f"{task_name} {scores.primary_metric} {scores.primary_score:.2f}")
        logger.info("Step %d, dev: %s", step, ", ".join(descriptions))
        self._selector.record_results(self.state, self.dev_results)
        return columns

    def _is_checkpoint_due(self, step: int) -> bool:
        interval = self._config.checkpoint_every
        if not interval or step < self._config.steps:
            return _is_due(step, interval)
        unsaved_seconds = self._context.gather_objects(
            [self.state.training_seconds - self._checkpoint_seconds]
        )[0]
        return _is_due(step, interval) or unsaved_seconds > MIN_SECONDS_FOR_FINAL_CHECKPOINT

    def _write_interim_log(self) -> None:
        """Write the log for monitoring. A failure is ignored, since the checkpoint has its own copy."""
        if self._context.is_main_rank and self.state.log_rows:
            with suppress(UserError):
                self._run.write_log(self.state.log_rows, self.state.conflict_records)
        self._log_write_time = time.monotonic()


def _validate_selection(config: TrainConfig, dev_sets: Sequence[EvaluationSet]) -> None:
    if config.select == "last":
        return
    flag = "--early-stopping" if config.early_stopping else f"--select {config.select}"
    if not dev_sets:
        raise UserError(f"{flag} needs a dev split, and none of the tasks has one. Leave it out.")
    if config.eval_every >= config.steps:
        raise UserError(
            f"{flag} needs dev scores to choose from. Set --eval-every below the run's {config.steps} steps."
        )


def _is_due(step: int, interval: int) -> bool:
    return bool(interval and step % interval == 0)
