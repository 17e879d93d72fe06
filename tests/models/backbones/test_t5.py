"""The native T5 against transformers, beyond the fixed batches of the contract suite."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from t2t_mtl.data.sources.synthetic import generate_reviews
from t2t_mtl.kernels.device import CpuProfile
from t2t_mtl.kernels.dynamic import backend as dynamic_backend
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.kernels.selection import create_dynamic_backend
from t2t_mtl.models.backbones.t5.backbone import T5Backbone
from t2t_mtl.ragged import RaggedArray
from tests.support.bf16 import accelerate_bf16_matmuls
from tests.support.models import T5_VARIANTS, build_tiny_model, generate_token_rows, pad_token_rows

REAL_CHECKPOINTS = ["google-t5/t5-small", "google/flan-t5-small"]


def compute_native_loss(backbone, inputs, targets):
    kernels = create_dynamic_backend(torch.device("cpu"))
    losses = backbone(PackedTensor.from_ragged(inputs, kernels), PackedTensor.from_ragged(targets, kernels))
    return losses.sum() / len(targets.values)


def compute_transformers_loss(model, inputs, targets):
    input_ids = pad_token_rows(inputs)
    return model(input_ids, input_ids != 0, labels=pad_token_rows(targets, -100)).loss


def assert_loss_and_gradients_match(model, inputs, targets, tolerance):
    backbone = T5Backbone.from_transformers(model)
    loss = compute_native_loss(backbone, inputs, targets)
    expected_loss = compute_transformers_loss(model, inputs, targets)
    (loss + expected_loss).backward()
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)
    # A copy of the backbone with the gradients as its weights exports them under transformers' names.
    replacements = {id(weight): torch.nn.Parameter(weight.grad) for weight in backbone.parameters()}
    gradient_backbone = copy.deepcopy(backbone, replacements)
    gradients = gradient_backbone.encoder.export_weights() | gradient_backbone.decoder.export_weights()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        assert (gradient - expected[name]).norm() <= tolerance * expected[name].norm() + 1e-6, name


@pytest.mark.parametrize("variant", T5_VARIANTS)
@pytest.mark.parametrize("is_folded", [True, False])
@pytest.mark.parametrize("bucket_cost", [0, 10**9])
def test_t5_matches_transformers_under_every_attention_plan(variant, is_folded, bucket_cost, monkeypatch):
    monkeypatch.setattr(dynamic_backend, "is_folding_cheaper", lambda *_, **__: is_folded)
    monkeypatch.setattr(CpuProfile, "length_bucket_cost", bucket_cost)
    rng = np.random.default_rng(1)
    inputs = generate_token_rows(rng, 13, 50)
    targets = generate_token_rows(rng, 13, 30)
    assert_loss_and_gradients_match(build_tiny_model(variant), inputs, targets, tolerance=1e-4)


@pytest.mark.slow
@given(
    variant=st.sampled_from(list(T5_VARIANTS)),
    row_count=st.integers(1, 30),
    max_input_length=st.integers(1, 90),
    max_target_length=st.integers(1, 40),
    seed=st.integers(0, 999),
)
def test_t5_matches_transformers_on_random_batches(
    variant, row_count, max_input_length, max_target_length, seed
):
    rng = np.random.default_rng(seed)
    inputs = generate_token_rows(rng, row_count, max_input_length)
    targets = generate_token_rows(rng, row_count, max_target_length)
    assert_loss_and_gradients_match(build_tiny_model(variant, seed=seed), inputs, targets, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("name", REAL_CHECKPOINTS)
def test_t5_matches_transformers_on_real_checkpoints(name):
    rng = np.random.default_rng(2)
    inputs = generate_token_rows(rng, 4, 200, 32000)
    targets = generate_token_rows(rng, 4, 6, 32000)
    assert inputs.lengths.max() > 128  # Reaches the last position bucket.
    model = AutoModelForSeq2SeqLM.from_pretrained(name)
    assert_loss_and_gradients_match(model, inputs, targets, tolerance=1e-3)


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("name", REAL_CHECKPOINTS)
def test_t5_bf16_gradient_error_is_comparable_to_that_of_transformers(name):
    model = AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    reviews = generate_reviews(np.random.default_rng(3), 24)
    inputs = RaggedArray.from_lists(tokenizer([f"mood: {text}" for text in reviews["text"]]).input_ids)
    labels = [("not happy", "happy")[mood] for mood in reviews["mood"]]
    targets = RaggedArray.from_lists(tokenizer(labels).input_ids)

    def compute_gradient(module, compute_loss, *, use_bf16):
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bf16):
            loss = compute_loss(module, inputs, targets)
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, module.parameters())])

    def compute_bf16_error(module, compute_loss):
        exact = compute_gradient(module, compute_loss, use_bf16=False)
        with accelerate_bf16_matmuls():
            rounded = compute_gradient(module, compute_loss, use_bf16=True)
        return ((rounded - exact).norm() / exact.norm()).item()

    native_error = compute_bf16_error(T5Backbone.from_transformers(model), compute_native_loss)
    assert 0 < native_error < 1.5 * compute_bf16_error(model, compute_transformers_loss)


def test_t5_dropout_acts_in_training_only():
    rng = np.random.default_rng(4)
    inputs = generate_token_rows(rng, 5, 20)
    targets = generate_token_rows(rng, 5, 5)
    backbone = T5Backbone.from_transformers(build_tiny_model(), dropout=0.3).train()
    assert compute_native_loss(backbone, inputs, targets) != compute_native_loss(backbone, inputs, targets)
    expected = compute_native_loss(T5Backbone.from_transformers(build_tiny_model()), inputs, targets)
    assert compute_native_loss(backbone.eval(), inputs, targets) == expected
