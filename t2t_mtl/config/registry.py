"""The tables of model families, backbones and execution engines.

Entries refer to classes by import path, so settings are validated against them before torch is imported.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from importlib import import_module
from typing import Any

from t2t_mtl.errors import UserError

AUTO = "auto"
DEFAULT_FAMILY = "text-to-text"


def import_object(path: str) -> Any:
    """Import the object at `path`, which has the form `module:attribute` and is relative to the package."""
    module_name, attribute_name = path.split(":")
    return getattr(import_module(f"t2t_mtl.{module_name}"), attribute_name)


class Architecture(StrEnum):
    ENCODER_DECODER = "encoder-decoder"
    DECODER_ONLY = "decoder-only"
    ENCODER_ONLY = "encoder-only"


@dataclass(frozen=True, kw_only=True)
class FamilySpec:
    """A value of `--family`: what the tasks share, and the classes that implement it."""

    name: str
    model_class_path: str
    featurizer_class_path: str
    sampler_class_path: str
    has_backbone: bool
    """Whether it reads text with a pretrained network. Otherwise it reads table columns as numbers."""
    has_shared_decoder: bool
    """Whether one decoder generates the outputs of all tasks."""
    has_verbalizers: bool
    """Whether it generates classes and numbers as text."""
    has_linear_heads: bool
    """Whether linear heads on the backbone predict classes, numbers and spans."""
    architectures: tuple[Architecture, ...]
    """The architectures of the backbones that it can be built on."""
    default_settings: Mapping[str, object] = field(default_factory=dict)
    """Replacements for the defaults of the settings' fields."""
    unsupported_settings: Mapping[str, str] = field(default_factory=dict)
    """Settings that must stay at their defaults, each with a reason that continues "the family ..."."""


@dataclass(frozen=True, kw_only=True)
class BackboneSpec:
    """A value of `--backbone`: an implementation of the pretrained network."""

    name: str
    class_paths: Mapping[Architecture, str]
    model_types: tuple[str, ...] | None
    """The values of `model_type` in `config.json` that it can load, or None for all that transformers has."""
    supports_static_engine: bool
    supports_adapters: bool
    """Whether every weight is applied by its module's `forward`, which is what peft replaces."""

    @property
    def class_path(self) -> str:
        return self.class_paths[Architecture.ENCODER_DECODER]


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """A value of `--engine`: how micro-batches are shaped and launched."""

    name: str
    class_path: str


FAMILY_SPECS = {
    spec.name: spec
    for spec in (
        FamilySpec(
            name=DEFAULT_FAMILY,
            model_class_path="models.families.text_to_text:TextToTextModel",
            featurizer_class_path="data.features.text:TextFeaturizer",
            sampler_class_path="data.sampling:MixtureSampler",
            has_backbone=True,
            has_shared_decoder=True,
            has_verbalizers=True,
            has_linear_heads=False,
            architectures=(Architecture.ENCODER_DECODER, Architecture.DECODER_ONLY),
        ),
        FamilySpec(
            name="decoders",
            model_class_path="models.families.task_heads:TaskDecodersModel",
            featurizer_class_path="data.features.text:TextFeaturizer",
            sampler_class_path="data.sampling:MixtureSampler",
            has_backbone=True,
            has_shared_decoder=False,
            has_verbalizers=True,
            has_linear_heads=False,
            architectures=(Architecture.ENCODER_DECODER,),
        ),
        FamilySpec(
            name="heads",
            model_class_path="models.families.task_heads:TaskHeadsModel",
            featurizer_class_path="data.features.text:TextFeaturizer",
            sampler_class_path="data.sampling:MixtureSampler",
            has_backbone=True,
            has_shared_decoder=False,
            has_verbalizers=False,
            has_linear_heads=True,
            architectures=tuple(Architecture),
            default_settings={"prompt_style": "canonical"},
        ),
        FamilySpec(
            name="numeric",
            model_class_path="models.families.numeric.model:NumericModel",
            featurizer_class_path="data.features.numeric:NumericFeaturizer",
            sampler_class_path="data.sampling:FullTableSampler",
            has_backbone=False,
            has_shared_decoder=False,
            has_verbalizers=False,
            has_linear_heads=False,
            architectures=(),
            # These models are small, and must converge instead of staying near pretrained weights.
            default_settings={"steps": 500, "batch_size": 8192, "lr": 0.1, "grad_clip": 0, "eval_every": 0},
            unsupported_settings={
                "prompt_style": "reads no text, so it has no prompt or label style",
                "label_style": "reads no text, so it has no prompt or label style",
                "mixing": "takes a batch from every table in every step",
            },
        ),
    )
}

# `--backbone auto` selects the first entry that supports the checkpoint's model type.
BACKBONE_SPECS = {
    spec.name: spec
    for spec in (
        BackboneSpec(
            name="t5",
            class_paths={Architecture.ENCODER_DECODER: "models.backbones.t5.backbone:T5Backbone"},
            model_types=("t5", "mt5"),
            supports_static_engine=True,
            supports_adapters=False,
        ),
        BackboneSpec(
            name="transformers",
            class_paths={
                Architecture.ENCODER_DECODER: "models.backbones.transformers.backbones:Seq2SeqBackbone",
                Architecture.DECODER_ONLY: "models.backbones.transformers.backbones:DecoderOnlyBackbone",
                Architecture.ENCODER_ONLY: "models.backbones.transformers.backbones:EncoderOnlyBackbone",
            },
            model_types=None,
            supports_static_engine=False,
            supports_adapters=True,
        ),
    )
}

ENGINE_SPECS = {
    spec.name: spec
    for spec in (
        EngineSpec(name="eager", class_path="engines.eager:EagerEngine"),
        EngineSpec(name="static", class_path="engines.static:StaticEngine"),
    )
}


def find_backbone_spec(
    backbone_setting: str, model_type: str, *, uses_adapters: bool = False
) -> BackboneSpec:
    """Return the backbone that `backbone_setting` selects for a checkpoint of `model_type`.

    Raises `UserError` if the selected backbone does not support the type, or adapters with `uses_adapters`.
    """
    reason = ""
    for spec in BACKBONE_SPECS.values():
        if backbone_setting not in (AUTO, spec.name):
            continue
        if spec.model_types is not None and model_type not in spec.model_types:
            reason = f"runs only the model types {', '.join(spec.model_types)}, not '{model_type}'"
        elif uses_adapters and not spec.supports_adapters:
            reason = "reads weights directly, which would bypass LoRA adapters"
        else:
            return spec
    raise UserError(f"The {backbone_setting} backbone {reason}. Remove --backbone.")
