"""The defaults and the restrictions that a checkpoint implies for the settings. It does not import torch."""

from collections.abc import Iterable

from t2t_mtl.config.registry import FAMILY_SPECS, Architecture, BackboneSpec, find_backbone_spec
from t2t_mtl.config.settings import DataSettings, PredictionSettings, RunSettings, TrainConfig
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.errors import UserError
from t2t_mtl.pretrained.model_source import NUMERIC_MODEL_TYPE, ModelSource

# These have T5's unscaled parametrization, for which the defaults of the settings' fields are chosen.
T5_MODEL_TYPES = ("t5", "mt5", "umt5", "longt5", "switch_transformers")
FULL_FINE_TUNING_DEFAULTS = {"lr": 5e-5}
# The adapters start untrained like the heads, and `lr` is already chosen for such weights.
LORA_DEFAULTS = {"lr": 1e-3, "head_lr_factor": 1.0}


def resolve_model_settings[Config: DataSettings](config: Config, source: ModelSource | None) -> Config:
    """Return `config` with the defaults that suit `source`. Raise `UserError` if they are incompatible."""
    if source is None or not config.family_spec.has_backbone:
        return config
    if source.model_type == NUMERIC_MODEL_TYPE:
        raise UserError(f"{config.model} is a numeric model, which reads no text. Pass --family numeric.")
    _validate_family(config, source)
    if isinstance(config, PredictionSettings):
        select_backbone_spec(config, source)
    if isinstance(config, RunSettings) and config.conflict_decoder:
        _require_separate_decoder(config, source, "--conflict-decoder")
    if not isinstance(config, TrainConfig):
        return config
    _validate_training(config, source)
    if config.lora_rank:
        return config.apply_model_defaults(LORA_DEFAULTS)
    if source.model_type in T5_MODEL_TYPES:
        return config
    return config.apply_model_defaults(FULL_FINE_TUNING_DEFAULTS)


def select_backbone_spec(settings: PredictionSettings, source: ModelSource) -> BackboneSpec:
    """Return the implementation that runs `source`. An adapter that is not trained further is merged."""
    uses_adapters = isinstance(settings, TrainConfig) and settings.lora_rank > 0
    return find_backbone_spec(settings.backbone, source.model_type, uses_adapters=uses_adapters)


def validate_task_kinds(tasks: Iterable[TaskDefinition], settings: DataSettings, source: ModelSource) -> None:
    """Raise `UserError` if one of `tasks` needs a decoder of its own, and `source` has none to copy."""
    if not settings.family_spec.has_linear_heads or source.architecture is Architecture.ENCODER_DECODER:
        return
    for task in tasks:
        if task.kind == "generation":
            raise UserError(
                f"{task.name} generates text, so its head is a copy of a separate decoder, but "
                f"{settings.model} is {source.architecture}. Remove the task, or use an encoder-decoder."
            )


def _validate_family(config: DataSettings, source: ModelSource) -> None:
    architecture = source.architecture
    if architecture in config.family_spec.architectures:
        return
    missing_part = "decoder" if architecture is Architecture.ENCODER_ONLY else "separate decoder"
    family_names = [name for name, spec in FAMILY_SPECS.items() if architecture in spec.architectures]
    raise UserError(
        f"{config.model} is {architecture}, so it has no {missing_part}, which the {config.family} family "
        f"needs. Pass --family {' or --family '.join(family_names)}."
    )


def _require_separate_decoder(config: DataSettings, source: ModelSource, flag: str) -> None:
    if source.architecture is not Architecture.ENCODER_DECODER:
        raise UserError(
            f"{config.model} is {source.architecture}, so it has no separate decoder. Remove {flag}."
        )


def _validate_training(config: TrainConfig, source: ModelSource) -> None:
    if config.reset_decoder:
        _require_separate_decoder(config, source, "--reset-decoder")
    if not config.lora_rank:
        return
    if config.reset_decoder:
        raise UserError(
            "LoRA would leave the random weights of a reset decoder frozen. Remove --reset-decoder."
        )
    if source.adapter_config is None:
        return
    adapter_rank = source.adapter_config.get("r")
    if config.lora_rank != adapter_rank or config.find_non_default_fields("lora_alpha", "lora_modules"):
        raise UserError(
            f"{config.model} is an adapter of rank {adapter_rank}. To continue training it, pass --lora-rank "
            f"{adapter_rank} without --lora-alpha and --lora-modules. To merge it and train all weights, "
            "remove --lora-rank."
        )
