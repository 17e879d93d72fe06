"""What a benchmark calls the splits of a stored task."""

from t2t_mtl.runs.schema import JsonObject


def is_official_validation_set(definition: JsonObject) -> bool:
    """Return whether the test split of the stored task `definition` is its benchmark's validation set."""
    source = definition.get("source", {})
    return "hub" in source and str(source.get("test")).startswith("validation")
