"""The parsers and converters that a task file can name, and the translation of their errors."""

import csv
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pyarrow as pa

from t2t_mtl.config.data_source import RawFileSource
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.sources.benchmarks import classification, extractive_qa, generation, superglue
from t2t_mtl.data.sources.benchmarks.base import BenchmarkDirectory, Parser, Row
from t2t_mtl.data.split_table import validate_required_columns
from t2t_mtl.data.tables.base import STRING_TYPE
from t2t_mtl.errors import UserError, get_first_line

_CONVERSION_BATCH_SIZE = 4096
_MALFORMED_DATA_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    csv.Error,
    ElementTree.ParseError,
)


class _Converter(NamedTuple):
    convert_row: Callable[[Row], Iterator[Row]]
    """Yields the task's rows for one row of the Hub's copy."""
    column_names: list[str]
    """The Hub's columns that `convert_row` reads."""


# By the task file's `raw.reader`.
_PARSERS: dict[str, Parser] = {
    "glue": classification.parse_glue,
    "multinli": classification.parse_multinli,
    "sst": classification.parse_sst,
    "squad": extractive_qa.parse_squad,
    "srl": extractive_qa.parse_srl,
    "zre": extractive_qa.parse_zre,
    "schema": extractive_qa.parse_winograd,
    "iwslt": generation.parse_iwslt,
    "cnn_dailymail": generation.parse_cnn_dailymail,
    "woz": generation.parse_woz,
    "wikisql": generation.parse_wikisql,
    "superglue": superglue.parse_flat_records,
    "axb": superglue.parse_axb,
    "multirc": superglue.parse_multirc,
    "record": superglue.parse_record,
    "wsc": superglue.parse_wsc,
}
# By the task file's `convert`.
_CONVERTERS: dict[str, _Converter] = {
    "multinli": _Converter(classification.convert_multinli, ["premise", "hypothesis", "label"]),
    "sst": _Converter(classification.convert_sst, ["text", "label"]),
    "squad": _Converter(extractive_qa.convert_squad, ["question", "context", "answers"]),
    "srl": _Converter(extractive_qa.convert_srl, ["sentence", "question", "answers"]),
    "zre": _Converter(extractive_qa.convert_zre, ["relation", "question", "subject", "context", "answers"]),
    "schema": _Converter(extractive_qa.convert_winograd, ["sentence", "question", "options", "answer"]),
    "cnn_dailymail": _Converter(generation.convert_cnn_dailymail, ["article", "highlights"]),
    "woz": _Converter(generation.convert_woz, ["dialogue_idx", "dialogue"]),
    "wikisql": _Converter(generation.convert_wikisql, ["question", "table", "sql"]),
    "axb": _Converter(superglue.convert_axb, ["sentence1", "sentence2", "idx", "label"]),
    "multirc": _Converter(superglue.convert_multirc, ["paragraph", "question", "answer", "idx", "label"]),
    "record": _Converter(superglue.convert_record, ["passage", "query", "entities", "answers", "idx"]),
}


def parse_raw_files(
    task: TaskDefinition, raw_files: RawFileSource, directory: Path, split_name: str
) -> pa.Table:
    """Parse the files under `directory` that `split_name` lists, separated by `+`, into one table."""
    benchmark_directory = BenchmarkDirectory(directory, raw_files, task.classes, task.inputs)
    parse_file = _PARSERS[raw_files.reader]
    try:
        rows: list[Row] = []
        for file_name in split_name.split("+"):
            rows.extend(parse_file(benchmark_directory, file_name))
        return _build_table(rows)
    except OSError as error:
        raise UserError(
            f"{task.name}: cannot read {error.filename} ({error.strerror}). Download it from "
            f"{raw_files.origin}"
        ) from error
    except _MALFORMED_DATA_ERRORS as error:
        raise UserError(
            f"{task.name}: {benchmark_directory.current_location} is malformed ({_format_cause(error)}). "
            f"Download it again from {raw_files.origin}"
        ) from error


def convert_hub_table(table: pa.Table, converter_name: str, source_name: str) -> pa.Table:
    """Convert `table`, which has the columns of a copy on the Hub, to the task's columns."""
    if converter_name not in _CONVERTERS:
        raise UserError(
            f"{source_name} cannot be converted as '{converter_name}'. Choose from: {', '.join(_CONVERTERS)}."
        )
    converter = _CONVERTERS[converter_name]
    validate_required_columns(table, converter.column_names, source_name)
    try:
        rows: list[Row] = []
        for batch in table.select(converter.column_names).to_batches(_CONVERSION_BATCH_SIZE):
            for hub_row in batch.to_pylist():
                rows.extend(converter.convert_row(hub_row))
        return _build_table(rows)
    except _MALFORMED_DATA_ERRORS as error:
        raise UserError(
            f"{source_name} does not have the expected schema ({_format_cause(error)}). Use --data-dir with "
            "the original files."
        ) from error


def _build_table(rows: list[Row]) -> pa.Table:
    """Build a table in which a column without any value, such as withheld answers, has the type string."""
    table = pa.Table.from_pylist(rows)
    fields = [
        field.with_type(STRING_TYPE) if pa.types.is_null(field.type) else field for field in table.schema
    ]
    return table.cast(pa.schema(fields))


def _format_cause(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else get_first_line(error)
