"""A decoder as the head of one task."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from t2t_mtl.data.batch import Batch
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.models.backbones.base import Decoder
from t2t_mtl.models.heads.base import Head
from t2t_mtl.models.micro_batch import Segment
from t2t_mtl.models.predictors import Predictor
from t2t_mtl.models.text_predictors import build_text_predictor
from t2t_mtl.pretrained.tokenizer import Tokenizer


class DecoderHead(Head):
    """Has its own embedding and output layer."""

    is_linear = False

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer):
        super().__init__()
        self.decoder = decoder
        self.tokenizer = tokenizer

    def count_loss_terms(self, batch: Batch) -> np.ndarray:
        return batch.targets.lengths

    def forward(self, encoded: PackedTensor, segment: Segment) -> Tensor:
        return self.decoder(encoded, segment.targets)

    def build_predictor(self, evaluation_set: EvaluationSet) -> Predictor:
        return build_text_predictor(self.decoder, self.tokenizer, evaluation_set)

    def get_decoders(self) -> list[Decoder]:
        return [self.decoder]

    def export_weights(self) -> dict[str, Tensor]:
        return self.decoder.export_weights()

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.decoder.load_weights(weights)
