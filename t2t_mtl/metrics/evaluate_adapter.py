"""Metrics from the `evaluate` library. Loading one of its modules executes that module's Python code."""

import math
from numbers import Real

from t2t_mtl.errors import UserError, get_first_line
from t2t_mtl.metrics.predictions import TaskPredictions
from t2t_mtl.metrics.registry import EXTERNAL_PREFIX, disambiguate_score_name


def compute_external_scores(metric_name: str, predictions: TaskPredictions) -> dict[str, float | None]:
    """Return the scalar results of the module `metric_name`, with the module's own names and units."""
    import evaluate

    values, reference_lists = predictions.to_lists()
    try:
        # Without keep_in_memory, runs that use the same cache directory would share its result files.
        module = evaluate.load(metric_name.removeprefix(EXTERNAL_PREFIX), keep_in_memory=True)
        signatures = module.features if isinstance(module.features, list) else [module.features]
        accepts_lists = any(hasattr(features["references"], "feature") for features in signatures)
        # A label set or a tag sequence is a list itself.
        passes_lists = accepts_lists and not isinstance(values[0], list)
        references = reference_lists if passes_lists else [row[0] for row in reference_lists]
        results = module.compute(predictions=values, references=references)
    except Exception as error:  # A module can raise any exception.
        raise UserError(
            f"The metric {metric_name} failed ({get_first_line(error)}). Check its id or path, the network, "
            "and that it supports this kind of task."
        ) from error
    scores = {
        disambiguate_score_name(name, EXTERNAL_PREFIX): float(value) if math.isfinite(value) else None
        for name, value in results.items()
        if isinstance(value, Real)
    }
    if not scores:
        raise UserError(f"The metric {metric_name} returns no scalar. Choose one that does.")
    return scores
