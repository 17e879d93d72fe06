"""Choose among the values of `tune` by the dev scores of trials."""

import math

from t2t_mtl.atomic_write import remove_path
from t2t_mtl.config.settings import RunSettings
from t2t_mtl.errors import UserError
from t2t_mtl.metrics.primary_metric import PrimaryMetric, combine_scores
from t2t_mtl.runs.study_record import TrialRecord, TuningRecord
from t2t_mtl.runs.trial_checkpoint import get_trial_checkpoint_path
from t2t_mtl.studies.sweep.experiment import Candidate, Experiment, SweepRun


def validate_tunable(candidate: Candidate) -> None:
    tasks = [task for task in candidate.tasks if not task.is_evaluation_only]
    if not any("dev" in task.splits for task in tasks):
        raise UserError(
            f"tune chooses on dev, but there is no dev split in {', '.join(task.name for task in tasks)}. "
            "Name a dev file in the task file, or remove tune."
        )


def build_trial_config(config: RunSettings) -> RunSettings:
    """Return the settings that train like `config`, and score only dev."""
    return config.model_copy(update={"eval_splits": ["dev"], "eval_untrained": False})


def select_trial(trials: list[SweepRun]) -> SweepRun | None:
    """Return the finished trial that is best on dev, or None if there is none. The first wins a tie."""
    return max((trial for trial in trials if trial.status == "done"), key=_compute_dev_score, default=None)


def remove_rejected_checkpoints(trials: list[SweepRun]) -> None:
    """Delete the checkpoints of the finished `trials` that can no longer be selected."""
    selected_trial = select_trial(trials)
    for trial in trials:
        if trial is not selected_trial and trial.status == "done":
            remove_path(get_trial_checkpoint_path(trial.run))


def build_tuning_record(experiment: Experiment, selected_trial: SweepRun) -> TuningRecord:
    trial_records = [
        TrialRecord(settings=settings, dev_scores=_read_dev_scores(trial) if trial.status == "done" else {})
        for trial, settings in zip(experiment.trials, experiment.tuned_settings, strict=True)
    ]
    selected_record = trial_records[experiment.trials.index(selected_trial)]
    return TuningRecord(selected=selected_record.settings, trials=trial_records, seed=selected_trial.seed)


def _read_dev_scores(trial: SweepRun) -> dict[str, float | None]:
    """Return the primary score by task, as the mean over templates if several were evaluated."""
    evaluation = trial.run.read_evaluation()
    return {name: evaluation.compute_mean_score("dev", name) for name in evaluation.scores.get("dev", {})}


def _compute_dev_score(trial: SweepRun) -> float:
    """Combine the tasks' dev scores, so that higher is better. An undefined score is worst."""
    scores = _read_dev_scores(trial)
    definitions = trial.run.read_provenance().task_definitions
    metrics = []
    values = []
    for task_name, task_scores in trial.run.read_evaluation().scores.get("dev", {}).items():
        metric = PrimaryMetric.from_stored_task(task_scores.primary_metric, definitions[task_name])
        if metric.higher_is_better is None:
            continue
        if (score := scores[task_name]) is None:
            return -math.inf
        metrics.append(metric)
        values.append(score)
    if not metrics:
        raise UserError(
            f"tune needs a dev score whose direction is known, and {trial.run.path} has none. Set "
            "higher_is_better for the first metric in the task file, or remove tune."
        )
    return combine_scores(metrics, values)
