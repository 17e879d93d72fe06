"""The output file of `predict`, in the format that its suffix names."""

import csv
import gzip
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import IO, Any

from t2t_mtl.atomic_write import translate_write_errors
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.errors import UserError
from t2t_mtl.output_guard import open_output_path, validate_output_path
from t2t_mtl.runs.schema import JsonObject
from t2t_mtl.text_escaping import escape_spreadsheet_cell

MAX_EXCEL_ROW_COUNT = 2**20 - 1
_COMMAND_NAME = "predict"
_GZIP_SUFFIX = ".gz"
_PARQUET_BATCH_CELL_COUNT = 2**18
_FLAG_DEFAULTS = {"truncated": False, "cut_off": False}


@dataclass(frozen=True)
class _Spool:
    """Records in a temporary JSON Lines file, which can be read several times."""

    file: IO[str]

    def iterate_lines(self) -> Iterator[str]:
        self.file.seek(0)
        return iter(self.file)

    def iterate_records(self) -> Iterator[JsonObject]:
        return map(json.loads, self.iterate_lines())

    def iterate_rows(self) -> Iterator[JsonObject]:
        """Yield the records with a key for each label's or option's probability, and with all the flags."""
        for record in self.iterate_records():
            probabilities = record.pop("probabilities", {})
            items = probabilities.items() if isinstance(probabilities, dict) else enumerate(probabilities)
            flags = {name: record.pop(name, default) for name, default in _FLAG_DEFAULTS.items()}
            yield record | {f"probability_{name}": value for name, value in items} | flags

    def find_column_names(self) -> list[str]:
        """Return the keys of any row of `iterate_rows`. Rows may differ in their number of options."""
        names = dict.fromkeys(name for row in self.iterate_rows() for name in row)
        return sorted(names, key=lambda name: name in _FLAG_DEFAULTS)


def _open_text(path: Path) -> IO[str]:
    if path.suffix.lower() == _GZIP_SUFFIX:
        return gzip.open(path, "wt", encoding="utf-8", newline="")
    return path.open("w", encoding="utf-8", newline="")


def _write_json_lines(spool: _Spool, path: Path) -> None:
    with _open_text(path) as file:
        file.writelines(spool.iterate_lines())


def _write_json(spool: _Spool, path: Path) -> None:
    with _open_text(path) as file:
        file.write("[")
        for index, line in enumerate(spool.iterate_lines()):
            file.write((",\n" if index else "\n") + line.rstrip())
        file.write("\n]\n")


def _iterate_table(spool: _Spool, convert_text: Callable[[str], Any]) -> Iterator[list[Any]]:
    """Yield the header and the rows, with each list as JSON, and `convert_text` applied to each string."""

    def convert_cell(value: Any) -> Any:
        if isinstance(value, list):
            value = json.dumps(value, ensure_ascii=False)
        return convert_text(value) if isinstance(value, str) else value

    column_names = spool.find_column_names()
    rows = (map(row.get, column_names) for row in spool.iterate_rows())
    for values in chain([column_names], rows):
        yield list(map(convert_cell, values))


def _write_conll(spool: _Spool, path: Path) -> None:
    with _open_text(path) as file:
        for record in spool.iterate_records():
            # Whitespace within a word would be read as a column separator.
            words = ("_".join(word.split()) or "_" for word in record["words"])
            lines = (f"{word}\t{tag}\n" for word, tag in zip(words, record["prediction"], strict=True))
            file.write("".join(lines) + "\n")


def _write_delimited(spool: _Spool, path: Path, delimiter: str) -> None:
    with _open_text(path) as file:
        csv.writer(file, delimiter=delimiter).writerows(_iterate_table(spool, escape_spreadsheet_cell))


def _write_excel(spool: _Spool, path: Path) -> None:
    from openpyxl import Workbook  # openpyxl is slow to import.
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("predictions")

    def create_text_cell(text: str) -> Any:
        # XML cannot contain these control characters. Excel decodes this notation.
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub(lambda match: f"_x{ord(match[0]):04X}_", text))
        cell.data_type = "s"  # Otherwise openpyxl stores text such as `=1+1` as a formula.
        return cell

    for values in _iterate_table(spool, create_text_cell):
        sheet.append(values)
    workbook.save(path)


def _write_parquet(spool: _Spool, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    column_names = spool.find_column_names()
    batch_size = max(1, _PARQUET_BATCH_CELL_COUNT // len(column_names))

    def iterate_tables() -> Iterator[pa.Table]:
        for rows in batched(spool.iterate_rows(), batch_size):
            yield pa.table({name: [row.get(name) for row in rows] for name in column_names})

    # A column or a list without any value is text.
    default_types = {pa.null(): pa.string(), pa.list_(pa.null()): pa.list_(pa.string())}
    inferred_schema = pa.unify_schemas(
        [table.schema for table in iterate_tables()], promote_options="permissive"
    )
    schema = pa.schema({field.name: default_types.get(field.type, field.type) for field in inferred_schema})
    with pq.ParquetWriter(path, schema) as writer:
        for table in iterate_tables():
            writer.write_table(table.cast(schema))


type _Writer = Callable[[_Spool, Path], None]

_TEXT_WRITERS: dict[str, _Writer] = {
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
    ".json": _write_json,
    ".csv": partial(_write_delimited, delimiter=","),
    ".tsv": partial(_write_delimited, delimiter="\t"),
    ".conll": _write_conll,
}
_BINARY_WRITERS: dict[str, _Writer] = {".xlsx": _write_excel, ".parquet": _write_parquet}


class PredictionFile:
    """Raises `UserError` on construction if `path` has an unknown suffix or must not be replaced."""

    def __init__(self, path: Path):
        self._path = path
        self._writer = _select_writer(path)
        validate_output_path(path, _COMMAND_NAME)

    def validate_task(self, task: TaskDefinition) -> None:
        if self._writer is _write_conll and not task.kind_spec.has_word_input:
            raise UserError(
                f"A .conll file has a tag for each word, but {task.name} is a {task.kind} task. Pass an "
                "--output that ends in .jsonl or .csv."
            )

    def validate_row_count(self, row_count: int) -> None:
        if self._writer is _write_excel and row_count > MAX_EXCEL_ROW_COUNT:
            raise UserError(
                f"The input has {row_count:,} rows, but a worksheet holds {MAX_EXCEL_ROW_COUNT:,}. Pass an "
                "--output that ends in .csv or .parquet."
            )

    def write_records(self, records: Iterable[JsonObject]) -> None:
        # The spool has no name, so a process that is killed while it predicts leaves no file.
        with translate_write_errors(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile("w+", encoding="utf-8", dir=self._path.parent) as file:
                file.writelines(json.dumps(record) + "\n" for record in records)
                with open_output_path(self._path, _COMMAND_NAME) as temporary_path:
                    self._writer(_Spool(file), temporary_path)


def _select_writer(path: Path) -> _Writer:
    name = path.name.lower()
    is_compressed = name.endswith(_GZIP_SUFFIX)
    writers = _TEXT_WRITERS if is_compressed else _TEXT_WRITERS | _BINARY_WRITERS
    suffix = Path(name.removesuffix(_GZIP_SUFFIX)).suffix or ".jsonl"
    if suffix not in writers:
        raise UserError(
            f"{path} has an unsupported file suffix. Pass an --output that ends in one of "
            f"{', '.join([*_BINARY_WRITERS, *_TEXT_WRITERS])}. A text format may add {_GZIP_SUFFIX}."
        )
    return writers[suffix]
