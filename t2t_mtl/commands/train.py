"""The `train` command."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from t2t_mtl.commands.resume import prepare_run
from t2t_mtl.commands.run_writer import ReportedSets, RunWriter, TrainingDetails
from t2t_mtl.commands.runtime import Runtime, build_runtime
from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.config.task import TaskState
from t2t_mtl.data.audit import audit_tasks
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.features.base import compute_max_output_length
from t2t_mtl.data.task import Task, build_task_state
from t2t_mtl.data.train_loader import TrainLoader
from t2t_mtl.distributed.context import translate_runtime_errors
from t2t_mtl.errors import SignalInterrupt
from t2t_mtl.evaluation.results import TaskResult, collect_scores
from t2t_mtl.kernels.device import limit_to_one_thread, retain_heap_memory
from t2t_mtl.metrics.task_scores import ScoreTable, parse_scores, serialize_scores
from t2t_mtl.runs.directory import Run
from t2t_mtl.runs.trial_checkpoint import get_trial_checkpoint_path, move_trial_checkpoint
from t2t_mtl.training.balancing import validate_balancer
from t2t_mtl.training.trackers import validate_trackers
from t2t_mtl.training.trainer import Trainer

logger = logging.getLogger(__name__)


def train(config: TrainConfig) -> Run:
    """Train one model on all the tasks, score it, and return the run directory.

    Called again for the same directory, it resumes from the last checkpoint or returns the finished run.
    """
    return train_study_run(config)


@translate_runtime_errors()
@retain_heap_memory()
def train_study_run(config: TrainConfig, *, is_trial: bool = False, selected_trial: Run | None = None) -> Run:
    """Like `train`, for a sweep that tunes settings.

    With `is_trial`, `eval_tasks` are not scored, and the last checkpoint is kept. A run with the settings of
    `selected_trial` continues from that checkpoint, so that it only scores the model.
    """
    validate_trackers(config)
    validate_balancer(config)
    # At the optimum of a linear model, Adam temporarily amplifies any difference in rounding.
    with limit_to_one_thread() if config.is_linear else nullcontext():
        writer = RunWriter(prepare_run(config, ["train", "dev", *config.eval_splits]))
        if not writer.is_finished():
            _run_training(writer, build_runtime(writer.prepared), selected_trial, is_trial=is_trial)
    return writer.run


def _run_training(
    writer: RunWriter[TrainConfig],
    runtime: Runtime[TrainConfig],
    selected_trial: Run | None,
    *,
    is_trial: bool,
) -> None:
    config = runtime.config
    context = runtime.context
    reported_sets = writer.build_reported_sets(_drop_eval_tasks(runtime) if is_trial else runtime)
    dev_sets = _select_dev_sets(runtime, reported_sets)
    trainer = Trainer(runtime.engine, runtime.tasks, runtime.featurizer, config, writer.run, dev_sets)
    audit_records = audit_tasks(runtime.tasks, config, runtime.featurizer)
    # Each step reseeds torch's global generator for dropout, and the caller may be using that generator.
    with writer.lock_directory(), context.profile.fork_rng(), trainer.trackers:
        context.run_on_main_rank(lambda: writer.run.write_audit(audit_records))
        for record in audit_records:
            for note in record["notes"]:
                logger.info("%s: %s.", record["task"], note)
        for task_name in trainer.loader.smoothed_task_names:
            epoch_count = trainer.loader.summary[task_name]["epochs"]
            logger.info(
                "%s: a small task, trained for %.0f epochs with smoothed labels.", task_name, epoch_count
            )
        _log_start(runtime, writer.run)
        own_trial = writer.run if is_trial else selected_trial
        _restore_state(writer.run, runtime, trainer, reported_sets, own_trial)
        with context.defer_stop_signals():
            try:
                trainer.run_steps()
                if is_trial:
                    trainer.save_checkpoint()
                    writer.run.checkpoint_path.replace(get_trial_checkpoint_path(writer.run))
                _write_results(writer, runtime, trainer, reported_sets)
            except SignalInterrupt:
                trainer.save_checkpoint()
                logger.info("Saved a checkpoint after step %d.", trainer.state.step)
                raise


def _restore_state(
    run: Run, runtime: Runtime[TrainConfig], trainer: Trainer, reported_sets: ReportedSets, trial: Run | None
) -> None:
    """Load the checkpoint of `run`, or else that of `trial`, if there is one."""
    if trial is not None and not run.checkpoint_path.exists():
        move_trial_checkpoint(trial, run)
    has_checkpoint = run.checkpoint_path.exists()
    untrained_scores = None
    # The checkpoint of a trial lacks these scores.
    if runtime.config.eval_untrained and (trial is not None or not has_checkpoint):
        results = runtime.evaluate_sets(reported_sets.default_template)
        untrained_scores = serialize_scores(collect_scores(results))
    if has_checkpoint:
        trainer.load_checkpoint()
        logger.info("Resuming after step %d.", trainer.state.step)
    trainer.state.untrained_scores = trainer.state.untrained_scores or untrained_scores


def _drop_eval_tasks(runtime: Runtime[TrainConfig]) -> Runtime[TrainConfig]:
    return replace(runtime, tasks=[task for task in runtime.tasks if not task.is_evaluation_only])


def _select_dev_sets(runtime: Runtime[TrainConfig], reported_sets: ReportedSets) -> list[EvaluationSet]:
    """Return the sets that are scored during training, and that can select a checkpoint."""
    if not runtime.config.eval_every:
        return []
    dev_sets = [
        reported
        for reported in reported_sets.default_template
        if reported.split == "dev" and not reported.task.is_evaluation_only
    ]
    return dev_sets or _drop_eval_tasks(runtime).build_evaluation_sets(["dev"], runtime.config.eval_limit)


def _log_start(runtime: Runtime[TrainConfig], run: Run) -> None:
    context = runtime.context
    precision = context.precision if runtime.config.family_spec.has_backbone else "fp64"
    processes = f" in {context.world_size} processes" if context.world_size > 1 else ""
    logger.info(
        "Training on %s in %s%s with the %s engine, into %s",
        context.device.type,
        precision,
        processes,
        runtime.engine.name,
        run.path,
    )


def _write_results(
    writer: RunWriter[TrainConfig],
    runtime: Runtime[TrainConfig],
    trainer: Trainer,
    reported_sets: ReportedSets,
) -> None:
    state = trainer.state
    evaluation_sets = reported_sets.default_template
    for step in sorted(set(state.task_best_steps.values()) - {trainer.reported_step}):
        trainer.restore_step(step)
        writer.save_model(runtime, step)
    trainer.restore_step(trainer.reported_step)
    writer.save_model(runtime)
    details = TrainingDetails(
        step=trainer.reported_step,
        task_summaries=trainer.loader.summary,
        added_characters=runtime.featurizer.added_characters,
        task_states={
            task.name: _build_task_state(task, runtime.config, trainer.loader, evaluation_sets)
            for task in runtime.tasks
        },
        task_steps={
            task.name: trainer.get_task_step(task) for task in runtime.tasks if state.task_best_steps
        },
        single_task_scores=_score_single_task_baselines(runtime, trainer.loader, evaluation_sets),
        untrained_scores=parse_scores(state.untrained_scores or {}),
    )
    durations = {"training": state.training_seconds, "conflict": state.conflict_seconds}
    last_step_results = [
        result
        for result in trainer.dev_results
        if trainer.get_task_step(result.evaluation_set.task) == state.step
    ]
    writer.write_results(
        runtime,
        reported_sets,
        durations=durations,
        training=details,
        cached_results=last_step_results,
        evaluate_sets=partial(_evaluate_selected_steps, runtime, trainer),
    )


def _evaluate_selected_steps(
    runtime: Runtime[TrainConfig], trainer: Trainer, evaluation_sets: Sequence[EvaluationSet]
) -> list[TaskResult]:
    """Evaluate each of `evaluation_sets` with the weights that are reported for its task."""
    steps = {reported: trainer.get_task_step(reported.task) for reported in evaluation_sets}
    results = {}
    for step in sorted(set(steps.values())):
        trainer.restore_step(step)
        for result in runtime.evaluate_sets(
            [reported for reported in evaluation_sets if steps[reported] == step]
        ):
            results[result.evaluation_set] = result
    return [results[reported] for reported in evaluation_sets]


def _score_single_task_baselines(
    runtime: Runtime[TrainConfig], loader: TrainLoader, evaluation_sets: list[EvaluationSet]
) -> ScoreTable:
    if len(loader.task_names) < 2 or not runtime.context.is_main_rank:
        return {}
    predictions = runtime.model.predict_single_task_baselines(runtime.tasks, evaluation_sets)
    return collect_scores(
        [
            TaskResult(reported, predictions[reported])
            for reported in evaluation_sets
            if reported in predictions
        ]
    )


def _build_task_state(
    task: Task, config: TrainConfig, loader: TrainLoader, evaluation_sets: list[EvaluationSet]
) -> TaskState:
    """Return what `predict` needs beside the task's definition."""
    if not task.definition.has_text_target:
        return build_task_state(task, config)
    max_lengths = [reported.max_output_length for reported in evaluation_sets if reported.task is task]
    if task.trained_as in loader.task_names:
        max_lengths.append(compute_max_output_length(loader.get_longest_target_length(task.trained_as)))
    return build_task_state(task, config, max(max_lengths, default=None))
