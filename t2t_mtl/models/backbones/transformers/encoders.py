"""From token ids to the hidden states of a bidirectional or a causal stack."""

from typing import Any

import torch
from torch import Tensor

from t2t_mtl.generation.token_forest import TokenForest
from t2t_mtl.kernels.packed import PackedTensor, copy_to_device
from t2t_mtl.models.backbones.base import Encoder
from t2t_mtl.models.backbones.transformers.attention import build_forest_plan, build_row_plan, gather_rows
from t2t_mtl.models.backbones.transformers.packing import accepts_argument
from t2t_mtl.models.backbones.transformers.padding import merge_groups, pad_rows, unpad_rows
from t2t_mtl.models.backbones.transformers.part import TransformersPart
from t2t_mtl.ragged import RaggedArray


def copy_to_host(token_ids: PackedTensor) -> RaggedArray:
    return RaggedArray(token_ids.values.cpu().numpy(), token_ids.layout.host_lengths)


class BidirectionalEncoder(TransformersPart, Encoder):
    token_type_separator_id: int | None = None
    """The tokens after the first one with this id are the second sequence of a pair."""

    def forward(self, inputs: PackedTensor) -> PackedTensor:
        lengths = inputs.layout.host_lengths
        if self.can_pack(lengths.max()):
            states = self._encode_packed(inputs)
        else:
            groups = self.group_rows(lengths, inputs.kernels)
            parts = [self._encode_padded(inputs.select_rows(rows)) for rows in groups]
            states = merge_groups(parts, groups, lengths)
        return PackedTensor(states.float(), inputs.layout)

    def compute_probe_output(self, inputs: PackedTensor) -> Tensor:
        return self(inputs).values

    def _encode_packed(self, inputs: PackedTensor) -> Tensor:
        assert self.packing is not None
        lengths = inputs.layout.host_lengths
        mask = build_row_plan(lengths, lengths, inputs.kernels).to_mask()
        token_types = {name: types.values[None] for name, types in self._compute_token_types(inputs).items()}
        with self.packing.supply_positions(self.stack, inputs.layout.positions) as positions:
            return self._run_model(inputs.values[None], mask, **positions, **token_types)[0]

    def _encode_padded(self, inputs: PackedTensor) -> Tensor:
        token_types = {
            name: pad_rows(types).values for name, types in self._compute_token_types(inputs).items()
        }
        input_ids, mask = pad_rows(inputs)
        return unpad_rows(self._run_model(input_ids, mask.long(), **token_types), inputs.layout)

    def _run_model(self, input_ids: Tensor, mask: Tensor, **arguments: Any) -> Tensor:
        return self.model(input_ids=input_ids.long(), attention_mask=mask, **arguments)[0]

    def _compute_token_types(self, inputs: PackedTensor) -> dict[str, PackedTensor]:
        """Return the argument `token_type_ids`, if the model has token types."""
        type_count = getattr(self.model.config, "type_vocab_size", 0)
        if not (type_count and accepts_argument(self.model, "token_type_ids")):
            return {}
        layout = inputs.layout
        token_types = torch.zeros_like(inputs.values, dtype=torch.int64)
        if type_count > 1 and self.token_type_separator_id is not None:
            is_separator = (inputs.values == self.token_type_separator_id).long()
            preceding_counts = is_separator.cumsum(0) - is_separator
            token_types = (preceding_counts > layout.expand_to_tokens(preceding_counts[layout.starts])).long()
        return {"token_type_ids": PackedTensor(token_types, layout)}


class CausalEncoder(BidirectionalEncoder):
    """The stack of a decoder-only model. Rows that start alike share the states of those tokens."""

    def _encode_packed(self, inputs: PackedTensor) -> Tensor:
        assert self.packing is not None
        device = inputs.kernels.device
        forest = TokenForest(copy_to_host(inputs))
        mask = build_forest_plan(forest, inputs.kernels).to_mask()
        with self.packing.supply_positions(self.stack, copy_to_device(forest.depths, device)) as positions:
            states = self._run_model(copy_to_device(forest.token_ids, device)[None], mask, **positions)[0]
        return gather_rows(states, copy_to_device(forest.paths.values, device))

    def _run_model(self, input_ids: Tensor, mask: Tensor, **arguments: Any) -> Tensor:
        return super()._run_model(input_ids, mask, use_cache=False, **arguments)

    def _compute_token_types(self, inputs: PackedTensor) -> dict[str, PackedTensor]:
        return {}
