"""The marginal probability of each label, for a decoder that writes a set of labels in ascending order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

# For each number of written labels, the prefixes that are continued.
MAX_PREFIX_COUNT = 8
MIN_PREFIX_PROBABILITY = 1e-3
MIN_LABEL_PROBABILITY = 1e-30


class LabelPrefix(NamedTuple):
    """The beginning of an output."""

    label_ids: tuple[int, ...]
    is_complete: bool
    """The output ends here. Otherwise a separator and another label follow."""


type ScorePrefixes = Callable[[np.ndarray, Sequence[LabelPrefix]], np.ndarray]
"""Returns the log-likelihood of each prefix for the row at its entry of the sorted row indices."""


class _OpenPrefix(NamedTuple):
    label_ids: tuple[int, ...]
    probability: float


def compute_label_log_probabilities(
    score_prefixes: ScorePrefixes, row_count: int, label_count: int
) -> np.ndarray:
    """Return `[row_count, label_count]`: the log-probability that the output contains the label.

    Each step is normalized over its valid continuations, as in constrained sampling. The sum over all sets
    is exact unless `_prune_prefixes` drops some.
    """
    probabilities = np.zeros((row_count, label_count))
    open_prefixes = {row: [_OpenPrefix((), 1.0)] for row in range(row_count)}
    while open_prefixes:
        parents = [(row, prefix) for row, prefixes in open_prefixes.items() for prefix in prefixes]
        extensions = [_list_extensions(prefix.label_ids, label_count) for _, prefix in parents]
        extension_counts = list(map(len, extensions))
        scores = score_prefixes(
            np.repeat([row for row, _ in parents], extension_counts),
            [extension for siblings in extensions for extension in siblings],
        )
        sibling_scores = np.split(scores, np.cumsum(extension_counts)[:-1])
        children: dict[int, list[_OpenPrefix]] = {row: [] for row in open_prefixes}
        for (row, parent), siblings, logits in zip(parents, extensions, sibling_scores, strict=True):
            for extension, probability in zip(siblings, parent.probability * softmax(logits), strict=True):
                if extension.label_ids:
                    probabilities[row, extension.label_ids[-1]] += probability
                if not extension.is_complete:
                    children[row].append(_OpenPrefix(extension.label_ids, probability))
        open_prefixes = {row: kept for row in children if (kept := _prune_prefixes(children[row]))}
    return np.log(probabilities.clip(MIN_LABEL_PROBABILITY, 1))


def _list_extensions(label_ids: tuple[int, ...], label_count: int) -> list[LabelPrefix]:
    """Return every valid way to continue after `label_ids` and a separator, up to the next separator."""
    next_ids = range(label_ids[-1] + 1 if label_ids else 0, label_count)
    extensions = [] if label_ids else [LabelPrefix((), is_complete=True)]
    extensions += [LabelPrefix((*label_ids, label_id), is_complete=True) for label_id in next_ids]
    return extensions + [LabelPrefix((*label_ids, label_id), is_complete=False) for label_id in next_ids[:-1]]


def _prune_prefixes(prefixes: list[_OpenPrefix]) -> list[_OpenPrefix]:
    """Keep the most probable `prefixes`, scaled to the total probability of all."""
    ranked = sorted(prefixes, key=lambda prefix: -prefix.probability)[:MAX_PREFIX_COUNT]
    kept = [prefix for prefix in ranked if prefix.probability >= MIN_PREFIX_PROBABILITY]
    if not kept:
        return []
    scale = sum(prefix.probability for prefix in prefixes) / sum(prefix.probability for prefix in kept)
    return [_OpenPrefix(prefix.label_ids, prefix.probability * scale) for prefix in kept]
