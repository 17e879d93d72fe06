"""From encoded rows to generated text, which ends at the EOS token or at a stop text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from t2t_mtl.generation.base import GeneratedSequence, TextDecoder
from t2t_mtl.generation.greedy_search import search_greedily
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.pretrained.tokenizer import Tokenizer

# Surrounds an output, because the tokenizer would otherwise strip a stop text at its beginning or end.
_BOUNDARY_TEXT = "|"


class GeneratedText(NamedTuple):
    text: str
    is_finished: bool
    """False if the text reached its maximum length."""


@dataclass(frozen=True)
class TextGenerator:
    decoder: TextDecoder
    tokenizer: Tokenizer
    stop_text: str | None = None
    """Ends an output like the EOS token."""

    def generate_greedily(self, encoded: PackedTensor, max_lengths: int | np.ndarray) -> list[GeneratedText]:
        find_stopped_rows = None if self.stop_text is None else self._find_stopped_rows
        return self.decode_sequences(search_greedily(self.decoder, encoded, max_lengths, find_stopped_rows))

    def decode_sequences(self, sequences: Sequence[GeneratedSequence]) -> list[GeneratedText]:
        token_lists = [sequence.token_ids for sequence in sequences]
        if self.stop_text is None:
            texts = self.tokenizer.decode_sequences(token_lists)
            return list(map(GeneratedText, texts, (sequence.is_finished for sequence in sequences)))
        outputs = []
        for text, sequence in zip(self._decode_with_whitespace(token_lists), sequences, strict=True):
            answer, stop_text, _ = text.partition(self.stop_text)
            outputs.append(GeneratedText(answer.strip(), sequence.is_finished or bool(stop_text)))
        return outputs

    def _find_stopped_rows(self, token_ids: np.ndarray) -> np.ndarray:
        assert self.stop_text is not None
        return np.array([self.stop_text in text for text in self._decode_with_whitespace(token_ids.tolist())])

    def _decode_with_whitespace(self, token_lists: list[list[int]]) -> list[str]:
        [boundary_ids] = self.tokenizer.encode_continuations([_BOUNDARY_TEXT]).tolist()
        texts = self.tokenizer.decode_sequences([[*boundary_ids, *ids, *boundary_ids] for ids in token_lists])
        return [text.removeprefix(_BOUNDARY_TEXT).removesuffix(_BOUNDARY_TEXT) for text in texts]
