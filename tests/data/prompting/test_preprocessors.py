import pyarrow as pa
import pytest

from t2t_mtl import UserError
from t2t_mtl.data.prompting.preprocessors import apply_preprocessor


def preprocess_row(name, **cells):
    [row] = apply_preprocessor(name, pa.Table.from_pylist([cells])).to_pylist()
    return row


@pytest.mark.parametrize(
    ("text", "pronoun_index", "expected_text"),
    [
        ("Ann saw it there ", 2, "Ann saw *it* there "),
        ("Ann will use it now", 2, "Ann will use *it* now"),
        ('"Ann saw it," he said. ', 2, '"Ann saw *it* ," he said.'),
    ],
)
def test_wsc_pronoun_marks_one_word(text, pronoun_index, expected_text):
    row = preprocess_row("wsc_pronoun", text=text, span2_index=pronoun_index, span2_text="it")
    assert row["text"] == expected_text


def test_wsc_spans_marks_pronoun_before_noun_and_accepts_string_indices():
    spans = {"span1_index": "3", "span1_text": "(Ann)", "span2_index": "1", "span2_text": "she"}
    assert preprocess_row("wsc_spans", text="As she ran (Ann) fell", **spans)["text"] == (
        "As # she # ran * (Ann) * fell"
    )


@pytest.mark.parametrize(
    ("name", "cells", "expected_message"),
    [
        ("record", {"text": "a"}, "needs the inputs passage"),
        ("wsc_pronoun", {"text": "a b c", "span2_index": 0, "span2_text": "it"}, "'it' is not the word at"),
        ("wsc_pronoun", {"text": "a b c", "span2_index": 9, "span2_text": "it"}, "'it' is not the word at"),
        ("wic_harness", {"word": "a", "sentence1": "a", "start1": None, "end1": 1}, "cannot rewrite the row"),
        (
            "copa_harness",
            dict.fromkeys(["premise", "question", "choice1", "choice2"], "a"),
            "expected cause or",
        ),
    ],
)
def test_apply_preprocessor_rejects_invalid_row(name, cells, expected_message):
    with pytest.raises(UserError, match=expected_message):
        preprocess_row(name, **cells)
