"""The head of multiple choice."""

import math

import numpy as np
import torch
from scipy.special import log_softmax
from torch import Tensor
from torch.nn import functional

from t2t_mtl.data.batch import NO_GROUP
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.kernels.packed import PackedLayout, PackedTensor, copy_to_device
from t2t_mtl.models.backbones.head_layouts import MEAN_HEAD_LAYOUT, HeadLayout
from t2t_mtl.models.heads.base import Fp32Linear, Head
from t2t_mtl.models.micro_batch import Segment
from t2t_mtl.models.predictors import FunctionPredictor, Prediction, Predictor


class OptionHead(Head):
    """Scores each option by its own tokens, in one sequence that holds the prompt and all options."""

    def __init__(self, hidden_size: int, layout: HeadLayout = MEAN_HEAD_LAYOUT):
        super().__init__()
        # In a causal model, only an option's last token has attended to all of it.
        self._pool_spans = HeadLayout("last" if layout.pooling == "last" else "mean").pool_rows
        # A bias would cancel in the softmax over the options.
        self.linear = Fp32Linear(hidden_size, 1, bias=False)

    def forward(self, encoded: PackedTensor, segment: Segment) -> Tensor:
        logits, option_indices = self._score_spans(encoded, segment.token_groups)
        layout = logits.layout
        is_target = option_indices == layout.expand_to_tokens(segment.target_values.long())
        target_logits = layout.reduce_rows(torch.where(is_target, logits.values, 0), "sum")
        option_logits = logits.values.masked_fill(option_indices == NO_GROUP, -math.inf)
        return layout.compute_log_sum_exp(option_logits) - target_logits

    def _score_spans(self, encoded: PackedTensor, token_groups: Tensor) -> tuple[PackedTensor, Tensor]:
        """Return the logit of each span of tokens with one group, packed by row, and that group.

        There is room for a span for each token, so that no shape depends on the number of options.
        """
        layout = encoded.layout
        capacity = layout.token_capacity
        is_start = (token_groups != token_groups.roll(1)) | (layout.positions == 0)
        span_counts = functional.pad(is_start.cumsum(0), (1, 0))
        span_numbers = torch.arange(capacity + 1, device=span_counts.device)
        span_offsets = torch.searchsorted(span_counts[1:], span_numbers, right=True)
        tokens_by_span = PackedLayout(layout.kernels, span_offsets.diff(), capacity, host_lengths=None)
        logits = self._pool_spans(PackedTensor(self.linear(encoded.values), tokens_by_span))[:, 0]
        span_groups = functional.pad(token_groups, (0, 1), value=NO_GROUP)[span_offsets[:-1]]
        spans_by_row = PackedLayout(
            layout.kernels, span_counts[layout.offsets].diff(), capacity, host_lengths=None
        )
        return PackedTensor(logits, spans_by_row), span_groups

    def build_predictor(self, evaluation_set: EvaluationSet) -> Predictor:
        token_groups = evaluation_set.features.token_groups
        assert token_groups is not None

        def predict_options(encoded: PackedTensor, row_indices: np.ndarray) -> list[Prediction]:
            groups = token_groups.select_rows(row_indices)
            logits, span_groups = self._score_spans(
                encoded, copy_to_device(groups.values, encoded.values.device)
            )
            option_logits = logits.values[span_groups != NO_GROUP].double().cpu().numpy()
            option_counts = np.maximum.reduceat(groups.values, groups.starts) + 1
            return [
                Prediction(int(row_logits.argmax()), log_probabilities=log_softmax(row_logits))
                for row_logits in np.split(option_logits, np.cumsum(option_counts)[:-1])
            ]

        return FunctionPredictor(predict_options)
