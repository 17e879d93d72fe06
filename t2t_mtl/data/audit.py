"""The data audit: statistics of each task's data that are worth checking before training."""

from typing import TypedDict

import numpy as np
import pyarrow as pa

from t2t_mtl.config.settings import SamplingSettings, Split
from t2t_mtl.data.example_keys import compute_membership_mask, hash_cells
from t2t_mtl.data.features.base import Featurizer
from t2t_mtl.data.features.vocabulary_coverage import collect_training_characters
from t2t_mtl.data.overlap import collect_held_out_examples, compute_content_keys, find_overlap
from t2t_mtl.data.sampling import build_sampler
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.data.task import Task


class TargetStatistics(TypedDict):
    mean: float
    sd: float
    min: float
    max: float


class AuditRecord(TypedDict):
    """One task's entry in audit.json."""

    task: str
    kind: str
    rows: dict[Split, int]
    skipped: dict[Split, int]
    labels: dict[Split, dict[str, int]]
    """The count of each class, label or tag, or of each position of the correct option."""
    target: dict[Split, TargetStatistics]
    """For regression."""
    types: dict[str, str]
    missing: dict[str, float]
    """The fraction of null cells of each input column that has any, in the task's first split."""
    truncated: dict[Split, float]
    added_characters: str
    train_rows_in_test: int
    overlap: dict[str, int]
    """By other task, the number of training rows that are among its dev or test examples."""
    epochs: float | None
    notes: list[str]


def audit_tasks(
    tasks: list[Task], settings: SamplingSettings, featurizer: Featurizer | None
) -> list[AuditRecord]:
    """Return one record per task. Without a `featurizer`, truncation and added characters are empty."""
    training_tasks = [task for task in tasks if "train" in task.splits]
    epoch_counts = _compute_epoch_counts(training_tasks, settings)
    train_tables = {task.name: task.splits["train"] for task in training_tasks}
    return [
        _audit_task(
            task, train_tables.get(task.trained_as), epoch_counts.get(task.name), featurizer, settings
        )
        for task in tasks
    ]


def find_leaks(tasks: list[Task], split: Split) -> list[str]:
    """Describe the training examples of `tasks` that give away examples of a dev or test `split`.

    Only a legacy run, or one with `keep_overlap`, has any. What one task's files repeat is not included.
    """
    held_out = [collect_held_out_examples(task.definition, task.splits, (split,)) for task in tasks]
    leaks = []
    for task in tasks:
        train_table = task.splits.get("train")
        if train_table is None:
            continue
        table = task.splits.get(split)
        is_derived = split not in task.definition.source.splits
        if table and is_derived and (leaked_count := _count_leaked_rows(train_table, table)):
            leaks.append(
                f"{leaked_count:,} of the {len(table):,} {split} examples of {task.name} share their inputs "
                "or their group with a training example"
            )
        leaks += [
            f"{len(row_indices):,} training examples of {task.name} are {split} examples of {other_name}"
            for other_name, row_indices in find_overlap(train_table, held_out).items()
        ]
    return leaks


def _count_leaked_rows(train_table: SplitTable, table: SplitTable) -> int:
    leaked_mask = np.zeros(len(table), dtype=bool)
    row_indices, keys = compute_content_keys(table)
    _, train_keys = compute_content_keys(train_table)
    leaked_mask[row_indices] = compute_membership_mask(keys, train_keys)
    if name := table.cluster_column:
        leaked_mask |= compute_membership_mask(
            hash_cells(table.table[name]), hash_cells(train_table.table[name])
        )
    return int(leaked_mask.sum())


def _compute_epoch_counts(training_tasks: list[Task], settings: SamplingSettings) -> dict[str, float]:
    if not training_tasks:
        return {}
    sample_counts = build_sampler(settings).plan_steps(training_tasks).sum(axis=0).tolist()
    return {
        task.name: sample_count / len(task.splits["train"])
        for task, sample_count in zip(training_tasks, sample_counts, strict=True)
    }


def _audit_task(
    task: Task,
    train_table: SplitTable | None,
    epoch_count: float | None,
    featurizer: Featurizer | None,
    settings: SamplingSettings,
) -> AuditRecord:
    definition = task.definition
    tables = {split: table for split, table in task.splits.items() if table.is_labeled}
    class_counts = {}
    target_statistics = {}
    if definition.label_names or definition.choices:
        class_counts = {split: _count_labels(table) for split, table in tables.items()}
    if definition.kind_spec.target_type == "number":
        target_statistics = {
            split: _compute_target_statistics(table.targets) for split, table in tables.items()
        }
    first_table = next(iter(task.splits.values()), None)
    columns = {name: first_table.table[name] for name in definition.inputs} if first_table else {}
    test_table = task.splits.get("test")
    duplicate_count = _count_duplicates(train_table, test_table) if train_table and test_table else 0
    added_characters = set(featurizer.added_characters if featurizer else "")
    if added_characters:
        characters = collect_training_characters(task, settings)
        added_characters &= characters.inputs | characters.targets
    return AuditRecord(
        task=task.name,
        kind=definition.kind,
        rows={split: len(table) for split, table in task.splits.items()},
        skipped=task.skipped_row_counts,
        labels=class_counts,
        target=target_statistics,
        types={
            name: "number" if pa.types.is_primitive(column.type) else "text"
            for name, column in columns.items()
        },
        missing={
            name: column.null_count / len(column) for name, column in columns.items() if column.null_count
        },
        truncated=featurizer.estimate_truncated_fractions(task) if featurizer else {},
        added_characters="".join(sorted(added_characters)),
        train_rows_in_test=duplicate_count,
        overlap=task.overlap_counts,
        epochs=epoch_count,
        notes=_collect_notes(task, duplicate_count),
    )


def _collect_notes(task: Task, duplicate_count: int) -> list[str]:
    notes = list(task.notes)
    if task.data_warning:
        notes.append(task.data_warning)
    if duplicate_count:
        noun = "duplicate" if duplicate_count == 1 else "duplicates"
        notes.append(
            f"{duplicate_count:,} train/test {noun}: training rows whose inputs equal those of a test row"
        )
    return notes


def _count_labels(table: SplitTable) -> dict[str, int]:
    task = table.task
    names = task.label_names
    if task.choices:
        names = [f"option {index + 1}" for index in range(max(map(len, table.choices)))]
    label_ids = table.target_ids.values if task.kind_spec.has_list_target else table.targets
    counts = dict(zip(names, np.bincount(label_ids, minlength=len(names)).tolist(), strict=True))
    if task.kind_spec.has_list_target and (empty_count := int((table.target_ids.lengths == 0).sum())):
        counts["(no label)"] = empty_count
    return counts


def _compute_target_statistics(values: np.ndarray) -> TargetStatistics:
    return TargetStatistics(
        mean=values.mean().item(), sd=values.std().item(), min=values.min().item(), max=values.max().item()
    )


def _count_duplicates(train_table: SplitTable, test_table: SplitTable) -> int:
    """Return the number of training rows whose inputs equal those of a test row."""
    return int(compute_membership_mask(train_table.input_keys, test_table.input_keys).sum())
