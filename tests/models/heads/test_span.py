import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import ByT5Tokenizer

import t2t_mtl
from t2t_mtl import TrainConfig
from t2t_mtl.models.heads.span import find_best_span
from tests.support.models import save_tiny_model
from tests.support.run_files import read_predictions
from tests.support.span_task import SPAN_COLUMNS, write_span_task


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", [None, ByT5Tokenizer()], ids=["unigram", "bytes"])
@pytest.mark.parametrize("prompt_style", ["default", "canonical"])
def test_span_head_learns_answers_and_predicts_the_original_characters(tokenizer, prompt_style, tmp_path):
    config = TrainConfig(
        tasks=[write_span_task(tmp_path)],
        data_dir=tmp_path,
        model=save_tiny_model(tmp_path / "model", tokenizer=tokenizer),
        family="heads",
        prompt_style=prompt_style,
        steps=120,
        batch_size=6,
        lr=3e-3,
        max_input_tokens=40,
    )
    run = t2t_mtl.train(config)
    predictions = [row["prediction"] for row in read_predictions(run.path)]
    assert predictions[:4] == SPAN_COLUMNS["label"][:4]
    # The rows whose answers are unaligned are still scored.
    assert run.scores["test"]["custom"] == pytest.approx({"em": 400 / 6, "n": 6, "invalid": 0})
    for prediction, context in zip(predictions, SPAN_COLUMNS["context"], strict=True):
        assert prediction == "none" or prediction in context


@given(length=st.integers(1, 12), seed=st.integers(0, 999))
def test_find_best_span_matches_brute_force(length, seed):
    start_logits, end_logits = np.random.default_rng(seed).normal(size=(2, length))
    spans = itertools.combinations_with_replacement(range(length), 2)
    scores = {(first, last): start_logits[first] + end_logits[last] for first, last in spans}
    assert find_best_span(start_logits, end_logits) == max(scores, key=scores.get)
