"""The head of extractive question answering."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from t2t_mtl.data.batch import NO_ANSWER, UNALIGNED, Batch
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.models.backbones.head_layouts import MEAN_HEAD_LAYOUT, HeadLayout
from t2t_mtl.models.heads.base import Fp32Linear, Head
from t2t_mtl.models.micro_batch import Segment
from t2t_mtl.models.predictors import FunctionPredictor, Prediction, Predictor


class SpanHead(Head):
    """Scores each token of the context as the answer's first and last, and may predict that there is none."""

    def __init__(self, hidden_size: int, *, can_abstain: bool, layout: HeadLayout = MEAN_HEAD_LAYOUT):
        super().__init__()
        self._pool_rows = HeadLayout(layout.pooling).pool_rows
        self.linear = Fp32Linear(hidden_size, 2)
        self.no_answer = Fp32Linear(hidden_size, 2) if can_abstain else None

    def count_loss_terms(self, batch: Batch) -> np.ndarray:
        answer_starts, _ = batch.answer_spans.T
        term_counts = np.where(answer_starts >= 0, 2, 0)
        if self.no_answer is not None:
            term_counts[answer_starts != UNALIGNED] += 1
        return term_counts

    def forward(self, encoded: PackedTensor, segment: Segment) -> Tensor:
        answer_starts, _ = segment.answer_spans.unbind(1)
        losses = torch.where(answer_starts >= 0, self._compute_boundary_losses(encoded, segment), 0)
        if self.no_answer is None:
            return losses
        is_absent = (answer_starts == NO_ANSWER).long()
        absence_losses = functional.cross_entropy(
            self.no_answer(self._pool_rows(encoded)), is_absent, reduction="none"
        )
        return losses + torch.where(answer_starts == UNALIGNED, 0, absence_losses)

    def _compute_boundary_losses(self, encoded: PackedTensor, segment: Segment) -> Tensor:
        """Sum the cross-entropies of the first and the last token, each over the tokens of the context."""
        layout = encoded.layout
        logits = self.linear(encoded.values)
        context_starts, context_ends = layout.expand_to_tokens(segment.context_spans).unbind(1)
        context_mask = (layout.positions >= context_starts) & (layout.positions <= context_ends)
        context_logits = logits.masked_fill(~context_mask[:, None], -math.inf)
        answer_indices = (layout.starts[:, None] + segment.answer_spans).clamp(0, len(logits) - 1)
        return (layout.compute_log_sum_exp(context_logits) - logits.gather(0, answer_indices)).sum(1)

    def build_predictor(self, evaluation_set: EvaluationSet) -> Predictor:
        span = evaluation_set.task.definition.span
        context_offsets = evaluation_set.features.context_offsets
        assert span is not None
        assert context_offsets is not None
        contexts = evaluation_set.task_format.prompt.preprocess_table(evaluation_set.table.table)[
            span.context
        ]

        def predict_spans(encoded: PackedTensor, row_indices: np.ndarray) -> list[Prediction]:
            offsets = context_offsets.select_rows(row_indices)
            logits = np.split(self.linear(encoded.values).cpu().numpy(), offsets.starts[1:])
            texts = [
                _extract_answer(contexts[int(row_index)].as_py(), row_offsets, row_logits)
                for row_index, row_offsets, row_logits in zip(
                    row_indices, offsets.split_rows(), logits, strict=True
                )
            ]
            if self.no_answer is not None:
                for row in self.no_answer(self._pool_rows(encoded)).argmax(-1).nonzero().flatten().tolist():
                    texts[row] = str(span.no_answer)
            return [Prediction(text) for text in texts]

        return FunctionPredictor(predict_spans)


def find_best_span(start_logits: np.ndarray, end_logits: np.ndarray) -> tuple[int, int]:
    """Return the first and last token with the highest sum of logits, where first <= last."""
    last = int((np.maximum.accumulate(start_logits) + end_logits).argmax())
    return int(start_logits[: last + 1].argmax()), last


def _extract_answer(context: str, offsets: np.ndarray, logits: np.ndarray) -> str:
    """`offsets` holds the character span of each token in `context`, and (0, 0) for tokens outside it."""
    character_starts, character_ends = offsets.T
    context_mask = character_ends > 0
    if not context_mask.any():
        return ""
    first, last = find_best_span(*logits[context_mask].T)
    return context[character_starts[context_mask][first] : character_ends[context_mask][last]].strip()
