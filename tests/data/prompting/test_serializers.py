import random

import pyarrow as pa
import pytest

from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.prompting.serializers import LabelSetSerializer, TagSerializer
from t2t_mtl.data.split_table import build_split_table
from t2t_mtl.pretrained.fast_tokenizer import FastTokenizer
from tests.support.models import build_tiny_tokenizer
from tests.support.tokenizers import build_tokenizer

TAGS = ["B-LOC", "B-PER", "I-PER", "O"]
WORDS = [
    "the",
    "the",
    "cat",
    "Ann",
    "[",
    "]",
    "[B-PER]",
    "B-PER",
    "O",
    "New York",
    ",",
    "a",
    "aa",
    "ﬁ",
    "\xa0",
]


def build_table(kind, label_names, inputs, targets):
    task = TaskDefinition(
        name="task", kind=kind, source={"train": "rows.jsonl"}, inputs=["input"], target="target",
        labels={"default": label_names},
    )  # fmt: skip
    return build_split_table(task, "train", pa.table({"input": inputs, "target": targets}), "rows")


@pytest.mark.parametrize("tag_names", [TAGS, ["NOUN", "(", "noun", ","]])
@pytest.mark.parametrize("tokenizer_kind", ["t5", "gpt2"])
def test_tag_serializer_round_trips_through_a_tokenizer(tag_names, tokenizer_kind):
    rng = random.Random(0)
    rows = [rng.choices(WORDS, k=rng.randint(1, 12)) for _ in range(200)]
    tag_ids = [rng.choices(range(4), k=len(words)) for words in rows]
    table = build_table("tagging", tag_names, rows, tag_ids)
    serializer = TagSerializer(tag_names, tag_names)
    tokenizer = FastTokenizer(build_tiny_tokenizer() if tokenizer_kind == "t5" else build_tokenizer("gpt2"))
    tokenizer.add_characters("()ﬁ")
    outputs = tokenizer.decode_sequences(tokenizer.encode_targets(serializer.render_targets(table)).tolist())
    for index, output in enumerate(outputs):
        assert serializer.parse_output(output, table, index) == tuple(tag_ids[index])
        assert serializer.is_valid_output(output, table, index)


@pytest.mark.parametrize(
    ("output", "expected_tags"),
    [
        ("Ann [B-PER] Lee [I-PER] saw Rome [B-LOC] today", "B-PER I-PER O B-LOC O"),
        ("Ann [B-PER] saw Rome [B-LOC]", "B-PER O O B-LOC O"),
        ("Anne [B-PER] Le [I-PER] saw saw saw Roma [b-loc] today", "B-PER I-PER O B-LOC O"),
        ("ann[B-PER]lee [ I-PER ] saw Ro me [B-LOC]", "B-PER I-PER O B-LOC O"),
        ("Ann [B-ORG] Lee [I-PER] [B-LOC] saw Rome [B-L", "O I-PER O O O"),
        ("Ann Lee saw Rome today Jim [B-PER]", "O O O O O"),
        ("Ann Lee saw Rome today Rome [B-LOC]", "O O O O O"),
        ("[B-PER]", "O O O O O"),
        ("", "O O O O O"),
    ],
)
def test_tag_serializer_aligns_an_imperfect_copy(output, expected_tags):
    table = build_table("tagging", TAGS, [["Ann", "Lee", "saw", "Rome", "today"]], [[1, 2, 3, 0, 3]])
    serializer = TagSerializer(TAGS, TAGS)
    assert [TAGS[tag_id] for tag_id in serializer.parse_output(output, table, 0)] == expected_tags.split()
    assert serializer.is_valid_output(output, table, 0) == (output == serializer.render_targets(table)[0])


def test_tag_serializer_keeps_other_tags_when_one_word_is_omitted():
    rng = random.Random(1)
    vocabulary = [
        "Ann",
        "visited",
        "Rome",
        "with",
        "John",
        "Smith",
        "on",
        "Friday",
        "the",
        "museum",
        "closed",
    ]
    serializer = TagSerializer(TAGS, TAGS)
    for _ in range(100):
        words = rng.sample(vocabulary, 8)
        tag_ids = rng.choices(range(4), k=8)
        omitted_index = rng.randrange(8)
        rows = [words, words[:omitted_index] + words[omitted_index + 1 :]]
        table = build_table(
            "tagging", TAGS, rows, [tag_ids, tag_ids[:omitted_index] + tag_ids[omitted_index + 1 :]]
        )
        tag_ids[omitted_index] = TAGS.index("O")
        assert serializer.parse_output(serializer.render_targets(table)[1], table, 0) == tuple(tag_ids)


@pytest.mark.parametrize(
    ("labels", "expected_targets"),
    [
        (["late", "lost", "wrong item"], ["none", "lost", "late, wrong item"]),
        (["a, b", "None", "c"], ["none of these", "None", "a, b; c"]),
    ],
)
def test_label_set_serializer_round_trips_any_labels_and_the_empty_set(labels, expected_targets):
    label_ids = [[], [1], [0, 2]]
    table = build_table("multi-label", labels, ["x", "y", "z"], label_ids)
    serializer = LabelSetSerializer(labels, labels)
    assert serializer.render_targets(table) == expected_targets
    for index, text in enumerate(expected_targets):
        assert serializer.parse_output(text, table, index) == tuple(label_ids[index])
        assert serializer.is_valid_output(text, table, index)


def test_label_set_serializer_ignores_order_repeats_and_unknown_labels():
    labels = ["late", "lost", "wrong item"]
    table = build_table("multi-label", labels, ["x"], [[0]])
    serializer = LabelSetSerializer(labels, labels)
    assert serializer.parse_output("Wrong item,late, late, stolen", table, 0) == (0, 2)
    assert not serializer.is_valid_output("late, stolen", table, 0)
