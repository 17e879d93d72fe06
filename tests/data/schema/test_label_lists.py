"""The targets of multi-label and tagging tasks."""

import numpy as np
import pytest
from sklearn.preprocessing import MultiLabelBinarizer

from t2t_mtl import UserError
from t2t_mtl.config.data_source import DataFile
from tests.support.datasets import load_custom_task, write_custom_task
from tests.support.records import (
    RECORD_FORMATS,
    load_record_task,
    load_task_in_format,
    read_columns,
    read_prediction_rows,
)

MULTI_LABEL_KEYS = {"kind": "multi-label", "inputs": ["text"], "target": "label"}
TAGGING_KEYS = {"kind": "tagging", "inputs": ["tokens"], "target": "tags"}


def build_tsv(cells):
    return "text\tlabel\n" + "".join(f"row {index}\t{cell}\n" for index, cell in enumerate(cells))


def load_tsv_task(directory, cells, test_cells=None, **task_keys):
    test_content = None if test_cells is None else build_tsv(test_cells)
    return load_custom_task(
        write_custom_task(directory, build_tsv(cells), "rows.tsv", test_content, **task_keys)
    )


@pytest.mark.parametrize("record_format", RECORD_FORMATS)
def test_label_sets_equal_scikit_learn_in_every_format(record_format, tmp_path):
    rng = np.random.default_rng(0)
    label_lists = [rng.choice(list("abcde"), rng.integers(4)).tolist() for _ in range(30)]
    records = [{"text": f"row {index}", "label": labels} for index, labels in enumerate(label_lists)]
    task = load_task_in_format(tmp_path, records, record_format, **MULTI_LABEL_KEYS)
    binarizer = MultiLabelBinarizer()
    expected_ids = [np.flatnonzero(row).tolist() for row in binarizer.fit_transform(label_lists)]
    assert [] in expected_ids
    assert read_columns(task)["label"] == expected_ids
    assert task.definition.label_names == binarizer.classes_.tolist()
    assert task.definition.classes == []


@pytest.mark.parametrize(
    ("cells", "task_keys", "expected_names"),
    [
        (["bee, a", "", "c,bee,", "Bee"], {}, ["a", "bee", "c"]),
        (["3,0", "", "3,12", "3"], {}, ["0", "3", "12"]),
        (["1,0", "", "1,2", "1"], {"labels": ["joy", "fear", "pride"]}, ["joy", "fear", "pride"]),
        (["['b', 'a']", "[]", "['b' 'c']", "[b]"], {}, ["a", "b", "c"]),
        (["[3 0]", "[]", "[ 3 12]", "[3]"], {}, ["0", "3", "12"]),
        (["[1, 1, 0]", "[0, 0, 0]", "0,1,1", "[0. 1. 0.]"], {"answer_format": None}, ["0", "1", "2"]),
        (["1,1,0", "0,0,0", "0,1,1", "0,1,0"], {"labels": list("xyz")}, list("xyz")),
        (["b|a, 1", "", "b|c", "b"], {"separator": "|"}, ["a, 1", "b", "c"]),
        (["B,A", "", "B,C", "B"], {"labels": {"A": "x", "B": "y", "C": "z"}}, list("xyz")),
    ],
)
def test_label_set_cells_are_parsed(cells, task_keys, expected_names, tmp_path):
    task = load_tsv_task(tmp_path, cells, **MULTI_LABEL_KEYS, **task_keys)
    assert task.definition.label_names == expected_names
    assert read_columns(task)["label"] == [[0, 1], [], [1, 2], [1]]


def test_multi_hot_format_of_train_applies_to_test(tmp_path):
    for cells, expected_ids in [(["1,1", "1,0"], [1]), (["0", "1"], [0, 1])]:
        task = load_tsv_task(tmp_path, cells, ["0,1"], **MULTI_LABEL_KEYS)
        assert read_columns(task, "test")["label"] == [expected_ids]


def test_label_set_column_without_values_is_withheld(tmp_path):
    assert not load_tsv_task(tmp_path, ["a", "a,b"], ["", ""], **MULTI_LABEL_KEYS).splits["test"].is_labeled
    assert read_columns(load_tsv_task(tmp_path, ["a", "a,b"], ["[]"], **MULTI_LABEL_KEYS), "test")[
        "label"
    ] == [[]]


@pytest.mark.parametrize(
    ("cells", "test_cells", "expected_message"),
    [
        (["a", "a,b"], ["a", "b,c"], "line 3: the label 'c' is not in the training rows"),
        (["a", "a;b", "b"], None, "'a;b' in 'label' looks like several labels. Add `separator: ;`"),
        (["a", "a,b", "NA"], None, "line 4: 'label' is 'NA', which means no label"),
        (["a", ""], None, "has 1 distinct label"),
        (["1,0,0", "0,1,1"], ["0,2"], "line 2: 'label' is '0,2', which is not a 0 or 1 for each of the 3"),
        (["0,2", "1"], ["0,1,1"], "holds multi-hot vectors"),
    ],
)
def test_invalid_label_sets_name_the_cause(cells, test_cells, expected_message, tmp_path):
    with pytest.raises(UserError, match=expected_message):
        load_tsv_task(tmp_path, cells, test_cells, **MULTI_LABEL_KEYS)


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["late", "late,damaged", "damaged"], None),
        (["late", "late,damaged", "damaged"], ["late", "damaged"]),
        (["a, b", "b, c", "a, c"], None),
        (["3", "3,0", "0", "3,12"], None),
        (["a|b", "a", "b"], None),
        (["['a']", "['a', 'b']"], None),
    ],
)
def test_classification_rejects_label_combinations(cells, labels, tmp_path):
    with pytest.raises(UserError, match=r"holds several labels.* Set `kind: multi-label`"):
        load_tsv_task(tmp_path, cells, labels=labels)


def test_list_of_target_columns_points_to_targets(tmp_path):
    with pytest.raises(UserError, match="replace kind and target by `targets: "):
        load_tsv_task(tmp_path, ["a"], **MULTI_LABEL_KEYS | {"target": ["toxic", "threat"]})


def test_classification_rejects_list_target(tmp_path):
    with pytest.raises(UserError, match=r"line 2: 'label' contains several values.*`kind: multi-label`"):
        load_record_task(tmp_path, [{"text": "a", "label": "x"}, {"text": "b", "label": ["x", "y"]}])


@pytest.mark.parametrize(
    ("cells", "task_keys"),
    [
        (["Arts, Culture", "Arts", "Sports"], {}),
        (["yes, often", "no, often", "yes"], {}),
        (["a", "a,b", "b"], {"labels": ["a", "a,b", "b"]}),
        (["0", "0,5", "5"], {"source": {"train": {"file": "rows.tsv", "decimal": ","}}}),
    ],
)
def test_classification_accepts_commas_within_one_label(cells, task_keys, tmp_path):
    assert sorted(load_tsv_task(tmp_path, cells, **task_keys).definition.classes) == sorted(cells)


WORD_LISTS = [["#", "Ann", "left"], ["New", "Delhi", '"']]
TAG_LISTS = [["O", "B-PER", "O"], ["B-LOC", "I-LOC", "O"]]
SENTENCES = [{"tokens": words, "tags": tags} for words, tags in zip(WORD_LISTS, TAG_LISTS, strict=True)]


def read_sentences(task):
    columns = read_columns(task)
    names = task.definition.label_names
    return columns["tokens"], [[names[tag_id] for tag_id in tag_ids] for tag_ids in columns["tags"]]


def format_conll(line_format):
    return "\n".join(
        "".join(line_format.format(word=word, tag=tag) + "\n" for word, tag in zip(words, tags, strict=True))
        for words, tags in zip(WORD_LISTS, TAG_LISTS, strict=True)
    )


@pytest.mark.parametrize("record_format", RECORD_FORMATS)
def test_tag_lists_are_equal_in_every_format(record_format, tmp_path):
    task = load_task_in_format(tmp_path, SENTENCES, record_format, **TAGGING_KEYS)
    assert read_sentences(task) == (WORD_LISTS, TAG_LISTS)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("rows.conll", format_conll("{word}\t{tag}")),
        ("rows.conll", format_conll("{word}  NN {tag} ").replace("\n", "\r\n")),
        ("rows.conll", "\ufeff-DOCSTART- -X- -X- O\n\n" + format_conll("{word} NN B-NP {tag}") + "\n\n"),
        (
            "rows.conll",
            "# text = a b\n# id 7\n" + format_conll("{word}\t{tag}").replace("\n\n", "\n\t\n").strip(),
        ),
        ("rows.txt", format_conll("{word} {tag}")),
        ("rows.txt", 'tokens\ttags\n# Ann left\tO B-PER O\nNew Delhi "\tB-LOC I-LOC O\n'),
    ],
    ids=["tabs", "three-columns", "conll-2003", "comments", "text-suffix", "table"],
)
def test_tagging_reads_file_layouts(file_name, content, tmp_path):
    task = load_custom_task(write_custom_task(tmp_path, content, file_name, **TAGGING_KEYS))
    assert read_sentences(task) == (WORD_LISTS, TAG_LISTS)


def test_conll_columns_option_names_any_column(tmp_path):
    source = {"train": {"file": "rows.conll", "columns": ["id", "tokens", "tags", "a", "b"]}}
    content = format_conll("1 {word} {tag} _ _")
    task = load_custom_task(write_custom_task(tmp_path, content, "rows.conll", source=source, **TAGGING_KEYS))
    assert read_sentences(task) == (WORD_LISTS, TAG_LISTS)


def test_integer_tags_are_named_by_labels(tmp_path):
    records = [{"tokens": ["1.50", "b", "c"], "tags": [2, 0, 1]}]
    task = load_record_task(tmp_path, records, **TAGGING_KEYS, labels=["O", "B-PER", "B-LOC"])
    assert read_sentences(task) == ([["1.50", "b", "c"]], [["B-LOC", "O", "B-PER"]])
    assert any(
        "mark no entities" in note for note in load_record_task(tmp_path, records, **TAGGING_KEYS).notes
    )


@pytest.mark.parametrize("test_record", [{"tokens": ["a", "b"]}, {"tokens": ["a", "b"], "tags": [-1, -1]}])
def test_withheld_tags_make_split_unlabeled(test_record, tmp_path):
    assert not load_record_task(tmp_path, SENTENCES, [test_record], **TAGGING_KEYS).splits["test"].is_labeled


def test_tagging_reads_rows_to_predict(tmp_path):
    task = load_record_task(tmp_path, SENTENCES, **TAGGING_KEYS)
    (tmp_path / "words.conll").write_text("a\nb\n\nc\n")
    expected_rows = [{"tokens": ["a", "b"]}, {"tokens": ["c"]}]
    assert read_prediction_rows(task, [{"tokens": "a b"}, {"tokens": ["c"]}]) == expected_rows
    assert read_prediction_rows(task, DataFile(file=str(tmp_path / "words.conll"))) == expected_rows


@pytest.mark.parametrize(
    ("record", "expected_message"),
    [
        ({"tokens": ["a", "b"], "tags": ["O"]}, "line 3: 'tokens' has 2 words, and 'tags' has 1 tags"),
        ({"tokens": ["a", "b"], "tags": ["O", None]}, "line 3: 'tokens' has 2 words, and 'tags' has 1 tags"),
        ({"tokens": ["a", " "], "tags": ["O", "O"]}, "line 3: 'tokens' has an empty word"),
        ({"tokens": [], "tags": []}, "line 3: 'tokens' is empty"),
    ],
)
def test_invalid_sentence_is_rejected_or_skipped(record, expected_message, tmp_path):
    with pytest.raises(UserError, match=expected_message):
        load_record_task(tmp_path, [*SENTENCES, record], **TAGGING_KEYS)
    task = load_record_task(tmp_path, [*SENTENCES, record], **TAGGING_KEYS, skip_bad_rows=True)
    assert read_sentences(task) == (WORD_LISTS, TAG_LISTS)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("a O\nb B-X\nc\n", r"line 3: it has 1 column\(s\) instead of 2"),
        ("1 a b c O\n", "line 1 has 5 columns.*columns: "),
        ("\n-DOCSTART- O\n", "has no rows"),
    ],
)
def test_invalid_conll_file_names_the_cause(content, expected_message, tmp_path):
    with pytest.raises(UserError, match=expected_message):
        load_custom_task(write_custom_task(tmp_path, content, "rows.conll", **TAGGING_KEYS))
