"""The input (`ReadContext`) and the output (`StringTable`) of every table reader."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2t_mtl.data.tables.strings import format_names, format_yaml_value, normalize_column_name, quote_text
from t2t_mtl.errors import UserError
from t2t_mtl.indentation import INDENTATION_PATTERN

CHUNK_ROW_COUNT = 16_384
CHUNK_CHARACTER_COUNT = 4_000_000
MAX_CELL_LENGTH = 1_000_000
STRING_TYPE = pa.large_string()
# What a cell adds to the size of a chunk besides its text, so that short cells count too.
_CELL_OVERHEAD = 8

type PositionUnit = Literal["line", "row", "record"]
type StringColumn = Sequence[str | None] | pa.Array


@dataclass
class ReadContext:
    """The parameters of one pass over a table, and the diagnostics that the pass collects."""

    source_name: str
    """Identifies the table in messages."""
    column_names: list[str]
    """The columns to read."""
    _: KW_ONLY
    list_column_names: Collection[str] = ()
    """The columns whose cells may be lists, which are returned as JSON."""
    optional_column_names: Collection[str] = ()
    """The columns that the table may lack. Their cells are then empty."""
    for_each: str | None = None
    """The path of a list, each element of which is one row."""
    chat: str | None = None
    """The path of a list of messages, from which the rows' history and reply are derived."""
    expects_sentences: bool = False
    """Whether the rows are lists of words, so that a `.txt` file without a header is a CoNLL file."""
    decimal: Literal[".", ","] | None = None
    """The file's option of that name."""
    skip_bad_rows: bool | None = None
    """The task file's key. None without a task file: then every row is required, and options are flags."""
    indented_column_name: str | None = None
    """The column whose multi-line cells keep the indentation of their first line."""
    skipped_row_count: int = 0
    first_skipped_row: str = ""
    """The position and the cause of the first row that `reject_row` counted."""
    notes: list[str] = field(default_factory=list)
    header_names: dict[str, None] = field(default_factory=dict)
    """An ordered set of every column name encountered so far."""
    renamed_columns: dict[str, str] = field(default_factory=dict)
    """For a column that only the first or the last records have, the key that all other records have."""
    list_valued_names: set[str] = field(default_factory=set)
    """The columns in which a cell was a list so far, as opposed to a string that resembles one."""
    has_nested_paths: bool = False
    """Whether a column was a path into a nested value so far."""
    leaf_paths: list[str] = field(default_factory=list)
    """The paths of the first record's values, for messages."""

    @property
    def expansion_paths(self) -> list[str]:
        """The paths of the lists that turn one record into several rows."""
        return [path for path in (self.for_each, self.chat) if path]

    @property
    def has_task_file(self) -> bool:
        return self.skip_bad_rows is not None

    def reject_row(self, position: str, reason: str) -> None:
        """Raise `UserError` for the invalid row at `position`, or count it if `skip_bad_rows` is set."""
        if not self.skip_bad_rows:
            hint = ", or add `skip_bad_rows: true` to the task file" if self.has_task_file else ""
            raise UserError(f"{self.source_name}, {position}: {reason}. Correct the row{hint}.")
        if not self.first_skipped_row:
            self.first_skipped_row = f"the first skipped row is at {position} of {self.source_name}: {reason}"
            self.notes.append(self.first_skipped_row)
        self.skipped_row_count += 1

    def format_option_hint(self, option_name: str, value: str | list[str] | Literal[False]) -> str:
        """Tell the user how to set a file option: as a task file key, or as a command-line flag."""
        if self.has_task_file:
            return f"set it in the task file as {{file: PATH, {option_name}: {format_yaml_value(value)}}}"
        if value is False:
            return f"pass --no-{option_name}"
        return f"pass --{option_name} {shlex.join([value] if isinstance(value, str) else value)}"

    @cached_property
    def _normalized_column_names(self) -> list[str]:
        return [normalize_column_name(name) for name in self.column_names]

    def count_matching_columns(self, header: Iterable[str]) -> int:
        """Count the requested columns that `header` contains, comparing normalized names."""
        normalized_header = set(map(normalize_column_name, header))
        return sum(name in normalized_header for name in self._normalized_column_names)

    def has_column(self, column_name: str) -> bool:
        """Return whether a header or a record that was read so far has the column."""
        return normalize_column_name(column_name) in map(normalize_column_name, self.header_names)

    def resolve_column_indices(self, header: Sequence[str], *, allow_missing: bool = False) -> dict[str, int]:
        """Map each requested column to its index in `header`, and record the header's names.

        An exact match takes precedence over a match of normalized names. A column that `header` lacks is
        omitted if it is optional or `allow_missing` is true, and raises `UserError` otherwise. An ambiguous
        name always raises.
        """
        self.header_names |= dict.fromkeys(name.strip() for name in header)
        indices_by_exact_name = defaultdict(list)
        indices_by_normalized_name = defaultdict(list)
        for index, header_name in enumerate(header):
            indices_by_exact_name[header_name.strip()].append(index)
            indices_by_normalized_name[normalize_column_name(header_name)].append(index)

        column_indices: dict[str, int] = {}
        used_indices = set()
        for name, normalized_name in zip(self.column_names, self._normalized_column_names, strict=True):
            matches = indices_by_exact_name[name] or indices_by_normalized_name[normalized_name]
            if not matches:
                if allow_missing or name in self.optional_column_names:
                    continue
                raise self.build_missing_column_error(name, header)
            if len(matches) > 1:
                raise UserError(
                    f"{self.source_name} has {len(matches)} columns named '{name}'. Rename all but one."
                )
            if matches[0] in used_indices:
                raise UserError(
                    f"The task names the column '{name}' of {self.source_name} twice. Remove one."
                )
            column_indices[name] = matches[0]
            used_indices.add(matches[0])
        return column_indices

    def build_missing_column_error(
        self, column_name: str, header: Sequence[str], hint: str = ""
    ) -> UserError:
        nested_paths = [path for path in self.leaf_paths if path not in header]
        nested_hint = (
            f", and its first record has the paths {format_names(nested_paths)}" if nested_paths else ""
        )
        return UserError(
            f"{self.source_name} has no column '{column_name}'. Its columns are {format_names(header)}"
            f"{nested_hint}. Correct the name{hint}."
        )


@dataclass(frozen=True)
class StringTable:
    """Columns of trimmed strings, with each row's position in its source. An empty cell is null."""

    table: pa.Table
    row_numbers: np.ndarray
    """The 1-based position of each row in its source, counted in `position_unit`."""
    position_unit: PositionUnit = "row"
    delimiter: str | None = None
    """The delimiter of a CSV or TSV file; None for other formats."""
    class_names: Mapping[str, list[str]] = field(default_factory=dict)
    """By column, the names of a Hugging Face `ClassLabel` feature. Such a column holds class ids."""

    @classmethod
    def from_columns(
        cls,
        columns: Mapping[str, StringColumn],
        row_numbers: Sequence[int],
        position_unit: PositionUnit,
        source_name: str,
        indented_column_name: str | None = None,
    ) -> Self:
        """Validate and trim `columns`, each of which has one cell per element of `row_numbers`."""
        row_count = len(row_numbers)

        def format_cell(column_name: str, row_index: int) -> str:
            return f"{source_name}, {position_unit} {row_numbers[row_index]}: '{column_name}'"

        arrays = []
        for name, column in columns.items():
            try:
                arrays.append(column if isinstance(column, pa.Array) else pa.array(column, STRING_TYPE))
            except UnicodeEncodeError as error:
                raise UserError(
                    f"{format_cell(name, column.index(error.object))} contains an unpaired Unicode "
                    "surrogate. Correct the cell."
                ) from error

        # One array for all columns, because each Arrow call has a fixed cost and a table may have thousands.
        cells = pa.concat_arrays(arrays)
        oversized_index = find_first_true(pc.greater(pc.utf8_length(cells), MAX_CELL_LENGTH))
        if oversized_index is not None:
            column_index, row_index = divmod(oversized_index, row_count)
            raise UserError(
                f"{format_cell(list(columns)[column_index], row_index)} is longer than the limit of "
                f"{MAX_CELL_LENGTH:,} characters. Shorten it."
            )
        cells = pc.utf8_trim_whitespace(pc.replace_substring(cells, "\r\n", "\n"))
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
        trimmed_columns = {
            name: cells.slice(index * row_count, row_count) for index, name in enumerate(columns)
        }
        if indented_column_name in trimmed_columns:
            matches = pc.extract_regex(arrays[list(columns).index(indented_column_name)], INDENTATION_PATTERN)
            trimmed_columns[indented_column_name] = pc.binary_join_element_wise(
                pc.struct_field(matches, "indentation").fill_null(""),
                trimmed_columns[indented_column_name],
                pa.scalar("", STRING_TYPE),
            )
        return cls(pa.table(trimmed_columns), np.array(row_numbers, np.int64), position_unit)

    @classmethod
    def concatenate(cls, chunks: Sequence[Self]) -> Self:
        """Join the `chunks` of one source, of which there must be at least one."""
        table = pa.concat_tables(chunk.table for chunk in chunks)
        row_numbers = np.concatenate([chunk.row_numbers for chunk in chunks])
        return replace(chunks[0], table=table, row_numbers=row_numbers)

    def __len__(self) -> int:
        return len(self.row_numbers)

    def format_position(self, row_index: int) -> str:
        return f"{self.position_unit} {self.row_numbers[row_index]}"

    def quote_cell(self, column_name: str, row_index: int) -> str:
        return quote_text(self.table[column_name][int(row_index)].as_py() or "")

    def get_valid_mask(self, column_name: str) -> np.ndarray:
        """Return the `[row_count]` mask of the column's non-empty cells."""
        return self.table[column_name].is_valid().to_numpy()

    def replace_columns(self, columns: Mapping[str, pa.Array | pa.ChunkedArray]) -> Self:
        all_columns = dict(zip(self.table.column_names, self.table.columns, strict=True))
        return replace(self, table=pa.table(all_columns | dict(columns)))

    def filter_rows(self, row_mask: np.ndarray) -> Self:
        if row_mask.all():
            return self
        return replace(self, table=self.table.filter(row_mask), row_numbers=self.row_numbers[row_mask])


def build_chunks(
    numbered_rows: Iterable[tuple[int, Sequence[str | None]]],
    context: ReadContext,
    position_unit: PositionUnit,
) -> Iterator[StringTable]:
    """Group pairs of a position and the cells of `context.column_names` into tables.

    A chunk ends with the row that brings it to `CHUNK_ROW_COUNT` rows or `CHUNK_CHARACTER_COUNT` characters.
    """
    row_iterator = iter(numbered_rows)
    row_overhead = _CELL_OVERHEAD * len(context.column_names)
    while True:
        row_numbers = []
        rows = []
        character_count = 0
        for row_number, cells in row_iterator:
            row_numbers.append(row_number)
            rows.append(cells)
            character_count += row_overhead + sum(map(len, filter(None, cells)))
            if len(rows) >= CHUNK_ROW_COUNT or character_count >= CHUNK_CHARACTER_COUNT:
                break
        if not rows:
            return
        columns = dict(zip(context.column_names, zip(*rows, strict=True), strict=True))
        yield StringTable.from_columns(
            columns, row_numbers, position_unit, context.source_name, context.indented_column_name
        )


def split_record_batch(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Yield the non-empty slices of `batch`, in order, halved until they are within the limits of a chunk."""
    if len(batch) > 1 and (len(batch) > CHUNK_ROW_COUNT or batch.nbytes > CHUNK_CHARACTER_COUNT):
        middle_index = len(batch) // 2
        yield from split_record_batch(batch.slice(0, middle_index))
        yield from split_record_batch(batch.slice(middle_index))
    elif len(batch):
        yield batch


def find_first_true(mask: pa.Array | pa.ChunkedArray) -> int | None:
    """Return the index of the first true value of a Boolean Arrow array, or None if it has none."""
    index = pc.index(mask, value=True).as_py()
    return index if index >= 0 else None
