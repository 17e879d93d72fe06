"""Expand the short and lenient forms of a task file's keys, before they are validated."""

from typing import Any

from t2t_mtl.config.task_kinds import KIND_SPECS

CHAT_HISTORY_COLUMN = "history"
CHAT_REPLY_COLUMN = "reply"
"""The columns that the key `chat` creates: the transcript before a turn of the assistant, and that turn."""

_GRID_KEYS = ("low", "high", "step", "points")


def drop_empty_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Treat a key without a value, such as `description:`, as omitted."""
    return {key: value for key, value in values.items() if value is not None}


def normalize_task_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of a task file in the form that `TaskDefinition` declares."""
    values = drop_empty_keys(values)
    if isinstance(values.get("target"), list):
        raise ValueError(
            "target names one column. For a column per label, replace kind and target by "
            "`targets: {COLUMN1: classification, COLUMN2: classification}`."
        )
    if "chat" in values:
        values = {"kind": "generation", "inputs": [CHAT_HISTORY_COLUMN], "target": CHAT_REPLY_COLUMN} | values
    for key in ("kind", "stacked", "types", "answer_format"):
        if key in values:
            values[key] = _to_lowercase(values[key])
    if isinstance(values.get("prompts"), str | list):
        values["prompts"] = {"default": values["prompts"]}
    if isinstance(values.get("where"), dict):
        values["where"] = {name: _list_cells(value) for name, value in values["where"].items()}
    if "labels" in values:
        values |= _expand_labels(values["labels"], values.get("kind"))
    return values


def _list_cells(value: Any) -> list[Any]:
    """Return the cells that a value under `where` accepts. Null is the empty cell."""
    return ["" if cell is None else cell for cell in (value if isinstance(value, list) else [value])]


def _to_lowercase(value: Any) -> Any:
    """Convert a string, or the string values of a mapping."""
    if isinstance(value, dict):
        return {key: item.lower() if isinstance(item, str) else item for key, item in value.items()}
    return value.lower() if isinstance(value, str) else value


def _expand_labels(labels: Any, kind: object) -> dict[str, Any]:
    """Make a bare list, grid or mapping the default style. A mapping also gives the key `label_map`."""
    has_label_names = any(kind == name and spec.has_label_names for name, spec in KIND_SPECS.items())
    is_bare_grid = not has_label_names and isinstance(labels, dict) and _is_grid(labels)
    if isinstance(labels, str | list) or is_bare_grid or (has_label_names and _is_label_map(labels)):
        labels = {"default": labels}
    if not has_label_names or not isinstance(labels, dict):
        return {"labels": labels}

    for style_name, style in labels.items():
        if style_name != "default" and _is_label_map(style):
            raise ValueError(f"labels.{style_name} must give a list of words. Only the default is a mapping.")
    label_map = labels.get("default", {})
    if not _is_label_map(label_map):
        return {"labels": labels}
    return {"labels": labels | {"default": list(dict.fromkeys(label_map.values()))}, "label_map": label_map}


def _is_grid(labels: dict[str, Any]) -> bool:
    return any(isinstance(labels.get(key), str | int | float | list) for key in _GRID_KEYS)


def _is_label_map(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(isinstance(item, str) for item in value.values())
