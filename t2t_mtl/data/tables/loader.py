"""Select the reader for a table by its file suffix or its Python type."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from t2t_mtl.config.data_source import DataFile
from t2t_mtl.data.tables.arrow_reader import (
    is_data_frame,
    read_arrow_table,
    read_data_frame,
    read_parquet,
    to_arrow_table,
)
from t2t_mtl.data.tables.base import ReadContext, StringTable
from t2t_mtl.data.tables.conll_reader import has_table_header, read_conll
from t2t_mtl.data.tables.csv_reader import read_csv
from t2t_mtl.data.tables.json_reader import read_json, read_records
from t2t_mtl.data.tables.text_file import get_format_suffix, is_compressed
from t2t_mtl.errors import UserError

type FileReader = Callable[[DataFile, ReadContext], Iterator[StringTable]]


def _read_excel(data_file: DataFile, context: ReadContext) -> Iterator[StringTable]:
    from t2t_mtl.data.tables.excel_reader import read_excel  # openpyxl is slow to import.

    return read_excel(data_file, context)


_TEXT_READERS_BY_SUFFIX: dict[str, FileReader] = {
    ".csv": read_csv,
    ".tsv": read_csv,
    ".tab": read_csv,
    ".txt": read_csv,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".conll": read_conll,
    ".iob": read_conll,
    ".bio": read_conll,
}
_READERS_BY_SUFFIX = _TEXT_READERS_BY_SUFFIX | {
    ".xlsx": _read_excel,
    ".xlsm": _read_excel,
    ".parquet": read_parquet,
}
_NESTED_RECORD_READERS = (read_json, read_parquet)


def read_table(source: object, context: ReadContext) -> Iterator[StringTable]:
    """Return an iterator over non-empty chunks of the columns `context.column_names`.

    `source` is a `DataFile`, a DataFrame, a `datasets.Dataset`, an Arrow table or an iterable of mappings.
    A chunk is bounded by `CHUNK_ROW_COUNT` rows and by about `CHUNK_CHARACTER_COUNT` characters.
    Notes and the count of skipped rows accumulate in `context` during the iteration.
    """
    if isinstance(source, DataFile):
        return _read_file(source, context)
    if is_data_frame(source):
        return read_data_frame(source, context)
    arrow_table = to_arrow_table(source)
    if arrow_table is not None:
        return read_arrow_table(arrow_table, context)
    if isinstance(source, str | dict) or not isinstance(source, Iterable):
        raise UserError(
            f"{context.source_name} is a {type(source).__name__}. Pass a DataFrame, a Dataset or a list of "
            "dicts."
        )
    return read_records(enumerate(source, 1), context, "row")


def has_table_suffix(name: str) -> bool:
    """Return whether `name` ends with the suffix of a supported file format, which may be compressed."""
    return name.lower().removesuffix(".gz").endswith(tuple(_READERS_BY_SUFFIX))


def _read_file(data_file: DataFile, context: ReadContext) -> Iterator[StringTable]:
    path = Path(data_file.file)
    if not path.is_file():
        raise UserError(f"There is no file {path}. Correct the path.")
    readers = _TEXT_READERS_BY_SUFFIX if is_compressed(data_file) else _READERS_BY_SUFFIX
    read_chunks = readers.get(get_format_suffix(data_file))
    if read_chunks is None:
        raise UserError(
            f"{path} has an unsupported file suffix. Save it as one of {', '.join(_READERS_BY_SUFFIX)}. "
            "A text format may be compressed, as in .csv.gz."
        )
    if not path.stat().st_size:
        raise UserError(f"{path} is empty. It needs a header and at least one row.")
    if context.expansion_paths and read_chunks not in _NESTED_RECORD_READERS:
        raise UserError(
            f"{path} cannot hold the list '{context.expansion_paths[0]}' of nested records. Save it as JSON "
            "Lines or Parquet."
        )
    try:
        is_text_file = get_format_suffix(data_file) == ".txt"
        if context.expects_sentences and is_text_file and not has_table_header(data_file, context):
            read_chunks = read_conll
        yield from read_chunks(data_file, context)
    except (OSError, EOFError, zlib.error) as error:  # The last two come from a damaged gzip stream.
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
