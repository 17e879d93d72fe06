"""The tokens that `TextFeaturizer` gives each architecture."""

import numpy as np
import pytest

from t2t_mtl import TrainConfig, UserError
from t2t_mtl.data.features.builder import build_training_featurizer
from t2t_mtl.data.task import load_tasks
from tests.support.datasets import write_parquet_task
from tests.support.tokenizers import build_tokenizer, write_source

PAIR_COLUMNS = {"first": ["the cat", "a dog"], "second": ["a bird ran", "the mat"], "label": [0, 1]}
SPAN_COLUMNS = {
    "context": ["the cat sat on the mat", "a dog ran " + "under a tree " * 99],
    "question": ["the bird ?", "a very good bird ?"],
    "label": ["sat on", "dog"],
}


def build_batch(directory, kind, columns, task_keys=None, position_count=64, **settings):
    """Return the featurizer, the task and the training batch of `columns`."""
    source = write_source(directory / "model", kind, max_position_embeddings=position_count)
    task_path = write_parquet_task(directory, columns, **task_keys or {})
    config = TrainConfig(tasks=[task_path], data_dir=directory, **settings)
    [task] = load_tasks(config, ["train"])
    featurizer = build_training_featurizer([task], config, source)
    table = task.splits["train"]
    examples = featurizer.build_training_examples(table, task.formats[0], np.arange(len(table)), 0)
    return featurizer, task, examples.batch


def assert_fills_limit(inputs, max_length):
    """Allow one unused position: the space before a field is budgeted, but merges with its first word."""
    assert max_length - 1 <= inputs.lengths.max() <= max_length


@pytest.mark.parametrize("kind", ["bert", "roberta", "bart"])
def test_heads_read_two_inputs_as_pair(kind, tmp_path):
    *_, batch = build_batch(tmp_path, kind, PAIR_COLUMNS, family="heads")
    assert (
        batch.inputs.tolist()
        == build_tokenizer(kind)(PAIR_COLUMNS["first"], PAIR_COLUMNS["second"]).input_ids
    )


@pytest.mark.parametrize(
    ("kind", "settings", "expected_text"),
    [
        ("bart", {"prompt_style": "canonical"}, "the cat a bird ran"),
        ("chat", {"family": "heads"}, "the cat a bird ran"),
        ("bert", {"family": "heads", "prompt_style": "default"}, "first: the cat second: a bird ran"),
    ],
)
def test_other_layouts_read_one_text(kind, settings, expected_text, tmp_path):
    *_, batch = build_batch(tmp_path, kind, PAIR_COLUMNS, **settings)
    assert batch.inputs.tolist()[0] == build_tokenizer(kind)(expected_text).input_ids


@pytest.mark.parametrize("kind", ["bert", "roberta", "gpt2"])
def test_span_head_reads_question_before_truncated_context(kind, tmp_path):
    task_keys = {"kind": "span", "span": {"context": "context"}, "labels": {}, "metrics": ["nf1"]}
    featurizer, _, batch = build_batch(tmp_path, kind, SPAN_COLUMNS, task_keys, family="heads")
    assert_fills_limit(batch.inputs, featurizer.tokenizer.max_sequence_length)
    for index, token_ids in enumerate(batch.inputs.tolist()):
        context_first, context_last = batch.context_spans[index]
        answer_first, answer_last = batch.answer_spans[index]
        question, context, answer = featurizer.tokenizer.decode_sequences(
            [
                token_ids[:context_first],
                token_ids[context_first : context_last + 1],
                token_ids[answer_first : answer_last + 1],
            ]
        )
        assert question.replace(" ", "") == SPAN_COLUMNS["question"][index].replace(" ", "")
        assert context.startswith(SPAN_COLUMNS["context"][index][:22])
        assert answer == SPAN_COLUMNS["label"][index]


@pytest.mark.parametrize("kind", ["gpt2", "chat"])
def test_decoder_only_input_leaves_positions_for_label(kind, tmp_path):
    columns = SPAN_COLUMNS | {"label": [0, 1]}
    task_keys = {"labels": {"default": ["good", "a very good dog"]}, "never_truncate": ["question"]}
    featurizer, task, batch = build_batch(tmp_path, kind, columns, task_keys)
    output_length = featurizer.limit_output_length(task.definition, 999)
    assert batch.targets.lengths.max() <= output_length < 10
    assert_fills_limit(batch.inputs, 64 - output_length)
    assert "question: a very good bird ?" in featurizer.tokenizer.decode_sequences(batch.inputs.tolist())[1]


@pytest.mark.parametrize(
    ("kind", "settings", "expected_lengths"),
    [
        ("bart", {}, (64, 64)),
        ("gpt2", {}, (32, 32)),
        ("gpt2", {"max_target_tokens": 10}, (54, 10)),
        ("gpt2", {"max_input_tokens": 20}, (20, 44)),
    ],
)
def test_long_input_and_target_fit_positions_of_model(kind, settings, expected_lengths, tmp_path):
    columns = {"text": ["the cat " * 99, "a"], "label": ["a dog " * 99, "a"]}
    task_keys = {"kind": "generation", "labels": {}, "metrics": ["nf1"]}
    *_, batch = build_batch(tmp_path, kind, columns, task_keys, **settings)
    input_length, target_length = expected_lengths
    assert_fills_limit(batch.inputs, input_length)
    assert batch.targets.lengths[0] == target_length


def test_heads_accept_labels_that_uncased_model_confuses(tmp_path):
    *_, batch = build_batch(
        tmp_path, "bert", PAIR_COLUMNS, {"labels": {"default": ["a", "A"]}}, family="heads"
    )
    assert batch.target_values.tolist() == [0, 1]


def test_question_longer_than_model_is_rejected_with_cause(tmp_path):
    with pytest.raises(UserError, match="8 input tokens for which the model has positions"):
        build_batch(
            tmp_path,
            "bert",
            PAIR_COLUMNS,
            {"never_truncate": ["first"]},
            8,
            family="heads",
            prompt_style="default",
        )
