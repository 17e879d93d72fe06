"""What the encoders and decoders of this backbone have in common: their blocks, weights and adapters."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from t2t_mtl.kernels.base import KernelBackend
from t2t_mtl.kernels.dynamic.length_buckets import group_by_length
from t2t_mtl.models.backbones import adapters
from t2t_mtl.models.backbones.base import BackbonePart, ParametersByLayer
from t2t_mtl.models.backbones.transformers.packing import Packing

# The fixed cost of a pass in tokens is about that of an attention call in scores, divided by this.
_SCORES_PER_TOKEN = 100


class TransformersPart(BackbonePart):
    def __init__(self, model: Any, exported_names: Mapping[Tensor, str]):
        """Wrap a part of a transformers model. `exported_names` names its tensors in the complete model."""
        super().__init__()
        self.model = model
        self.packing: Packing | None = None
        self._adapted_layers: dict[str, str] = {}
        # Tied weights have several names here, and one exported name.
        self._exported_names = {
            name: exported_names[weight] for name, weight in model.state_dict(keep_vars=True).items()
        }

    @property
    def stack(self) -> nn.Module:
        """The module that embeds the tokens and runs the blocks."""
        return self.model

    def get_transformer_blocks(self) -> Sequence[nn.Module]:
        blocks = [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]
        return blocks or _list_repeated_modules(self.stack)

    def get_conflict_parameters(self) -> ParametersByLayer:
        blocks = self.get_transformer_blocks()
        # An embedding inside a block is a table of relative positions.
        position_tables = [table for block in blocks for table in _list_tables(block)]
        parameters = {"position bias": position_tables} if position_tables else {}
        return parameters | {f"block {index}": _list_matrices(block) for index, block in enumerate(blocks)}

    def export_weights(self) -> dict[str, Tensor]:
        weights = adapters.merge_state(self.model)
        return {exported_name: weights[name] for name, exported_name in self._exported_names.items()}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.model.load_state_dict(
            {name: weights[exported_name] for name, exported_name in self._exported_names.items()}
        )

    def list_linear_layers(self) -> dict[str, str]:
        block_modules = {module for block in self.get_transformer_blocks() for module in block.modules()}
        return {
            self._exported_names[f"{name}.weight"].removesuffix(".weight"): name
            for name, module in self.model.named_modules()
            if module in block_modules and isinstance(module, nn.Linear | Conv1D)
        }

    def list_module_names(self) -> list[str]:
        return [name.rpartition(".")[0] for name in self._exported_names.values()]

    def list_token_tables(self) -> list[str]:
        layers = (self.model.get_input_embeddings(), self.model.get_output_embeddings())
        weights = {weight for layer in layers if layer is not None for weight in layer.parameters()}
        return [
            self._exported_names[name] for name, weight in self.model.named_parameters() if weight in weights
        ]

    def add_adapters(self, spec: adapters.AdapterSpec) -> None:
        layer_names = {
            exported_name: name
            for exported_name, name in self.list_linear_layers().items()
            if exported_name in spec.layer_names
        }
        adapters.inject_adapters(self.model, spec, layer_names)
        self._adapted_layers = layer_names

    def export_frozen_weights(self, names: Collection[str]) -> dict[str, Tensor]:
        return {
            self._exported_names[name]: weight
            for name, weight in self.model.state_dict().items()
            if self._exported_names.get(name) in names
        }

    def export_adapter_weights(self) -> dict[str, Tensor]:
        return adapters.collect_adapter_weights(self.model, self._adapted_layers)

    def can_pack(self, max_length: float) -> bool:
        return self.packing is not None and max_length <= self.packing.max_length

    def group_rows(self, lengths: np.ndarray, kernels: KernelBackend) -> list[np.ndarray]:
        """Return the row indices of each padded pass, so that rows of similar length run together."""
        # Sharded ranks must call each block equally often.
        if any(hasattr(block, "unshard") for block in self.get_transformer_blocks()[:1]):
            return [np.arange(len(lengths))]
        return group_by_length(
            lengths, kernels.profile.length_bucket_cost // _SCORES_PER_TOKEN, query_count=1
        )


def _list_repeated_modules(module: nn.Module) -> list[nn.Module]:
    """Return the entries with matrices of the outermost module lists, for a model without a block class."""
    if isinstance(module, nn.ModuleList):
        return [entry for entry in module if _list_matrices(entry)]
    return [entry for child in module.children() for entry in _list_repeated_modules(child)]


def _list_matrices(module: nn.Module) -> list[nn.Parameter]:
    tables = set(_list_tables(module))
    return [weight for weight in module.parameters() if weight.ndim > 1 and weight not in tables]


def _list_tables(module: nn.Module) -> list[nn.Parameter]:
    return [layer.get_parameter("weight") for layer in module.modules() if isinstance(layer, nn.Embedding)]
