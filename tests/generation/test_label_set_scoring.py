from itertools import combinations

import numpy as np
import pytest

from t2t_mtl.generation.label_set_scoring import compute_label_log_probabilities


def list_label_sets(label_count):
    return [ids for size in range(label_count + 1) for ids in combinations(range(label_count), size)]


def estimate_marginals(distributions, label_count):
    """Each of `distributions` maps label sets to their probabilities for one row."""

    def compute_probability(distribution, prefix):
        if prefix.is_complete:
            return distribution[prefix.label_ids]
        size = len(prefix.label_ids)
        return sum(p for ids, p in distribution.items() if ids[:size] == prefix.label_ids and len(ids) > size)

    def score_prefixes(row_indices, prefixes):
        assert (np.diff(row_indices) >= 0).all()
        pairs = zip(row_indices, prefixes, strict=True)
        # A model also gives probability to invalid outputs.
        return np.log([0.5 * compute_probability(distributions[row], prefix) for row, prefix in pairs])

    return np.exp(compute_label_log_probabilities(score_prefixes, len(distributions), label_count))


@pytest.mark.parametrize("label_count", [1, 2, 4])
def test_label_probabilities_equal_the_sum_over_all_sets(label_count):
    label_sets = list_label_sets(label_count)
    rows = np.random.default_rng(0).dirichlet(np.full(len(label_sets), 5), size=3)
    distributions = [dict(zip(label_sets, row, strict=True)) for row in rows]
    indicators = [[label in ids for label in range(label_count)] for ids in label_sets]
    np.testing.assert_allclose(estimate_marginals(distributions, label_count), rows @ indicators)


def test_label_probabilities_stay_close_when_prefixes_are_pruned():
    marginals = np.array([0.9, 0.3, 0.05, 0.5, 0.95, 0.1, 0.2, 0.99, 0.02])
    distribution = {
        ids: np.where(np.isin(np.arange(len(marginals)), ids), marginals, 1 - marginals).prod()
        for ids in list_label_sets(len(marginals))
    }
    np.testing.assert_allclose(estimate_marginals([distribution], len(marginals))[0], marginals, atol=0.03)
