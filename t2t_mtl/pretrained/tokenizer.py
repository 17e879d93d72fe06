"""The tokenizer interface."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from t2t_mtl.ragged import RaggedArray

T5_MISSING_ASCII_CHARACTERS = "<\\^{}~`"
SHOT_SEPARATOR = "\n\n"

type InputText = str | tuple[str, str]
"""One text, or a sentence pair if the tokenizer `supports_pairs`."""


class Tokenizer(ABC):
    """Converts text to token ids and back.

    The number and position of special tokens depend on the architecture, so callers must not assume either.
    Text that spells a special token, such as `</s>`, is encoded as ordinary text.
    """

    vocabulary_size: int
    original_vocabulary_size: int
    """The vocabulary size before any call of `add_characters`."""
    eos_token_id: int
    """The token that ends a target, at which generation stops."""
    pad_token_id: int
    unknown_token_id: int | None
    """None if the tokenizer never produces an unknown token."""
    fingerprint: str
    """Changes whenever the same text would be encoded differently. Part of the token cache key."""
    max_sequence_length: int | None = None
    """The number of positions of the model, or None if it has no limit."""
    is_causal: bool = False
    """Whether a token attends only to earlier tokens, and a target continues the sequence of its input."""
    supports_pairs: bool = False
    token_type_separator_id: int | None = None
    """The tokens after the first one with this id have the token type 1. None if pairs have no types."""
    uses_chat_template: bool = False
    target_delimiter: str = ""
    """The text that `encode_targets` prepends to each target."""

    @abstractmethod
    def encode_inputs(self, texts: Sequence[InputText]) -> RaggedArray:
        """Encode `texts` as non-empty model inputs, with the special tokens of the architecture."""

    @abstractmethod
    def encode_targets(self, texts: Sequence[str]) -> RaggedArray:
        """Encode `texts` as the sequences that a decoder generates, each ending with `eos_token_id`."""

    @abstractmethod
    def encode_continuations(self, texts: Sequence[str]) -> RaggedArray:
        """Encode `texts` as they are tokenized after other text, without special tokens or a delimiter.

        A text that has no token gives `eos_token_id`.
        """

    def prepend_shots(self, shots: Sequence[tuple[str, str]], text: str) -> str:
        """Return `text` after the `(input, target)` pairs `shots`, in lm-evaluation-harness's layout."""
        return "".join(f"{shot_input} {target}{SHOT_SEPARATOR}" for shot_input, target in shots) + text

    @abstractmethod
    def decode_sequences(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Return the text of each sequence of token ids, without special tokens or outer whitespace."""

    @abstractmethod
    def compute_offsets(self, texts: Sequence[InputText]) -> list[np.ndarray]:
        """Return for each text the `[token_count, 2]` character ranges of the tokens of `encode_inputs`.

        A range is `(start, stop)`, and is empty for a special token. The ranges of a pair index into the
        concatenation of its two texts.
        """

    @abstractmethod
    def compute_prefix_lengths(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Return for each text, without special tokens, the number of characters before each token."""

    @abstractmethod
    def find_missing_characters(self, texts: Iterable[str]) -> set[str]:
        """Return the characters of the normalized `texts` that have no token, except whitespace."""

    @abstractmethod
    def add_characters(self, characters: Iterable[str], *, is_exact: bool = True) -> str:
        """Add a token for each of `characters` that needs one, and return those characters, sorted.

        With `is_exact`, that includes whitespace and other characters that normalization would change. The
        space stands for repeated spaces.
        """

    @abstractmethod
    def save_pretrained(self, output_directory: Path) -> None:
        """Write the tokenizer, with its added characters, in the format of transformers."""


def to_offset_array(character_ranges: Sequence[tuple[int, int]]) -> np.ndarray:
    return np.array(character_ranges, np.int64).reshape(-1, 2)
