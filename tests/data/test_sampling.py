from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2t_mtl import TrainConfig, UserError
from t2t_mtl.config.settings import SamplingSettings
from t2t_mtl.data.mixing import compute_mixture
from t2t_mtl.data.sampling import (
    build_sampler,
    resolve_step_count,
    sample_balanced_row_indices,
    sample_row_indices,
    sample_step_row_counts,
)
from t2t_mtl.data.task import load_tasks

ROW_COUNT_LISTS = st.lists(st.integers(1, 10**6), min_size=1, max_size=12)
SEEDS = st.integers(0, 999)
# The sizes of CoLA, SST-2, MRPC, STS-B, QQP, MNLI, QNLI, RTE and WNLI.
GLUE_ROW_COUNTS = [8551, 67349, 3668, 5749, 363846, 392702, 104743, 2490, 635]


def build_settings(**overrides):
    return SamplingSettings(tasks=["demo"], **overrides)


def build_tasks(row_counts):
    definition = SimpleNamespace(batch_share=1.0, kind="classification")
    return [SimpleNamespace(splits={"train": range(count)}, definition=definition) for count in row_counts]


def compute_mixing_rates(row_counts, batch_shares, mixing):
    return compute_mixture(
        row_counts, batch_shares, 1, build_settings(mixing=mixing, small_task_epochs=0)
    ).row_rates


def plan_run(row_counts, settings):
    """Return the row counts and the loss scales of every step."""
    sampler = build_sampler(settings)
    tasks = build_tasks(row_counts)
    step_row_counts = sampler.plan_steps(tasks)
    return step_row_counts, sampler.plan_loss_scales(tasks, step_row_counts)


@given(row_counts=ROW_COUNT_LISTS, batch_size=st.integers(1, 70), seed=SEEDS)
def test_equal_mixing_samples_batch_size_rows_per_task(row_counts, batch_size, seed):
    task_count = len(row_counts)
    rates = compute_mixing_rates(row_counts, [1] * task_count, "equal")
    counts = sample_step_row_counts(rates, batch_size * task_count, step_count=500, seed=seed)
    assert (counts == batch_size).all()


@pytest.mark.parametrize(
    ("mixing", "sampling_weights", "expected_rates"),
    [
        ("proportional", [1, 1], [0.1, 0.9]),
        ("temperature", [1, 1], [0.25, 0.75]),
        ("equal", [0.125, 1.875], [2 / 32, 30 / 32]),
        ("proportional", [9, 1], [0.5, 0.5]),
    ],
)
def test_mixing_rates_combine_sizes_and_sampling_weights(mixing, sampling_weights, expected_rates):
    rates = compute_mixing_rates([100, 900], sampling_weights, mixing)
    assert rates == pytest.approx(expected_rates)


@given(row_counts=ROW_COUNT_LISTS, rows_per_step=st.integers(1, 200), seed=SEEDS)
def test_step_row_counts_are_unbiased_and_independent_of_step_count(row_counts, rows_per_step, seed):
    rates = compute_mixing_rates(row_counts, [1] * len(row_counts), "proportional")
    expected_counts = rates * rows_per_step
    counts = sample_step_row_counts(rates, rows_per_step, step_count=4000, seed=seed)
    assert (counts.sum(axis=1) == rows_per_step).all()
    assert (abs(counts - expected_counts) < 1).all()
    np.testing.assert_allclose(counts.mean(axis=0), expected_counts, atol=0.04)
    assert (sample_step_row_counts(rates, rows_per_step, step_count=7, seed=seed) == counts[:7]).all()


@pytest.mark.parametrize(
    ("overrides", "seqio_rates"),
    [
        ({"mixing": "proportional"}, np.array(GLUE_ROW_COUNTS)),
        ({"mixing": "temperature", "temperature": 4}, np.array(GLUE_ROW_COUNTS) ** 0.25),
        ({"mixing": "proportional", "mixing_limit": 10_000}, np.minimum(GLUE_ROW_COUNTS, 10_000)),
        ({"mixing": "temperature", "mixing_limit": 10_000}, np.minimum(GLUE_ROW_COUNTS, 10_000) ** 0.5),
    ],
    ids=str,
)
def test_expected_gradient_share_is_seqio_mixing_rate(overrides, seqio_rates):
    """With proportional mixing, most steps have no example of RTE or WNLI."""
    _, loss_scales = plan_run(GLUE_ROW_COUNTS, build_settings(steps=100_000, batch_size=4, **overrides))
    gradient_shares = loss_scales.mean(axis=0) / len(GLUE_ROW_COUNTS)
    np.testing.assert_allclose(gradient_shares, seqio_rates / seqio_rates.sum(), rtol=0.05)


def test_equal_mixing_of_glue_has_one_unscaled_batch_per_task():
    step_row_counts, loss_scales = plan_run(GLUE_ROW_COUNTS, build_settings(steps=20_000))
    assert (step_row_counts == 16).all()
    assert loss_scales is None


@pytest.mark.parametrize("step_count", [200, 1000, 20_000])
def test_small_task_beside_large_one_is_capped_in_epochs_and_weight(step_count):
    settings = build_settings(steps=step_count)
    step_row_counts, loss_scales = plan_run([30, 3000], settings)
    assert step_row_counts[:, 0].sum() == pytest.approx(30 * settings.small_task_epochs, rel=0.15)
    assert (step_row_counts.sum(axis=1) == 32).all()
    # Each example has the weight that it has in an uncapped batch.
    np.testing.assert_allclose(loss_scales[:, 0], step_row_counts[:, 0] / 16)
    assert (loss_scales[:, 1] == 1).all()


@pytest.mark.parametrize(
    ("row_counts", "overrides"),
    [([30], {}), ([30, 199], {}), ([30, 3000], {"steps": 5}), ([30, 3000], {"small_task_epochs": 0})],
    ids=["single-task", "no-large-task", "short-run", "disabled"],
)
def test_small_task_is_not_capped(row_counts, overrides):
    step_row_counts, loss_scales = plan_run(row_counts, build_settings(**overrides))
    assert (step_row_counts == 16).all()
    assert loss_scales is None


@pytest.mark.parametrize(
    ("row_counts", "step_count", "expected_mask"),
    [([30, 200], 1000, [True, False]), ([150, 200], 200, [True, False]), ([150, 200], 90, [False, False])],
)
def test_small_task_is_smoothed_above_ten_epochs(row_counts, step_count, expected_mask):
    sampler = build_sampler(build_settings(steps=step_count))
    assert sampler.find_smoothed_tasks(build_tasks(row_counts)) == expected_mask


def test_legacy_run_has_neither_cap_nor_loss_scales():
    settings = build_settings(mixing="temperature").copy_with_protocols(protocol=1, model_protocol=1)
    step_row_counts, loss_scales = plan_run([30, 270], settings)
    assert (step_row_counts == [8, 24]).all()
    assert loss_scales is None


@pytest.mark.parametrize(
    ("row_counts", "overrides", "expected_step_count"),
    [
        ([1000], {}, 188),
        ([1600], {"epochs": 0.07}, 7),
        ([400, 1200], {"mixing": "proportional"}, 150),
        ([30, 1000], {"family": "numeric", "batch_size": 100}, 30),
        ([30, 1000], {"family": "numeric"}, 3),
    ],
)
def test_epochs_determine_step_count(row_counts, overrides, expected_step_count):
    settings = build_settings(**{"epochs": 3} | overrides)
    resolved_settings = resolve_step_count(settings, build_tasks(row_counts))
    assert resolved_settings.steps == expected_step_count
    assert len(plan_run(row_counts, settings)[0]) == expected_step_count
    assert resolve_step_count(resolved_settings, build_tasks(row_counts)) == resolved_settings


def test_epochs_that_contradict_steps_are_user_error():
    with pytest.raises(UserError, match="epochs=3 takes 188 steps on these tasks, but steps is 50"):
        resolve_step_count(build_settings(epochs=3, steps=50), build_tasks([1000]))


@given(class_sizes=st.lists(st.integers(1, 40), min_size=2, max_size=5), seed=SEEDS)
def test_balanced_row_indices_equalize_classes_and_their_rows(class_sizes, seed):
    class_ids = np.repeat(np.arange(len(class_sizes)) * 2, class_sizes)
    row_indices = sample_balanced_row_indices("a", class_ids, 50 * len(class_sizes), seed)
    rounds = class_ids[row_indices].reshape(50, -1)
    assert (np.sort(rounds) == np.unique(class_ids)).all()
    sample_counts = np.bincount(row_indices, minlength=len(class_ids))
    assert (abs(sample_counts - 50 / np.repeat(class_sizes, class_sizes)) < 1).all()
    assert (sample_balanced_row_indices("a", class_ids, 7, seed) == row_indices[:7]).all()


@given(row_count=st.integers(10, 50), seed=SEEDS)
def test_row_indices_form_distinct_permutations(row_count, seed):
    epochs = sample_row_indices("a", row_count, 3 * row_count, seed).reshape(3, row_count)
    first_epoch, second_epoch, _ = epochs
    assert (np.sort(epochs) == np.arange(row_count)).all()
    assert (sample_row_indices("a", row_count, 7, seed) == first_epoch[:7]).all()
    assert (second_epoch != first_epoch).any()
    assert (sample_row_indices("b", row_count, row_count, seed) != first_epoch).any()
    assert (sample_row_indices("a", row_count, row_count, seed + 1) != first_epoch).any()


def load_limited_splits(train_limit, seed=0):
    [task] = load_tasks(TrainConfig(tasks=["demo/y2"], train_limit=train_limit, seed=seed), ["train", "dev"])
    return task.splits


def test_train_limit_selects_nested_samples_independent_of_seed():
    small_splits = load_limited_splits(20)
    full_splits = load_limited_splits(None)
    small_targets = small_splits["train"].targets.tolist()
    medium_targets = load_limited_splits(50, seed=1)["train"].targets.tolist()
    full_targets = full_splits["train"].targets.tolist()
    assert len(small_targets) == 20
    assert set(small_targets) < set(medium_targets)
    assert set(medium_targets) < set(full_targets)
    assert small_targets != full_targets[:20]
    assert small_splits["dev"].fingerprint == full_splits["dev"].fingerprint
