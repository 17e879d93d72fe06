"""Divide the rows of a training source into train, dev and test.

The division depends on the positions of the rows, never on their targets or on the run's seed. Tasks over one
source therefore share it. Runs store fingerprints of the resulting splits, so any change here changes them.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2t_mtl.config.settings import Split
from t2t_mtl.config.task import HoldOut, TaskDefinition
from t2t_mtl.data.example_keys import MIN_DISTINCT_TEXT_COUNT, compute_example_keys, compute_identifying_mask
from t2t_mtl.data.split_table import SplitTable, encode_categories
from t2t_mtl.errors import UserError

DEV_FRACTION = 0.05
MIN_ROW_COUNT_FOR_DEV = 200
# 2^64 divided by the golden ratio. Its multiples spread any range of consecutive rows evenly over uint64.
_FIBONACCI_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_MIN_UNIT_COUNT_PER_ROW = 0.9
_MIN_PASSAGE_BYTE_COUNT = 30
# A text that more rows share on average is an instruction or a category, unless it contains the answers.
_MAX_ROW_COUNT_PER_PASSAGE = 20
# A unit is oversized if it has more than this fraction of the rows, and this multiple of a typical unit's.
_MAX_UNIT_ROW_FRACTION = 0.05
_MAX_UNIT_SIZE_RATIO = 10

type SplitIndices = dict[Split, np.ndarray]
"""The row indices of each derived split."""


@dataclass(frozen=True, kw_only=True)
class TrainingSource:
    """The rows of a training file or Hub split, before a task drops those that it cannot use."""

    task: TaskDefinition
    """As its task file defines it, which is the same for all targets of a multi-target table."""
    table: pa.Table
    row_numbers: np.ndarray
    """The ascending position of each row in the source."""
    target_masks: Mapping[str, np.ndarray]
    """By target column, the `[row_count]` mask of the rows that have a value."""
    provided_splits: Collection[Split]
    """The splits that the data source has, which are not derived."""
    input_keys: np.ndarray | None = None
    """The result of `compute_example_keys`, if it is known already."""
    is_fully_specified: bool = False


type Splitter = Callable[[TrainingSource, pa.Table, np.ndarray], SplitIndices]
"""Selects dev and test from a task's converted rows, given with their indices in the source.

Unless it selects train too, that split has all other rows.
"""


@dataclass(frozen=True, kw_only=True)
class _DefaultSplitSize:
    fraction: float
    min_source_row_count: int
    """A task with fewer rows needs them all for training."""
    max_row_count: int

    def compute_fraction(self, source_row_count: int) -> float:
        if source_row_count < self.min_source_row_count:
            return 0.0
        return min(self.fraction, self.max_row_count / source_row_count)


_DEFAULT_TEST_SIZE = _DefaultSplitSize(fraction=0.2, min_source_row_count=50, max_row_count=10_000)
_DEFAULT_DEV_SIZE = _DefaultSplitSize(
    fraction=DEV_FRACTION, min_source_row_count=MIN_ROW_COUNT_FOR_DEV, max_row_count=5_000
)


def divide_rows(
    source: TrainingSource, table: pa.Table, row_numbers: np.ndarray, splitter: Splitter
) -> SplitIndices:
    """Return the indices in `table` of train and of each non-empty derived split.

    `table` holds the task's valid rows of `source`, which are those at `row_numbers`.
    """
    selected_indices = splitter(source, table, np.searchsorted(source.row_numbers, row_numbers))
    split_indices = {split: indices for split, indices in selected_indices.items() if len(indices)}
    if "train" in split_indices:
        return split_indices
    train_mask = np.ones(len(table), dtype=bool)
    for indices in split_indices.values():
        train_mask[indices] = False
    if not train_mask.any():
        raise UserError(
            f"{source.task.name}: all {len(table):,} rows belong to the dev or test split of their table. "
            "Reduce the fractions of `hold_out`."
        )
    return {"train": np.flatnonzero(train_mask), **split_indices}


def select_held_out_rows(source: TrainingSource, table: pa.Table, source_indices: np.ndarray) -> SplitIndices:
    """Select dev and test, each of whole units (`compute_unit_ids`). This is the `Splitter` of new runs.

    The units are ranked by a hash of their first row's index. Test takes the lowest ranks and dev the
    highest, so neither depends on the other, and a smaller fraction selects a subset.

    An oversized unit stays in train. A row whose input is in another split's unit too is in no split.
    """
    fractions = compute_split_fractions(source, len(table))
    if not fractions:
        return {}
    copy_indices = _find_first_copies(source)
    unit_ids = compute_unit_ids(source, copy_indices)
    _, first_row_indices = np.unique(unit_ids, return_index=True)
    unit_count = len(first_row_indices)
    if unit_count == 1 and (column_name := source.task.disjoint or source.task.group):
        raise UserError(
            f"{source.task.name}: all training rows have the same '{column_name}', or are linked by equal "
            "inputs, so no split can be derived. Name files for dev and test, or set `hold_out: {dev: 0, "
            "test: 0}`."
        )
    # With few linked rows, every row is ranked. The other rows then get the splits that they get in any task.
    ranked_indices = first_row_indices
    if unit_count >= _MIN_UNIT_COUNT_PER_ROW * len(unit_ids):
        ranked_indices = np.arange(len(unit_ids))
    rank_count = len(ranked_indices)
    ranks = np.zeros(len(unit_ids), np.int64)
    ranks[ranked_indices] = _hash_positions(ranked_indices).argsort().argsort()
    ranks = ranks[first_row_indices][unit_ids]

    row_masks = {}
    available_count = rank_count - 1
    for split, fraction in fractions.items():
        selected_count = min(available_count, max(1, math.floor(fraction * rank_count + 0.5)))
        available_count -= selected_count
        row_masks[split] = ranks < selected_count if split == "test" else ranks >= rank_count - selected_count
    held_out_mask = np.logical_or.reduce(list(row_masks.values()))
    reserved_mask = np.isin(unit_ids, unit_ids[_find_reserved_rows(source, held_out_mask)])
    reserved_mask |= _compute_oversized_mask(unit_ids, unit_ids)
    train_mask = reserved_mask | ~held_out_mask
    assigned_mask = train_mask.copy()
    for split in sorted(row_masks):  # Dev precedes test.
        row_masks[split] &= ~np.isin(copy_indices, copy_indices[assigned_mask])
        assigned_mask |= row_masks[split]

    # The rows of a group become consecutive, as the metrics that score groups require.
    group = source.task.group
    sort_keys = encode_categories(source.table[group])[source_indices] if group else source_indices
    return {
        "train": np.flatnonzero(train_mask[source_indices]),
        **{split: sort_rows(row_mask[source_indices], sort_keys) for split, row_mask in row_masks.items()},
    }


def compute_split_fractions(source: TrainingSource, row_count: int) -> dict[Split, float]:
    """Return the fraction of each split to derive for a task with `row_count` rows, test first."""
    hold_out = source.task.hold_out or HoldOut()
    if source.is_fully_specified:
        hold_out = HoldOut(test=0, dev=DEV_FRACTION if row_count >= MIN_ROW_COUNT_FOR_DEV else 0)
    fractions: dict[Split, float] = {
        "test": _DEFAULT_TEST_SIZE.compute_fraction(row_count) if hold_out.test is None else hold_out.test,
        "dev": _DEFAULT_DEV_SIZE.compute_fraction(row_count) if hold_out.dev is None else hold_out.dev,
    }
    return {
        split: fraction
        for split, fraction in fractions.items()
        if fraction and split not in source.provided_splits
    }


def compute_unit_ids(source: TrainingSource, copy_indices: np.ndarray) -> np.ndarray:
    """Return consecutive `[row_count]` ids of the sets of rows that must stay in one split.

    Two rows are linked if they have equal inputs, or the same `group`, `disjoint` value or passage. Equal
    inputs link nothing if they would chain many groups into one unit, as a greeting does conversations.
    `copy_indices` is the result of `_find_first_copies`.
    """
    task = source.task
    column_names = [name for name in (task.group, task.disjoint, _find_passage_column(source)) if name]
    if not column_names:
        return np.unique(copy_indices, return_inverse=True)[1]
    first_rows = [_find_first_rows(encode_categories(source.table[name])) for name in column_names]
    group_ids = _find_components(first_rows)
    unit_ids = _find_components([copy_indices, *first_rows])
    has_chained_groups = _compute_oversized_mask(unit_ids, group_ids).any() or not unit_ids.any()
    return group_ids if has_chained_groups else unit_ids


def _find_first_copies(source: TrainingSource) -> np.ndarray:
    """Return, for each row, the index of the first row that is the same example."""
    input_keys = source.input_keys
    if input_keys is None:
        input_keys = compute_example_keys(source.task, source.table)
    row_indices = np.arange(len(input_keys))
    return np.where(compute_identifying_mask(input_keys), _find_first_rows(input_keys), row_indices)


def _compute_oversized_mask(unit_ids: np.ndarray, reference_ids: np.ndarray) -> np.ndarray:
    """Return the mask of the rows whose unit is oversized, compared with the units of `reference_ids`."""
    typical_size = np.median(np.bincount(reference_ids))
    max_size = max(_MAX_UNIT_ROW_FRACTION * len(unit_ids), _MAX_UNIT_SIZE_RATIO * typical_size)
    return np.bincount(unit_ids)[unit_ids] > max_size


def _find_components(links: list[np.ndarray]) -> np.ndarray:
    """Return the id of each row's connected component. Each of `links` has a linked row's index by row."""
    # Slow to import.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    row_indices = np.arange(len(links[0]))
    linked_indices = np.concatenate(links)
    edges = (np.resize(row_indices, len(linked_indices)), linked_indices)
    graph = coo_array((np.ones(len(linked_indices)), edges), shape=(len(row_indices), len(row_indices)))
    _, component_ids = connected_components(graph, directed=False)
    return component_ids


def sort_rows(row_mask: np.ndarray, sort_keys: np.ndarray) -> np.ndarray:
    """Return the indices of the rows in `row_mask`, ordered by `sort_keys`. Ties keep their order."""
    row_indices = np.flatnonzero(row_mask)
    return row_indices[np.argsort(sort_keys[row_indices], kind="stable")]


def validate_disjoint_splits(task: TaskDefinition, splits: Mapping[Split, SplitTable]) -> None:
    """Raise `UserError` if the task has a `disjoint` column, and one of its values is in two `splits`."""
    if not task.disjoint:
        return
    values_by_split = {
        split: set(pc.unique(split_table.table[task.disjoint]).to_pylist())
        for split, split_table in splits.items()
    }
    for first_split, second_split in combinations(values_by_split, 2):
        if shared_values := values_by_split[first_split] & values_by_split[second_split]:
            raise UserError(
                f"{task.name}: the {task.disjoint} '{min(shared_values)}' is in both {first_split} and "
                f"{second_split}, which is data leakage. Move its rows to one split or, for a benchmark, use "
                "the original files through --data-dir."
            )


def _hash_positions(row_indices: np.ndarray) -> np.ndarray:
    return (row_indices + 1).astype(np.uint64) * _FIBONACCI_HASH_MULTIPLIER


def _find_first_rows(values: np.ndarray) -> np.ndarray:
    """Return, for each element of `values`, the index of the first equal element."""
    _, first_indices, value_ids = np.unique(values, return_index=True, return_inverse=True)
    return first_indices[value_ids]


def _find_passage_column(source: TrainingSource) -> str | None:
    """Return the input that several examples may be about, such as a paragraph, if the task has one.

    It is the context of a span task, or else the longest of several inputs.
    """
    task = source.task
    table = source.table
    mean_lengths = {
        name: pc.mean(pc.binary_length(table[name]).fill_null(0)).as_py()
        for name in task.inputs
        if pa.types.is_large_string(table[name].type)
    }
    if len(task.inputs) == 1 or not mean_lengths:
        return None
    name = task.span.context if task.span else max(mean_lengths, key=mean_lengths.__getitem__)
    passage_count = len(pc.unique(table[name]))
    # The empty cells would form one unit.
    if passage_count < MIN_DISTINCT_TEXT_COUNT or table[name].null_count > _MAX_ROW_COUNT_PER_PASSAGE:
        return None
    if "span" in _get_target_kinds(task).values():
        return name
    is_long = mean_lengths[name] >= _MIN_PASSAGE_BYTE_COUNT
    return name if is_long and len(table) <= _MAX_ROW_COUNT_PER_PASSAGE * passage_count else None


def _find_reserved_rows(source: TrainingSource, held_out_mask: np.ndarray) -> np.ndarray:
    """Return the mask of the rows that stay in train even if `held_out_mask` has them.

    They are all rows of a target that is too small for a derived split, and one row of each class that would
    otherwise have no training example.
    """
    reserved_mask = np.zeros(len(held_out_mask), dtype=bool)
    for name, kind in _get_target_kinds(source.task).items():
        target_mask = source.target_masks[name]
        if not compute_split_fractions(source, int(target_mask.sum())):
            reserved_mask |= target_mask
        elif kind == "classification":
            class_ids = encode_categories(source.table[name])
            lost_mask = target_mask & ~np.isin(class_ids, class_ids[~held_out_mask])
            reserved_mask[_find_first_rows(class_ids)[lost_mask]] = True
    return reserved_mask


def _get_target_kinds(task: TaskDefinition) -> Mapping[str, str]:
    return task.stacked or {task.target: task.kind}
