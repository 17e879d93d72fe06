"""Simulate the coverage of the leaderboard's confidence intervals, and print its range over the designs."""

import argparse
from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.special import expit

from t2t_mtl.metrics.confidence_intervals import ScoreSample, estimate_contrast
from t2t_mtl.metrics.influence import aggregate_by_group

SEED_COUNTS = (2, 3, 5, 10)
LOGIT_DIFFERENCE = 0.5


@dataclass(frozen=True)
class Design:
    """An accuracy whose logit has normal effects: of the seed, and of the example or its cluster."""

    row_count: int
    mean_logit: float
    seed_std: float
    row_std: float
    cluster_count: int | None = None
    """The clusters have unequal sizes. `None` makes the examples independent."""


DESIGNS = (
    Design(50, 1.5, seed_std=0, row_std=0),
    Design(50, 3.5, seed_std=0.3, row_std=1),
    Design(277, 1.5, seed_std=0, row_std=0),
    Design(277, 1.5, seed_std=0.1, row_std=3),
    Design(277, 1.5, seed_std=0.5, row_std=3),
    Design(1000, 1.5, seed_std=0.3, row_std=1),
    Design(1000, 0, seed_std=1, row_std=1),
    Design(1000, 1, seed_std=0.1, row_std=1.5, cluster_count=24),
)


def compute_true_accuracy(design: Design, mean_logit: float) -> float:
    logit_std = np.hypot(design.seed_std, design.row_std)
    return 100 * stats.norm.expect(lambda value: expit(mean_logit + logit_std * value))


def simulate_samples(
    rng: np.random.Generator, design: Design, seed_count: int, mean_logits: list[float]
) -> list[ScoreSample]:
    """Return the sample of one method for each of `mean_logits`, all on the same examples."""
    cluster_ids = np.arange(design.row_count)
    if design.cluster_count:
        cluster_probabilities = rng.dirichlet(np.full(design.cluster_count, 4))
        cluster_ids = rng.choice(design.cluster_count, design.row_count, p=cluster_probabilities)
    row_effects = design.row_std * rng.normal(size=design.row_count)[cluster_ids]
    samples = []
    for mean_logit in mean_logits:
        probabilities = expit(mean_logit + design.seed_std * rng.normal(size=(seed_count, 1)) + row_effects)
        row_scores = np.where(rng.random(probabilities.shape) < probabilities, 100.0, 0.0)
        if design.cluster_count:
            row_scores = np.array([aggregate_by_group(scores, cluster_ids) for scores in row_scores])
        seeds = tuple(range(seed_count))
        samples.append(
            ScoreSample("task", seeds, row_scores.mean(axis=1), row_scores, (0, 100), is_proportion=True)
        )
    return samples


def measure_coverage(design: Design, seed_count: int, trial_count: int) -> dict[str, float]:
    """Return the percentage of intervals that contain the true value, for each kind of estimate."""
    rng = np.random.default_rng(0)
    mean_logits = [design.mean_logit, design.mean_logit - LOGIT_DIFFERENCE, design.mean_logit]
    true_score, worse_score, _ = (compute_true_accuracy(design, logit) for logit in mean_logits)
    true_values = {"score": true_score, "difference": true_score - worse_score, "equal methods": 0}
    hit_counts = dict.fromkeys(true_values, 0)
    for _ in range(trial_count):
        sample, worse_sample, equal_sample = simulate_samples(rng, design, seed_count, mean_logits)
        contrasts = [[(1, sample)], [(1, sample), (-1, worse_sample)], [(1, sample), (-1, equal_sample)]]
        for (name, true_value), terms in zip(true_values.items(), contrasts, strict=True):
            estimate = estimate_contrast(terms)
            assert estimate.low is not None
            assert estimate.high is not None
            hit_counts[name] += estimate.low <= true_value <= estimate.high
    return {name: 100 * hit_count / trial_count for name, hit_count in hit_counts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--trials", type=int, default=2000, help="simulated studies per design and seed count"
    )
    trial_count = parser.parse_args().trials
    for seed_count in SEED_COUNTS:
        results = [measure_coverage(design, seed_count, trial_count) for design in DESIGNS]
        for name in results[0]:
            coverages = [result[name] for result in results]
            details = " ".join(f"{coverage:.1f}" for coverage in coverages)
            print(f"{seed_count} seeds, {name}: {min(coverages):.1f} to {max(coverages):.1f} ({details})")


if __name__ == "__main__":
    main()
