"""Checks of task and model names that run before a command imports torch, which takes several seconds."""

from t2t_mtl.config.base import StrictModel
from t2t_mtl.config.settings import PredictConfig, PredictionSettings, RunSettings, TrainConfig
from t2t_mtl.config.transfer import NetworkSettings
from t2t_mtl.pretrained.model_settings import resolve_model_settings, validate_task_kinds
from t2t_mtl.pretrained.model_source import ModelSource, resolve_model_source


def validate_task_and_model_names(config: StrictModel) -> None:
    """Raise `UserError` if the model or a task that `config` names does not exist, or if they do not fit.

    Only commands that import torch before they read their inputs need this. `tasks` and `sweep` do not.
    """
    if not isinstance(config, PredictionSettings | NetworkSettings):
        return
    # The model comes first: a run directory supplies tasks, so a mistyped one makes valid tasks look wrong.
    source = _resolve_explicit_model(config)

    from t2t_mtl.data.registry import resolve_tasks

    tasks = resolve_tasks(_get_task_names(config))
    if source is not None and isinstance(config, RunSettings):
        resolve_model_settings(config, source)
        validate_task_kinds(tasks, config, source)


def _resolve_explicit_model(config: PredictionSettings | NetworkSettings) -> ModelSource | None:
    """Return None for a default or unused model, and for a run, whose settings have yet to be read."""
    from t2t_mtl.runs.directory import find_run

    if not config.model or "model" not in config.model_fields_set or find_run(config.model):
        return None
    if isinstance(config, TrainConfig) and not config.family_spec.has_backbone:
        return None
    return resolve_model_source(config.model, getattr(config, "model_revision", None))


def _get_task_names(config: PredictionSettings | NetworkSettings) -> list[str]:
    """Return the task names in `config` that must be built-in tasks, suites or task files."""
    from t2t_mtl.data.registry import is_task_file
    from t2t_mtl.runs.directory import find_run

    if not isinstance(config, PredictConfig):
        return [*config.tasks, *getattr(config, "eval_tasks", [])]
    task_names = [config.task] if config.task else config.tasks
    if find_run(config.model):
        # A run directory also defines the tasks that it was trained on, under any name.
        return [name for name in task_names if is_task_file(name)]
    return task_names
