"""Generators of synthetic rows. The order of their random draws is part of each task's definition."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from t2t_mtl.config.data_source import SyntheticSource
from t2t_mtl.data.sources.base import DataSource
from t2t_mtl.errors import UserError, suggest_choices

type Columns = dict[str, np.ndarray]

_SUBJECTS_BY_TOPIC = [
    ["soup", "bread", "pasta", "salad", "dessert", "steak", "pizza", "curry"],
    ["film", "novel", "concert", "play", "album", "opera", "poem", "painting"],
    ["laptop", "camera", "printer", "phone", "keyboard", "router", "monitor", "tablet"],
]
_ADJECTIVES_BY_MOOD = [
    ["awful", "dull", "poor", "terrible", "disappointing", "dreadful", "mediocre", "bad"],
    ["superb", "great", "lovely", "excellent", "wonderful", "delightful", "brilliant", "good"],
]
_TEMPLATES = ["The {} was {}.", "I found the {} {}.", "We all thought that the {} was {}.", "This {} is {}."]
_PREFIXES = ["", "Honestly: ", "In short: ", "Last week: ", "For the record: ", "To sum up: "]
_ADVERBS = ["", "really ", "quite ", "simply ", "rather "]


def compute_shared_direction(column_count: int) -> np.ndarray:
    """Return B1, the coefficients that y1 and y2 share: (1, -2, 3, ...) scaled to unit length."""
    direction = (-1.0) ** np.arange(column_count) * np.arange(1, column_count + 1)
    return direction / np.linalg.norm(direction)


def generate_y1(
    rng: np.random.Generator, row_count: int, *, columns: float = 10, b4: float = 1.5, b3: float = 1
) -> Columns:
    """Sample `columns` features X, a feature z and a binary y1 with logit P(y1 = 1) = b4 (B1.X) + b3 z."""
    features, projection = _generate_features(rng, row_count, int(columns))
    z = rng.standard_normal(row_count)
    probabilities = 1 / (1 + np.exp(-(b4 * projection + b3 * z)))
    targets = (rng.random(row_count) < probabilities).astype(np.int64)
    return features | {"z": z, "y1": targets}


def generate_y2(
    rng: np.random.Generator, row_count: int, *, columns: float = 10, noise: float = 1
) -> Columns:
    """Sample `columns` features X and y2 = B1.X + e, where e is normal with standard deviation `noise`."""
    features, projection = _generate_features(rng, row_count, int(columns))
    return features | {"y2": projection + noise * rng.standard_normal(row_count)}


def generate_reviews(rng: np.random.Generator, row_count: int) -> Columns:
    """Sample one-line reviews, each with a topic (food, arts, gadgets) and a mood (unhappy, happy)."""
    topics = rng.integers(len(_SUBJECTS_BY_TOPIC), size=row_count)
    moods = rng.integers(len(_ADJECTIVES_BY_MOOD), size=row_count)
    texts = []
    for topic, mood in zip(topics, moods, strict=True):
        prefix = rng.choice(_PREFIXES)
        template = rng.choice(_TEMPLATES)
        subject = rng.choice(_SUBJECTS_BY_TOPIC[topic])
        adverb = rng.choice(_ADVERBS)
        adjective = rng.choice(_ADJECTIVES_BY_MOOD[mood])
        texts.append(prefix + template.format(subject, adverb + adjective))
    return {"text": np.array(texts), "topic": topics, "mood": moods}


def _generate_features(
    rng: np.random.Generator, row_count: int, column_count: int
) -> tuple[Columns, np.ndarray]:
    """Return standard normal columns x1, x2, ... and their `[row_count]` projection onto B1."""
    columns = rng.standard_normal((row_count, column_count)).T
    # Not a matrix product: its rounding, and so the data's fingerprint, would depend on the BLAS library.
    projection = np.zeros(row_count)
    for weight, column in zip(compute_shared_direction(column_count), columns, strict=True):
        projection += weight * column
    features = {f"x{number}": column for number, column in enumerate(columns, 1)}
    return features, projection


class _GeneratorSpec(NamedTuple):
    generate_columns: Callable[..., Columns]
    option_names: tuple[str, ...]
    """The keys that the task file's `options` may have, which are passed as keyword arguments."""


_GENERATOR_SPECS = {
    "y1": _GeneratorSpec(generate_y1, ("columns", "b4", "b3")),
    "y2": _GeneratorSpec(generate_y2, ("columns", "noise")),
    "reviews": _GeneratorSpec(generate_reviews, ()),
}


class SyntheticDataSource(DataSource):
    """Rows from a generator, with a seed and a row count for each split."""

    def __init__(self, task_name: str, source: SyntheticSource) -> None:
        super().__init__(f"the {source.generator} generator", {split: split for split in source.splits})
        self._task_name = task_name
        self._generator = _GENERATOR_SPECS[source.generator]
        self._options = source.options
        self._split_specs = {str(split): split_spec for split, split_spec in source.splits.items()}

    def _load_split(self, split_name: str) -> pa.Table:
        for option_name in self._options:
            if option_name not in self._generator.option_names:
                raise UserError(
                    f"{self._task_name}: its generator has no option '{option_name}'. "
                    f"{suggest_choices(option_name, self._generator.option_names)}"
                )
        split_spec = self._split_specs[split_name]
        rng = np.random.default_rng(split_spec.seed)
        return pa.table(self._generator.generate_columns(rng, split_spec.rows, **self._options))
