import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2t_mtl.metrics.gradient_conflict import ConflictStatistics, InnerProducts

PARAMETER_COUNT = 400
SMALL_BATCH_SIZE = 16
TRUE_COSINE = 0.5


def compute_statistics(task_gradients, small_batch_size=SMALL_BATCH_SIZE):
    """Compute the statistics of one `[small_batch_count, parameter_count]` array for each task."""
    mean_gradients = np.array([gradients.mean(axis=0) for gradients in task_gradients])
    all_gradients = np.vstack(task_gradients)
    squared_norms = np.square(all_gradients).sum(axis=1)
    inner_products = InnerProducts(
        gram=mean_gradients @ mean_gradients.T,
        squared_norms=squared_norms,
        sketched_products=all_gradients @ mean_gradients.T,
        sketched_squared_norms=squared_norms,
    )
    small_batch_counts = np.array([len(gradients) for gradients in task_gradients])
    small_batch_sizes = np.full(len(task_gradients), small_batch_size)
    return ConflictStatistics(inner_products, small_batch_counts, small_batch_sizes)


def simulate_summary(rng, task_count, small_batch_count, noise_scale, noise_spectrum=1.0):
    """Summarize noisy observations of unit gradients with pairwise cosine `TRUE_COSINE`."""
    true_gradients = (np.eye(task_count, PARAMETER_COUNT, k=1) + np.eye(1, PARAMETER_COUNT)) / 2**0.5
    spectrum = np.broadcast_to(noise_spectrum, PARAMETER_COUNT)
    variances = spectrum / spectrum.sum() * noise_scale / SMALL_BATCH_SIZE
    noise = rng.normal(size=(task_count, small_batch_count, PARAMETER_COUNT)) * np.sqrt(variances)
    return compute_statistics(true_gradients[:, None] + noise).compute_summary()


@pytest.mark.parametrize(
    ("task_count", "small_batch_count", "noise_spectrum"),
    [(2, 64, 1.0), (2, 16, 1.0), (4, 16, 1 / np.arange(20, PARAMETER_COUNT + 20))],
    ids=["paper-batches", "default-batches", "anisotropic-noise"],
)
def test_corrected_cosine_is_unbiased_with_nominal_coverage(task_count, small_batch_count, noise_spectrum):
    rng = np.random.default_rng(0)
    noise_scale = SMALL_BATCH_SIZE * small_batch_count
    summaries = [
        simulate_summary(rng, task_count, small_batch_count, noise_scale, noise_spectrum) for _ in range(400)
    ]
    values = {name: np.array([summary[name] for summary in summaries], float) for name in summaries[0]}
    coverage = np.mean((values["cosine_low"] <= TRUE_COSINE) & (values["cosine_high"] >= TRUE_COSINE))
    assert values["cosine"].mean() == pytest.approx(0.25, abs=0.015)
    assert np.nanmean(values["cosine_corrected"]) == pytest.approx(TRUE_COSINE, abs=0.025)
    assert 0.9 <= coverage <= 0.995
    assert np.nanmedian(values["noise_scale"]) == pytest.approx(noise_scale, rel=0.05)


def test_corrected_cosine_is_undefined_when_noise_dominates():
    rng = np.random.default_rng(0)
    summaries = [simulate_summary(rng, 2, 16, noise_scale=1e6) for _ in range(100)]
    assert sum(summary["cosine_corrected"] is not None for summary in summaries) <= 2


def generate_gradients(seed, task_count):
    """Return `[task_count, 8, 30]` gradients with a strong signal."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=(task_count, 1, 30)) * 3 + rng.normal(size=(task_count, 8, 30))


@given(st.integers(0, 1000), st.integers(2, 5))
def test_summary_matches_paper_definitions(seed, task_count):
    gradients = generate_gradients(seed, task_count)
    small_size = 4
    large_size = 32
    mean_gradients = gradients.mean(axis=1)
    large_squared_norms = np.square(mean_gradients).sum(axis=1)
    small_squared_norms = np.square(gradients).sum(axis=2).mean(axis=1)
    traces = (small_squared_norms - large_squared_norms) / (1 / small_size - 1 / large_size)
    weighted_difference = large_size * large_squared_norms - small_size * small_squared_norms
    true_squared_norms = weighted_difference / (large_size - small_size)
    unit_gradients = mean_gradients / np.sqrt(large_squared_norms)[:, None]
    directional = np.linalg.norm(unit_gradients.mean(axis=0))
    expected = {
        "directional": directional,
        "c_dir": directional**2 - 1 / task_count,
        "cosine": (task_count * directional**2 - 1) / (task_count - 1),
        "magnitude": large_squared_norms.var(),
        "c_mg": np.mean((large_squared_norms - np.square(mean_gradients.mean(axis=0)).sum()) ** 2),
        "covariance": traces.var(),
        "noise": (traces / true_squared_norms).var(),
    }
    statistics = compute_statistics(gradients, small_size)
    summary = statistics.compute_summary()
    assert {name: summary[name] for name in expected} == pytest.approx(expected)
    assert statistics.compute_details()["noise_scale"] == pytest.approx(traces / true_squared_norms)


@given(st.integers(0, 1000), st.integers(2, 5))
def test_cosine_interval_is_invariant_to_loss_weights(seed, task_count):
    gradients = generate_gradients(seed, task_count)
    loss_weights = np.arange(1, task_count + 1)[:, None, None]
    summary = compute_statistics(gradients, small_batch_size=4).compute_summary()
    weighted_summary = compute_statistics(gradients * loss_weights, small_batch_size=4).compute_summary()
    assert weighted_summary["cosine_low"] == pytest.approx(summary["cosine_low"])


@pytest.mark.parametrize("gradients", [np.zeros((4, 3)), np.ones((1, 3))], ids=["zero-gradient", "one-batch"])
def test_undefined_task_does_not_affect_other_pairs(gradients):
    statistics = compute_statistics([gradients, np.tile([1.0, 0, 0], (4, 1)), np.tile([-1.0, 1, 0], (4, 1))])
    summary = statistics.compute_summary()
    assert statistics.compute_details()["cosine_corrected"][0] == [None] * 3
    assert summary["cosine_corrected"] == pytest.approx(-(0.5**0.5))
    assert summary["defined_pairs"] == 1
