"""The tokenizer of ByT5."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from t2t_mtl.indentation import trim_keeping_indentation
from t2t_mtl.pretrained.tokenizer import InputText, Tokenizer
from t2t_mtl.ragged import RaggedArray

_BYTE_VALUE_COUNT = 256


class ByteTokenizer(Tokenizer):
    """Three special tokens, followed by one token per byte value of UTF-8."""

    fingerprint = "bytes"

    def __init__(self, transformers_tokenizer: Any):
        self._transformers_tokenizer = transformers_tokenizer
        self._first_byte_token_id: int = transformers_tokenizer.offset
        self.vocabulary_size = self._first_byte_token_id + _BYTE_VALUE_COUNT
        self.original_vocabulary_size = self.vocabulary_size
        self.eos_token_id = transformers_tokenizer.eos_token_id
        self.pad_token_id = transformers_tokenizer.pad_token_id
        self.unknown_token_id = transformers_tokenizer.unk_token_id

    def encode_inputs(self, texts: Sequence[InputText]) -> RaggedArray:
        # The appended byte is a placeholder for EOS.
        encoded_texts = [_get_single_text(text).encode() + b"\0" for text in texts]
        lengths = np.fromiter(map(len, encoded_texts), np.int64, len(encoded_texts))
        byte_values = np.frombuffer(b"".join(encoded_texts), np.uint8)
        token_ids = byte_values.astype(np.int32) + self._first_byte_token_id
        token_ids[np.cumsum(lengths) - 1] = self.eos_token_id
        return RaggedArray(token_ids, lengths)

    def encode_targets(self, texts: Sequence[str]) -> RaggedArray:
        # ByT5 appends EOS to inputs and targets alike.
        return self.encode_inputs(texts)

    def encode_continuations(self, texts: Sequence[str]) -> RaggedArray:
        return RaggedArray.from_lists([row[:-1] or row for row in self.encode_inputs(texts).tolist()])

    def decode_sequences(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return [self._decode_sequence(sequence) for sequence in sequences]

    def _decode_sequence(self, token_ids: Sequence[int]) -> str:
        encoded_text = bytes(
            token_id - self._first_byte_token_id
            for token_id in token_ids
            if self._first_byte_token_id <= token_id < self.vocabulary_size
        )
        return trim_keeping_indentation(encoded_text.decode(errors="ignore"))

    def compute_offsets(self, texts: Sequence[InputText]) -> list[np.ndarray]:
        row_starts = self.compute_prefix_lengths([_get_single_text(text) for text in texts])
        return [np.vstack([np.column_stack([starts, starts + 1]), [0, 0]]) for starts in row_starts]

    def compute_prefix_lengths(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [
            np.repeat(np.arange(len(text)), [len(character.encode()) for character in text]) for text in texts
        ]

    def find_missing_characters(self, texts: Iterable[str]) -> set[str]:
        return set()

    def add_characters(self, characters: Iterable[str], *, is_exact: bool = True) -> str:
        return ""

    def save_pretrained(self, output_directory: Path) -> None:
        self._transformers_tokenizer.save_pretrained(output_directory)


def _get_single_text(text: InputText) -> str:
    assert isinstance(text, str)
    return text
