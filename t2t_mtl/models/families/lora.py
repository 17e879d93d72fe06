"""LoRA fine-tuning of the backbone parts of any text family."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.errors import UserError
from t2t_mtl.models.backbones import adapters
from t2t_mtl.models.backbones.base import BackbonePart
from t2t_mtl.models.weights import fork_seeded_rng
from t2t_mtl.pretrained.model_source import ModelSource
from t2t_mtl.pretrained.tokenizer import Tokenizer

ADAPTER_DIRECTORY_NAME = "adapter"
DEFAULT_ALPHA_PER_RANK = 2


@dataclass(frozen=True)
class LoraTuning:
    """The adapters of one run. It is immutable, so copies of a model share it."""

    spec: adapters.AdapterSpec
    tokenizer: Tokenizer

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @classmethod
    def adapt_parts(
        cls, parts: Sequence[BackbonePart], config: TrainConfig, source: ModelSource, tokenizer: Tokenizer
    ) -> Self:
        """Freeze `parts` and give them adapters: new ones, or those of `source` if it is an adapter."""
        layer_names = list(dict.fromkeys(name for part in parts for name in part.list_linear_layers()))
        if source.adapter_base:
            spec = _read_existing_spec(parts, layer_names, config, source)
        else:
            options = {
                "r": config.lora_rank,
                "lora_alpha": config.lora_alpha or DEFAULT_ALPHA_PER_RANK * config.lora_rank,
                "lora_dropout": config.lora_dropout,
            }
            spec = adapters.AdapterSpec(options, _select_layers(layer_names, config.lora_modules), source)
        for part in parts:
            # One seed, so that a part starts equal in a joint run and in its baseline.
            with fork_seeded_rng(config.seed):
                part.add_adapters(spec)
        return cls(spec, tokenizer)

    def save_adapter(
        self, parts: Sequence[BackbonePart], output_directory: Path, task_type: str | None
    ) -> None:
        """Write the adapters of `parts`, and their frozen weights that differ from the base model's."""
        tokenizer = self.tokenizer
        has_added_tokens = tokenizer.vocabulary_size > tokenizer.original_vocabulary_size
        weights: dict[str, Tensor] = {}
        for part in parts:
            weights |= part.export_adapter_weights()
            changed_names = set(self.spec.initial_weights)
            if has_added_tokens:
                changed_names.update(part.list_token_tables())
            weights |= part.export_frozen_weights(changed_names)
        adapters.save_adapter(self.spec, weights, output_directory, task_type)
        tokenizer.save_pretrained(output_directory)


def _select_layers(layer_names: list[str], suffixes: list[str]) -> list[str]:
    """Return the layers whose names end with one of `suffixes`, as peft matches them, or all without any."""
    matches = {
        suffix: [name for name in layer_names if f".{name}".endswith(f".{suffix}")] for suffix in suffixes
    }
    for suffix, names in matches.items():
        if not names:
            choices = dict.fromkeys(name.rpartition(".")[2] for name in layer_names)
            raise UserError(
                f"--lora-modules names {suffix}, but no linear layer of the model's blocks has that name. "
                f"Choose from {', '.join(choices)}."
            )
    return [name for names in matches.values() for name in names] or layer_names


def _read_existing_spec(
    parts: Sequence[BackbonePart], layer_names: list[str], config: TrainConfig, source: ModelSource
) -> adapters.AdapterSpec:
    assert source.adapter_base is not None
    known_layers = {name for part in parts for name in part.list_module_names()}
    weights = adapters.read_adapter_weights(source, known_layers, allows_missing_layers=True)
    adapted_layers = adapters.list_adapted_layers(weights)
    if other_layers := [name for name in adapted_layers if name not in layer_names]:
        raise UserError(
            f"{config.model} adapts {other_layers[0]}, which is not a linear layer of a block, so it cannot "
            "be trained further. Remove --lora-rank to merge it and train all weights."
        )
    options = adapters.get_adapter_options(source) | {"lora_dropout": config.lora_dropout}
    return adapters.AdapterSpec(options, adapted_layers, source.adapter_base, weights)
