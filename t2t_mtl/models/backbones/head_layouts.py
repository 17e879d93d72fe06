"""How a classification or regression head reads each architecture."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from t2t_mtl.kernels.packed import PackedTensor

DENSE_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "gelu": functional.gelu,
}


@dataclass(frozen=True)
class HeadLayout:
    """Pooling, an optional dense layer with an activation, and the output layer."""

    pooling: Literal["mean", "first", "last"] = "mean"
    output_name: str | None = None
    """In transformers' sequence-classification model, or None if that has another layout."""
    dense_name: str | None = None
    activation: str | None = None
    has_bias: bool = True
    starts_from_pooler: bool = False
    dense_weights: Mapping[str, Tensor] | None = None
    """The pretrained initial state of the dense layer."""

    def pool_rows(self, encoded: PackedTensor) -> Tensor:
        """Return one `[row_count, hidden_size]` vector for each row."""
        if self.pooling == "mean":
            return encoded.row_means
        layout = encoded.layout
        return encoded.values.index_select(0, layout.starts if self.pooling == "first" else layout.ends - 1)


MEAN_HEAD_LAYOUT = HeadLayout()
# Only the last token has attended to the whole input.
CAUSAL_HEAD_LAYOUT = HeadLayout("last", "score", has_bias=False)
_ROBERTA_LAYOUT = HeadLayout("first", "classifier.out_proj", "classifier.dense", "tanh")
_DEBERTA_LAYOUT = HeadLayout("first", "classifier", "pooler.dense", "gelu")
ENCODER_HEAD_LAYOUTS = {
    "albert": HeadLayout("first", "classifier", "albert.pooler", "tanh", starts_from_pooler=True),
    "bert": HeadLayout("first", "classifier", "bert.pooler.dense", "tanh", starts_from_pooler=True),
    "camembert": _ROBERTA_LAYOUT,
    "deberta": _DEBERTA_LAYOUT,
    "deberta-v2": _DEBERTA_LAYOUT,
    "distilbert": HeadLayout("first", "classifier", "pre_classifier", "relu"),
    "electra": HeadLayout("first", "classifier.out_proj", "classifier.dense", "gelu"),
    "mpnet": _ROBERTA_LAYOUT,
    "roberta": _ROBERTA_LAYOUT,
    "xlm-roberta": _ROBERTA_LAYOUT,
}


def select_encoder_head_layout(model_type: str) -> HeadLayout:
    """Return the layout of transformers' own head, or else a linear layer on the first token."""
    return ENCODER_HEAD_LAYOUTS.get(model_type, HeadLayout("first"))
