"""Synthetic SuperGLUE data, written independently in the original layout and in the Hub's."""

import json
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq


class SyntheticTask(NamedTuple):
    directory_name: str
    hub_config: str
    original_records: list[dict[str, Any]]
    hub_rows: list[dict[str, Any]]


def build_flat_task(directory_name, hub_config, fields, original_labels):
    """Return one example of each class. The ids differ from the row indices."""
    original_records = [
        fields | {"idx": 7 + index, "label": label} for index, label in enumerate(original_labels)
    ]
    hub_rows = [record | {"label": class_id} for class_id, record in enumerate(original_records)]
    return SyntheticTask(directory_name, hub_config, original_records, hub_rows)


def build_multirc_task(paragraph_id):
    paragraph = "the <b>cat</b> ran<br>the dog sat"
    # Each answer's question id, question, id, text and label.
    answers = [(2, "who ran", 5, "cat", 1), (2, "who ran", 6, "dog", 0), (3, "who sat", 7, "dog", 1)]
    questions = {}
    hub_rows = []
    for question_id, question, answer_id, answer, label in answers:
        questions.setdefault(question_id, {"idx": question_id, "question": question, "answers": []})
        questions[question_id]["answers"].append({"idx": answer_id, "text": answer, "label": label})
        ids = {"paragraph": paragraph_id, "question": question_id, "answer": answer_id}
        hub_rows.append(
            {"paragraph": paragraph, "question": question, "answer": answer, "idx": ids, "label": label}
        )
    record = {"idx": paragraph_id, "passage": {"text": paragraph, "questions": list(questions.values())}}
    return SyntheticTask("MultiRC", "multirc", [record], hub_rows)


def build_record_task():
    passage = "Tom Lee met Ann.\n@highlight\nLee ran\n@highlight\nAnn sat"
    tom_lee, ann, lee, second_ann = (
        {"start": start, "end": end} for start, end in [(0, 6), (12, 14), (28, 30), (47, 49)]
    )
    queries = [
        {
            "idx": 3,
            "query": "@placeholder ran",
            "answers": [tom_lee | {"text": "Tom Lee"}, lee | {"text": "Lee"}],
        },
        {
            "idx": 4,
            "query": "@placeholder sat",
            "answers": [ann | {"text": "Ann"}, second_ann | {"text": "Ann"}],
        },
    ]
    record = {
        "idx": 1,
        "passage": {"text": passage, "entities": [tom_lee, ann, lee, second_ann]},
        "qas": queries,
    }
    hub_rows = [
        {
            "passage": passage,
            "query": query["query"],
            "entities": ["Lee", "Tom Lee", "Ann"],
            "answers": answers,
            "idx": {"passage": 1, "query": query["idx"]},
        }
        for query, answers in zip(queries, [["Tom Lee", "Lee"], ["Ann"]], strict=True)
    ]
    return SyntheticTask("ReCoRD", "record", [record], hub_rows)


def build_wsc_task():
    text = "The cat saw the dog as it ran"
    spans = {"span2_index": 6, "span2_text": "it"}
    original_records = [
        {
            "idx": 7,
            "text": text,
            "target": spans | {"span1_index": 0, "span1_text": "the cat."},
            "label": False,
        },
        {
            "idx": 8,
            "text": text,
            "target": spans | {"span1_index": 3, "span1_text": "The\ndog"},
            "label": True,
        },
    ]
    hub_rows = [
        spans | {"idx": 7, "text": text, "span1_index": 0, "span1_text": "The cat", "label": 0},
        spans | {"idx": 8, "text": text, "span1_index": 3, "span1_text": "the dog", "label": 1},
    ]
    return SyntheticTask("WSC", "wsc.fixed", original_records, hub_rows)


def build_copa_task():
    """Return a question of each type, because some of promptsource's templates apply to only one."""
    task = build_flat_task("COPA", "copa", COPA_FIELDS, [0, 1])
    for rows in (task.original_records, task.hub_rows):
        rows[1]["question"] = "effect"
    return task


def build_axb_task():
    task = build_flat_task("AX-b", "axb", {"sentence1": "the cat ran", "sentence2": "a cat ran"}, RTE_LABELS)
    original_records = [record | {"idx": str(record["idx"])} for record in task.original_records]
    return task._replace(original_records=original_records)


RTE_LABELS = ["entailment", "not_entailment"]
SENTENCE_PAIR = {"premise": "the cat ran", "hypothesis": "the dog sat"}
COPA_FIELDS = {"premise": "The cat ran.", "choice1": "It sat.", "choice2": "A dog ran.", "question": "cause"}
WIC_FIELDS = {"word": "run", "sentence1": "cats ran", "sentence2": "a run", "start1": 5, "end1": 8}
SYNTHETIC_TASKS = {
    "boolq": build_flat_task("BoolQ", "boolq", {"passage": "a cat ran", "question": "did it"}, [False, True]),
    "cb": build_flat_task("CB", "cb", SENTENCE_PAIR, ["entailment", "contradiction", "neutral"]),
    "copa": build_copa_task(),
    "multirc": build_multirc_task(paragraph_id=4),
    "record": build_record_task(),
    "rte": build_flat_task("RTE", "rte", SENTENCE_PAIR, RTE_LABELS),
    "wic": build_flat_task("WiC", "wic", WIC_FIELDS, [False, True]),
    "wsc": build_wsc_task(),
    "axb": build_axb_task(),
    "axg": build_flat_task("AX-g", "axg", SENTENCE_PAIR, RTE_LABELS),
}
# A paragraph of MultiRC must not be in two splits.
TRAINING_TASKS = SYNTHETIC_TASKS | {"multirc": build_multirc_task(paragraph_id=9)}
DIAGNOSTIC_NAMES = ("axb", "axg")


def remove_labels(value):
    """Return an original record as the official test files have it."""
    if isinstance(value, list):
        return [remove_labels(item) for item in value]
    if not isinstance(value, dict):
        return value
    label_keys = {"label", "answers"} if "query" in value else {"label"}
    return {key: remove_labels(item) for key, item in value.items() if key not in label_keys}


def write_json_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_original_files(data_directory):
    for name, task in SYNTHETIC_TASKS.items():
        records = task.original_records
        records_by_stem = {
            "train": TRAINING_TASKS[name].original_records,
            "val": records,
            "test": remove_labels(records),
        }
        if name in DIAGNOSTIC_NAMES:
            records_by_stem = {task.directory_name: records}
        for stem, file_records in records_by_stem.items():
            write_json_lines(
                data_directory / "superglue" / task.directory_name / f"{stem}.jsonl", file_records
            )
    return data_directory


def write_hub_repository(data_directory):
    """Write a copy of the Hub repository with its data set card, and return the copy's directory."""
    repository_directory = data_directory / "super_glue"
    configs = []
    for name, task in SYNTHETIC_TASKS.items():
        table = pa.Table.from_pylist(task.hub_rows)
        withheld_cells = {"label": -1} if "label" in table.column_names else {"answers": []}
        tables = {
            "train": pa.Table.from_pylist(TRAINING_TASKS[name].hub_rows),
            "validation": table,
            "test": pa.Table.from_pylist([row | withheld_cells for row in task.hub_rows], table.schema),
        }
        if name in DIAGNOSTIC_NAMES:
            tables = {"test": table}
        (repository_directory / task.hub_config).mkdir(parents=True)
        for split, split_table in tables.items():
            pq.write_table(
                split_table, repository_directory / task.hub_config / f"{split}-00000-of-00001.parquet"
            )
        data_files = [{"split": split, "path": f"{task.hub_config}/{split}-*"} for split in tables]
        configs.append({"config_name": task.hub_config, "data_files": data_files})
    (repository_directory / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    return repository_directory


def load_golden_values(reference_directory):
    return json.loads((reference_directory / "golden/superglue.json").read_text())


# The task whose default prompt gives the inputs of each entry of the golden `t5_small`.
GOLDEN_TASK_NAMES = {
    name: f"superglue/{name}" for name in ("boolq", "cb", "copa", "multirc", "record", "rte", "wic")
} | {
    "record_train": "superglue/record",
    "wsc": "superglue/wsc-referent",
    "wsc_marked_spans": "superglue/wsc",
}
