"""The last checkpoint of a trial, from which the selected settings are scored without training them again."""

from pathlib import Path

from t2t_mtl.runs.directory import Run
from t2t_mtl.runs.identity import find_setting_differences

TRIAL_CHECKPOINT_FILE = "trial_checkpoint.safetensors"
# The settings in which a trial differs from the run that it becomes. They do not affect training.
_REPORTING_SETTINGS = {"eval_splits", "eval_untrained"}


def get_trial_checkpoint_path(trial: Run) -> Path:
    return trial.path / TRIAL_CHECKPOINT_FILE


def move_trial_checkpoint(trial: Run, run: Run) -> None:
    """Make the checkpoint of `trial` that of the started `run`, if `run` would train to the same state."""
    path = get_trial_checkpoint_path(trial)
    if path.exists() and _has_same_training(trial, run):
        path.replace(run.checkpoint_path)


def _has_same_training(trial: Run, run: Run) -> bool:
    if find_setting_differences(trial.config, run.config).keys() - _REPORTING_SETTINGS:
        return False
    # The trial has no test hashes, so only its own are compared.
    provenance = run.read_provenance()
    trial_provenance = trial.read_provenance()
    data_hashes = {
        task_name: {split: value for split, value in hashes.items() if split in ("train", "dev")}
        for task_name, hashes in provenance.data_hashes.items()
    }
    return trial_provenance.to_dict() == provenance.model_copy(update={"data_hashes": data_hashes}).to_dict()
