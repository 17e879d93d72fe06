"""Paths into nested records, one example per list element, accepted answers and conversations."""

import json

import pytest

from t2t_mtl import UserError
from t2t_mtl.data.tables.record_paths import ABSENT, get_path_value
from tests.support.datasets import load_custom_task, write_custom_task, write_parquet_task
from tests.support.records import (
    RECORD_FORMATS,
    load_record_task,
    load_task_in_format,
    read_columns,
    read_prediction_rows,
)

RECORD = {"a": {"b": [{"c": 1}, {"d": 2}, {"c": 3}], "x.y": 4}, "a.z": 5, "n": {"0": 6}}


@pytest.mark.parametrize(
    ("path", "expected_value"),
    [
        ("a.b.0.c", 1),
        ("a.b.-1.c", 3),
        ("A.B.1.d", 2),
        ("a.b.c", [1, None, 3]),
        ("a.x.y", 4),
        ("a.z", 5),
        ("n.0", 6),
        ("a.b.3.c", ABSENT),
        ("a.b.-4.c", ABSENT),
        ("a.b.e", ABSENT),
        ("a.z.q", ABSENT),
    ],
)
def test_get_path_value_follows_keys_and_indices(path, expected_value):
    assert get_path_value(RECORD, path) == expected_value


@pytest.mark.parametrize("record_format", RECORD_FORMATS)
def test_paths_and_list_inputs_are_equal_in_every_format(record_format, tmp_path):
    records = [
        {"pair": {"en": "red box", "de": ["Kiste", "rote Kiste"]}, "hints": ["noun", "color"], "size": 1.5},
        {"pair": {"en": "cat", "de": ["Katze"]}, "hints": [], "size": None},
    ]
    keys = {"kind": "generation", "inputs": ["pair.en", "hints", "size"], "target": "pair.de.-1"}
    task = load_task_in_format(tmp_path, records, record_format, **keys)
    expected_columns = {"pair.en": ["red box", "cat"], "hints": ["noun, color", None], "size": [1.5, None]}
    assert read_columns(task) == expected_columns | {"pair.de.-1": ["rote Kiste", "Katze"]}
    assert read_prediction_rows(task, records[:1]) == [
        {"pair.en": "red box", "hints": "noun, color", "size": 1.5}
    ]


def test_literal_column_name_takes_precedence_over_path(tmp_path):
    records = [{"a.b": "literal", "a": {"b": "nested"}, "label": label} for label in "xy"]
    assert read_columns(load_record_task(tmp_path, records, inputs=["a.b"]))["a.b"] == ["literal"] * 2


def test_fully_specified_hub_task_reads_paths(tmp_path):
    columns = {"pair": [{"en": "a"}, {"en": "b"}], "label": [0, 1]}
    task_path = write_parquet_task(tmp_path, columns, inputs=["pair.en"], prompts="{pair.en}")
    assert read_columns(load_custom_task(task_path, data_dir=tmp_path))["pair.en"] == ["a", "b"]


def build_passage(index, question_count=2):
    questions = [
        {
            "question": f"question {index} {number}",
            "answers": [{"text": f"answer {index} {number} {label}", "label": label} for label in (0, 1)],
        }
        for number in range(question_count)
    ]
    return {"passage": {"text": f"passage {index}", "questions": questions}}


PASSAGE_KEYS = {
    "kind": "classification",
    "for_each": "passage.questions.answers",
    "inputs": ["passage.text", "passage.questions.question", "passage.questions.answers.text"],
    "target": "passage.questions.answers.label",
}


@pytest.mark.parametrize("record_format", RECORD_FORMATS)
def test_for_each_yields_one_example_per_innermost_element(record_format, tmp_path):
    records = [build_passage(0), build_passage(1, question_count=0), build_passage(2, question_count=1)]
    task = load_task_in_format(tmp_path, records, record_format, **PASSAGE_KEYS)
    rows = [list(row.values())[:4] for row in task.splits["train"].table.to_pylist()]
    assert rows == [
        [f"passage {index}", f"question {index} {number}", f"answer {index} {number} {label}", label]
        for index, number in [(0, 0), (0, 1), (2, 0)]
        for label in (0, 1)
    ]
    assert task.splits["train"].row_numbers.tolist() == [1, 1, 1, 1, 3, 3]
    assert any("1 record(s)" in note for note in task.notes)


def test_for_each_keeps_elements_of_a_record_in_one_split(tmp_path):
    # No input is shared, so only the record links its elements.
    keys = PASSAGE_KEYS | {"inputs": ["passage.questions.answers.text"]}
    task = load_record_task(tmp_path, [build_passage(index) for index in range(100)], **keys)
    lines = [line for table in task.splits.values() for line in set(table.row_numbers.tolist())]
    assert sorted(lines) == list(range(1, 101))
    assert {split: len(table) for split, table in task.splits.items()} == {
        "train": 300,
        "dev": 20,
        "test": 80,
    }
    assert len(set(task.splits["test"].cluster_ids.tolist())) == 20


def test_disjoint_replaces_record_as_unit_of_splits(tmp_path):
    keys = PASSAGE_KEYS | {
        "inputs": ["passage.questions.answers.text"],
        "disjoint": "passage.questions.question",
    }
    task = load_record_task(tmp_path, [build_passage(0, question_count=50)], **keys)
    assert {split: len(table) for split, table in task.splits.items()} == {"train": 80, "test": 20}


def test_for_each_accepts_a_record_that_is_in_two_files(tmp_path):
    task = load_record_task(tmp_path, [build_passage(0)], [build_passage(0)], **PASSAGE_KEYS)
    assert len(task.splits["test"]) == 4


def test_for_each_expands_parallel_lists(tmp_path):
    records = [{"qas": {"text": ["a", "b"], "label": ["x", "y"]}}]
    task = load_record_task(tmp_path, records, for_each="qas", inputs=["qas.text"], target="qas.label")
    assert read_columns(task)["qas.text"] == ["a", "b"]


def test_for_each_reads_nested_and_flat_rows_to_predict(tmp_path):
    task = load_record_task(tmp_path, [build_passage(0)], **PASSAGE_KEYS)
    rows = read_prediction_rows(task, [build_passage(7)])
    assert [row["passage.questions.question"] for row in rows] == ["question 7 0"] * 2 + ["question 7 1"] * 2
    assert read_prediction_rows(task, rows) == rows


@pytest.mark.parametrize("prefix", ["", "data."])
def test_span_task_reads_squad_document(prefix, tmp_path):
    answers = [{"text": "in Rome", "answer_start": 11}, {"text": "Rome", "answer_start": 14}]
    qas = [{"question": "Where?", "answers": answers}, {"question": "When?", "answers": []}]
    document = {"version": "2", "data": [{"paragraphs": [{"context": "She stayed in Rome", "qas": qas}]}]}
    context, path = f"{prefix}paragraphs.context", f"{prefix}paragraphs.qas"
    task_path = write_custom_task(
        tmp_path,
        json.dumps(document),
        "rows.json",
        kind="span",
        for_each=path,
        inputs=[f"{path}.question", context],
        target=f"{path}.answers.text",
        span={"context": context, "start": f"{path}.answers.answer_start", "no_answer": ""},
    )
    task = load_custom_task(task_path)
    assert task.splits["train"].targets.tolist() == ["in Rome", ""]
    assert task.splits["train"].references == [["in Rome", "Rome"], [""]]
    assert read_columns(task)[f"{path}.answers.answer_start"] == [11, -1]


@pytest.mark.parametrize("record_format", RECORD_FORMATS)
@pytest.mark.parametrize("references", [None, "answers"])
def test_list_target_trains_on_first_answer_and_accepts_all(references, record_format, tmp_path):
    records = [{"text": "a", "answers": ["seven", "7"]}, {"text": "b", "answers": ["", "two"]}]
    keys = {"kind": "generation", "inputs": ["text"], "target": "answers", "references": references}
    table = load_task_in_format(tmp_path, records, record_format, **keys).splits["train"]
    assert table.targets.tolist() == ["seven", "two"]
    assert table.references == [["seven", "7"], ["two"]]


def test_list_target_in_test_split_does_not_change_definition(tmp_path):
    records = [{"text": "a", "label": "[1, 2]"}]
    task = load_record_task(tmp_path, records, [{"text": "b", "label": ["x", "y"]}], kind="generation")
    assert task.definition.references is None
    assert task.splits["train"].references == [["[1, 2]"]]
    assert task.splits["test"].references == [["x", "y"]]


def build_messages(*turns):
    return [{"role": role, "content": content} for role, content in turns]


CONVERSATION = build_messages(
    ("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Where?"), ("assistant", "Oslo")
)
HISTORIES = ["system: Be brief.\nuser: Hi", "system: Be brief.\nuser: Hi\nassistant: Hello\nuser: Where?"]
CHAT_KEYS = {"chat": "messages", "kind": None, "inputs": None, "target": None}


@pytest.mark.parametrize("record_format", RECORD_FORMATS)
def test_chat_yields_one_example_per_assistant_turn(record_format, tmp_path):
    columns = read_columns(
        load_task_in_format(tmp_path, [{"messages": CONVERSATION}], record_format, **CHAT_KEYS)
    )
    assert columns["history"] == HISTORIES
    assert columns["reply"] == ["Hello", "Oslo"]


@pytest.mark.parametrize(
    ("messages", "expected_history"),
    [
        ([{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}], "user: Hi"),
        (build_messages(("user", [{"type": "text", "text": "Hi"}]), ("assistant", "Yes")), "user: Hi"),
        (
            build_messages(("user", "Hi"), ("assistant", None), ("tool", "4"), ("assistant", "Yes")),
            "user: Hi\ntool: 4",
        ),
        (
            build_messages(("assistant", "Ask"), ("user", "Hi"), ("assistant", "Yes"), ("user", "Bye")),
            "assistant: Ask\nuser: Hi",
        ),
        (
            [
                *build_messages(("user", "Hi")),
                {"role": "assistant", "content": "No", "weight": 0},
                *build_messages(("assistant", "Yes")),
            ],
            "user: Hi\nassistant: No",
        ),
    ],
    ids=["sharegpt", "parts", "tool-call", "greeting", "weight"],
)
def test_chat_reads_message_layouts(messages, expected_history, tmp_path):
    columns = read_columns(load_record_task(tmp_path, [{"messages": messages}], **CHAT_KEYS))
    assert (columns["history"], columns["reply"]) == ([expected_history], ["Yes"])


def test_chat_predicts_last_turn_of_each_conversation(tmp_path):
    task = load_record_task(tmp_path, [{"messages": CONVERSATION}], **CHAT_KEYS)
    records = [{"messages": CONVERSATION}, {"messages": CONVERSATION[:2]}, {"history": "Hi"}]
    assert [row["history"] for row in read_prediction_rows(task, records)] == [*HISTORIES[::-1], "user: Hi"]


def test_chat_rejects_or_skips_conversation_over_turn_limit(tmp_path):
    records = [{"messages": CONVERSATION}, {"messages": CONVERSATION * 201}]
    with pytest.raises(UserError, match="row 2: 'messages' has more than the limit of 1,000 turns"):
        load_task_in_format(tmp_path, records, "dicts", **CHAT_KEYS)
    task = load_task_in_format(tmp_path, records, "dicts", **CHAT_KEYS, skip_bad_rows=True)
    assert task.skipped_row_counts == {"train": 1}


@pytest.mark.parametrize("input_name", ["text", "text.a"])
def test_deeply_nested_list_is_rejected(input_name, tmp_path):
    content = '{"label": "a", "text": ' + "[" * 2000 + "]" * 2000 + "}"
    with pytest.raises(UserError, match="nested"):
        load_custom_task(write_custom_task(tmp_path, content, "rows.jsonl", inputs=[input_name]))


def test_list_of_messages_as_input_is_a_transcript(tmp_path):
    records = [{"text": CONVERSATION[:2], "label": "a"}, {"text": CONVERSATION[:4], "label": "b"}]
    assert read_columns(load_record_task(tmp_path, records))["text"] == HISTORIES


INVALID_RECORD = {
    "pair": {"en": "a", "de": "b"},
    "items": [{"id": 1}],
    "messages": CONVERSATION,
    "label": "x",
}
INVALID_TASKS = [
    ({"inputs": ["pair.fr"]}, "no column 'pair.fr'.* has the paths 'pair.en', 'pair.de', 'items.id'"),
    (
        {"inputs": ["pair"]},
        "line 1: 'pair' contains several values. Name one by its path: 'pair.en', 'pair.de'",
    ),
    (
        {"inputs": ["items"]},
        "line 1: 'items' is a list of nested values. Name one field by its path: 'items.id'",
    ),
    ({"inputs": ["pair.en"], "for_each": "item"}, "no list with elements at 'item'"),
    ({"inputs": ["messages"], "target": "messages.-1.content"}, "leaks the label.*`chat: messages`"),
    ({"inputs": ["messages.content"], "target": "messages.2.content"}, "leaks the label"),
    ({"inputs": ["messages"], "target": "messages"}, "`chat: messages`"),
    (CHAT_KEYS | {"chat": "turns"}, "no column 'turns'"),
    (CHAT_KEYS | {"chat": "items"}, "line 1: 'items' is not a list of messages"),
    ({"inputs": ["messages.role"], "target": "messages.content"}, "Set `kind: tagging`"),
]


@pytest.mark.parametrize(("task_keys", "expected_message"), INVALID_TASKS)
def test_invalid_nested_task_names_the_cause(task_keys, expected_message, tmp_path):
    with pytest.raises(UserError, match=expected_message):
        load_record_task(tmp_path, [INVALID_RECORD], **{"kind": "generation"} | task_keys)


def test_for_each_rejects_flat_file_format(tmp_path):
    with pytest.raises(UserError, match="cannot hold the list 'items'"):
        load_custom_task(write_custom_task(tmp_path, "text,label\na,b\n", for_each="items"))
