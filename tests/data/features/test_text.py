import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import ByT5Tokenizer

import t2t_mtl
from t2t_mtl import EvaluateConfig, TasksConfig, TrainConfig, UserError
from t2t_mtl.config.task import PromptStyle
from t2t_mtl.data.cache import get_cache_directory
from t2t_mtl.data.features.input_layout import InputLayout
from t2t_mtl.data.features.text import TextFeaturizer
from t2t_mtl.data.features.truncation import InputEncoder
from t2t_mtl.data.prompting.templates import TaskFilePrompt
from t2t_mtl.data.task import load_tasks
from t2t_mtl.data.train_loader import TrainLoader
from t2t_mtl.pretrained.byte_tokenizer import ByteTokenizer
from t2t_mtl.pretrained.fast_tokenizer import FastTokenizer
from tests.support.datasets import generate_sentences, write_parquet_task
from tests.support.models import build_tiny_tokenizer

COLUMNS = {"text": ["the cat", "a dog"], "label": [0, 1]}


def build_unigram_tokenizer():
    return FastTokenizer(build_tiny_tokenizer())


def build_byte_tokenizer():
    return ByteTokenizer(ByT5Tokenizer())


def encode_test_split(task_name, data_directory, tokenizer, max_input_tokens=512):
    config = TrainConfig(tasks=[task_name], data_dir=data_directory, max_input_tokens=max_input_tokens)
    [task] = load_tasks(config, ["test"])
    return TextFeaturizer(tokenizer, config).encode_split(task.splits["test"], task.formats[0].prompt)


def decode_test_inputs(task_name, data_directory, tokenizer=None, max_input_tokens=512):
    """Return the inputs of a task's test split after a round trip through the tokenizer."""
    tokenizer = tokenizer or build_unigram_tokenizer()
    features = encode_test_split(task_name, data_directory, tokenizer, max_input_tokens)
    return tokenizer.decode_sequences(features.inputs.tolist())


@pytest.fixture
def encoded_row_counts(monkeypatch):
    """Return a list that receives the row count of every table that is tokenized."""
    row_counts = []
    encode_without_cache = TextFeaturizer.encode_without_cache

    def record_row_count(featurizer, table, prompt):
        row_counts.append(len(table))
        return encode_without_cache(featurizer, table, prompt)

    monkeypatch.setattr(TextFeaturizer, "encode_without_cache", record_row_count)
    return row_counts


def test_token_cache_is_reused_and_rebuilt_if_corrupt(tmp_path, encoded_row_counts):
    task_path = write_parquet_task(tmp_path, COLUMNS)
    expected_inputs = ["text: the cat", "text: a dog"]
    for _ in range(2):
        assert decode_test_inputs(task_path, tmp_path) == expected_inputs
    assert encoded_row_counts == [2]
    next(get_cache_directory("tokens").iterdir()).write_bytes(b"corrupt")
    assert decode_test_inputs(task_path, tmp_path) == expected_inputs


def test_unwritable_token_cache_stops_only_prepare(tmp_path, monkeypatch, caplog, model_directory):
    task_path = write_parquet_task(tmp_path, COLUMNS)
    # No directory can be created below a file, even by root.
    monkeypatch.setenv("T2T_MTL_CACHE", f"{task_path}/cache")
    for _ in range(2):
        assert decode_test_inputs(task_path, tmp_path) == ["text: the cat", "text: a dog"]
    assert caplog.text.count("new tokens are not cached") == 1
    with pytest.raises(UserError, match="Set T2T_MTL_CACHE to a writable directory"):
        t2t_mtl.tasks(TasksConfig(action="prepare", tasks=[task_path], model=model_directory))


def test_encode_split_bounds_chunks_in_bytes(tmp_path, monkeypatch, encoded_row_counts):
    monkeypatch.setattr("t2t_mtl.data.features.text.CHUNK_BYTE_COUNT", 100)
    texts = ["the cat " * 20 + "a", "a dog", "a bird"]
    task_path = write_parquet_task(tmp_path, {"text": texts, "label": [0, 1, 0]})
    assert decode_test_inputs(task_path, tmp_path) == [f"text: {text}" for text in texts]
    assert encoded_row_counts == [1, 2]


def test_token_cache_key_covers_data_prompt_limit_and_tokenizer(tmp_path):
    def decode_first_input(tokenizer=None, max_input_tokens=512, **overrides):
        task_path = write_parquet_task(tmp_path, COLUMNS | {"text": ["the < bird flew", "a"]}, **overrides)
        return decode_test_inputs(task_path, tmp_path, tokenizer, max_input_tokens)[0]

    decode_test_inputs(write_parquet_task(tmp_path, COLUMNS), tmp_path)
    assert decode_first_input() == "text: the  bird flew"
    assert decode_first_input(prompts={"default": "say {text}"}) == "say the  bird flew"
    assert decode_first_input(max_input_tokens=8) == "text: the"
    extended_tokenizer = build_unigram_tokenizer()
    extended_tokenizer.add_characters("<")
    assert decode_first_input(extended_tokenizer) == "text: the < bird flew"


def test_train_loader_tokenizes_only_sampled_rows(encoded_row_counts):
    config = TrainConfig(tasks=["tabular"], steps=5)
    featurizer = TextFeaturizer(build_unigram_tokenizer(), config)
    loader = TrainLoader(load_tasks(config, ["train"]), config, featurizer)
    assert sum(encoded_row_counts) <= 5 * 32
    assert len(loader.get_batch(5)) == 32


def test_prepare_fills_cache_without_changing_training(
    base_settings, encoded_row_counts, monkeypatch, tmp_path
):
    train_settings = base_settings | {"steps": 2, "batch_size": 3}
    uncached_run = t2t_mtl.train(TrainConfig(**train_settings))
    monkeypatch.setenv("T2T_MTL_CACHE", str(tmp_path / "prepared_cache"))
    data_settings = {key: base_settings[key] for key in ("tasks", "model", "data_dir")}
    first_record, *_ = t2t_mtl.tasks(TasksConfig(action="prepare", **data_settings))
    [task, *_] = load_tasks(TrainConfig(**data_settings), ["train", "dev", "test"])
    expected_fields = {"task": "glue/sst2", "split": "train", "rows": len(task.splits["train"])}
    assert {key: first_record[key] for key in expected_fields} == expected_fields

    encoded_row_counts.clear()
    cached_run = t2t_mtl.train(TrainConfig(**train_settings | {"log_dir": "cached"}))
    assert encoded_row_counts == []
    cached_weights = (cached_run.model_directory / "model.safetensors").read_bytes()
    assert cached_weights == (uncached_run.model_directory / "model.safetensors").read_bytes()


def test_truncation_preserves_never_truncate_columns(tmp_path):
    question = "the cat sat on the mat and the dog ran under a very good tree ?"
    columns = {"context": ["bird " * 2000, "bird"], "question": [question, "cat"], "label": [0, 1]}
    task_path = write_parquet_task(tmp_path, columns, never_truncate=["question"])
    tokenizer = build_unigram_tokenizer()
    features = encode_test_split(task_path, tmp_path, tokenizer, max_input_tokens=40)
    assert tokenizer.decode_sequences(features.inputs.tolist()) == [
        f"context: bird bird bird question: {question}",
        "context: bird question: cat",
    ]
    assert features.truncated_mask.tolist() == [True, False]
    assert features.inputs.lengths[0] == 40
    with pytest.raises(UserError, match="Increase --max-input-tokens"):
        encode_test_split(task_path, tmp_path, tokenizer, max_input_tokens=30)


def test_truncation_never_shortens_numeric_columns():
    with pytest.raises(UserError, match="Increase --max-input-tokens"):
        decode_test_inputs("demo/y1", None, max_input_tokens=30)


@given(
    seed=st.integers(0, 999),
    max_length=st.integers(35, 105),
    build_tokenizer=st.sampled_from([build_unigram_tokenizer, build_byte_tokenizer]),
)
def test_input_encoder_preserves_template_and_field_prefixes(seed, max_length, build_tokenizer):
    tokenizer = build_tokenizer()
    text_a, text_b = generate_sentences(np.random.default_rng(seed), 2, max_word_count=120)
    prompt = TaskFilePrompt(PromptStyle(template="A[{a}] B[{b}] [{a}]?"), bin_edges={})
    encoder = InputEncoder(tokenizer, InputLayout(prompt), {"a", "b"}, max_length)
    [token_ids] = encoder.encode_rows([{"a": text_a, "b": text_b}]).token_ids.tolist()
    [text] = tokenizer.decode_sequences([token_ids])
    field_a, field_b, repeated_field_a = (part.partition("]")[0].strip() for part in text.split("[")[1:])
    assert len(token_ids) <= max_length
    assert text.endswith("]?")
    assert text_a.startswith(field_a)
    assert text_b.startswith(field_b)
    assert repeated_field_a == field_a


def test_task_file_prompt_treats_cells_as_literal_text(tmp_path):
    task_path = write_parquet_task(
        tmp_path, {"text": ["{label} {{ 1 + 1 }} {text.x}", "null"], "label": [0, 1]}
    )
    inputs = decode_test_inputs(task_path, tmp_path, build_byte_tokenizer())
    assert inputs == ["text: {label} {{ 1 + 1 }} {text.x}", "text: null"]


def test_encode_split_rejects_script_outside_vocabulary(tmp_path):
    task_path = write_parquet_task(tmp_path, {"text": ["这部电影很好看", "太糟糕了"], "label": [1, 0]})
    with pytest.raises(UserError, match=r"mT5.*ByT5"):
        decode_test_inputs(task_path, tmp_path)


@pytest.mark.parametrize(
    ("labels", "expected_message"),
    [
        (["Señor", "good"], "cannot generate the label 'Señor'"),
        (["a  dog", "a dog"], "both decode to 'a dog'"),
    ],
)
def test_evaluate_rejects_labels_that_fail_round_trip(labels, expected_message, tmp_path, model_directory):
    task_path = write_parquet_task(tmp_path, COLUMNS, labels={"default": labels})
    with pytest.raises(UserError, match=expected_message):
        t2t_mtl.evaluate(EvaluateConfig(tasks=[task_path], data_dir=tmp_path, model=model_directory))
