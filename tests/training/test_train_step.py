import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.optimization import Adafactor

from t2t_mtl import TrainConfig
from t2t_mtl.data.batch import Batch
from t2t_mtl.ragged import RaggedArray
from t2t_mtl.training.train_step import TrainStep, compute_gradients
from tests.support.engines import build_eager_engine, compute_reference_loss, flatten_tensors
from tests.support.models import build_tiny_model, generate_token_rows

LOSS_WEIGHTS = np.array([1, 0.25, 2])
UNLIMITED_BUDGET = 10**6


def generate_batch(rng, row_count=14):
    task_indices = rng.integers(len(LOSS_WEIGHTS), size=row_count)
    inputs = generate_token_rows(rng, row_count, 40)
    targets = generate_token_rows(rng, row_count, 21)
    return Batch.from_text(task_indices, inputs, targets)


def compute_losses_and_gradient(reference_model, batch, token_budget):
    engine = build_eager_engine(reference_model, token_budget)
    loss_sums, term_counts = compute_gradients(engine, batch, LOSS_WEIGHTS)
    task_losses = loss_sums / torch.from_numpy(term_counts).clamp(min=1)
    return task_losses, flatten_tensors(parameter.grad for parameter in engine.model.parameters())


def assert_independent_of_budget(reference_model, batch, token_budget):
    torch.testing.assert_close(
        compute_losses_and_gradient(reference_model, batch, token_budget),
        compute_losses_and_gradient(reference_model, batch, UNLIMITED_BUDGET),
        rtol=1e-4,
        atol=1e-5,
    )


@pytest.mark.slow
@given(st.integers(0, 999), st.integers(1, 300))
def test_gradient_does_not_depend_on_token_budget(seed, token_budget):
    batch = generate_batch(np.random.default_rng(seed))
    assert_independent_of_budget(build_tiny_model("v1.1"), batch, token_budget)


def test_long_target_among_short_ones_is_weighted_by_token_count():
    inputs = generate_token_rows(np.random.default_rng(0), 4, 9)
    targets = RaggedArray.from_lists([[5, 1], [6, 1], [7, 1], [*range(2, 22), 1]])
    assert_independent_of_budget(build_tiny_model(), Batch.from_text(np.zeros(4, int), inputs, targets), 1)


@pytest.mark.parametrize("variant", ["t5", "v1.1"])
@pytest.mark.parametrize(
    ("token_budget", "optimizer_name"),
    [(60, "adamw"), (UNLIMITED_BUDGET, "adamw"), (UNLIMITED_BUDGET, "adafactor")],
)
def test_updates_equal_transformers_loop_with_one_pass_per_task(variant, token_budget, optimizer_name):
    rng = np.random.default_rng(0)
    reference_model = build_tiny_model(variant)
    initial_weights = copy.deepcopy(reference_model.state_dict())
    engine = build_eager_engine(reference_model, token_budget)
    config = TrainConfig(tasks=["demo"], grad_clip=1.0, weight_decay=0.1, optimizer=optimizer_name)
    train_step = TrainStep(engine, LOSS_WEIGHTS, config)
    if optimizer_name == "adafactor":
        # Trainer's arguments for `optim="adafactor"`.
        optimizer = Adafactor(
            reference_model.parameters(), 1e-3, weight_decay=0.1, scale_parameter=False, relative_step=False
        )
    else:
        optimizer = torch.optim.AdamW(reference_model.parameters(), 1e-3, weight_decay=0.1)
        for group in (*optimizer.param_groups, *train_step.optimizer.param_groups):
            group["eps"] = 1e-5  # With less, Adam amplifies the rounding error of a gradient near 0.
    for _ in range(4):
        batch = generate_batch(rng)
        expected_losses = []
        for task_index, loss_weight in enumerate(LOSS_WEIGHTS.tolist()):
            task_batch = batch.select_rows(np.flatnonzero(batch.task_indices == task_index))
            loss = compute_reference_loss(reference_model, task_batch)
            (loss_weight * loss).backward()
            expected_losses.append(loss.item())
        expected_norm = torch.nn.utils.clip_grad_norm_(reference_model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        values = train_step.run_step(batch, 1e-3).read_values()
        assert values.task_losses == pytest.approx(expected_losses, rel=1e-5)
        assert values.gradient_norm == pytest.approx(expected_norm.item(), rel=1e-4)
        assert values.gradient_norm > 1
    weights = engine.model.backbone.export_weights()
    for name, expected in reference_model.named_parameters():
        assert (weights[name] - expected).norm() < 1e-3 * (expected - initial_weights[name]).norm(), name


def test_proportional_gradient_is_that_of_mean_loss_over_all_examples():
    """With targets of one length, this is SeqIO's objective. No example belongs to the second task."""
    rng = np.random.default_rng(0)
    task_indices = np.repeat([0, 2], [1, 8])
    targets = RaggedArray.from_lists([[token_id, 1] for token_id in range(5, 14)])
    batch = Batch.from_text(task_indices, generate_token_rows(rng, 9, 12), targets)
    gradients = []
    for mixed_batch, loss_scales in [
        (batch, np.array([1, 0, 8]) / 3),
        (Batch.from_text(np.zeros(9, int), batch.inputs, targets), np.array([3, 0, 0])),
    ]:
        engine = build_eager_engine(build_tiny_model(), UNLIMITED_BUDGET)
        compute_gradients(engine, mixed_batch, np.ones(3), loss_scales=loss_scales)
        gradients.append(flatten_tensors(parameter.grad for parameter in engine.model.parameters()))
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
def test_training_modules_import_without_datasets():
    program = (
        "import sys; sys.modules['datasets'] = None; "
        "import t2t_mtl.commands.train, t2t_mtl.engines.static, t2t_mtl.models.families.task_heads, "
        "t2t_mtl.models.families.text_to_text, t2t_mtl.models.backbones.t5.backbone"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
