"""The reference and the prediction of an error example as text, for every kind of task."""

from t2t_mtl.metrics.entities import OUTSIDE_TAG
from t2t_mtl.runs.schema import JsonObject


def format_error_values(example: JsonObject) -> tuple[str, str]:
    """Return the texts of the reference and the prediction of a record of `mistakes.jsonl`."""
    reference_text = _format_value(example["reference"], example)
    if example["prediction"] is None:
        return reference_text, f"invalid: {example.get('output')}"
    return reference_text, _format_value(example["prediction"], example)


def _format_value(value: object, example: JsonObject) -> str:
    if "choices" in example:
        return f"{value}: {example['choices'][value]}"
    if not isinstance(value, list):
        return f"{value:.4g}" if isinstance(value, float) else str(value)
    if "words" in example:
        pairs = zip(example["words"], value, strict=True)
        return " ".join(word if tag == OUTSIDE_TAG else f"{word} [{tag}]" for word, tag in pairs)
    return ", ".join(value) or "(no labels)"
