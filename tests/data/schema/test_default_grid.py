import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2t_mtl.data.prompting.verbalizers import NumberVerbalizer
from t2t_mtl.data.schema.default_grid import infer_number_grid


@given(
    values=st.lists(st.floats(-1e6, 1e6).map(lambda value: round(value, 4)), min_size=2, unique=True),
    scale=st.sampled_from([1e-6, 1, 1e6]),
)
def test_number_grid_represents_every_target(values, scale):
    targets = np.array(values) * scale
    grid = infer_number_grid(targets)
    verbalizer = NumberVerbalizer(grid)
    assert len(set(verbalizer.texts)) == len(verbalizer.texts)
    assert len(verbalizer.texts) <= 103
    rounded_targets = verbalizer.values[verbalizer.get_label_indices(targets)]
    tolerance = grid.step * 0.501 if grid.step else np.ptp(targets) * 0.04
    assert np.abs(rounded_targets - targets).max() <= tolerance


SKEWED_SAMPLERS = {
    "log-normal": lambda rng: rng.lognormal(3, 2, 450).round(1),
    "negative": lambda rng: -rng.pareto(0.8, 450),
    "cauchy": lambda rng: 2000 + rng.standard_cauchy(450),
    "log-uniform": lambda rng: 10 ** rng.uniform(-6, 2, 450),
    "outlier": lambda rng: np.append(rng.normal(size=450), 1e9),
    "two-clusters": lambda rng: rng.normal(size=450) + 1000 * (np.arange(450) % 2),
    "zero-inflated-counts": lambda rng: np.append(np.zeros(5000), rng.lognormal(5, 2, 450).round() + 1),
}


@pytest.mark.parametrize("sample_targets", SKEWED_SAMPLERS.values(), ids=SKEWED_SAMPLERS)
def test_number_grid_resolves_skewed_targets(sample_targets):
    targets = sample_targets(np.random.default_rng(0))
    verbalizer = NumberVerbalizer(infer_number_grid(targets))
    label_indices = verbalizer.get_label_indices(targets)
    assert np.bincount(label_indices[targets != 0]).max() < 0.15 * 450
    squared_errors = (verbalizer.values[label_indices] - targets) ** 2
    assert squared_errors.mean() < 0.01 * targets.var()


@pytest.mark.parametrize(
    ("targets", "expected_range"),
    [
        (np.random.default_rng(0).normal(size=1000), (-4, 3.5, 0.5)),
        (np.repeat([3.0, 6, 9], [1, 98, 1]), (3, 9, 1)),
    ],
)
def test_number_grid_of_light_tailed_targets_is_even(targets, expected_range):
    grid = infer_number_grid(targets)
    assert (grid.low, grid.high, grid.step) == expected_range
