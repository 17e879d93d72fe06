"""Complete the settings of a run from its finished dependencies, and describe it in its study record."""

import os
from dataclasses import replace
from pathlib import Path

from t2t_mtl.config.settings import Split
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.data.task import Task
from t2t_mtl.errors import UserError
from t2t_mtl.runs.resumption import validate_continued_run, validate_planned_run
from t2t_mtl.runs.study_record import StageRecord, StudyRecord
from t2t_mtl.studies.sweep.experiment import Candidate, Experiment, SweepRun
from t2t_mtl.studies.sweep.stages import build_forgetting_config, continue_from_run
from t2t_mtl.studies.sweep.tuning import build_tuning_record, select_trial


def resolve_run(sweep_run: SweepRun) -> None:
    """Give `sweep_run`, whose dependencies are complete, its selected settings and its parent's model.

    Raise `UserError` if its directory holds anything else, such as a run from before an edit of the study.
    """
    experiment = sweep_run.experiment
    assert experiment is not None
    config = sweep_run.config
    candidate = experiment.candidates[0]
    if sweep_run.role == "trial":
        candidate = experiment.candidates[experiment.trials.index(sweep_run)]
    elif sweep_run.role == "forgetting":
        config = build_forgetting_config(experiment.runs[sweep_run.seed].config, config.tasks, config.name)
    elif experiment.trials:
        sweep_run.selected_trial = select_trial(experiment.trials)
        if sweep_run.selected_trial is None:
            raise UserError(f"Every trial of {experiment.directory} diverged. Tune lower values of lr.")
        candidate = experiment.candidates[experiment.trials.index(sweep_run.selected_trial)]
        config = candidate.config
    config = config.model_copy(update={"seed": sweep_run.seed, "log_dir": sweep_run.run.path})
    sweep_run.config = continue_from_run(config, sweep_run.parent) if sweep_run.parent else config
    if sweep_run.selected_trial and sweep_run.run.is_started:
        _validate_selection(sweep_run, experiment)
    _validate_directory(sweep_run, candidate)
    sweep_run.is_resolved = True


def _validate_selection(sweep_run: SweepRun, experiment: Experiment) -> None:
    """Raise `UserError` if the started `sweep_run` has other values of the tuned settings."""
    names = set(experiment.tuned_settings[0])
    values = sweep_run.config.model_dump(include=names)
    if sweep_run.run.config.model_dump(include=names) != values:
        assignments = ", ".join(f"{name}={value}" for name, value in values.items())
        raise UserError(
            f"The trials select {assignments}, but {sweep_run.run.path} has other values. To train it again, "
            f"delete {sweep_run.run.path.parent} and any runs that continue it."
        )


def _validate_directory(sweep_run: SweepRun, candidate: Candidate) -> None:
    run = sweep_run.run
    config = sweep_run.config
    if not run.is_started:
        run.validate_reusable(config)
    elif sweep_run.parent:
        validate_continued_run(run, config, sweep_run.parent.run)
    else:
        tasks = candidate.tasks
        if sweep_run.role == "trial":
            tasks = [replace(task, splits=_select_trial_splits(task)) for task in tasks]
        validate_planned_run(run, config, tasks, candidate.source)


def _select_trial_splits(task: Task) -> dict[Split, SplitTable]:
    return {split: table for split, table in task.splits.items() if split in ("train", "dev")}


def build_study_record(sweep_run: SweepRun) -> StudyRecord:
    """Describe the resolved `sweep_run`."""
    experiment = sweep_run.experiment
    if experiment is None or sweep_run.role in ("trial", "forgetting"):
        return StudyRecord(role=sweep_run.role, has_diverged=sweep_run.status == "diverged")
    selected_trial = sweep_run.selected_trial
    return StudyRecord(
        role=sweep_run.role,
        variant_index=experiment.variant_index,
        method_id=experiment.method_id,
        baseline_ids=experiment.baseline_ids,
        tuning=build_tuning_record(experiment, selected_trial) if selected_trial else None,
        initial_model=experiment.candidates[0].config.model if experiment.parent else None,
        stages=[_build_stage_record(sweep_run, stage) for stage in experiment.earlier_stages],
    )


def _build_stage_record(sweep_run: SweepRun, stage: Experiment) -> StageRecord:
    def get_relative_path(other: SweepRun) -> str:
        return Path(os.path.relpath(other.run.path, sweep_run.run.path)).as_posix()

    forgetting_run = sweep_run.forgetting_runs.get(stage)
    return StageRecord(
        task_names=[task.name for task in stage.candidates[0].tasks if not task.is_evaluation_only],
        run=get_relative_path(stage.runs[sweep_run.seed]),
        forgetting_run=get_relative_path(forgetting_run) if forgetting_run else None,
    )
