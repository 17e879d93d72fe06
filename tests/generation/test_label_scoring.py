import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from t2t_mtl.generation.label_scoring import score_label_forest
from t2t_mtl.generation.label_trie import LabelForest
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.kernels.selection import create_dynamic_backend
from t2t_mtl.models.backbones.t5.backbone import T5Backbone
from tests.contracts import oracle
from tests.support.models import T5_VARIANTS, build_tiny_model, generate_token_rows


@pytest.mark.slow
@given(
    variant=st.sampled_from(list(T5_VARIANTS)),
    seed=st.integers(0, 999),
    label_count=st.integers(2, 25),
    max_token_count=st.sampled_from([4, 20, 256]),
)
def test_trie_scores_match_those_of_separate_labels(variant, seed, label_count, max_token_count):
    rng = np.random.default_rng(seed)
    model = build_tiny_model(variant)
    inputs = generate_token_rows(rng, 5, 30)
    labels = generate_token_rows(rng, label_count, 6, vocabulary_size=5)  # Many share their first tokens.
    backbone = T5Backbone.from_transformers(model)
    kernels = create_dynamic_backend(torch.device("cpu"))
    with torch.no_grad():
        encoded = backbone.encoder(PackedTensor.from_ragged(inputs, kernels))
        scores = score_label_forest(backbone.decoder, encoded, LabelForest(labels, max_token_count))
    expected, expected_mask = oracle.score_labels(model, inputs, labels)
    np.testing.assert_allclose(scores.log_probabilities, expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(scores.greedy_mask, expected_mask)
