"""Read CoNLL files: one word per line with its annotations, and a blank line after each sentence."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from t2t_mtl.config.data_source import DataFile
from t2t_mtl.data.tables.base import ReadContext, StringTable
from t2t_mtl.data.tables.json_reader import read_records
from t2t_mtl.data.tables.text_file import iterate_lines, open_text_file
from t2t_mtl.errors import UserError

MAX_SENTENCE_LENGTH = 100_000
_COLUMN_NAMES_BY_COUNT = {
    1: ["tokens"],
    2: ["tokens", "tags"],
    3: ["tokens", "pos", "tags"],
    4: ["tokens", "pos", "chunks", "tags"],
}
_DOCUMENT_MARKER = "-DOCSTART-"
# As in `# text = ...`, `# id 17` and `# newdoc`. The line `# O` is the word # with its tag.
_COMMENT_PATTERN = re.compile(r"# (.*=|id |newdoc|newpar)")
_HEADER_DELIMITER_PATTERN = re.compile(r'[\t,;|"]')

type _Sentence = list[tuple[int, list[str]]]
"""The line number and the cells of each word."""


def read_conll(data_file: DataFile, context: ReadContext) -> Iterator[StringTable]:
    """Return the chunks of one row per sentence. Its position is that of its first word."""
    with open_text_file(data_file, context) as stream:
        sentences = _parse_sentences(iterate_lines(stream, context), context)
        yield from read_records(_build_records(sentences, data_file, context), context, "line")


def has_table_header(data_file: DataFile, context: ReadContext) -> bool:
    """Return whether the first line with text has a requested column name, which a CoNLL file's does not."""
    with open_text_file(data_file, context) as stream:
        first_line = next(filter(str.strip, iterate_lines(stream, context)), "")
    return context.count_matching_columns(_HEADER_DELIMITER_PATTERN.split(first_line)) > 0


def _parse_sentences(lines: Iterable[str], context: ReadContext) -> Iterator[_Sentence]:
    sentence: _Sentence = []
    for line_number, line in enumerate(lines, 1):
        cells = _split_line(line)
        if not cells or cells[0] == _DOCUMENT_MARKER:
            if sentence:
                yield sentence
            sentence = []
        elif sentence or not _COMMENT_PATTERN.match(line):
            sentence.append((line_number, cells))
        if len(sentence) > MAX_SENTENCE_LENGTH:
            raise UserError(
                f"{context.source_name}, line {sentence[0][0]}: the sentence is longer than the limit of "
                f"{MAX_SENTENCE_LENGTH:,} words. Put a blank line after each sentence."
            )
    if sentence:
        yield sentence


def _split_line(line: str) -> list[str]:
    """Split at tabs, or else at spaces. Any other whitespace, such as a no-break space, is part of a word."""
    line = line.strip(" \t\r\n")
    if not line.strip():
        return []
    cells = (cell.strip(" ") for cell in line.split("\t" if "\t" in line else " "))
    return list(filter(None, cells))


def _build_records(
    sentences: Iterable[_Sentence], data_file: DataFile, context: ReadContext
) -> Iterator[tuple[int, dict[str, Any]]]:
    column_names = data_file.columns
    for sentence in sentences:
        column_names = column_names or _select_column_names(sentence, context)
        for line_number, cells in sentence:
            if len(cells) != len(column_names):
                reason = f"it has {len(cells)} column(s) instead of {len(column_names)}"
                context.reject_row(f"line {line_number}", reason)
                break
        else:
            columns = zip(*(cells for _, cells in sentence), strict=True)
            yield sentence[0][0], dict(zip(column_names, map(list, columns), strict=True))


def _select_column_names(first_sentence: _Sentence, context: ReadContext) -> list[str]:
    cell_counts = [len(cells) for _, cells in first_sentence]
    column_count = max(dict.fromkeys(cell_counts), key=cell_counts.count)
    if column_count not in _COLUMN_NAMES_BY_COUNT:
        hint = context.format_option_hint("columns", ["id", "tokens", "lemma", "pos", "tags"])
        raise UserError(
            f"{context.source_name}, line {first_sentence[0][0]} has {column_count:,} columns, and only up "
            f"to {len(_COLUMN_NAMES_BY_COUNT)} have default names. To name each of them, {hint}."
        )
    return _COLUMN_NAMES_BY_COUNT[column_count]
