"""Apply the task keys that change only the training examples: `train_where`, `train_on_each_reference`."""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.data.tables.base import STRING_TYPE
from t2t_mtl.errors import UserError


def select_training_rows(train_table: SplitTable) -> SplitTable:
    """Return the training examples of `train_table`, from which dev and test have already been removed."""
    if train_table.task.train_where:
        train_table = _filter_rows(train_table)
    if train_table.task.train_on_each_reference:
        train_table = _expand_references(train_table)
    return train_table


def _filter_rows(train_table: SplitTable) -> SplitTable:
    task = train_table.task
    row_mask = np.ones(len(train_table), dtype=bool)
    for name, value in task.train_where.items():
        column = train_table.table[name]
        if name == task.target and task.classes:
            cells = np.array(task.classes)[train_table.targets]
        else:
            cells = column.cast(STRING_TYPE).to_numpy()
        row_mask &= cells == value
    if not row_mask.any():
        raise UserError(f"{task.name}: no training row matches train_where {task.train_where}. Correct it.")
    return train_table.select_split(np.flatnonzero(row_mask))


def _expand_references(train_table: SplitTable) -> SplitTable:
    """Repeat each row once for each of its references, with that reference as the target."""
    task = train_table.task
    references = train_table.table[task.references].combine_chunks()
    expanded_table = train_table.select_split(pc.list_parent_indices(references).to_numpy())
    table = expanded_table.table
    target_index = table.column_names.index(task.target)
    return replace(expanded_table, table=table.set_column(target_index, task.target, references.flatten()))
