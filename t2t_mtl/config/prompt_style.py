"""The schema of one entry under `prompts` in a task file."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from t2t_mtl.config.base import StrictModel

type PreprocessorName = Literal[
    "copa_harness", "multirc", "record", "wic_harness", "wsc_spans", "wsc_pronoun"
]
type DigitCount = Annotated[int, Field(ge=0, le=15)]

_SIGNIFICANT_DIGIT_COUNT = 2
# Matches an escaped brace, a placeholder, or an unmatched brace.
_BRACE_PATTERN = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}])")


class PromptStyle(StrictModel):
    """How a row is rendered as input text. A plain string in a task file is the template."""

    template: str
    digits: DigitCount | dict[str, DigitCount] = Field(
        1, description="decimal places of all numbers, or by column"
    )
    significant_digits: int | None = Field(
        None, ge=1, le=15, description="a number gets more decimal places if it needs them to show this many"
    )
    bins: int | None = Field(None, ge=2, le=1000, description="render a number as its quantile bin instead")
    missing: str = Field("missing", description="text for an empty cell")
    preprocessor: PreprocessorName | None = Field(
        None, description="built-in function that rewrites a row's cells before they fill the template"
    )
    choices: list[str] = Field(
        [], description="a template of each class's answer text, in label order; replaces the default labels"
    )

    @model_validator(mode="before")
    @classmethod
    def _expand_template_shorthand(cls, value: Any) -> Any:
        return {"template": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_template(self) -> Self:
        if {"{", "}"} & set(_BRACE_PATTERN.findall(self.template)):
            raise ValueError("the template has an unmatched brace. Write a literal brace twice.")
        return self

    @property
    def parts(self) -> list[tuple[str, str | None]]:
        """Pairs of literal text and the column that follows it. Any text in braces is a column name."""
        segments = _BRACE_PATTERN.split(self.template)
        literals = segments[::2]
        delimiters = [*segments[1::2], ""]
        parts: list[tuple[str, str | None]] = []
        for literal, delimiter in zip(literals, delimiters, strict=True):
            if delimiter in ("{{", "}}", ""):
                parts.append((literal + delimiter[:1], None))
            else:
                parts.append((literal, delimiter[1:-1]))
        return parts

    @property
    def columns(self) -> list[str]:
        return [column for _, column in self.parts if column is not None]

    def copy_with_significant_digits(self) -> Self:
        """Return a style that rounds no small number to zero, unless this one states its own precision."""
        if {"digits", "significant_digits"} & self.model_fields_set:
            return self
        return self.model_copy(update={"significant_digits": _SIGNIFICANT_DIGIT_COUNT})
