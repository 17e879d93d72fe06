"""The entries of a task file's `metrics` key."""

from typing import Annotated

from pydantic import Discriminator, Field, Tag, field_validator

from t2t_mtl.config.base import StrictModel

EXTERNAL_PREFIX = "evaluate:"
CALLABLE_PREFIX = "python:"
EXTERNAL_PREFIXES = (EXTERNAL_PREFIX, CALLABLE_PREFIX)


class ExternalMetric(StrictModel):
    """A Python function or a module of the `evaluate` library, with the direction of its first result."""

    name: str
    higher_is_better: bool = Field(description="false for an error or a loss")

    @field_validator("name")
    @classmethod
    def _validate_prefix(cls, name: str) -> str:
        if not name.startswith(EXTERNAL_PREFIXES):
            raise ValueError(
                f"only an {EXTERNAL_PREFIX} metric takes higher_is_better. List '{name}' by its name alone."
            )
        return name


def _get_entry_tag(entry: object) -> str:
    return "builtin" if isinstance(entry, str) else "external"


type MetricEntry = Annotated[
    Annotated[str, Tag("builtin")] | Annotated[ExternalMetric, Tag("external")], Discriminator(_get_entry_tag)
]


def get_metric_name(entry: str | ExternalMetric) -> str:
    return entry if isinstance(entry, str) else entry.name


def get_callable_name(entry_name: str) -> str:
    """Return the NAME of `python:NAME@DIGEST`."""
    name, _, _digest = entry_name.removeprefix(CALLABLE_PREFIX).partition("@")
    return name


def rename_metric(entry: str | ExternalMetric, name: str) -> str | ExternalMetric:
    """Return `entry` with the name `name`, and with its direction if it has one."""
    return name if isinstance(entry, str) else entry.model_copy(update={"name": name})
