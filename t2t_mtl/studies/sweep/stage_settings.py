"""Turn the unvalidated settings of one stage of a study into a config for each combination of `tune`."""

import math
from collections.abc import Mapping
from itertools import product
from pathlib import Path

from t2t_mtl.config.base import SettingRole, validate_config
from t2t_mtl.config.settings import ConflictSettings, EvaluateConfig, RunSettings, TrainConfig
from t2t_mtl.config.studies import MAX_RUN_COUNT, Study
from t2t_mtl.data.registry import make_task_name_portable
from t2t_mtl.errors import UserError
from t2t_mtl.pretrained.model_source import make_model_name_portable
from t2t_mtl.runs.schema import JsonObject

_PATH_SETTINGS = ("data_dir", "templates_dir")
_TASK_LIST_SETTINGS = ("tasks", "eval_tasks", "exclude_overlap_with")
# Setting a key removes its value, an inherited setting that would contradict it.
_CONTRADICTED_SETTINGS = {"steps": "epochs", "epochs": "steps", "model": "model_revision"}
# The settings of train that a study file must not set, each with a hint.
RESERVED_SETTINGS = {
    "log_dir": "Pass --log-dir.",
    "name": "Name it under variants.",
    "seed": "List them under seeds.",
    "shared_module": "Call train for each run.",
}
# An untrained model ignores these.
TRAINING_SETTINGS = {
    *TrainConfig.model_fields.keys() - EvaluateConfig.model_fields.keys(),
    *ConflictSettings.model_fields,
}
# These change what the dev scores measure, so that trials could not be compared.
_SCORED_DATA_SETTINGS = {*_TASK_LIST_SETTINGS, "groups", "stages", "eval_limit", "keep_overlap"}


def merge_settings(inherited: JsonObject, settings: Mapping[str, object]) -> JsonObject:
    """Return `inherited` updated with `settings`. A setting that these fix is no longer tuned."""
    contradicted_names = {_CONTRADICTED_SETTINGS[name] for name in settings if name in _CONTRADICTED_SETTINGS}
    merged = {name: value for name, value in inherited.items() if name not in contradicted_names}
    if isinstance(tune := merged.get("tune"), dict):
        fixed_names = settings.keys() | contradicted_names
        merged["tune"] = {
            name: values for name, values in tune.items() if str(name).replace("-", "_") not in fixed_names
        }
    return merged | dict(settings)


def is_untrained(settings: JsonObject) -> bool:
    return str(settings.get("steps")) == "0"


def build_candidates(
    settings: JsonObject, *, name: str, base_directory: Path, error_context: str
) -> list[RunSettings]:
    """Return a config for each combination of the values of `tune`, or the only one without that key.

    Paths in `settings` are relative to `base_directory`. With `steps: 0`, the config is one of `evaluate`.
    """
    fixed_settings = dict(settings)
    tune = validate_config(Study, {"tune": fixed_settings.pop("tune", None)}, error_context).tune
    for setting_name, hint in RESERVED_SETTINGS.items():
        if fixed_settings.get(setting_name) is not None or setting_name in tune:
            raise UserError(f"{error_context}: a study cannot set {setting_name}. {hint}")
    _validate_tuned_settings(tune, error_context)
    fixed_settings["name"] = name
    if is_untrained(fixed_settings):
        fixed_settings = {key: value for key, value in fixed_settings.items() if key not in TRAINING_SETTINGS}
        return [_build_config(EvaluateConfig, fixed_settings, base_directory, error_context)]
    tuned_settings = [dict(zip(tune, values, strict=True)) for values in product(*tune.values())]
    return [
        _build_config(TrainConfig, merge_settings(fixed_settings, values), base_directory, error_context)
        for values in tuned_settings
    ]


def _validate_tuned_settings(tune: Mapping[str, list[object]], error_context: str) -> None:
    if math.prod(map(len, tune.values())) > MAX_RUN_COUNT:
        raise UserError(f"{error_context}: tune has more than {MAX_RUN_COUNT:,} combinations. List fewer.")
    ineffective_names = TrainConfig.find_settings(SettingRole.EXECUTION, SettingRole.MEASUREMENT)
    for name in tune:
        if name in _SCORED_DATA_SETTINGS | ineffective_names:
            raise UserError(
                f"{error_context}: {name} cannot be tuned, because it is no hyperparameter. Set it under "
                "base, grid or variants."
            )


def _build_config(
    config_class: type[RunSettings], settings: JsonObject, base_directory: Path, error_context: str
) -> RunSettings:
    """Validate `settings`, with every path in them made absolute."""
    settings = dict(settings)
    for name in _PATH_SETTINGS:
        if settings.get(name):
            settings[name] = base_directory / Path(str(settings[name])).expanduser()
    for name in _TASK_LIST_SETTINGS:
        if isinstance(settings.get(name), str | Path):
            settings[name] = [settings[name]]
    config = validate_config(config_class, settings, error_context)
    portable_names: JsonObject = {
        name: [make_task_name_portable(task_name, base_directory) for task_name in task_names]
        for name in _TASK_LIST_SETTINGS
        if (task_names := getattr(config, name, None))
    }
    portable_names["model"] = make_model_name_portable(config.model, base_directory)
    return config.model_copy(update=portable_names)
