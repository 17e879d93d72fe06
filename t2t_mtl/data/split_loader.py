"""Load the splits of a fully specified task, for which nothing has to be inferred from the data."""

from collections.abc import Sequence

import numpy as np

from t2t_mtl.config.settings import Split
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.sources.base import DataSource, format_split_source
from t2t_mtl.data.split_table import SplitTable, build_split_table
from t2t_mtl.data.splitting import (
    Splitter,
    TrainingSource,
    divide_rows,
    select_held_out_rows,
    validate_disjoint_splits,
)


def load_splits(
    task: TaskDefinition,
    splits: Sequence[Split],
    data_source: DataSource,
    splitter: Splitter = select_held_out_rows,
) -> dict[Split, SplitTable]:
    """Return those of `splits` that the task has.

    If `data_source` has no dev split, `splitter` takes one from train, whether or not dev is requested.
    """
    derives_dev = "train" in data_source.split_names and "dev" not in data_source.split_names
    required_splits = {"train" if split == "dev" and derives_dev else split for split in splits}
    tables = {}
    for split, split_name in data_source.split_names.items():
        if split in required_splits:
            source_name = format_split_source(task.name, split_name, data_source)
            tables[split] = build_split_table(task, split, data_source.read_split(split_name), source_name)

    validate_disjoint_splits(task, tables)
    if derives_dev and "train" in tables:
        tables |= _divide_train_split(tables["train"], data_source, splitter)
    return {split: tables[split] for split in splits if split in tables}


def _divide_train_split(
    full_split: SplitTable, data_source: DataSource, splitter: Splitter
) -> dict[Split, SplitTable]:
    task = full_split.task
    source = TrainingSource(
        task=task,
        table=full_split.table,
        row_numbers=full_split.row_indices,
        target_masks={task.target: np.ones(len(full_split), dtype=bool)},
        provided_splits=data_source.split_names,
        input_keys=full_split.input_keys,
        is_fully_specified=True,
    )
    split_indices = divide_rows(source, full_split.table, source.row_numbers, splitter)
    return {split: full_split.select_split(row_indices) for split, row_indices in split_indices.items()}
