"""Every implementation computes the losses and gradients of plain transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from t2t_mtl.engines.verification import verify_engine
from t2t_mtl.training.train_step import compute_gradients
from tests.contracts.implementations import combine_with_implementations, list_implementations
from tests.contracts.training_case import (
    EXAMPLE_WEIGHTS,
    LIST_HEAD_CONFIGS,
    TEXT_FAMILIES,
    TrainingCase,
    assert_gradients_close,
    assert_results_close,
)
from tests.support.models import T5_VARIANTS

EAGER_IMPLEMENTATIONS = [
    implementation.to_parameter()
    for implementation in list_implementations()
    if implementation.engine_name == "eager"
]


def list_conflict_parameters(model):
    return [parameter for layer in model.get_conflict_parameters().values() for parameter in layer]


def is_conflict_weight(name):
    return name.startswith("encoder.block.") and "layer_norm" not in name


def flatten_gradients(gradients, names):
    return torch.cat([gradients[name].flatten() for name in names])


@pytest.mark.parametrize("variant", T5_VARIANTS)
def test_row_losses_and_gradients_match_transformers(implementation, get_checkpoint, variant):
    case = TrainingCase(implementation, get_checkpoint(variant))
    batch = case.generate_batch()
    actual = case.compute_actual(batch)
    expected = case.compute_expected(batch)
    assert actual.gradients.keys() == expected.gradients.keys()
    assert_results_close(actual, expected)


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_repeated_passes_use_their_batch_and_the_current_weights(implementation, get_checkpoint, family):
    """The batches are of one bucket, so the static engine captures its graphs and replays them on CUDA."""
    case = TrainingCase(implementation, get_checkpoint("t5"), family)
    graph_counts = set()
    for seed in range(implementation.repeat_count):
        batch = case.generate_batch(seed)
        assert_results_close(case.compute_actual(batch), case.compute_expected(batch))
        case.scale_weights(0.97)
        graph_counts.add(getattr(case.engine, "graph_count", 0))
    assert len(graph_counts) == 1


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_micro_batches_accumulate_the_batch_gradient(implementation, get_checkpoint, family):
    case = TrainingCase(implementation, get_checkpoint("v1.1"), family, token_budget=200)
    batch = case.generate_batch()
    assert_results_close(case.compute_actual(batch), case.compute_expected(batch))


def test_option_sigmoid_and_token_heads_match_their_definitions(implementation, get_checkpoint):
    """The last batch has only classification rows, and so neither token groups nor label ids."""
    case = TrainingCase(implementation, get_checkpoint("t5"), "heads", head_configs=LIST_HEAD_CONFIGS)
    batches = [case.generate_batch(seed) for seed in range(implementation.repeat_count)]
    batches.append(
        replace(
            batches[0],
            task_indices=np.full(len(batches[0]), 2),
            target_values=np.ones(len(batches[0])),
            token_groups=None,
            target_ids=None,
        )
    )
    for batch in batches:
        assert_results_close(case.compute_actual(batch), case.compute_expected(batch))
    assert getattr(case.engine, "graph_count", 1) == 1
    verify_engine(case.engine, needs_gradients=True)


def test_gradients_accumulate_over_calls(implementation, get_checkpoint):
    case = TrainingCase(implementation, get_checkpoint("t5"))
    expected_gradients = []
    for seed in range(implementation.repeat_count):
        batch = case.generate_batch(seed)
        case.engine.accumulate_gradients(batch, EXAMPLE_WEIGHTS)
        expected_gradients.append(case.compute_expected(batch).gradients)
    expected = {name: sum(part[name] for part in expected_gradients) for name in expected_gradients[0]}
    assert_gradients_close(case.export_gradients(), expected)


@pytest.mark.parametrize("family", ["decoders", "heads"])
def test_idle_heads_have_no_gradient(implementation, get_checkpoint, family):
    """The idle head changes between steps, which a replayed graph and a reused gradient buffer must allow."""
    case = TrainingCase(implementation, get_checkpoint("v1.1"), family)
    loss_weights = np.linspace(0.5, 1.5, case.task_count)
    for seed in range(implementation.repeat_count):
        idle_task_index = seed % case.task_count
        batch = case.generate_batch(seed)
        batch = batch.select_rows(np.flatnonzero(batch.task_indices != idle_task_index))
        term_counts = compute_gradients(case.engine, batch, loss_weights).term_counts
        for task_index in range(case.task_count):
            has_gradient = {weight.grad is not None for weight in case.model.get_task_parameters(task_index)}
            assert has_gradient == {task_index != idle_task_index}
        example_weights = (loss_weights / np.maximum(term_counts, 1))[batch.task_indices]
        expected = case.compute_expected(batch, example_weights)
        assert_gradients_close(case.export_gradients(), expected.gradients)
        case.engine.zero_gradients()


@pytest.mark.parametrize("family", ["text-to-text", "heads"])
def test_iterate_gradients_yields_the_conflict_gradient_of_each_batch(implementation, get_checkpoint, family):
    case = TrainingCase(implementation, get_checkpoint("v1.1"), family)
    batches = [case.generate_batch(seed) for seed in range(implementation.repeat_count)]
    batches = [batch.select_rows(np.flatnonzero(batch.task_indices == 2)) for batch in batches]
    parameters = list_conflict_parameters(case.model)
    batch_indices = []
    for batch_index in case.engine.iterate_gradients(batches, 0.1, parameters):
        batch = batches[batch_index]
        gradients = case.compute_expected(batch, np.full(len(batch), 0.1)).gradients
        expected = {name: gradient for name, gradient in gradients.items() if is_conflict_weight(name)}
        assert_gradients_close(case.export_gradients(parameters), expected)
        batch_indices.append(batch_index)
    assert batch_indices == list(range(len(batches)))
    # Nothing is left behind for the next training step.
    assert_gradients_close(case.export_gradients(), {})


def test_dropout_is_seeded_and_acts_in_training_only(implementation, get_checkpoint):
    case = TrainingCase(implementation, get_checkpoint("t5"), dropout=0.3)
    batch = case.generate_batch()
    torch.manual_seed(0)
    results = [case.compute_actual(batch) for _ in range(implementation.repeat_count)]
    assert len({tuple(result.task_losses.tolist()) for result in results}) == implementation.repeat_count
    torch.manual_seed(0)
    assert_results_close(case.compute_actual(batch), results[0])
    case.model.eval()
    assert_results_close(case.compute_actual(batch), case.compute_expected(batch))


@pytest.mark.parametrize("implementation", EAGER_IMPLEMENTATIONS)
def test_activation_checkpointing_changes_no_gradient_under_dropout(implementation, get_checkpoint):
    results = []
    for is_enabled in (False, True):
        case = TrainingCase(
            implementation, get_checkpoint("v1.1"), dropout=0.2, activation_checkpointing=is_enabled
        )
        torch.manual_seed(0)
        results.append(case.compute_actual(case.generate_batch()))
    assert_results_close(*results)


@pytest.mark.parametrize(
    ("implementation", "family", "variant"),
    combine_with_implementations([("text-to-text", "t5"), ("heads", "v1.1")]),
)
def test_bf16_error_is_comparable_to_that_of_transformers(implementation, get_checkpoint, family, variant):
    """The size of a rounding error depends on the weights, so transformers under autocast sets the scale.

    One batch's error is a random draw, so the errors of several are pooled. Two correct orders of rounding
    then differ by well under a factor of 2, while stale weights or a missing term exceed it.
    """
    case = TrainingCase(implementation, get_checkpoint(variant), family, precision="bf16")
    case.oracle.to(implementation.device)
    loss_errors = {"actual": [], "transformers": []}
    gradient_errors = {"actual": [], "transformers": []}
    for seed in range(implementation.repeat_count):
        batch = case.generate_batch(seed)
        exact = case.compute_expected(batch)
        exact_gradient = flatten_gradients(exact.gradients, exact.gradients)
        results = {"actual": case.compute_actual(batch)}
        with torch.autocast(implementation.device_type, torch.bfloat16):
            results["transformers"] = case.compute_expected(batch)
        for name, result in results.items():
            loss_errors[name].append(result.task_losses / exact.task_losses - 1)
            difference = flatten_gradients(result.gradients, exact.gradients) - exact_gradient
            gradient_errors[name].append(difference / exact_gradient.norm())
        case.scale_weights(0.9)
    for errors in (loss_errors, gradient_errors):
        assert 0 < torch.cat(errors["actual"]).norm() < 2 * torch.cat(errors["transformers"]).norm()


@pytest.mark.parametrize(
    ("implementation", "precision"), combine_with_implementations([("fp32",), ("bf16",)])
)
def test_startup_check_accepts_the_engine_and_leaves_no_state(implementation, get_checkpoint, precision):
    case = TrainingCase(implementation, get_checkpoint("v1.1"), "heads", dropout=0.1, precision=precision)
    verify_engine(case.engine, needs_gradients=True)
    assert case.model.training
    assert_gradients_close(case.export_gradients(), {})
