"""Serializers, which write a label set or a tag sequence as text, and parse generated text back."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import chain, count

import numpy as np

from t2t_mtl.config.task_kinds import TargetType
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.metrics.entities import OUTSIDE_TAG

_SEPARATOR_CHARACTERS = ",;|/"
_MARKER_PATTERN = re.compile(r"\[([^\[\]]*)(?:\]|$)")
# NFKC converts the full-width brackets to ASCII ones.
_BRACKET_REPLACEMENTS = str.maketrans("[]\uff3b\uff3d", "()()")
_BLANK_WORD = "_"


def _normalize_text(text: str) -> str:
    """Remove the differences that a tokenizer's normalization can introduce, other than letter case."""
    return "".join(unicodedata.normalize("NFKC", text).split())


def _fold_text(text: str) -> str:
    return _normalize_text(text).casefold()


class Serializer(ABC):
    """The text form of a target that is a list of label ids."""

    def __init__(self, texts: list[str], label_names: list[str]):
        """`texts` is the text of each label id in this label style, and `label_names` in the default one."""
        self.texts = texts
        self._ids_by_text = {_normalize_text(text): label_id for label_id, text in enumerate(texts)}
        self._ids_by_folded_text = {text.casefold(): label_id for text, label_id in self._ids_by_text.items()}

    @property
    @abstractmethod
    def literal_texts(self) -> list[str]:
        """The texts, other than input words, that a model must be able to generate."""

    @abstractmethod
    def render_targets(self, table: SplitTable) -> list[str]:
        """Return the target text of each row of the labeled `table`."""

    @abstractmethod
    def render_longest_outputs(self, table: SplitTable) -> list[str]:
        """Return texts that bound the length of a valid output for `table`, without reading its targets."""

    @abstractmethod
    def parse_output(self, text: str, table: SplitTable, row_index: int) -> tuple[int, ...]:
        """Return the label ids that `text` predicts for a row of `table`. Any text is accepted."""

    @abstractmethod
    def is_valid_output(self, text: str, table: SplitTable, row_index: int) -> bool:
        """Return whether `text` is well-formed, so that `parse_output` ignores and guesses nothing."""

    def _find_label_id(self, text: str) -> int | None:
        text = _normalize_text(text)
        return self._ids_by_text.get(text, self._ids_by_folded_text.get(text.casefold()))


class LabelSetSerializer(Serializer):
    """Writes the labels in id order, as in `late, damaged`, and the empty set as `none`."""

    def __init__(self, texts: list[str], label_names: list[str]):
        super().__init__(texts, label_names)
        joined_texts = "\n".join(map(_normalize_text, texts))
        delimiter = next(text for text in _iterate_delimiters() if text not in joined_texts)
        self._delimiter = delimiter
        self.separator = f"{delimiter} " if len(delimiter) == 1 else f" {delimiter} "
        empty_texts = ("none" + " of these" * repeat_count for repeat_count in count())
        self.empty_text = next(text for text in empty_texts if self._find_label_id(text) is None)

    @property
    def literal_texts(self) -> list[str]:
        return [*self.texts, self.empty_text, self._delimiter]

    def render_targets(self, table: SplitTable) -> list[str]:
        return [
            self.separator.join(self.texts[label_id] for label_id in label_ids) or self.empty_text
            for label_ids in table.target_ids.tolist()
        ]

    def render_longest_outputs(self, table: SplitTable) -> list[str]:
        return [self.separator.join(self.texts), self.empty_text]

    def parse_output(self, text: str, table: SplitTable, row_index: int) -> tuple[int, ...]:
        label_ids = {self._find_label_id(part) for part in text.split(self._delimiter)}
        return tuple(sorted(label_id for label_id in label_ids if label_id is not None))

    def is_valid_output(self, text: str, table: SplitTable, row_index: int) -> bool:
        if _fold_text(text) == _fold_text(self.empty_text):
            return True
        return all(self._find_label_id(part) is not None for part in text.split(self._delimiter))


def _iterate_delimiters() -> Iterator[str]:
    yield from _SEPARATOR_CHARACTERS
    yield from (f"({index})" for index in count())


class TagSerializer(Serializer):
    """Copies the words, each followed by its tag unless that is `O`: `Ann [B-PER] lives in Rome [B-LOC]`.

    Brackets within words and tags are written as parentheses, so a bracket always delimits a tag.
    """

    def __init__(self, texts: list[str], label_names: list[str]):
        super().__init__([text.translate(_BRACKET_REPLACEMENTS) for text in texts], label_names)
        self._outside_id = label_names.index(OUTSIDE_TAG) if OUTSIDE_TAG in label_names else None
        self.fallback_id = self._outside_id or 0
        """The tag of a word for which the output has none."""

    @property
    def literal_texts(self) -> list[str]:
        return [f"[{text}]" for text in self.texts]

    def render_targets(self, table: SplitTable) -> list[str]:
        return list(map(self._render_row, table.words, table.target_ids.tolist()))

    def render_longest_outputs(self, table: SplitTable) -> list[str]:
        tag_ids = (tag_id for tag_id in range(len(self.texts)) if tag_id != self._outside_id)
        longest_id = max(tag_ids, key=lambda tag_id: len(self.texts[tag_id]))
        return [self._render_row(words, [longest_id] * len(words)) for words in table.words]

    def _render_row(self, words: Sequence[str], tag_ids: Sequence[int]) -> str:
        return " ".join(
            _escape_word(word)
            if tag_id == self._outside_id
            else f"{_escape_word(word)} [{self.texts[tag_id]}]"
            for word, tag_id in zip(words, tag_ids, strict=True)
        )

    def parse_output(self, text: str, table: SplitTable, row_index: int) -> tuple[int, ...]:
        """Give each tag to the word whose copy precedes it.

        The output may omit, repeat, insert, misspell, split or join words.
        """
        words = table.words[row_index]
        # A word may contain spaces, so both texts are aligned as pieces that do not.
        word_pieces = [_split_pieces(_escape_word(word)) for word in words]
        word_indices = [index for index, pieces in enumerate(word_pieces) for _ in pieces]
        parts = _MARKER_PATTERN.split(text)
        segments = list(map(_split_pieces, parts[::2]))
        input_indices = _align_pieces(list(chain(*segments)), list(chain(*word_pieces)))
        tag_ids: dict[int, int] = {}
        stop = 0
        # The last segment has no tag.
        for segment, tag_text in zip(segments, parts[1::2], strict=False):
            stop += len(segment)
            tag_id = self._find_label_id(tag_text)
            if segment and input_indices[stop - 1] >= 0 and tag_id is not None:
                tag_ids.setdefault(word_indices[input_indices[stop - 1]], tag_id)
        return tuple(tag_ids.get(index, self.fallback_id) for index in range(len(words)))

    def is_valid_output(self, text: str, table: SplitTable, row_index: int) -> bool:
        tag_ids = self.parse_output(text, table, row_index)
        return _fold_text(text) == _fold_text(self._render_row(table.words[row_index], tag_ids))


def _escape_word(word: str) -> str:
    return word.translate(_BRACKET_REPLACEMENTS) if _normalize_text(word) else _BLANK_WORD


def _split_pieces(text: str) -> list[str]:
    return unicodedata.normalize("NFKC", text).casefold().split()


def _align_pieces(output_pieces: list[str], input_pieces: list[str]) -> np.ndarray:
    """Return for each output piece the index of the input piece in which it ends, or -1."""
    if "".join(input_pieces).startswith("".join(output_pieces)):
        return _align_pieces_by_characters(output_pieces, input_pieces)
    input_indices = np.full(len(output_pieces), -1)
    matcher = SequenceMatcher(None, output_pieces, input_pieces, autojunk=False)
    for operation, output_start, output_stop, input_start, input_stop in matcher.get_opcodes():
        if operation in ("equal", "replace"):
            indices = _align_pieces_by_characters(
                output_pieces[output_start:output_stop], input_pieces[input_start:input_stop]
            )
            input_indices[output_start:output_stop] = np.where(indices < 0, -1, input_start + indices)
    return input_indices


def _align_pieces_by_characters(output_pieces: list[str], input_pieces: list[str]) -> np.ndarray:
    character_indices = _align_characters("".join(output_pieces), "".join(input_pieces))
    output_lengths = np.fromiter(map(len, output_pieces), np.int64)
    last_indices = np.maximum.reduceat(character_indices, np.cumsum(output_lengths) - output_lengths)
    input_stops = np.cumsum([len(piece) for piece in input_pieces])
    return np.where(last_indices < 0, -1, np.searchsorted(input_stops, last_indices, side="right"))


def _align_characters(output_text: str, input_text: str) -> np.ndarray:
    """Return for each character of `output_text` the index of its counterpart in `input_text`, or -1."""
    if input_text.startswith(output_text):
        return np.arange(len(output_text))
    input_indices = np.full(len(output_text), -1)
    matcher = SequenceMatcher(None, output_text, input_text, autojunk=False)
    for operation, output_start, output_stop, input_start, input_stop in matcher.get_opcodes():
        if operation in ("equal", "replace"):
            # A misspelled range is stretched over the input range that it replaces.
            positions = np.arange(output_stop - output_start) * (input_stop - input_start)
            input_indices[output_start:output_stop] = input_start + positions // (output_stop - output_start)
    return input_indices


SERIALIZER_CLASSES: Mapping[TargetType, type[Serializer]] = {
    "label_set": LabelSetSerializer,
    "tags": TagSerializer,
}
