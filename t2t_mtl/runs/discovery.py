"""Find run directories, and load the results that a comparison needs from each."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from t2t_mtl.config.settings import RunSettings, TrainConfig
from t2t_mtl.errors import UserError
from t2t_mtl.metrics.primary_metric import PrimaryMetric
from t2t_mtl.progress import track_progress
from t2t_mtl.runs.directory import (
    EVALUATION_FILE,
    LOCK_FILE,
    PREDICTIONS_FILE,
    PROVENANCE_FILE,
    STEP_MODELS_DIRECTORY_NAME,
    TRAIN_LOG_FILE,
    Run,
)
from t2t_mtl.runs.lineage import is_selected_on_dev, iterate_ancestor_runs
from t2t_mtl.runs.primary_scores import PrimaryScore, find_inconsistent_tasks, load_primary_scores
from t2t_mtl.runs.schema import EvaluationRecord, Provenance
from t2t_mtl.runs.study_record import StudyRecord, read_study_record

# A directory that contains any of these files is a run directory, though possibly a damaged one.
_MARKER_FILES = {PROVENANCE_FILE, EVALUATION_FILE, PREDICTIONS_FILE, TRAIN_LOG_FILE, LOCK_FILE}
_MAX_WARNINGS_IN_ERROR = 5


@dataclass(frozen=True, eq=False, kw_only=True)
class RunResult:
    """The records of a finished run, with its primary scores on `split` by task."""

    run: Run
    split: str
    config: RunSettings
    evaluation: EvaluationRecord
    provenance: Provenance
    study: StudyRecord
    ancestors: list[tuple[RunSettings, Provenance]]
    """The finished runs that produced the initial weights, the latest first."""
    primary_scores: dict[str, PrimaryScore]
    metric_name: str | None = None
    """The metric of `primary_scores` in the tasks that have it. None for each task's first."""
    is_held_out: bool = False
    """Whether `primary_scores` are those of the run's `eval_tasks`."""

    @property
    def seed(self) -> int:
        """The seed of training or, for a run of `evaluate`, of its in-context examples or of its model."""
        config = self.config
        if isinstance(config, TrainConfig):
            return config.seed
        if config.shots:
            return getattr(config, "seed", 0) if config.shot_seed is None else config.shot_seed
        return getattr(self.ancestors[0][0], "seed", 0) if self.ancestors else 0

    @cached_property
    def is_biased(self) -> bool:
        """Whether the scores on `split` selected the model that they measure."""
        if self.split != "dev" or self.is_held_out:
            return False
        return self.study.tuning is not None or is_selected_on_dev(self.config)

    def get_primary_metric(self, task_name: str) -> PrimaryMetric:
        definition = self.provenance.task_definitions[task_name]
        return PrimaryMetric.from_stored_task(self.primary_scores[task_name].metric, definition)

    def select_metric(self, metric_name: str | None) -> "RunResult":
        """Return a result in which each task that has `metric_name` is compared by it."""
        if metric_name is None:
            return self
        scores = self.primary_scores | load_primary_scores(self.run, self.evaluation, self.split, metric_name)
        selected_scores = {task_name: scores[task_name] for task_name in self.primary_scores}
        return replace(self, primary_scores=selected_scores, metric_name=metric_name)

    def separate_held_out_tasks(self) -> list["RunResult"]:
        """Return a result for the run's own tasks and one for its `eval_tasks`, omitting an empty one."""
        results = []
        for is_held_out in (False, True):
            scores = {
                task_name: score
                for task_name, score in self.primary_scores.items()
                if (task_name in self.evaluation.eval_task_names) == is_held_out
            }
            if scores:
                results.append(replace(self, primary_scores=scores, is_held_out=is_held_out))
        return results


def find_runs(directories: Sequence[Path]) -> list[Run]:
    """Return the runs in `directories` and their subdirectories, without duplicates."""
    visited_paths: set[Path] = set()
    return [run for directory in directories for run in _iterate_runs(directory, visited_paths)]


def _iterate_runs(root_directory: Path, visited_paths: set[Path]) -> Iterator[Run]:
    """Yield the runs under `root_directory`, following symbolic links and skipping hidden directories."""
    if not root_directory.is_dir():
        raise UserError(
            f"There is no directory {root_directory}. Pass run directories, or directories that contain some."
        )
    for directory, subdirectory_names, file_names in os.walk(root_directory, followlinks=True):
        resolved_path = Path(directory).resolve()
        if resolved_path in visited_paths:
            subdirectory_names.clear()
            continue
        visited_paths.add(resolved_path)
        subdirectory_names[:] = sorted(name for name in subdirectory_names if not name.startswith("."))
        if _MARKER_FILES.intersection(file_names):
            yield Run(Path(directory))


def load_results(
    directories: Sequence[Path], split: str, metric_name: str | None = None
) -> tuple[list[RunResult], list[str]]:
    """Return the runs that have scores on `split`, and a warning for each skipped or inconsistent run.

    The tuning trials and earlier stages of a study are omitted, unless `directories` names them.
    """
    runs = find_runs(directories)
    results = []
    warnings = []
    with track_progress("Reading runs", len(runs)) as progress_bar:
        for run in runs:
            progress_bar.advance()
            try:
                if read_study_record(run).role != "entry" and run.path not in directories:
                    continue
                result = load_result(run, split).select_metric(metric_name)
            except UserError as error:
                warnings.append(f"Skipped: {error}")
                continue
            results += result.separate_held_out_tasks()
            if task_names := find_inconsistent_tasks(result.primary_scores):
                warnings.append(
                    f"The scores of {run.path} do not match its predictions for {', '.join(task_names)}."
                )
    if not results:
        message = f"There is no finished run with {split} scores in {', '.join(map(str, directories))}."
        raise UserError(" ".join([message, *warnings[:_MAX_WARNINGS_IN_ERROR]]))
    if metric_name is not None:
        _validate_metric_name(metric_name, results)
    return results, warnings


def _validate_metric_name(metric_name: str, results: list[RunResult]) -> None:
    metric_names = {
        name
        for result in results
        for scores in result.evaluation.scores[result.split].values()
        for name in scores.values
    }
    if metric_name not in metric_names:
        raise UserError(
            f"No task of these runs has the metric {metric_name}. Pass --metric with one of "
            f"{', '.join(sorted(metric_names))}."
        )


def load_result(run: Run, split: str) -> RunResult:
    """Return the first metric of each task. Raise `UserError` unless `run` has valid scores on `split`."""
    if not (run.path / EVALUATION_FILE).exists():
        raise UserError(f"{run.path} is not finished.")
    evaluation = run.read_evaluation()
    provenance = run.read_provenance()
    scores_by_task = evaluation.scores.get(split)
    if not scores_by_task:
        raise UserError(f"{run.path} has no {split} scores.")
    task_tables = (evaluation.data_hashes, provenance.task_definitions, provenance.prompt_hashes)
    for task_name in [*scores_by_task, *evaluation.training_summaries]:
        if any(task_name not in table for table in task_tables):
            raise UserError(f"{run.path} is damaged: its record of {task_name} is incomplete.")
    config = run.config
    study = read_study_record(run)
    return RunResult(
        run=run,
        split=split,
        config=config,
        evaluation=evaluation,
        provenance=provenance,
        study=study,
        ancestors=_read_ancestors(run, config, study),
        primary_scores=load_primary_scores(run, evaluation, split),
    )


def _read_ancestors(
    run: Run, config: RunSettings, study: StudyRecord
) -> list[tuple[RunSettings, Provenance]]:
    """Return no ancestors unless their settings determine the initial weights of `run`."""
    if Path(config.model).parent.name == STEP_MODELS_DIRECTORY_NAME:
        return []
    # The paths of stages are relative, so they survive moving the study.
    stage_runs = [Run(run.path / stage.run) for stage in reversed(study.stages)]
    ancestor_runs = stage_runs or list(iterate_ancestor_runs(config))
    if not all(ancestor.is_finished for ancestor in ancestor_runs):
        return []
    return [(ancestor.config, ancestor.read_provenance()) for ancestor in ancestor_runs]
