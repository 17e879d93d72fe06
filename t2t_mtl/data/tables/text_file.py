"""Open a text file in its encoding and compression, and read lines of bounded length."""

import gzip
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from t2t_mtl.config.data_source import DataFile
from t2t_mtl.data.tables.base import ReadContext
from t2t_mtl.errors import UserError

BYTE_ORDER_MARK = "\ufeff"
MAX_LINE_LENGTH = 20_000_000
_GZIP_SUFFIX = ".gz"
_SIGNATURE_BYTE_COUNT = 4


def is_compressed(data_file: DataFile) -> bool:
    return data_file.file.lower().endswith(_GZIP_SUFFIX)


def get_format_suffix(data_file: DataFile) -> str:
    """Return the lowercase suffix that names the format: `.csv` for both `a.csv` and `a.CSV.gz`."""
    return Path(data_file.file.lower().removesuffix(_GZIP_SUFFIX)).suffix


@contextmanager
def open_text_file(data_file: DataFile, context: ReadContext) -> Iterator[TextIO]:
    """Open `data_file`, and translate a `UnicodeError` inside the block to `UserError`.

    UTF-8, UTF-16 and UTF-32 are detected from the first bytes. Code pages cannot be told apart reliably, so
    they require the `encoding` option.
    """
    with _open_file(data_file, "rb") as binary_stream:
        encoding = data_file.encoding or json.detect_encoding(binary_stream.read(_SIGNATURE_BYTE_COUNT))
    try:
        stream = _open_file(data_file, "rt", encoding=encoding)
    except LookupError as error:
        raise UserError(
            f"{data_file.file}: there is no encoding '{encoding}'. Try cp1252 or utf-8."
        ) from error
    try:
        with stream:
            yield stream
    except UnicodeError as error:
        line_number = _find_undecodable_line(data_file, encoding, context) or 1
        encoding_name = encoding.removesuffix("-sig").upper()
        hint = context.format_option_hint("encoding", "cp1252")
        raise UserError(
            f"{data_file.file}, line {line_number} is not in the encoding {encoding_name}. Save the file as "
            f"UTF-8 or, for a Windows code page, {hint}."
        ) from error


def iterate_lines(stream: TextIO, context: ReadContext) -> Iterator[str]:
    """Yield the lines of `stream`, without the byte order mark that starts each of several joined files."""
    line_number = 1
    while line := stream.readline(MAX_LINE_LENGTH + 1):
        if len(line) > MAX_LINE_LENGTH:
            raise UserError(
                f"{context.source_name}, line {line_number} is longer than the limit of {MAX_LINE_LENGTH:,} "
                "characters. Check that the file is a table with one row per line."
            )
        yield line.removeprefix(BYTE_ORDER_MARK)
        line_number += 1


def _open_file(data_file: DataFile, mode: str, **options: Any) -> Any:
    open_function: Any = gzip.open if is_compressed(data_file) else open
    return open_function(data_file.file, mode, **options)


def _find_undecodable_line(data_file: DataFile, encoding: str, context: ReadContext) -> int | None:
    with _open_file(data_file, "rt", encoding=encoding, errors="replace") as stream:
        for line_number, line in enumerate(iterate_lines(stream, context), 1):
            if "\N{REPLACEMENT CHARACTER}" in line:
                return line_number
    return None
