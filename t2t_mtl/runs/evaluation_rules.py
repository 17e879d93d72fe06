"""Whether a run can score what its settings ask for. `train`, `evaluate` and a sweep's plan check this."""

from collections.abc import Sequence

from t2t_mtl.config.registry import DEFAULT_FAMILY
from t2t_mtl.config.settings import MULTIPROMPT, PredictionSettings, RunSettings, TrainConfig
from t2t_mtl.data.task import Task
from t2t_mtl.errors import UserError
from t2t_mtl.pretrained.model_source import ModelSource


def validate_trained_family(source: ModelSource, settings: PredictionSettings) -> None:
    if settings.family != source.family:
        hint = "Train one first" if source.family == DEFAULT_FAMILY else f"Pass --family {source.family}"
        raise UserError(f"{settings.model} is a {source.family} model, not a {settings.family} one. {hint}.")


def validate_evaluation_settings(config: RunSettings, tasks: Sequence[Task]) -> None:
    if config.eval_templates == "all" and config.prompt_style != MULTIPROMPT:
        raise UserError("--eval-templates all needs several templates. Pass --prompt-style multiprompt.")
    # A table that is too small for a held-out split can still be trained on, and then used by `predict`.
    requires_scores = not isinstance(config, TrainConfig) or config.find_non_default_fields("eval_splits")
    has_split = any(split in task.splits for task in tasks for split in config.eval_splits)
    if requires_scores and not has_split:
        split_names = " or ".join(config.eval_splits)
        raise UserError(f"None of the tasks has a {split_names} split to score. Change --eval-splits.")
