"""A few-shot study's unit of work, and the sampling that tabular and text trials have in common."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from t2t_mtl.config.transfer import FewshotConfig
from t2t_mtl.data.tables.strings import normalize_text
from t2t_mtl.errors import UserError, suggest_choices

type TrialRecord = dict[str, Any]
"""A row of `fewshot.csv`. The columns depend on the metrics of the data."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One method on one held-out group."""

    method: str
    group: str
    data_fingerprint: str
    """Identifies the data, and any other input of the records apart from the study's settings."""
    compute_records: Callable[[], list[TrialRecord]]
    """Returns a record for each k and repeat."""
    extra_columns: dict[str, str] = field(default_factory=dict)
    """Appended to every record."""


def resolve_choices(flag: str, requested_names: Sequence[str], choices: Collection[str]) -> list[str]:
    """Return the `choices` that match `requested_names` after normalization, or all if none is requested."""
    if not requested_names:
        return list(choices)
    choices_by_key = {normalize_text(choice): choice for choice in choices}
    for name in requested_names:
        if normalize_text(name) not in choices_by_key:
            raise UserError(
                f"{flag} names '{name}', which is not available. {suggest_choices(name, choices)}"
            )
    return list(dict.fromkeys(choices_by_key[normalize_text(name)] for name in requested_names))


def get_support_size(config: FewshotConfig) -> int:
    """Return the number of rows that are reserved for support sets: the largest k, and at least 1."""
    return max(1, *config.shots)


def sample_row_order(row_count: int, repeat: int, config: FewshotConfig) -> np.ndarray:
    """Return the row permutation of `repeat`. Its first k indices are the k-shot support set."""
    return np.random.default_rng(config.seed * config.repeats + repeat).permutation(row_count)
