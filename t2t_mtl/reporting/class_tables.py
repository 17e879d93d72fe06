"""The tables of precision and recall by class, and confusion matrices."""

from collections.abc import Iterator
from dataclasses import replace

from t2t_mtl.metrics.registry import PERCENT_SCALE
from t2t_mtl.reporting.captions import format_method_label
from t2t_mtl.reporting.cells import (
    UNDEFINED_TEXT,
    DisplayTable,
    NumberCell,
    TableCell,
    TableRow,
    build_count_cell,
)
from t2t_mtl.reporting.class_counts import collect_class_counts
from t2t_mtl.reporting.table_context import TableContext


def _build_percentage_cell(numerator: int, denominator: int) -> TableCell:
    return NumberCell(PERCENT_SCALE * numerator / denominator) if denominator else UNDEFINED_TEXT


def build_class_tables(context: TableContext) -> Iterator[DisplayTable]:
    """Yield a table for each task that has classes, options, labels or tags."""
    group = context.group
    for task_number, (task_name, display_name) in enumerate(group.display_names.items(), start=1):
        rows: list[TableRow] = []
        for entry, counts in collect_class_counts(group.displayed_entries, task_name, context.reader).items():
            seed_count = len(entry.method.seed_groups_by_task[task_name].results)
            for class_name in counts.list_classes():
                correct_count = counts.correct[class_name]
                predicted_count = counts.predicted[class_name]
                expected_count = counts.expected[class_name]
                rows.append(
                    [
                        format_method_label(entry),
                        class_name,
                        _build_percentage_cell(correct_count, predicted_count),
                        _build_percentage_cell(correct_count, expected_count),
                        _build_percentage_cell(2 * correct_count, predicted_count + expected_count),
                        build_count_cell(expected_count // seed_count),
                    ]
                )
        table = context.build_table(
            f"classes-task{task_number}",
            f"Precision and recall by class: {display_name}",
            columns=["method", "class", "precision", "recall", "F1", "support"],
            rows=rows,
            notes=["Percentages of the predictions of all seeds. Support is the number of references."],
        )
        yield replace(table, record_keys={"task": task_name})


def build_confusion_tables(context: TableContext) -> Iterator[DisplayTable]:
    """Yield a matrix for each task and method, except for multi-label tasks."""
    group = context.group
    for task_number, (task_name, display_name) in enumerate(group.display_names.items(), start=1):
        counts_by_entry = collect_class_counts(group.displayed_entries, task_name, context.reader)
        for entry_number, (entry, counts) in enumerate(counts_by_entry.items(), start=1):
            if not counts.pairs:
                continue
            matrix = counts.build_confusion_matrix()
            labeled_rows = zip(matrix.reference_labels, matrix.counts.tolist(), strict=True)
            table = context.build_table(
                f"confusion-task{task_number}-method{entry_number}",
                f"Confusion matrix: {display_name}, {format_method_label(entry)}",
                columns=["reference", *(f"predicted {label}" for label in matrix.prediction_labels)],
                rows=[[label, *map(build_count_cell, row)] for label, row in labeled_rows],
                notes=["Counts of examples, or of words for tags, summed over seeds."],
            )
            yield replace(table, record_keys={"task": task_name, "method": entry.method.name})
