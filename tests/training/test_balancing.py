"""Gram matrices and balanced gradients, compared with transformers and TorchJD's aggregators."""

import sys

import numpy as np
import pytest
import torch
from torchjd import aggregation
from torchjd.autojac import jac_to_grad, mtl_backward

from t2t_mtl import TrainConfig, UserError
from t2t_mtl.commands.runtime import build_runtime, prepare_tasks
from t2t_mtl.data.batch import Batch
from t2t_mtl.data.train_loader import TrainLoader
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.kernels.selection import create_dynamic_backend
from t2t_mtl.models.micro_batch import Segment
from t2t_mtl.models.weights import fork_seeded_rng
from t2t_mtl.training import task_gradients
from t2t_mtl.training.train_step import TrainStep
from tests.support.engines import build_eager_engine, compute_reference_loss, flatten_tensors
from tests.support.models import build_tiny_model, generate_token_rows
from tests.support.run_files import read_losses
from tests.support.training import train_with_settings

AGGREGATOR_CLASS_NAMES = {
    "sum": "Sum",
    "mean": "Mean",
    "pcgrad": "PCGrad",
    "mgda": "MGDA",
    "imtl-g": "IMTLG",
    "aligned-mtl": "AlignedMTL",
    "cagrad": "CAGrad",
    "upgrad": "UPGrad",
}
LOSS_WEIGHTS = np.array([1, 0.5, 2, 1])
# The seed of a balancer at step 1 of a run with seed 0.
PCGRAD_SEED = np.random.SeedSequence([0, 1]).generate_state(2)[1]


def build_aggregator(balancer):
    if balancer == "cagrad":
        pytest.importorskip("cvxpy")
        return aggregation.CAGrad(0.5)
    return getattr(aggregation, AGGREGATOR_CLASS_NAMES[balancer])()


def run_step_without_update(train_step, batch, loss_scales=None):
    """Return the gradient of each parameter that step 1 would pass to the optimizer."""
    gradients = []
    parameters = list(train_step.model.parameters())
    train_step.optimizer.step = lambda: gradients.extend(parameter.grad.clone() for parameter in parameters)
    train_step.run_step(batch, learning_rate=0.0, step=1, loss_scales=loss_scales)
    return gradients


def select_task_rows(batch, task_index):
    return batch.select_rows(np.flatnonzero(batch.task_indices == task_index))


@pytest.mark.parametrize("balancer", AGGREGATOR_CLASS_NAMES)
@pytest.mark.parametrize("variant", ["t5", "v1.1"])
def test_balanced_gradient_equals_torchjd(balancer, variant, monkeypatch):
    aggregator = build_aggregator(balancer)
    monkeypatch.setattr(task_gradients, "GRAM_CHUNK_SIZE", 1000)
    rng = np.random.default_rng(4)
    reference_model = build_tiny_model(variant)
    inputs = generate_token_rows(rng, 11, 12)
    batch = Batch.from_text(np.arange(11) % 4, inputs, generate_token_rows(rng, 11, 5))
    reference_parameters = dict(reference_model.named_parameters())
    jacobian_rows = []
    for task_index, loss_weight in enumerate(LOSS_WEIGHTS):
        loss = compute_reference_loss(reference_model, select_task_rows(batch, task_index)) * loss_weight
        jacobian_rows.append(flatten_tensors(torch.autograd.grad(loss, list(reference_parameters.values()))))
    jacobian = torch.stack(jacobian_rows).double()
    gram_matrix = jacobian @ jacobian.T
    assert (gram_matrix < 0).any()
    sizes = [parameter.numel() for parameter in reference_parameters.values()]
    with fork_seeded_rng(PCGRAD_SEED):
        expected_gradients = aggregator(jacobian).float().split(sizes)

    engine = build_eager_engine(reference_model, 20, activation_checkpointing=variant == "t5")
    train_step = TrainStep(engine, LOSS_WEIGHTS, TrainConfig(tasks=["demo"], balancer=balancer, grad_clip=0))
    gradients = run_step_without_update(train_step, batch)
    if balancer not in ("sum", "mean"):
        torch.testing.assert_close(
            train_step.balancer.gram_matrix, gram_matrix, rtol=1e-4, atol=1e-6 * gram_matrix.max()
        )
    # Exported as weights, the gradients get transformers' names and layout.
    for parameter, gradient in zip(engine.model.parameters(), gradients, strict=True):
        parameter.data = gradient
    named_gradients = engine.model.backbone.export_weights()
    for name, expected in zip(reference_parameters, expected_gradients, strict=True):
        torch.testing.assert_close(
            named_gradients[name].flatten(), expected, rtol=1e-3, atol=1e-4 * expected.abs().max()
        )


@pytest.mark.parametrize("balancer", ["mean", "pcgrad", "upgrad", "mgda", "imtl-g", "aligned-mtl"])
def test_balancer_preserves_mixing_rates(balancer):
    """The result is linear in the loss scales. MGDA on scaled gradients would favor the rarest task."""
    rng = np.random.default_rng(4)
    batch = Batch.from_text(
        np.arange(11) % 4, generate_token_rows(rng, 11, 12), generate_token_rows(rng, 11, 5)
    )
    engine = build_eager_engine(build_tiny_model(), 1000)
    train_step = TrainStep(engine, LOSS_WEIGHTS, TrainConfig(tasks=["demo"], balancer=balancer, grad_clip=0))

    def compute_gradient(loss_scales):
        return flatten_tensors(run_step_without_update(train_step, batch, loss_scales))

    loss_scales = np.array([1.75, 0.25, 0.5, 1.5])
    mean_gradient = (compute_gradient(loss_scales) + compute_gradient(2 - loss_scales)) / 2
    unscaled_gradient = compute_gradient(None)
    assert (mean_gradient - unscaled_gradient).norm() < 5e-3 * unscaled_gradient.norm()
    assert (compute_gradient(loss_scales) - unscaled_gradient).norm() > 0.1 * unscaled_gradient.norm()


@pytest.mark.parametrize("balancer", ["mean", "upgrad"])
def test_heads_get_unbalanced_gradient_as_in_torchjd(balancer, base_settings):
    config = TrainConfig(
        **base_settings,
        family="heads",
        steps=1,
        batch_size=3,
        balancer=balancer,
        grad_clip=0,
        micro_batch_tokens=50,
    )
    runtime = build_runtime(prepare_tasks(config, ["train"]))
    model = runtime.model
    batch = TrainLoader(runtime.tasks, runtime.config, runtime.featurizer).get_batch(1)
    gradients = run_step_without_update(TrainStep(runtime.engine, np.ones(3), runtime.config), batch)

    kernels = create_dynamic_backend(runtime.context.device)
    hidden_states = []
    task_losses = []
    for task_index, head in enumerate(model.heads):
        task_batch = select_task_rows(batch, task_index)
        encoded = model.encode_inputs(PackedTensor.from_ragged(task_batch.inputs, kernels))
        hidden_states.append(encoded.values)
        task_losses.append(head(encoded, Segment.from_batch(task_batch, kernels, task_index)).mean())
    mtl_backward(task_losses, features=hidden_states, parallel_chunk_size=1)
    jac_to_grad(list(model.encoder.parameters()), build_aggregator(balancer))
    expected_gradients = [parameter.grad for parameter in model.parameters()]
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-3, atol=1e-5)


def test_cagrad_without_cvxpy_is_user_error(base_settings, monkeypatch):
    monkeypatch.setitem(sys.modules, "cvxpy", None)
    with pytest.raises(UserError, match=r"--balancer cagrad needs the package cvxpy.*another --balancer"):
        train_with_settings(base_settings, balancer="cagrad")
    assert not base_settings["log_dir"].exists()


def test_loss_weights_scale_gradient_but_not_logged_loss(model_directory):
    settings = {"tasks": ["demo/mood"], "model": model_directory, "steps": 1, "eval_limit": 1}
    default_run = train_with_settings(settings, precision="fp32")
    weighted_run = train_with_settings(settings, precision="fp32", loss_weights=["demo/mood=3"])
    assert read_losses(weighted_run.path) == read_losses(default_run.path)
    [default_norm] = read_losses(default_run.path, "grad_norm")
    assert read_losses(weighted_run.path, "grad_norm") == pytest.approx([3 * default_norm], rel=1e-5)


def test_loss_weight_of_unknown_task_is_user_error(model_directory):
    with pytest.raises(UserError, match="Did you mean demo/mood"):
        train_with_settings({"tasks": ["demo/mood"], "model": model_directory}, loss_weights=["demo/moods=3"])
