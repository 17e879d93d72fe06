"""64-bit hashes that identify an example by its inputs, across splits, tasks and runs.

Runs store these keys, so a change to a hash hides the training examples of every stored run.
"""

import unicodedata
from collections.abc import Sequence
from string import ascii_lowercase, ascii_uppercase, whitespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from t2t_mtl.config.task import TaskDefinition

_LOWERCASE_TABLE = bytes.maketrans(ascii_uppercase.encode(), ascii_lowercase.encode())
_WHITESPACE_BYTES = whitespace.encode()
_CHUNK_ROW_COUNT = 16_384
# A row with more string cells is a record, whose cells are hashed together.
_MAX_UNORDERED_CELL_COUNT = 4
_TEXT_BIT = np.uint64(1)
_MIN_TEXT_SPACE_COUNT = 2
_MIN_TEXT_BYTE_COUNT = 24
# With fewer distinct texts, a column holds categories.
MIN_DISTINCT_TEXT_COUNT = 10
# Numbers and categories that recur more often than this are independent observations, not copies.
_MAX_COPY_COUNT = 3
_MAX_COPY_FRACTION = 0.01


def compute_example_keys(task: TaskDefinition, table: pa.Table) -> np.ndarray:
    """Return `compute_input_keys` of the inputs of `task`, together with its choices in any order.

    An input that only selects the task's rows, such as a prefix, is omitted: it would hide that two tasks
    have the same text.
    """
    constant_names = {task.task_column, *(name for name, values in task.where.items() if len(values) == 1)}
    input_names = [name for name in task.inputs if name not in constant_names] or task.inputs
    columns = {name: _join_list_cells(table[name]) for name in input_names if name not in task.choices}
    if task.choices:
        texts = [" | ".join(sorted(options)) for options in read_choices(table, task.choices)]
        columns[task.choices[0]] = pa.array(texts, pa.large_string())
    return compute_input_keys(pa.table(columns))


def read_choices(table: pa.Table, column_names: Sequence[str]) -> list[list[str]]:
    """Return the options of each row, from one list column or from one string column for each option."""
    columns = [table[name].to_pylist() for name in column_names]
    if pa.types.is_nested(table[column_names[0]].type):
        return [options or [] for options in columns[0]]
    return [[option for option in row if option is not None] for row in zip(*columns, strict=True)]


def _join_list_cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not pa.types.is_large_list(column.type):
        return column
    return pc.binary_join(column, pa.scalar(" ", pa.large_string()))


def compute_input_keys(inputs: pa.Table) -> np.ndarray:
    """Return a `[row_count]` uint64 hash of the rows of `inputs`, ignoring letter case and whitespace.

    The lowest bit is set if the row contains text. Such a key also ignores the names and the order of the
    columns. In a row of numbers and categories, the column name is part of each value.
    """
    names = sorted(inputs.column_names, key=str.casefold)
    string_names = [name for name in names if pa.types.is_large_string(inputs[name].type)]
    text_mask = np.zeros(len(inputs), dtype=bool)
    for name in string_names:
        text_mask |= _compute_text_mask(inputs[name], is_only_input=len(names) == 1)

    columns = {name: inputs[name] for name in names}
    if len(string_names) > _MAX_UNORDERED_CELL_COUNT:
        cells = [columns.pop(name) for name in string_names]
        separator = pa.scalar("|", pa.large_string())
        columns["|".join(string_names)] = pc.binary_join_element_wise(
            *cells, separator, null_handling="replace"
        )

    keys = np.zeros(len(inputs), np.uint64)
    for name, column in columns.items():
        name_hashes = np.where(text_mask, np.uint64(0), np.uint64(hash_text(name)))
        keys += _mix_bits(hash_cells(column) + name_hashes)
    return (keys & ~_TEXT_BIT) | text_mask.astype(np.uint64)


def compute_identifying_mask(input_keys: np.ndarray) -> np.ndarray:
    """Return the `[row_count]` mask of the rows for which an equal key means the same example.

    That holds for text, and for numbers and categories unless they are frequent, like a dose in a trial.
    """
    distinct_keys, key_ids, counts = np.unique(input_keys, return_inverse=True, return_counts=True)
    identifying_mask = counts <= max(_MAX_COPY_COUNT, _MAX_COPY_FRACTION * len(input_keys))
    text_mask = (distinct_keys & _TEXT_BIT).astype(bool)
    if text_mask.sum() >= MIN_DISTINCT_TEXT_COUNT:
        identifying_mask |= text_mask
    return identifying_mask[key_ids]


def compute_membership_mask(keys: np.ndarray, other_keys: np.ndarray) -> np.ndarray:
    """Return `np.isin(keys, other_keys)`. Arrow's hash table is several times faster for 64-bit keys."""
    return pc.is_in(keys, pa.array(other_keys)).to_numpy(zero_copy_only=False)


def compute_scoped_keys(scope: Sequence[object], values: np.ndarray) -> np.ndarray:
    """Return a hash of each of the integer `values` that equals no key of another `scope`."""
    return _mix_bits(values.astype(np.uint64) + np.uint64(xxh3_64_intdigest(repr(list(scope)).encode())))


def hash_cells(column: pa.ChunkedArray) -> np.ndarray:
    """Return the `[row_count]` uint64 hashes of a column. An integer equals the float of the same value."""
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        # Adding zero converts -0.0 to 0.0.
        values = column.to_numpy().astype(np.float64) + 0.0
        return _mix_bits(np.where(np.isnan(values), np.nan, values).view(np.uint64))
    hashes = np.empty(len(column), np.uint64)
    for start in range(0, len(column), _CHUNK_ROW_COUNT):
        chunk = column.slice(start, _CHUNK_ROW_COUNT)
        if pa.types.is_large_string(column.type):
            texts = chunk.fill_null("").to_numpy().tolist()
        else:
            texts = map(str, chunk.to_pylist())
        hashes[start : start + len(chunk)] = np.fromiter(map(hash_text, texts), np.uint64, len(chunk))
    return hashes


def hash_text(text: str) -> int:
    if not text.isascii():
        text = "".join(unicodedata.normalize("NFKC", text).casefold().split())
    return xxh3_64_intdigest(text.encode().translate(_LOWERCASE_TABLE, _WHITESPACE_BYTES))


def _compute_text_mask(column: pa.ChunkedArray, *, is_only_input: bool) -> np.ndarray:
    """Return the mask of the cells that are text, as opposed to a number or the name of a category."""
    if is_only_input:
        return pc.match_substring_regex(column, r"[^\d.,+-]").fill_null(fill_value=False).to_numpy()
    text_mask = pc.binary_length(column).fill_null(0).to_numpy() >= _MIN_TEXT_BYTE_COUNT
    space_counts = pc.count_substring(column.filter(~text_mask), " ").fill_null(0).to_numpy()
    text_mask[~text_mask] = space_counts >= _MIN_TEXT_SPACE_COUNT
    return text_mask


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """Apply the finalizer of SplitMix64, so that a sum of the results is a hash of a multiset."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
