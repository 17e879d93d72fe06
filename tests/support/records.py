"""Write records in each format that holds nested values, and load a task over them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

import t2t_mtl
from t2t_mtl.config.task import TaskState
from t2t_mtl.data.schema.input_reader import InputReader
from tests.support.datasets import load_custom_task, write_custom_task, write_split

RECORD_FORMATS = ["jsonl", "json", "parquet", "hub", "dicts", "frame", "arrow"]


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write_record_task(directory, records, test_records=None, **task_keys):
    """Write a task over JSON Lines files, and return the path of its task file."""
    test_content = None if test_records is None else format_json_lines(test_records)
    return write_custom_task(directory, format_json_lines(records), "rows.jsonl", test_content, **task_keys)


def load_record_task(directory, records, test_records=None, **task_keys):
    return load_custom_task(write_record_task(directory, records, test_records, **task_keys))


def load_task_in_format(directory, records, record_format, **task_keys):
    """Load `records` as the train split of a task, from one of `RECORD_FORMATS`."""
    table = pa.Table.from_pylist(records)
    if record_format == "jsonl":
        return load_record_task(directory, records, **task_keys)
    if record_format == "json":
        return load_custom_task(write_custom_task(directory, json.dumps(records), "rows.json", **task_keys))
    if record_format == "parquet":
        pq.write_table(table, directory / "rows.parquet")
        return load_custom_task(write_custom_task(directory, None, "rows.parquet", **task_keys))
    if record_format == "hub":
        write_split(directory, "data", "train", table, repository="repository")
        source = {"hub": "example/repository", "train": "train"}
        task_path = write_custom_task(directory, None, source=source, **task_keys)
        return load_custom_task(task_path, data_dir=directory)
    # A DataFrame from Arrow holds its lists as NumPy arrays.
    train = (
        table.to_pandas() if record_format == "frame" else {"dicts": records, "arrow": table}[record_format]
    )
    return load_custom_task(t2t_mtl.make_task("custom", train=train, **task_keys))


def read_columns(task, split="train"):
    return task.splits[split].table.to_pydict()


def build_state(task):
    return TaskState(definition=task.definition, types=task.definition.types)


def read_prediction_rows(task, source):
    """Return the converted rows that `predict` reads from `source` for `task`."""
    chunks = InputReader(build_state(task), source).read_chunks()
    return [row for _, chunk in chunks for row in chunk.table.to_pylist()]
