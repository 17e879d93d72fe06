"""Create a task from tables in memory. They are saved as files, so that runs can be resumed and repeated."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from t2t_mtl.atomic_write import open_atomic_path, write_text
from t2t_mtl.config.base import load_yaml
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.cache import get_cache_directory
from t2t_mtl.data.registry import build_undivided_tasks
from t2t_mtl.data.schema.task_rows import build_read_context, list_optional_columns, list_source_columns
from t2t_mtl.data.tables.arrow_reader import is_data_frame, list_root_names, to_arrow_table
from t2t_mtl.data.tables.base import ReadContext, StringTable
from t2t_mtl.data.tables.loader import read_table
from t2t_mtl.data.tables.record_paths import to_json_value
from t2t_mtl.data.tables.strings import format_names
from t2t_mtl.errors import UserError
from t2t_mtl.metrics.callables import register_metric_entries

logger = logging.getLogger(__name__)

_CONTENT_HASH_LENGTH = 16
_SPLIT_ALIASES = {"train": ["train"], "dev": ["dev", "validation", "valid", "val"], "test": ["test"]}


class _SplitFile(NamedTuple):
    name: str
    content: bytes


def make_task(
    name: str,
    data: Any = None,
    *,
    inputs: Sequence[str] | None = None,
    train: Any = None,
    dev: Any = None,
    test: Any = None,
    folder: str | Path | None = None,
    **task_keys: Any,
) -> str:
    """Save tables in memory as a task, and return the path of its task file.

    Args:
        name: The name of the task.
        data: A `datasets.DatasetDict` or another mapping from split names to tables, in which `validation`
            is dev. `train`, `dev` and `test` replace its splits.
        inputs: The names of the input columns.
        train: The training split: a DataFrame, a `datasets.Dataset` or a list of dicts.
        dev: The dev split, in any of those forms.
        test: The test split, in any of those forms.
        folder: The parent of the output directory, which is named by a hash of its content. The default is
            in the cache.
        **task_keys: Any other keys of a task file, such as `kind` and `target`.
    """
    tables = _collect_splits(name, data, {"train": train, "dev": dev, "test": test})
    if inputs is not None:
        task_keys = {"inputs": [inputs] if isinstance(inputs, str) else list(inputs)} | task_keys
    if "metrics" in task_keys:
        task_keys["metrics"] = register_metric_entries(task_keys["metrics"])

    def format_task_yaml(file_names: dict[str, str]) -> str:
        return _format_task_yaml({"name": name, "source": file_names, **task_keys})

    tasks = _parse_task_yaml(format_task_yaml({split: split for split in tables}), name)
    files = {split: _serialize_split(table, split, tasks, name) for split, table in tables.items()}
    task_yaml = format_task_yaml({split: file.name for split, file in files.items()})

    parent_directory = Path(folder or get_cache_directory("tasks")).expanduser().resolve()
    output_directory = parent_directory / _compute_content_hash(task_yaml, files.values())
    for file in files.values():
        with open_atomic_path(output_directory / file.name) as temporary_path:
            temporary_path.write_bytes(file.content)
    task_path = output_directory / f"{name.replace('/', '-')}.yaml"
    write_text(task_path, task_yaml)
    return str(task_path)


def _collect_splits(task_name: str, data: Any, explicit_tables: dict[str, Any]) -> dict[str, Any]:
    """Return the table of each split: the explicit one, or else that of `data`."""
    explicit_tables = {split: table for split, table in explicit_tables.items() if table is not None}
    train_argument = explicit_tables.get("train")
    if data is None and isinstance(train_argument, Mapping) and "train" in train_argument:
        data = explicit_tables.pop("train")
    if data is None:
        return explicit_tables
    if not isinstance(data, Mapping):
        data = {"train": data}

    tables = {}
    for split, aliases in _SPLIT_ALIASES.items():
        name = next((name for name in aliases if name in data), None)
        if split in explicit_tables or name is not None:
            tables[split] = explicit_tables[split] if split in explicit_tables else data[name]
    if not tables:
        raise UserError(
            f"{task_name}: data has the keys {format_names(map(str, data))}, and none is train, validation "
            "or test. Pass each split by its argument, as in train=data[KEY]."
        )
    unused_names = [
        name
        for name, table in data.items()
        if name not in _SPLIT_ALIASES and not any(table is used_table for used_table in tables.values())
    ]
    if unused_names and len(tables) < len(_SPLIT_ALIASES):
        logger.warning(
            "%s: the splits %s are not used. To use one, pass it as dev= or test=.",
            task_name,
            format_names(map(str, unused_names)),
        )
    return tables


def _format_task_yaml(task_keys: dict[str, Any]) -> str:
    values = {key: _to_yaml_value(value, key) for key, value in task_keys.items()}
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _to_yaml_value(value: Any, key: str) -> Any:
    """Convert the argument `key` to mappings, lists and scalars, or raise `UserError` if it is not data."""
    if hasattr(value, "tolist"):  # NumPy and pandas
        value = value.tolist()
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, str | Path):
        return str(value)
    if isinstance(value, Mapping):
        return {_to_yaml_value(name, key): _to_yaml_value(item, key) for name, item in value.items()}
    if isinstance(value, Sequence):
        return [_to_yaml_value(item, key) for item in value]
    hint = "Pass a string, a number, a list or a dict."
    if key == "prompts":
        hint = "Pass a template such as 'Route this: {text}', or compute the text as a column of the table."
    raise UserError(f"{key} contains a {type(value).__name__}, and a task file holds only data. {hint}")


def _parse_task_yaml(task_yaml: str, task_name: str) -> list[TaskDefinition]:
    """Validate `task_yaml` as a task file. Errors name `task_name`, not the temporary file."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "task.yaml")
        write_text(path, task_yaml)
        try:
            return build_undivided_tasks(load_yaml(path), path)
        except UserError as error:
            raise UserError(str(error).replace(str(path), task_name)) from error


def _serialize_split(table: Any, split: str, tasks: list[TaskDefinition], task_name: str) -> _SplitFile:
    """Validate `table`, and serialize its requested columns. Nested values stay nested."""
    if isinstance(table, Iterator):
        table = list(table)
    column_names = [name for task in tasks for name in (*list_source_columns(task), task.task_column) if name]
    optional_names = {name for task in tasks for name in list_optional_columns(task, split)}
    # An invalid conversation is saved like the others, and is counted when the task is loaded.
    skip_bad_rows = tasks[0].skip_bad_rows if tasks[0].chat else None
    context = build_read_context(
        tasks[0], table, f"{task_name}: {split}", column_names, optional_names, skip_bad_rows=skip_bad_rows
    )
    chunks = list(read_table(table, context))
    if not chunks:
        raise UserError(f"{context.source_name} has no rows.")
    if not (context.list_valued_names or context.has_nested_paths or context.expansion_paths):
        return _write_parquet(_select_flat_columns(StringTable.concatenate(chunks), context), split)
    arrow_table = to_arrow_table(table)
    if arrow_table is not None:
        return _write_parquet(arrow_table.select(list_root_names(arrow_table.column_names, context)), split)
    # Unlike Parquet, JSON holds records whose structures differ.
    return _write_json_lines(table.to_dict("records") if is_data_frame(table) else table, split, context)


def _select_flat_columns(string_table: StringTable, context: ReadContext) -> pa.Table:
    """Return the columns that the source has, with class names in the metadata format of `datasets`."""
    features = {
        column_name: {"names": class_names, "_type": "ClassLabel"}
        for column_name, class_names in string_table.class_names.items()
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    present_names = [
        name
        for name in context.column_names
        if name not in context.optional_column_names or context.has_column(name)
    ]
    return string_table.table.select(present_names).replace_schema_metadata(metadata)


def _write_parquet(table: pa.Table, split: str) -> _SplitFile:
    stream = pa.BufferOutputStream()
    pq.write_table(table, stream)
    return _SplitFile(f"{split}.parquet", stream.getvalue().to_pybytes())


def _write_json_lines(records: Iterable[Mapping[Any, Any]], split: str, context: ReadContext) -> _SplitFile:
    @cache
    def select_keys(record_keys: tuple[Any, ...]) -> list[Any]:
        return list_root_names(record_keys, context)

    lines = []
    for record in records:
        keys = select_keys(tuple(record)) if isinstance(record, Mapping) else []
        lines.append(json.dumps({key: record[key] for key in keys}, default=to_json_value) + "\n")
    return _SplitFile(f"{split}.jsonl", "".join(lines).encode())


def _compute_content_hash(task_yaml: str, files: Iterable[_SplitFile]) -> str:
    digest = hashlib.sha256(task_yaml.encode())
    for file in files:
        digest.update(file.content)
    return digest.hexdigest()[:_CONTENT_HASH_LENGTH]
