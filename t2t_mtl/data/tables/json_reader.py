"""Read JSON Lines, the JSON layouts that pandas and `datasets` write, and records in memory."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, TextIO

from t2t_mtl.config.data_source import DataFile
from t2t_mtl.data.tables.base import PositionUnit, ReadContext, StringTable, build_chunks
from t2t_mtl.data.tables.nested_records import Record, flatten_records
from t2t_mtl.data.tables.record_keys import RecordKeyResolver
from t2t_mtl.data.tables.record_paths import (
    ABSENT,
    PATH_SEPARATOR,
    find_key,
    is_index,
    list_leaf_paths,
    to_builtin,
    to_json_value,
)
from t2t_mtl.data.tables.strings import format_names
from t2t_mtl.data.tables.text_file import (
    BYTE_ORDER_MARK,
    MAX_LINE_LENGTH,
    get_format_suffix,
    iterate_lines,
    open_text_file,
)
from t2t_mtl.errors import UserError

# Numbers keep their original spelling, as they do in a CSV file.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=float)
_DECODE_ERRORS = (json.JSONDecodeError, RecursionError)
MAX_DOCUMENT_LENGTH = 250_000_000


def read_json(data_file: DataFile, context: ReadContext) -> Iterator[StringTable]:
    with open_text_file(data_file, context) as stream:
        leading_lines = _read_leading_lines(stream)
        if not leading_lines:
            return
        stream.seek(0)
        position_unit: PositionUnit
        records: Iterable[tuple[int, Any]]
        if _is_json_lines(leading_lines, data_file):
            position_unit = "line"
            records = _parse_json_lines(stream, context)
        else:
            position_unit = "record"
            records = enumerate(_extract_records(_parse_document(stream, context), context), 1)
        if data_file.columns:
            records = ((number, _name_cells(data_file.columns, record)) for number, record in records)
        yield from read_records(records, context, position_unit)


def read_records(
    numbered_records: Iterable[tuple[int, Any]], context: ReadContext, position_unit: PositionUnit
) -> Iterator[StringTable]:
    """Return the chunks of `numbered_records`, which are pairs of a position and a mapping.

    A key that a record lacks is an empty cell, provided that at least one record has that key.
    """
    try:
        yield from build_chunks(
            _select_cells(numbered_records, context, position_unit), context, position_unit
        )
    except RecursionError as error:
        raise _build_nesting_error(context) from error


def _build_nesting_error(context: ReadContext) -> UserError:
    return UserError(f"{context.source_name} is nested too deeply to be a table.")


def _select_cells(
    numbered_records: Iterable[tuple[int, Any]], context: ReadContext, position_unit: PositionUnit
) -> Iterator[tuple[int, list[str | None]]]:
    key_resolver = RecordKeyResolver(context)
    mappings = _select_mappings(numbered_records, context, position_unit)
    for row_number, record in flatten_records(mappings, context, position_unit):
        cells = [record.get(key) for key in key_resolver.resolve_keys(tuple(record))]
        for index, value in enumerate(cells):
            if type(value) is not str:
                position = f"{position_unit} {row_number}"
                cells[index] = _format_value(value, context.column_names[index], position, context)
        yield row_number, cells
    key_resolver.validate_columns()


def _select_mappings(
    numbered_records: Iterable[tuple[int, Any]], context: ReadContext, position_unit: PositionUnit
) -> Iterator[tuple[int, Record]]:
    for row_number, record in numbered_records:
        if isinstance(record, Mapping):
            yield row_number, record
        else:
            context.reject_row(
                f"{position_unit} {row_number}", "it is not an object with a key for each column"
            )


def _read_leading_lines(stream: TextIO) -> list[str]:
    """Return the first two non-blank lines. A whole document may be one line, so a longer line is split."""
    lines = iter(lambda: stream.readline(MAX_LINE_LENGTH), "")
    stripped_lines = (line.removeprefix(BYTE_ORDER_MARK).strip() for line in lines)
    return list(islice(filter(None, stripped_lines), 2))


def _is_json_lines(leading_lines: list[str], data_file: DataFile) -> bool:
    """Detect JSON Lines from the first two non-blank lines.

    Both layouts occur under both suffixes, so the suffix decides only where the content is ambiguous.
    """
    suffix = get_format_suffix(data_file)
    try:
        first_value = _DECODER.decode(leading_lines[0])
    except _DECODE_ERRORS:
        first_line = leading_lines[0]
        opens_document = first_line.startswith("[") or first_line == "{"
        return suffix != ".json" and not opens_document
    if len(leading_lines) > 1:
        return True
    return suffix == ".jsonl" and not isinstance(first_value, list)


def _parse_json_lines(stream: TextIO, context: ReadContext) -> Iterator[tuple[int, Any]]:
    for line_number, line in enumerate(iterate_lines(stream, context), 1):
        if not line.strip():
            continue
        try:
            value = _DECODER.decode(line)
        except _DECODE_ERRORS as error:
            cause = getattr(error, "msg", "nested too deeply")
            context.reject_row(f"line {line_number}", f"it is not valid JSON ({cause})")
        else:
            yield line_number, value


def _parse_document(stream: TextIO, context: ReadContext) -> Any:
    text = stream.read(MAX_DOCUMENT_LENGTH + 1)
    if len(text) > MAX_DOCUMENT_LENGTH:
        raise UserError(
            f"{context.source_name} is longer than the limit of {MAX_DOCUMENT_LENGTH:,} characters for one "
            "JSON document. Save it as JSON Lines."
        )
    try:
        return _DECODER.decode(text.removeprefix(BYTE_ORDER_MARK))
    except json.JSONDecodeError as error:
        raise UserError(
            f"{context.source_name}, line {error.lineno} is not valid JSON: {error.msg}."
        ) from error
    except RecursionError as error:
        raise _build_nesting_error(context) from error


def _extract_records(document: Any, context: ReadContext) -> Iterable[Any]:
    """Return the records of a JSON `document`. The comments name each layout by its pandas `orient`."""
    if isinstance(document, list):  # records
        return document
    if not isinstance(document, dict):
        return [document]

    values = list(document.values())
    paths_by_key = _group_paths_by_key(document, context)
    if len(paths_by_key) == 1 and _is_record_list(document, *next(iter(paths_by_key.items()))):
        [key] = paths_by_key
        # The paths start at the document, whose list holds the records. A list of one can be expanded.
        is_expanded = bool(context.for_each) and not find_key(document, context.for_each or "")[1]
        return ({key: [record] if is_expanded else record} for record in document[key])
    is_keyed_by_column = bool(paths_by_key)
    if all(isinstance(value, dict) for value in values):
        if not is_keyed_by_column:  # index
            return values
        row_keys = dict.fromkeys(chain.from_iterable(values))  # columns
        return ({name: column.get(key) for name, column in document.items()} for key in row_keys)
    if not is_keyed_by_column:
        return _extract_nested_records(document, context)
    is_conversation = bool(context.chat) and _is_table(document[next(iter(paths_by_key))])
    if is_conversation or not all(isinstance(value, list) for value in values):
        return [document]
    if len(set(map(len, values))) > 1:  # list
        raise UserError(
            f"The columns of {context.source_name} differ in length. Each needs one value per row."
        )
    return (dict(zip(document, row, strict=True)) for row in zip(*values, strict=True))


def _group_paths_by_key(document: dict[str, Any], context: ReadContext) -> dict[str, list[str]]:
    """Return, for each key of `document` that starts a requested path, the rest of those paths."""
    paths_by_key: dict[str, list[str]] = {}
    for path in (*context.column_names, *context.expansion_paths):
        key, remainder = find_key(document, path)
        if key is not ABSENT:
            paths_by_key.setdefault(key, []).append(remainder)
    return paths_by_key


def _is_record_list(document: dict[str, Any], key: str, paths: list[str]) -> bool:
    """Return whether the key holds a list of records, into each of which a path leads without an index."""
    has_index = any(is_index(path.partition(PATH_SEPARATOR)[0]) for path in paths)
    return _is_table(document[key]) and any(paths) and not has_index


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _extract_nested_records(document: dict[str, Any], context: ReadContext) -> Iterable[Any]:
    """Return the records that `document` holds under one key, as in the `table` and `split` layouts."""
    lists = {key: value for key, value in document.items() if value and isinstance(value, list)}
    table_keys = [key for key, value in lists.items() if _is_table(value)]
    if len(table_keys) > 1:
        raise UserError(
            f"{context.source_name} contains several tables ({', '.join(table_keys)}). Save each in a "
            "separate file."
        )
    if table_keys:
        return lists[table_keys[0]]
    if "columns" in lists and "data" in lists:
        return (_name_cells(lists["columns"], row) for row in lists["data"])
    return [document]


def _name_cells(column_names: list[Any], row: Any) -> Any:
    """Convert a list of cells to a record. Leave a malformed row for `read_records` to reject."""
    if isinstance(row, list) and len(row) == len(column_names):
        return dict(zip(column_names, row, strict=True))
    return row


def _format_value(value: Any, column_name: str, position: str, context: ReadContext) -> str | None:
    if isinstance(value, tuple) or getattr(value, "ndim", 0) > 0:
        value = to_builtin(value)
    if isinstance(value, list) and column_name in context.list_column_names:
        context.list_valued_names.add(column_name)
        return json.dumps(value, ensure_ascii=False, default=to_json_value)
    if isinstance(value, dict) and value:
        raise UserError(
            f"{context.source_name}, {position}: '{column_name}' contains several values. Name one by its "
            f"path: {format_names(list_leaf_paths(value, column_name))}."
        )
    if isinstance(value, list | dict):
        raise UserError(
            f"{context.source_name}, {position}: '{column_name}' contains several values. It must be one "
            "string or number."
        )
    # Only NaN and NaT differ from themselves.
    if value is None or value != value:
        return None
    return str(value)
