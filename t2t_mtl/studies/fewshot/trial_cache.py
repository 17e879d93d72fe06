"""The on-disk cache of finished trials, from which an interrupted study resumes."""

import json
from contextlib import suppress
from pathlib import Path

from t2t_mtl.atomic_write import write_text
from t2t_mtl.config.base import SettingRole
from t2t_mtl.config.transfer import FewshotConfig
from t2t_mtl.fingerprint import compute_sha256
from t2t_mtl.studies.fewshot.trial import Trial, TrialRecord

RESULTS_VERSION = "0.4.0"
"""The last release that changed the records of any trial. Updating it invalidates all cached trials."""
_KEY_LENGTH = 24


def load_or_run_trial(trial: Trial, config: FewshotConfig, cache_directory: Path) -> list[TrialRecord]:
    """Return the records of `trial`, computing and caching them if their file is missing or corrupt."""
    path = cache_directory / f"{compute_trial_key(trial, config)}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    records = trial.compute_records()
    write_text(path, json.dumps(records))
    return records


def compute_trial_key(trial: Trial, config: FewshotConfig) -> str:
    """Return a hash of every input of the trial's records: its method, group, data and settings."""
    excluded_settings = config.find_settings(SettingRole.EXECUTION, SettingRole.TRIAL_SELECTION)
    # Defaults are excluded, so that a new setting invalidates no trial.
    settings = config.model_dump(mode="json", exclude=excluded_settings, exclude_defaults=True)
    key = json.dumps([RESULTS_VERSION, trial.method, trial.group, trial.data_fingerprint, settings])
    return compute_sha256(key, length=_KEY_LENGTH)
