"""Match generated text with the labels of a verbalizer."""

import math
from collections import Counter
from collections.abc import Callable, Sequence


def build_label_parser(labels: Sequence[str], *, is_exact: bool = False) -> Callable[[str], float]:
    """Return a function that maps an output to the index of its label, or to NaN if it matches none.

    Letter case, surrounding whitespace and a final period are ignored, unless they distinguish two labels or
    `is_exact` is set.
    """
    class_ids_by_label = {label: class_id for class_id, label in enumerate(labels)}
    keys = [_normalize_output(label) for label in labels]
    key_counts = Counter(keys)
    class_ids_by_key = {key: class_id for class_id, key in enumerate(keys) if key_counts[key] == 1}

    def parse_output(text: str) -> float:
        if text in class_ids_by_label:
            return class_ids_by_label[text]
        return math.nan if is_exact else class_ids_by_key.get(_normalize_output(text), math.nan)

    return parse_output


def _normalize_output(text: str) -> str:
    stripped_text = text.strip()
    return (stripped_text.removesuffix(".") or stripped_text).casefold()
