"""Tokenization of inputs after as many whole in-context examples as fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from t2t_mtl.data.prompting.templates import Prompt, Shot
from t2t_mtl.pretrained.tokenizer import Tokenizer
from t2t_mtl.ragged import RaggedArray

# Tokens can merge where two examples meet, so the sum of their lengths is only an estimate.
_ESTIMATE_MARGIN_TOKEN_COUNT = 2
_PLACEHOLDER_INPUT = "a"


@dataclass(frozen=True)
class ShotEncoder:
    """Prepends the shots of `prompt`. An input is never truncated to fit a shot."""

    tokenizer: Tokenizer
    prompt: Prompt

    def encode_rows(
        self, texts: Sequence[str], input_keys: np.ndarray, max_lengths: np.ndarray
    ) -> tuple[RaggedArray, np.ndarray]:
        """Return the tokens of `texts`, which fit in `max_lengths`, with shots, and each row's shot count."""
        free_lengths = max_lengths - self.tokenizer.encode_inputs(texts).lengths
        row_shots = list(map(self._select_shots, input_keys.tolist(), free_lengths.tolist()))
        sequences = self._encode_texts(row_shots, texts).split_rows()
        for index, shots in enumerate(row_shots):
            while shots and len(sequences[index]) > max_lengths[index]:
                shots.pop()
                sequences[index] = self._encode_texts([shots], [texts[index]]).values
        return RaggedArray.from_arrays(sequences), np.fromiter(map(len, row_shots), np.int64)

    @cached_property
    def _shot_lengths(self) -> dict[Shot, int]:
        row_shots = [[], *([shot] for shot in self.prompt.shots)]
        lengths = self._encode_texts(row_shots, [_PLACEHOLDER_INPUT] * len(row_shots)).lengths
        return dict(zip(self.prompt.shots, (lengths[1:] - lengths[0]).tolist(), strict=True))

    def _select_shots(self, input_key: int, free_length: int) -> list[Shot]:
        """Return those of the row's shots that are estimated to fit in `free_length` tokens."""
        shots = []
        for shot in self.prompt.select_shots(input_key):
            if self._shot_lengths[shot] <= free_length + _ESTIMATE_MARGIN_TOKEN_COUNT:
                shots.append(shot)
                free_length -= self._shot_lengths[shot]
        return shots

    def _encode_texts(self, row_shots: Sequence[list[Shot]], texts: Sequence[str]) -> RaggedArray:
        return self.tokenizer.encode_inputs(
            [
                self.tokenizer.prepend_shots([(shot.input_text, shot.target_text) for shot in shots], text)
                for shots, text in zip(row_shots, texts, strict=True)
            ]
        )
