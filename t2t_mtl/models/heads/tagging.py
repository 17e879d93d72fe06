"""The head of sequence tagging."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from t2t_mtl.data.batch import NO_GROUP, Batch
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.prompting.serializers import TagSerializer
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.models.heads.base import Fp32Linear, Head
from t2t_mtl.models.micro_batch import Segment
from t2t_mtl.models.predictors import FunctionPredictor, Prediction, Predictor
from t2t_mtl.ragged import RaggedArray


class TokenHead(Head):
    """Classifies each word by the hidden state of its first token."""

    def __init__(self, hidden_size: int, tag_count: int):
        super().__init__()
        self.linear = Fp32Linear(hidden_size, tag_count)

    def count_loss_terms(self, batch: Batch) -> np.ndarray:
        if batch.token_groups is None:
            return np.zeros(len(batch), np.int64)
        row_indices = np.repeat(np.arange(len(batch)), batch.token_groups.lengths)
        return np.bincount(row_indices[batch.token_groups.values != NO_GROUP], minlength=len(batch))

    def forward(self, encoded: PackedTensor, segment: Segment) -> Tensor:
        layout = encoded.layout
        targets = segment.target_ids
        word_indices = layout.expand_to_tokens(targets.layout.starts) + segment.token_groups
        # The rows of other tasks, whose losses are discarded, may have any indices and ids.
        tag_ids = targets.values[word_indices.clamp(0, len(targets.values) - 1)]
        tag_ids = tag_ids.long().clamp(0, self.linear.out_features - 1)
        losses = functional.cross_entropy(self.linear(encoded.values), tag_ids, reduction="none")
        return layout.reduce_rows(torch.where(segment.token_groups == NO_GROUP, 0, losses), "sum")

    def export_token_classifier_weights(self) -> dict[str, Tensor] | None:
        return self.linear.state_dict()

    def build_predictor(self, evaluation_set: EvaluationSet) -> Predictor:
        token_groups = evaluation_set.features.token_groups
        serializer = evaluation_set.task_format.serializer
        assert token_groups is not None
        assert isinstance(serializer, TagSerializer)
        word_counts = np.fromiter(map(len, evaluation_set.table.words), np.int64)

        def predict_tags(encoded: PackedTensor, row_indices: np.ndarray) -> list[Prediction]:
            groups = token_groups.select_rows(row_indices)
            token_tag_ids = self.linear(encoded.values).argmax(1).cpu().numpy()
            # A word that was truncated has no token.
            lengths = word_counts[row_indices]
            tags = RaggedArray(np.full(lengths.sum(), serializer.fallback_id), lengths)
            word_indices = np.repeat(tags.starts, groups.lengths) + groups.values
            is_first_token = groups.values != NO_GROUP
            tags.values[word_indices[is_first_token]] = token_tag_ids[is_first_token]
            return [Prediction(tuple(tag_ids)) for tag_ids in tags.tolist()]

        return FunctionPredictor(predict_tags)
