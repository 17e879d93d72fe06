"""The report's tables about a run's data: the audit and the highest-loss errors."""

from collections.abc import Mapping
from itertools import islice

from t2t_mtl.reporting.cells import DisplayTable, TableRow
from t2t_mtl.reporting.prediction_text import format_error_values
from t2t_mtl.runs.schema import JsonObject
from t2t_mtl.text_escaping import escape_control_characters

_MAX_TEXT_LENGTH = 600
_MAX_CLASS_COUNT = 6


def build_audit_table(audit_records: list[JsonObject]) -> DisplayTable:
    """Build a table with one row for each task record of `audit.json`."""
    return DisplayTable(
        title="Audit",
        columns=[
            "task",
            "examples",
            "training label distribution",
            "truncated",
            "added characters",
            "train/test duplicates",
            "left out for other tasks",
            "epochs",
            "notes",
        ],
        rows=[_build_audit_row(record) for record in audit_records],
        notes=["From the first seed of the first trained method."],
    )


def _build_audit_row(record: JsonObject) -> TableRow:
    truncated_fractions = {split: fraction for split, fraction in record["truncated"].items() if fraction}
    return [
        record["task"],
        _format_named_values(record["rows"], ","),
        _format_label_distribution(record["labels"].get("train", {})),
        _format_named_values(truncated_fractions, ".1%"),
        _truncate_text(escape_control_characters(record["added_characters"])),
        f"{record['train_rows_in_test']:,}",
        _format_named_values(record.get("overlap", {}), ","),
        "" if record["epochs"] is None else f"{record['epochs']:,.2f}",
        "; ".join(record["notes"]),
    ]


def _format_named_values(values: Mapping[str, float], format_spec: str) -> str:
    return ", ".join(f"{name} {value:{format_spec}}" for name, value in values.items())


def _format_label_distribution(label_counts: Mapping[str, int]) -> str:
    total_count = sum(label_counts.values())
    fractions = {
        label: count / total_count for label, count in islice(label_counts.items(), _MAX_CLASS_COUNT)
    }
    text = _format_named_values(fractions, ".0%")
    return f"{text}, ..." if len(label_counts) > _MAX_CLASS_COUNT else text


def build_error_table(method_name: str, error_examples: list[JsonObject]) -> DisplayTable:
    """Build a table with one row for each record of `mistakes.jsonl`."""
    return DisplayTable(
        title=method_name,
        columns=["task", "index", "input", "reference", "prediction"],
        rows=[_build_error_row(example) for example in error_examples],
    )


def _build_error_row(example: JsonObject) -> TableRow:
    reference_text, prediction_text = format_error_values(example)
    return [
        example["task"],
        str(example["index"]),
        _truncate_text(example["input"]),
        _truncate_text(reference_text),
        _truncate_text(prediction_text),
    ]


def _truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]} ..."
