"""Migration: the splits of protocol 1, for the tasks that a model of that protocol was trained on.

Such a model has trained on the dev and test rows of the current division. Never change what this selects.
"""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2t_mtl.config.settings import Split
from t2t_mtl.data.schema.class_labels import normalize_label
from t2t_mtl.data.split_table import encode_categories
from t2t_mtl.data.splitting import SplitIndices, TrainingSource, compute_split_fractions, sort_rows

_SEED = 0
_ROUNDING_TOLERANCE = 1e-9


def select_legacy_held_out_rows(
    source: TrainingSource, table: pa.Table, source_indices: np.ndarray
) -> SplitIndices:
    """Select dev and test as protocol 1 did. This is a `Splitter`."""
    task = source.task
    if source.is_fully_specified:
        return _select_random_dev_rows(source)
    if task.stacked:
        return {
            split: np.searchsorted(source_indices, indices[np.isin(indices, source_indices)])
            for split, indices in _select_multi_target_rows(source).items()
        }
    strata = np.zeros(len(table)) if task.has_text_target else table[task.target].to_numpy()
    group_ids = _encode_groups(table, task.disjoint or task.group)
    return _select_stratified_rows(source, strata, group_ids, is_categorical=task.kind == "classification")


def _encode_groups(table: pa.Table, column_name: str | None) -> np.ndarray:
    return encode_categories(table[column_name]) if column_name else np.arange(len(table))


def _select_random_dev_rows(source: TrainingSource) -> SplitIndices:
    group_ids = _encode_groups(source.table, source.task.group)
    group_count = group_ids.max() + 1
    row_ranks = np.random.default_rng(_SEED).permutation(group_count).argsort()[group_ids]
    split_indices = {}
    for split, fraction in compute_split_fractions(source, len(group_ids)).items():
        train_group_count = max(1, int(group_count * (1 - fraction) + _ROUNDING_TOLERANCE))
        split_indices[split] = sort_rows(row_ranks >= train_group_count, row_ranks)
    return split_indices


def _select_multi_target_rows(source: TrainingSource) -> SplitIndices:
    """Divide separately each set of rows that has values for the same targets. Return source indices."""
    task = source.task
    strata = np.zeros(len(source.table), np.int64)
    for name, kind in task.stacked.items():
        if kind == "classification":
            column = source.table[name]
            labels = np.array([normalize_label(cell or "") for cell in pc.unique(column).to_pylist()])
            label_ids = np.unique(labels, return_inverse=True)[1][encode_categories(column)]
            _, strata = np.unique(strata * len(labels) + label_ids, return_inverse=True)
    group_ids = _encode_groups(source.table, task.disjoint or task.group)
    target_bits = np.packbits(list(source.target_masks.values()), axis=0)
    _, pattern_ids = np.unique(target_bits, axis=1, return_inverse=True)
    _, first_row_indices = np.unique(group_ids, return_index=True)
    pattern_ids = pattern_ids[first_row_indices][group_ids]

    parts: defaultdict[Split, list[np.ndarray]] = defaultdict(list)
    for pattern_id in np.unique(pattern_ids):
        rows = np.flatnonzero(pattern_ids == pattern_id)
        split_indices = _select_stratified_rows(source, strata[rows], group_ids[rows], is_categorical=True)
        for split, indices in split_indices.items():
            parts[split].append(rows[indices])
    return {split: np.concatenate(indices) for split, indices in parts.items()}


def _select_stratified_rows(
    source: TrainingSource, strata: np.ndarray, group_ids: np.ndarray, *, is_categorical: bool
) -> SplitIndices:
    """Sample groups systematically by stratum, except one group of each class, or the median group."""
    rng = np.random.default_rng(_SEED)
    _, first_row_indices, row_groups = np.unique(group_ids, return_index=True, return_inverse=True)
    group_count = len(first_row_indices)
    group_strata = strata[first_row_indices]
    groups = np.lexsort((rng.random(group_count), group_strata))
    reserved_indices = np.array([group_count // 2])
    if is_categorical:
        _, reserved_indices = np.unique(group_strata[groups], return_index=True)
    reserved_groups = groups[reserved_indices]

    split_indices = {}
    for split, fraction in compute_split_fractions(source, len(group_ids)).items():
        sample_size = min(len(groups), max(1, round(fraction * group_count)))
        indices = ((np.arange(sample_size) + 0.5) * len(groups) / sample_size).astype(int)
        indices = np.minimum(indices + np.isin(groups[indices], reserved_groups), len(groups) - 1)
        selected_groups = rng.permutation(np.setdiff1d(groups[indices], reserved_groups))
        groups = groups[~np.isin(groups, selected_groups)]
        group_ranks = np.full(group_count, -1)
        group_ranks[selected_groups] = np.arange(len(selected_groups))
        split_indices[split] = sort_rows(group_ranks[row_groups] >= 0, group_ranks[row_groups])
    return split_indices
