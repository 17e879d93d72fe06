"""LoRA adapters in the format of peft, which is imported on use because that takes seconds.

A *layer name* is the name of a module in the complete transformers model.
"""

import copy
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from t2t_mtl.errors import UserError
from t2t_mtl.models.weights import fork_seeded_rng, save_weights
from t2t_mtl.pretrained.model_source import ADAPTER_CONFIG_FILE, ADAPTER_ORIGIN_FILE, ModelSource

ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
_KEY_PREFIX = "base_model.model."
_LORA_MARKER = ".lora_"
# The options of an existing adapter that determine its function.
_INHERITED_OPTIONS = (
    "r",
    "lora_alpha",
    "use_rslora",
    "use_dora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
)
# Initializations that leave the base weights unchanged. The others, such as PiSSA, subtract from them.
_ADDITIVE_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class AdapterSpec:
    options: Mapping[str, Any]
    """Arguments of `peft.LoraConfig`."""
    layer_names: Collection[str]
    base: ModelSource
    """The checkpoint to which the adapters apply."""
    initial_weights: Mapping[str, Tensor] = field(default_factory=dict)
    """Those of `read_adapter_weights`, if an existing adapter is trained further."""


def get_adapter_options(source: ModelSource) -> dict[str, Any]:
    assert source.adapter_config is not None
    config = source.adapter_config
    unsupported_names = [
        name
        for name in ("layer_replication", "alora_invocation_tokens", "target_parameters")
        if config.get(name)
    ]
    if config.get("init_lora_weights", True) not in _ADDITIVE_INITIALIZATIONS:
        unsupported_names.append("init_lora_weights")
    if unsupported_names:
        name = unsupported_names[0]
        raise UserError(
            f"{source.location} has {name}={config[name]}, which is not supported. Merge the adapter with "
            "peft, and pass the merged model."
        )
    return {name: config[name] for name in _INHERITED_OPTIONS if config.get(name) is not None}


def read_adapter_weights(
    source: ModelSource, layer_names: Collection[str], *, allows_missing_layers: bool = False
) -> dict[str, Tensor]:
    """Return the weights of the adapter `source` that belong to `layer_names`, without peft's prefixes.

    The adapter may have been trained with another head, whose model has one more or one fewer name component.
    """
    from peft import load_peft_weights

    weights = {}
    for key, weight in load_peft_weights(str(source.fetch_weights()), device="cpu").items():
        stored_layer, weight_name = _split_key(key.removeprefix(_KEY_PREFIX).replace(".base_layer.", "."))
        layer_name = _match_layer_name(stored_layer, layer_names)
        if layer_name is not None:
            weights[f"{layer_name}.{weight_name}"] = weight.float()
        elif not allows_missing_layers and any(
            part.isdigit() or "token_adapter" in part for part in key.split(".")
        ):
            # Not the weight of a task head, which would be discarded anyway.
            raise UserError(f"The base model of {source.location} has no layer for the adapter's {key}.")
    if not list_adapted_layers(weights):
        raise UserError(f"{source.location} has no LoRA weights for the layers of its base model.")
    return weights


def list_adapted_layers(weights: Mapping[str, Tensor]) -> list[str]:
    return list(dict.fromkeys(_split_key(key)[0] for key in weights if is_adapter_weight(key)))


def is_adapter_weight(key: str) -> bool:
    return _LORA_MARKER in key


def inject_adapters(model: nn.Module, spec: AdapterSpec, module_names: Mapping[str, str]) -> None:
    """Freeze `model` and add adapters. `module_names` maps layer names to the names of its modules."""
    from peft import LoraConfig, inject_adapter_in_model, set_peft_model_state_dict

    model.requires_grad_(requires_grad=False)
    if not module_names:
        return
    modules = [model.get_submodule(name) for name in module_names.values()]
    # GPT-2 stores its matrices transposed.
    is_transposed = not any(isinstance(module, nn.Linear) for module in modules)
    config = LoraConfig(
        **spec.options, target_modules=list(module_names.values()), fan_in_fan_out=is_transposed
    )
    inject_adapter_in_model(config, model)
    initial_weights = {
        f"{module_names[layer_name]}.{weight_name}": weight
        for key, weight in spec.initial_weights.items()
        for layer_name, weight_name in [_split_key(key)]
        if is_adapter_weight(key) and layer_name in module_names
    }
    if not initial_weights:
        return
    load_report: Any = set_peft_model_state_dict(model, initial_weights)
    if unused_keys := load_report.unexpected_keys:
        raise UserError(f"The adapter's weight {unused_keys[0]} does not match its {ADAPTER_CONFIG_FILE}.")


@torch.no_grad()
def merge_adapters(model: nn.Module, spec: AdapterSpec) -> None:
    """Add the product of each adapter of `spec` to its layer of `model`, which keeps its modules."""
    with fork_seeded_rng(0):
        inject_adapters(model, spec, {name: name for name in spec.layer_names})
    for name in spec.layer_names:
        layer: Any = model.get_submodule(name)
        layer.merge()
        model.set_submodule(name, layer.get_base_layer())
    del model.peft_config
    model.requires_grad_()


@torch.no_grad()
def merge_state(model: nn.Module) -> dict[str, Tensor]:
    """Return the state that `model` would have with its adapters merged. `model` is unchanged."""
    state = model.state_dict()
    for name, module in model.named_modules():
        if hasattr(module, "base_layer"):
            layer: Any = copy.deepcopy(module)
            layer.merge()
            state |= layer.get_base_layer().state_dict(prefix=f"{name}.")
    return state


def collect_adapter_weights(model: nn.Module, module_names: Mapping[str, str]) -> dict[str, Tensor]:
    """Return the adapters of `inject_adapters`, named as by `read_adapter_weights`."""
    from peft import get_peft_model_state_dict

    if not module_names:
        return {}
    layer_names = {name: layer_name for layer_name, name in module_names.items()}
    return {
        f"{layer_names[name]}.{weight_name}": weight
        for key, weight in get_peft_model_state_dict(model, save_embedding_layers=False).items()
        for name, weight_name in [_split_key(key)]
    }


def save_adapter(
    spec: AdapterSpec, weights: Mapping[str, Tensor], output_directory: Path, task_type: str | None
) -> None:
    """Write an adapter that `peft.PeftModel.from_pretrained` loads."""
    from peft import LoraConfig

    config = LoraConfig(
        **spec.options,
        target_modules=list_adapted_layers(weights),
        task_type=task_type,
        base_model_name_or_path=spec.base.location,
        revision=spec.base.revision,
        inference_mode=True,
    )
    output_directory.mkdir(parents=True, exist_ok=True)
    # Not `config.save_pretrained`, which writes the set of modules in an arbitrary order.
    (output_directory / ADAPTER_CONFIG_FILE).write_text(
        json.dumps(config.to_dict(), indent=2, default=sorted) + "\n"
    )
    (output_directory / ADAPTER_ORIGIN_FILE).write_text(json.dumps({"trained_with": "t2t-mtl"}) + "\n")
    save_weights(
        {_KEY_PREFIX + key: weight for key, weight in weights.items()},
        output_directory / ADAPTER_WEIGHTS_FILE,
    )


def _split_key(key: str) -> tuple[str, str]:
    """Split the name of a weight into its layer's name and the rest."""
    index = key.index(_LORA_MARKER) if is_adapter_weight(key) else key.rfind(".")
    return key[:index], key[index + 1 :]


def _match_layer_name(stored_name: str, layer_names: Collection[str]) -> str | None:
    shortened_name = stored_name.partition(".")[2]
    for name in (stored_name, shortened_name):
        if name and name in layer_names:
            return name
    return next((name for name in layer_names if name.partition(".")[2] == stored_name), None)
