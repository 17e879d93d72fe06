"""Affinities from per-example losses, by the analytic hierarchy process (Zamir et al. 2018, section 3.3)."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

MIN_WIN_RATE = 0.001


def compute_win_rate(losses: np.ndarray, opponent_losses: np.ndarray) -> np.ndarray:
    """Return the fraction of examples (the last axis) on which `losses` is below `opponent_losses`.

    A tie counts as half a win. The leading axes broadcast.
    """
    return (1 + np.sign(opponent_losses - losses).mean(axis=-1)) / 2


def compute_pairwise_win_rates(losses: np.ndarray) -> np.ndarray:
    """Return the `[candidate_count, candidate_count]` win rates of each row against each column.

    `losses` has the shape `[candidate_count, example_count]`.
    """
    return np.array([compute_win_rate(candidate_losses, losses) for candidate_losses in losses])


def compute_affinities(win_rates: np.ndarray) -> np.ndarray:
    """Return the principal eigenvector of the odds of the pairwise `win_rates`, normalized to sum to 1."""
    clipped_win_rates = np.clip(win_rates, MIN_WIN_RATE, 1 - MIN_WIN_RATE)
    eigenvalues, eigenvectors = np.linalg.eig(clipped_win_rates / clipped_win_rates.T)
    principal_eigenvector = eigenvectors[:, eigenvalues.real.argmax()].real
    return principal_eigenvector / principal_eigenvector.sum()


def iterate_higher_order_sources(
    ranked_sources: Sequence[str], *, beam_width: int, max_order: int
) -> Iterator[tuple[str, ...]]:
    """Yield the sorted source sets of 2 to `max_order` sources that the beam search evaluates.

    `ranked_sources` starts with the best source. Up to an order of `beam_width`, every combination of the
    top `beam_width` sources is yielded. Above it, each order has one set: the top sources.
    """
    for order in range(2, min(max_order, len(ranked_sources)) + 1):
        top_sources = ranked_sources[: max(beam_width, order)]
        for sources in combinations(top_sources, order):
            yield tuple(sorted(sources))
