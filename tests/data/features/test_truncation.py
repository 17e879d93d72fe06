import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2t_mtl.config.task import PromptStyle
from t2t_mtl.data.features.input_layout import InputLayout
from t2t_mtl.data.features.truncation import InputEncoder
from t2t_mtl.data.prompting.templates import TaskFilePrompt
from t2t_mtl.pretrained.fast_tokenizer import FastTokenizer
from tests.support.datasets import WORDS
from tests.support.models import build_tiny_tokenizer
from tests.support.tokenizers import build_tokenizer


def build_layout(template, **layout_fields):
    return InputLayout(TaskFilePrompt(PromptStyle(template=template), bin_edges={}), **layout_fields)


def generate_text(seed, word_count):
    return " ".join(np.random.default_rng(seed).choice(WORDS, word_count))


@pytest.fixture(scope="module", params=["t5", "bert", "roberta"])
def oracle(request):
    return build_tiny_tokenizer() if request.param == "t5" else build_tokenizer(request.param)


@given(seed=st.integers(0, 999), word_count=st.integers(1, 600), max_length=st.integers(8, 60))
def test_encode_rows_matches_truncation_of_transformers(oracle, seed, word_count, max_length):
    texts = [generate_text(seed, word_count), "cat", f"the{' ' * 2000}cat"]
    encoder = InputEncoder(FastTokenizer(oracle), build_layout("{text}"), {"text"}, max_length)
    inputs = encoder.encode_rows([{"text": text} for text in texts])
    assert inputs.token_ids.tolist() == oracle(texts, truncation=True, max_length=max_length).input_ids
    assert inputs.truncated_mask.tolist() == [
        len(token_ids) > max_length for token_ids in oracle(texts).input_ids
    ]


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_encode_rows_truncates_only_context_of_pair(kind):
    oracle = build_tokenizer(kind)
    cells = {"context": generate_text(0, 500), "question": generate_text(1, 20)}
    layout = build_layout("{context} {question}", last_column="context", is_pair=True)
    inputs = InputEncoder(FastTokenizer(oracle), layout, {"context"}, 32).encode_rows([cells])
    expected = oracle(cells["question"], cells["context"], truncation="only_second", max_length=32)
    assert inputs.token_ids.tolist() == [expected.input_ids]


@pytest.mark.parametrize(("word_counts", "expected_counts"), [((900, 800), [5, 4]), ((800, 900), [4, 5])])
def test_encode_rows_gives_remainder_to_longer_field(word_counts, expected_counts):
    cells = {name: " ".join([name] * count) for name, count in zip(("cat", "dog"), word_counts, strict=True)}
    encoder = InputEncoder(FastTokenizer(build_tiny_tokenizer()), build_layout("{cat} {dog}"), set(cells), 10)
    [truncated_cells] = encoder.encode_rows([cells]).row_cells
    assert [len(text.split()) for text in truncated_cells.values()] == expected_counts


def test_encode_rows_tokenizes_only_prefix_of_long_cell(monkeypatch):
    tokenizer = FastTokenizer(build_tiny_tokenizer())
    iterate_encodings = tokenizer._iterate_encodings
    text_lengths = []

    def record_lengths(texts, **options):
        text_lengths.extend(map(len, texts))
        return iterate_encodings(texts, **options)

    monkeypatch.setattr(tokenizer, "_iterate_encodings", record_lengths)
    encoder = InputEncoder(tokenizer, build_layout("{text} ?"), {"text"}, 512)
    assert encoder.encode_rows([{"text": generate_text(0, 100_000)}]).token_ids.lengths.tolist() == [512]
    assert sum(text_lengths) < 13_000
