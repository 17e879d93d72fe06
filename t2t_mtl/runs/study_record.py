"""`study.json`: the role of a run in the study that planned it."""

import json
from typing import Literal

from t2t_mtl.atomic_write import write_text
from t2t_mtl.config.base import validate_config
from t2t_mtl.errors import UserError
from t2t_mtl.runs.directory import FORMAT_VERSION, STUDY_FILE, Run
from t2t_mtl.runs.schema import JsonObject, StoredRecord

type RunRole = Literal["entry", "trial", "stage", "forgetting"]


class TrialRecord(StoredRecord):
    """One combination of the values of `tune`."""

    settings: JsonObject
    dev_scores: dict[str, float | None]
    """The primary score by task. Empty if training diverged."""


class TuningRecord(StoredRecord):
    selected: JsonObject
    """The `settings` of the trial that is best on dev."""
    trials: list[TrialRecord]
    seed: int
    """The seed of all trials."""


class StageRecord(StoredRecord):
    """An earlier stage of a run. Both paths are relative to the run's directory."""

    task_names: list[str]
    run: str
    """The run that trained the stage and scored it."""
    forgetting_run: str | None = None
    """The run that scores the last stage's model on those of `task_names` that no later stage trains on."""


class StudyRecord(StoredRecord):
    role: RunRole = "entry"
    """Only an `entry` belongs on a leaderboard."""
    variant_index: int | None = None
    """The position of the run's method in the study file. None for a baseline."""
    method_id: str | None = None
    """A hash of the candidate settings, the data and the earlier stages, which is equal for all seeds."""
    baseline_ids: dict[str, str] = {}
    """By trained task, the `method_id` of its baseline."""
    tuning: TuningRecord | None = None
    initial_model: str | None = None
    """With `stages`: the model that the first stage started from."""
    stages: list[StageRecord] = []
    has_diverged: bool = False
    """Set for a trial whose loss diverged, which is rejected and not repeated."""


def read_study_record(run: Run) -> StudyRecord:
    """Return the record of `run`. A run that no sweep planned has the default record."""
    path = run.path / STUDY_FILE
    if not path.is_file():
        return StudyRecord()
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged. Delete it, and repeat the sweep to write it again.") from error
    return validate_config(StudyRecord, content, f"{path} is damaged")


def write_study_record(run: Run, record: StudyRecord) -> None:
    content = {"format": FORMAT_VERSION, **record.model_dump(mode="json", exclude_defaults=True)}
    write_text(run.path / STUDY_FILE, json.dumps(content, indent=1, allow_nan=False) + "\n")
