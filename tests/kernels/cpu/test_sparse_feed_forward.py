"""The sparse feed-forward layer against the dense one, which other tests compare with transformers."""

import dataclasses
import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from t2t_mtl import TrainConfig
from t2t_mtl.data.batch import Batch
from t2t_mtl.kernels.cpu import sparse_feed_forward
from t2t_mtl.kernels.cpu.backend import CpuBackend
from t2t_mtl.models.backbones.t5.backbone import T5Backbone
from t2t_mtl.models.backbones.t5.config import T5Architecture
from t2t_mtl.models.backbones.t5.layers import FeedForward
from t2t_mtl.models.families.text_to_text import TextToTextModel
from t2t_mtl.training.train_step import TrainStep
from tests.contracts.implementations import Implementation
from tests.support.models import build_tiny_model, generate_token_rows

ARCHITECTURE = T5Architecture.from_config(build_tiny_model().config, has_tied_embeddings=True)
KERNELS = CpuBackend(torch.device("cpu"), use_sparse_gradients=False)


def build_layer(dropout=0.0):
    layer = FeedForward(dataclasses.replace(ARCHITECTURE, dropout=dropout))
    for projection in (layer.expand, layer.output):
        torch.nn.init.kaiming_uniform_(projection.weight, a=math.sqrt(5))  # The default of `nn.Linear`.
    return layer


def patch_max_density(*, is_sparse):
    """Select the sparse or the dense computation at any density."""
    return mock.patch.object(sparse_feed_forward, "compute_max_density", return_value=2 if is_sparse else 0)


def compute_outputs_and_gradients(layer, states, *, is_sparse, use_bf16=False):
    states = states.clone().requires_grad_()
    with (
        patch_max_density(is_sparse=is_sparse),
        mock.patch.object(sparse_feed_forward, "SCAN_CHUNK_SIZE", 37),
        mock.patch.object(sparse_feed_forward, "_scan_chunk", wraps=sparse_feed_forward._scan_chunk) as scan,
        torch.autocast("cpu", enabled=use_bf16),
    ):
        outputs = layer(states, KERNELS)
    assert scan.called == is_sparse
    return outputs, *torch.autograd.grad(outputs.square().sum(), [states, *layer.parameters()])


@given(seed=st.integers(0, 999), token_count=st.integers(1, 40), shift=st.sampled_from([-9.0, -0.1, 0.0]))
def test_sparse_outputs_and_gradients_match_dense(seed, token_count, shift):
    """`shift` leaves some or all of the tokens and units without an active entry."""
    torch.manual_seed(seed)
    layer = build_layer()
    states = torch.rand(token_count, ARCHITECTURE.hidden_size)
    layer.expand.weight.data += shift
    actual = compute_outputs_and_gradients(layer, states, is_sparse=True)
    expected = compute_outputs_and_gradients(layer, states, is_sparse=False)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_sparse_bf16_error_is_comparable_to_dense():
    torch.manual_seed(0)
    layer = build_layer()
    states = torch.randn(300, ARCHITECTURE.hidden_size)
    exact_results = compute_outputs_and_gradients(layer, states, is_sparse=False)
    dense_results = compute_outputs_and_gradients(layer, states, is_sparse=False, use_bf16=True)
    sparse_results = compute_outputs_and_gradients(layer, states, is_sparse=True, use_bf16=True)
    for exact, dense, sparse in zip(exact_results, dense_results, sparse_results, strict=True):
        assert (sparse - exact).norm() <= 1.1 * (dense - exact).norm()


def test_sparse_dropout_has_the_mean_and_deviation_of_dense():
    torch.manual_seed(0)
    layer = build_layer(dropout=0.5)
    states = torch.randn(1, ARCHITECTURE.hidden_size).repeat(20_000, 1)
    with patch_max_density(is_sparse=True):
        sparse = layer(states, KERNELS)
    with patch_max_density(is_sparse=False):
        dense = layer(states, KERNELS)
    torch.testing.assert_close(torch.std_mean(sparse, 0), torch.std_mean(dense, 0), rtol=0.05, atol=0.03)


def test_sparse_steps_match_dense_with_checkpointing_and_micro_batches():
    """This also fails if a cached weight outlives the step that changes it."""
    rng = np.random.default_rng(0)
    inputs = generate_token_rows(rng, 8, 20)
    batch = Batch.from_text(np.arange(8) % 2, inputs, generate_token_rows(rng, 8, 5))

    def compute_step_losses(*, is_sparse):
        model = TextToTextModel(T5Backbone.from_transformers(build_tiny_model()), None, None)
        implementation = Implementation("t5", "eager", "cpu")
        engine = implementation.build_engine(model, token_budget=40, activation_checkpointing=True)
        train_step = TrainStep(engine, np.ones(2), TrainConfig(tasks=["demo"]))
        with patch_max_density(is_sparse=is_sparse):
            return [sum(train_step.run_step(batch, 1e-2).read_values().task_losses) for _ in range(4)]

    expected = compute_step_losses(is_sparse=False)
    assert compute_step_losses(is_sparse=True) == pytest.approx(expected, rel=1e-4)
