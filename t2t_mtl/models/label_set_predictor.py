"""Adding the probability of each label to a label set that a decoder has generated as text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from t2t_mtl.data.prompting.serializers import LabelSetSerializer
from t2t_mtl.generation.label_set_scoring import LabelPrefix, compute_label_log_probabilities
from t2t_mtl.generation.text_generator import TextGenerator
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.models.predictors import Prediction, Predictor
from t2t_mtl.ragged import RaggedArray

# The memory of the candidate outputs that end with one label, in cached decoder positions.
LABEL_COST = 32


class LabelSetPredictor(Predictor):
    def __init__(self, set_predictor: Predictor, generator: TextGenerator, serializer: LabelSetSerializer):
        """`set_predictor` generates and parses the label sets."""
        self._set_predictor = set_predictor
        self._generator = generator
        self._serializer = serializer
        self._scorer = generator.decoder.create_scorer()
        self.extra_token_count = max(set_predictor.extra_token_count, LABEL_COST * len(serializer.texts))

    def predict_rows(self, encoded: PackedTensor, row_indices: np.ndarray) -> list[Prediction]:
        predictions = self._set_predictor.predict_rows(encoded, row_indices)
        log_probabilities = compute_label_log_probabilities(
            partial(self._score_prefixes, encoded), len(row_indices), len(self._serializer.texts)
        )
        return [
            replace(prediction, log_probabilities=row)
            for prediction, row in zip(predictions, log_probabilities, strict=True)
        ]

    def _score_prefixes(
        self, encoded: PackedTensor, row_indices: np.ndarray, prefixes: Sequence[LabelPrefix]
    ) -> np.ndarray:
        distinct_prefixes = list(dict.fromkeys(prefixes))
        tokens_by_prefix = dict(zip(distinct_prefixes, self._encode_prefixes(distinct_prefixes), strict=True))
        targets = RaggedArray.from_lists([tokens_by_prefix[prefix] for prefix in prefixes])
        return self._scorer.score_candidates(encoded, row_indices, targets).log_probabilities

    def _encode_prefixes(self, prefixes: list[LabelPrefix]) -> list[list[int]]:
        """Tokenize as in training. Only a complete output keeps its EOS token, unless a stop text ends it."""
        stop_text = self._generator.stop_text
        targets = self._generator.tokenizer.encode_targets(list(map(self._render_prefix, prefixes)))
        return [
            token_ids if prefix.is_complete and stop_text is None else token_ids[:-1]
            for prefix, token_ids in zip(prefixes, targets.tolist(), strict=True)
        ]

    def _render_prefix(self, prefix: LabelPrefix) -> str:
        serializer = self._serializer
        text = serializer.separator.join(serializer.texts[label_id] for label_id in prefix.label_ids)
        if not prefix.is_complete:
            # The separator's trailing space belongs to the first token of the next label.
            return text + serializer.separator.rstrip()
        # Before further text, byte-level BPE splits a blank line into single newlines.
        return (text or serializer.empty_text) + (self._generator.stop_text or "")[:1]
