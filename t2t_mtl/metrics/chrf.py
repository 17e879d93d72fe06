"""Corpus-level chrF (Popović 2015), with sacreBLEU's default parameters."""

import numpy as np
from sacrebleu.metrics import CHRF

from t2t_mtl.metrics.influence import center_influences
from t2t_mtl.metrics.predictions import RowScoresByMetric, TextPredictions

_RELATIVE_STEP = 1e-6


class _RowwiseChrf(CHRF):
    """Exposes the additive statistics from which sacreBLEU computes a corpus score."""

    def compute_row_statistics(self, value: str, references: list[str]) -> list[int]:
        """Return the predicted, reference and matching n-gram counts by order, for the best reference."""
        [statistics] = self._extract_corpus_statistics([value], [[reference] for reference in references])
        return statistics

    def compute_corpus_score(self, statistics: np.ndarray) -> float:
        return self._compute_f_score(statistics.tolist())


def score_chrf(predictions: TextPredictions) -> RowScoresByMetric:
    scorer = _RowwiseChrf()
    rows = zip(predictions.values, predictions.references, strict=True)
    row_statistics = np.array([scorer.compute_row_statistics(*row) for row in rows], float)
    mean_statistics = row_statistics.mean(axis=0)
    score = scorer.compute_corpus_score(mean_statistics)
    # A count of 0 is 0 in every row, so its derivative is not needed.
    gradient = np.zeros(len(mean_statistics))
    for index in np.flatnonzero(mean_statistics):
        shifted_statistics = mean_statistics.copy()
        step = _RELATIVE_STEP * mean_statistics[index]
        shifted_statistics[index] += step
        gradient[index] = (scorer.compute_corpus_score(shifted_statistics) - score) / step
    return {"chrf": center_influences(score, row_statistics @ gradient)}
