"""The output of the `tasks` command."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from t2t_mtl.cli.output.tables import MAX_DISPLAYED_VALUE_COUNT, print_table
from t2t_mtl.config.settings import TasksConfig
from t2t_mtl.text_escaping import escape_control_characters

if TYPE_CHECKING:
    from t2t_mtl.data.audit import AuditRecord

_AUDIT_LABEL_WIDTH = 23
_MAX_DISPLAYED_CHARACTER_COUNT = 60


def print_task_records(records: Sequence[Any], config: TasksConfig) -> None:
    """Print the `records` of `inspect_tasks`, whose keys depend on `config.action`."""
    match config.action:
        case "show":
            for example in records:
                _print_example(example)
        case "audit":
            for audit_record in records:
                _print_audit(audit_record)
        case _:
            print_table(records)


def _print_line(line: str) -> None:
    print(escape_control_characters(line))


def _print_example(example: Mapping[str, Any]) -> None:
    _print_line(f"{example['task']} {example['split']} {example['index']} ({example['prompt']})")
    for shot in example.get("shots", []):
        _print_line(f"  shot:   {shot['input']} {shot['target']}")
    _print_line(f"  input:  {example['input']}")
    for option in example.get("options", []):
        _print_line(f"  option: {option}")
    _print_line(f"  target: {'(withheld)' if example['target'] is None else example['target']}")


def _print_audit(record: "AuditRecord") -> None:
    lines = [("examples", _format_named_values(record["rows"], ","))]
    for split, label_counts in record["labels"].items():
        lines.append((f"labels in {split}", _format_label_distribution(label_counts)))
    for split, statistics in record["target"].items():
        lines.append((f"target in {split}", _format_named_values(statistics, ".4g")))
    lines += [
        ("columns", ", ".join(f"{name} ({column_type})" for name, column_type in record["types"].items())),
        ("empty cells", _format_named_values(record["missing"], ".1%")),
        ("truncated", _format_named_values(record["truncated"], ".1%")),
        ("characters added", _format_added_characters(record["added_characters"])),
    ]
    if "test" in record["rows"]:
        lines.append(("train/test duplicates", f"{record['train_rows_in_test']:,}"))
    if record["epochs"] is not None:
        lines.append(("epochs", f"{record['epochs']:,.2f}"))
    lines += [("note", note) for note in record["notes"]]

    _print_line(f"{record['task']} ({record['kind']})")
    for label, text in lines:
        if text:
            _print_line(f"  {label:<{_AUDIT_LABEL_WIDTH}}{text}")


def _format_added_characters(characters: str) -> str:
    names = ["(repeated spaces)" if character == " " else character for character in characters]
    if len(names) > _MAX_DISPLAYED_CHARACTER_COUNT:
        omitted_count = len(names) - _MAX_DISPLAYED_CHARACTER_COUNT
        names = [*names[:_MAX_DISPLAYED_CHARACTER_COUNT], f" and {omitted_count:,} more"]
    return "".join(names) or "none"


def _format_named_values(values: Mapping[Any, object], format_spec: str) -> str:
    return ", ".join(f"{name} {value:{format_spec}}" for name, value in values.items())


def _format_label_distribution(label_counts: Mapping[str, int]) -> str:
    total_count = sum(label_counts.values())
    entries = [f"{label} {count / total_count:.1%}" for label, count in label_counts.items()]
    if len(entries) > MAX_DISPLAYED_VALUE_COUNT:
        entries = [*entries[:MAX_DISPLAYED_VALUE_COUNT], "..."]
    return ", ".join(entries)
