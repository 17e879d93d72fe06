"""Find the training examples of one task that another task scores."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from t2t_mtl.config.data_source import FileSource, SyntheticSource
from t2t_mtl.config.settings import Split
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.example_keys import compute_identifying_mask, compute_membership_mask, compute_scoped_keys
from t2t_mtl.data.split_table import SplitTable

HELD_OUT_SPLITS: tuple[Split, ...] = ("dev", "test")


@dataclass(frozen=True)
class HeldOutExamples:
    """The keys of the examples that one task scores and does not train on."""

    task: TaskDefinition
    keys: np.ndarray


def compute_content_keys(table: SplitTable) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and the input keys of the rows of `table` that their inputs identify.

    A generator's rows are independent draws, so they are not identified even if their inputs recur.
    """
    if isinstance(table.task.source, SyntheticSource):
        return np.zeros(0, np.int64), np.zeros(0, np.uint64)
    row_indices = np.flatnonzero(compute_identifying_mask(table.input_keys))
    return row_indices, table.input_keys[row_indices]


def collect_held_out_examples(
    task: TaskDefinition, tables: Mapping[Split, SplitTable], splits: tuple[Split, ...] = HELD_OUT_SPLITS
) -> HeldOutExamples:
    """Return the examples of those of `splits` that are among the task's `tables`."""
    keys = [np.zeros(0, np.uint64)]
    for split in splits:
        if split not in tables:
            continue
        table = tables[split]
        # A split that consists of the task's own training examples measures memorization.
        is_provided = split in task.source.splits and "train" in tables
        if is_provided and compute_membership_mask(table.input_keys, tables["train"].input_keys).all():
            continue
        _, content_keys = compute_content_keys(table)
        keys += [content_keys, _compute_position_keys(table, split)]
    return HeldOutExamples(task, np.concatenate(keys))


def find_overlap(train_table: SplitTable, held_out: list[HeldOutExamples]) -> dict[str, np.ndarray]:
    """Return, by other task, the indices of the rows of `train_table` that it scores, if there are any.

    A row matches if it has the same inputs, or is the same row of the same source, whatever the inputs are.
    """
    task_name = train_table.task.name
    held_out = [
        examples for examples in held_out if task_name not in (examples.task.name, examples.task.trained_as)
    ]
    if not held_out:
        return {}
    content_indices, content_keys = compute_content_keys(train_table)
    row_indices = np.concatenate([content_indices, np.arange(len(train_table))])
    keys = np.concatenate([content_keys, _compute_position_keys(train_table, "train")])
    # One pass over all rows leaves few candidates to attribute to the tasks.
    candidate_mask = compute_membership_mask(keys, np.concatenate([examples.keys for examples in held_out]))
    row_indices = row_indices[candidate_mask]
    keys = keys[candidate_mask]
    overlap = {
        examples.task.name: np.unique(row_indices[compute_membership_mask(keys, examples.keys)])
        for examples in held_out
    }
    return {name: indices for name, indices in overlap.items() if len(indices)}


def _compute_position_keys(table: SplitTable, split: Split) -> np.ndarray:
    """Return a `[row_count]` hash of each row's source and of its position there."""
    assert table.row_numbers is not None
    source = table.task.source
    source_split = split if split in source.splits else "train"
    scope: list[object]
    if isinstance(source, FileSource):
        scope = [source.splits[source_split].file, source.splits[source_split].sheet]
    elif isinstance(source, SyntheticSource):
        scope = [source.generator, source.options, source.splits[source_split]]
    else:
        scope = [source.hub, source.config, source.folder, source.splits[source_split]]
    return compute_scoped_keys(scope, table.row_numbers)
