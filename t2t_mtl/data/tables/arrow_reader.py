"""Read tables with typed columns: Parquet files, Arrow tables, DataFrames and `datasets.Dataset`s."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from t2t_mtl.config.data_source import DataFile
from t2t_mtl.data.tables.base import STRING_TYPE, ReadContext, StringColumn, StringTable, split_record_batch
from t2t_mtl.data.tables.json_reader import read_records
from t2t_mtl.data.tables.record_paths import ABSENT, PATH_SEPARATOR, find_key, is_index
from t2t_mtl.data.tables.strings import format_names
from t2t_mtl.errors import UserError, get_first_line

_ZERO_TIME_SUFFIX_PATTERN = r"( 00:00:00)?(\.0+)?$"
_READ_BUFFER_SIZE = 1 << 20
# A batch is decoded before its size is known, so it must fit in memory even if its cells are documents.
_PARQUET_BATCH_ROW_COUNT = 2048


def read_parquet(data_file: DataFile, context: ReadContext) -> Iterator[StringTable]:
    if data_file.columns:
        raise UserError(f"{data_file.file} stores the names of its columns. Remove the option `columns`.")
    try:
        with pq.ParquetFile(data_file.file, pre_buffer=False, buffer_size=_READ_BUFFER_SIZE) as parquet_file:
            schema = parquet_file.schema_arrow
            field_names = _select_nested_fields(schema, context) or list(
                _resolve_field_names(schema, context).values()
            )
            batches = parquet_file.iter_batches(_PARQUET_BATCH_ROW_COUNT, columns=field_names)
            yield from _read_batches(schema, batches, context)
    except pa.ArrowException as error:
        raise UserError(
            f"{data_file.file} is not a readable Parquet file ({get_first_line(error)})."
        ) from error


def read_arrow_table(table: pa.Table, context: ReadContext) -> Iterator[StringTable]:
    return _read_batches(table.schema, table.to_batches(), context)


def is_data_frame(source: Any) -> bool:
    """Detect the type by an attribute, so that pandas does not have to be imported."""
    return hasattr(source, "iloc")


def read_data_frame(frame: Any, context: ReadContext) -> Iterator[StringTable]:
    """Convert only the requested columns: to Arrow, or to records if one of them has nested values."""
    header = [str(name) for name in frame.columns]
    root_names = list_root_names(header, context)
    root_columns = frame.iloc[:, [header.index(name) for name in root_names]]
    object_cells = root_columns.select_dtypes(exclude=["number", "bool"]).to_numpy().flat
    if any(isinstance(cell, list | tuple | dict | np.ndarray) for cell in object_cells):
        context.header_names |= dict.fromkeys(header)
        return read_records(enumerate(root_columns.to_dict("records"), 1), context, "row")
    column_indices = context.resolve_column_indices(header)
    columns = {name: _convert_series(frame.iloc[:, index]) for name, index in column_indices.items()}
    return read_arrow_table(pa.table(columns), context)


def list_root_names(header: Sequence[str], context: ReadContext) -> list[str]:
    """Return the names in `header` that are a requested column, or that start a requested path."""
    keys = dict.fromkeys(header)
    root_names = (find_key(keys, path)[0] for path in (*context.column_names, *context.expansion_paths))
    return [name for name in dict.fromkeys(root_names) if name is not ABSENT]


def to_arrow_table(source: Any) -> pa.Table | None:
    """Convert a `datasets.Dataset` or an Arrow table. Return None for any other `source`.

    The type is detected by its attributes, so that `datasets` does not have to be imported.
    """
    if isinstance(source, pa.Table):
        return source
    if hasattr(source, "with_format") and hasattr(source, "num_rows") and not isinstance(source, dict):
        table = source.with_format("arrow")[:]
        return table.replace_schema_metadata(source.features.arrow_schema.metadata)
    return None


def _convert_series(series: Any) -> pa.Array:
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # The column has mixed types.
        return pa.array(series.astype(object).map(str, na_action="ignore"), STRING_TYPE, from_pandas=True)


def _resolve_field_names(schema: pa.Schema, context: ReadContext) -> dict[str, str]:
    """Map each requested column to its name in `schema`."""
    column_indices = context.resolve_column_indices(schema.names)
    return {name: schema.names[index] for name, index in column_indices.items()}


def _select_nested_fields(schema: pa.Schema, context: ReadContext) -> list[str]:
    """Return the fields to read as records, or none if no requested column is nested."""
    root_names = list_root_names(schema.names, context)
    field_types = dict(zip(schema.names, schema.types, strict=True))
    if any(pa.types.is_nested(field_types[name]) for name in root_names):
        return root_names
    if context.expansion_paths:
        raise UserError(
            f"{context.source_name} has no list '{context.expansion_paths[0]}'. Its columns are "
            f"{format_names(schema.names)}. Correct the name."
        )
    return []


def _read_class_names(schema: pa.Schema, column_names: Iterable[str]) -> dict[str, list[str]]:
    """Return the class names of each column that the metadata of `schema` declares a `ClassLabel`.

    A column may also be a path to one, or a list of them.
    """
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    class_names = {name: _find_class_names(features, name) for name in column_names}
    return {name: names for name, names in class_names.items() if names}


def _find_class_names(feature: Any, path: str) -> list[str]:
    if isinstance(feature, list):  # Releases of `datasets` before 4.0 write a list of records so.
        feature = {"_type": "List", "feature": feature[0]}
    if not isinstance(feature, dict):
        return []
    if not isinstance(feature.get("_type"), str):  # A record.
        key, remainder = find_key(feature, path)
        return [] if key is ABSENT else _find_class_names(feature[key], remainder)
    if "feature" not in feature:
        return feature.get("names", [])
    segment, _, remainder = path.partition(PATH_SEPARATOR)
    return _find_class_names(feature["feature"], remainder if is_index(segment) else path)


def _read_batches(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], context: ReadContext
) -> Iterator[StringTable]:
    if nested_field_names := _select_nested_fields(schema, context):
        context.header_names |= dict.fromkeys(schema.names)
        chunks = _read_nested_batches(nested_field_names, batches, context)
    else:
        chunks = _read_flat_batches(schema, batches, context)
    class_names = _read_class_names(schema, context.column_names)
    for chunk in chunks:
        yield replace(chunk, class_names=class_names)


def _read_nested_batches(
    field_names: list[str], batches: Iterable[pa.RecordBatch], context: ReadContext
) -> Iterator[StringTable]:
    def convert_batch(batch: pa.RecordBatch) -> list[dict[str, Any]]:
        # A scalar has the same text as in a table without nested columns.
        columns = [
            column if pa.types.is_nested(column.type) else _convert_to_strings(column, name, context)
            for name, column in zip(field_names, batch.columns, strict=True)
        ]
        return pa.record_batch(columns, field_names).to_pylist()

    selected_batches = (batch.select(field_names) for batch in batches)
    bounded_batches = chain.from_iterable(map(split_record_batch, selected_batches))
    records = chain.from_iterable(map(convert_batch, bounded_batches))
    return read_records(enumerate(records, 1), context, "row")


def _read_flat_batches(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], context: ReadContext
) -> Iterator[StringTable]:
    field_names = _resolve_field_names(schema, context)
    next_row_number = 1
    selected_batches = (batch.select(list(field_names.values())) for batch in batches)
    for batch in chain.from_iterable(map(split_record_batch, selected_batches)):
        columns: dict[str, StringColumn] = dict.fromkeys(
            context.column_names, pa.nulls(len(batch), STRING_TYPE)
        )
        for name, column in zip(field_names, batch.columns, strict=True):
            columns[name] = _convert_to_strings(column, name, context)
        row_numbers = range(next_row_number, next_row_number + len(batch))
        next_row_number = row_numbers.stop
        yield StringTable.from_columns(
            columns, row_numbers, "row", context.source_name, context.indented_column_name
        )


def _convert_to_strings(column: pa.Array, column_name: str, context: ReadContext) -> pa.Array:
    """Format the values of `column` as they would appear in a CSV file."""
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    if pa.types.is_boolean(column.type):  # Capitalized, as Python and pandas write them.
        column = pc.if_else(column, "True", "False")
    if pa.types.is_timestamp(column.type):
        return pc.replace_substring_regex(column.cast(STRING_TYPE), _ZERO_TIME_SUFFIX_PATTERN, "")
    try:
        return column.cast(STRING_TYPE)
    except pa.ArrowException as error:
        raise UserError(
            f"{context.source_name}: '{column_name}' has the type {column.type}. Convert it to text or "
            "numbers."
        ) from error
