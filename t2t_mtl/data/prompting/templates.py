"""Prompt templates, which render a table row as input text."""

import copy
import math
import re
import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from t2t_mtl.config.task import PromptStyle, TaskDefinition
from t2t_mtl.data.prompting.preprocessors import apply_preprocessor
from t2t_mtl.data.split_table import SplitTable

type BinEdges = dict[str, list[float]]
"""By column name, the boundaries between the column's quantile bins."""
type Cells = Mapping[str, Any]
"""A row's values by column name. They are strings, except for the numbers and lists of a Jinja template."""

_DEFAULT_DIGIT_COUNT = 1
_MAX_DIGIT_COUNT = 15


def format_number(value: float, digit_count: int) -> str:
    """Format `value` with `digit_count` decimals. A negative zero has no sign."""
    return f"{value:z.{digit_count}f}"


def format_input_number(value: float, digit_count: int, significant_digit_count: int | None) -> str:
    """Format `value` with `digit_count` decimals, and more where its significant digits need them."""
    if not significant_digit_count or not value:
        return format_number(value, digit_count)
    required_digit_count = significant_digit_count - 1 - math.floor(math.log10(abs(value)))
    if required_digit_count > _MAX_DIGIT_COUNT:
        return f"{value:.{significant_digit_count}g}"
    while digit_count < required_digit_count and round(value, digit_count) != round(
        value, required_digit_count
    ):
        digit_count += 1
    return format_number(value, digit_count)


def encode_index(index: int, alphabet: str) -> str:
    """Write `index` in bijective base-`len(alphabet)` notation, like a spreadsheet's column name."""
    quotient, remainder = divmod(index, len(alphabet))
    prefix = encode_index(quotient - 1, alphabet) if quotient else ""
    return prefix + alphabet[remainder]


class Shot(NamedTuple):
    """A rendered in-context example."""

    input_text: str
    target_text: str
    input_key: int


class Prompt(ABC):
    """A template that is filled with the cells of a row. Cell text is never interpreted as a template."""

    columns: list[str]
    """The names of the columns that the template reads."""
    fingerprint: str
    """Identifies the template. Part of the token cache key and of the prompt hash in provenance.json."""
    literal_text: str
    """The text of the template, without its cells."""
    trailing_whitespace: str = ""
    """The whitespace at the end of the template."""
    missing_text: str = PromptStyle.model_fields["missing"].default
    """The text of a null cell."""
    bin_edges: BinEdges = {}
    joins_columns: bool = False
    """Whether the input is only the cells, separated by spaces."""
    has_options: bool = False
    """Whether each row has its own options, one of which is its target."""
    option_columns: Sequence[str] = ()
    """The columns that contain options. They are never truncated."""
    optional_columns: Sequence[str] = ()
    """The columns whose null cell is omitted instead of being written as `missing_text`."""
    shot_count: int = 0
    """The number of in-context examples before each input. `render_input` does not include them."""
    shots: Sequence[Shot] = ()
    """The in-context examples, and a spare one for the row that is itself among them."""

    def copy_with_shots(self, shots: Sequence[Shot], shot_count: int) -> Self:
        prompt = copy.copy(self)
        prompt.shots = shots
        prompt.shot_count = shot_count
        return prompt

    def select_shots(self, input_key: int) -> list[Shot]:
        """Return the in-context examples of the row with `input_key`, which is never one of them."""
        return [shot for shot in self.shots if shot.input_key != input_key][: self.shot_count]

    def preprocess_table(self, table: pa.Table) -> pa.Table:
        """Return `table` with its cells as the template reads them."""
        return table

    def format_cells(self, table: pa.Table) -> list[dict[str, Any]]:
        """Return the `Cells` of each row of `table`."""
        table = self.preprocess_table(table)
        column_values = {name: self._format_column(name, table[name]) for name in self.columns}
        return [
            {name: values[row_index] for name, values in column_values.items()}
            for row_index in range(len(table))
        ]

    @abstractmethod
    def _format_column(self, name: str, column: pa.ChunkedArray) -> list[Any]: ...

    @abstractmethod
    def render_input(self, cells: Cells) -> str:
        """Return the input text for one row of `format_cells`."""

    def render_inputs(self, table: pa.Table) -> list[str]:
        return [self.render_input(cells) for cells in self.format_cells(table)]

    @abstractmethod
    def render_options(self, table: SplitTable) -> list[list[str]]:
        """Return the text of each option of each row, in target order. Requires `has_options`."""

    def compute_applicable_mask(self, table: pa.Table) -> np.ndarray:
        """Return the `[row_count]` mask of the rows for which the template renders an input."""
        return np.ones(len(table), dtype=bool)

    @abstractmethod
    def describe_template(self) -> dict[str, object]:
        """Return the JSON values with which an exported model's user can render this prompt."""


class TaskFilePrompt(Prompt):
    """A prompt that is defined in a task file, with column names in braces."""

    def __init__(
        self,
        style: PromptStyle,
        bin_edges: BinEdges,
        task: TaskDefinition | None = None,
        *,
        uses_letters: bool = False,
        optional_columns: Sequence[str] = (),
    ):
        """`task` describes the lists and the choices. `uses_letters` names the options A, B and so on."""
        self.columns = style.columns
        self.missing_text = style.missing
        self.bin_edges = bin_edges
        self._style = style
        self._parts = style.parts
        self._digit_counts = (
            style.digits if isinstance(style.digits, dict) else dict.fromkeys(self.columns, style.digits)
        )
        self._uses_letters = uses_letters
        self._separator = " " if task is None or task.kind_spec.has_word_input else task.separator
        choice_columns = task.choices if task else []
        choice_styles = [style.model_copy(update={"template": text, "choices": []}) for text in style.choices]
        self._choice_prompts = [
            TaskFilePrompt(choice_style, bin_edges, task) for choice_style in choice_styles
        ]
        self.option_columns = [*choice_columns, *(name for style in choice_styles for name in style.columns)]
        self.has_options = bool(self.option_columns)
        self.optional_columns = optional_columns
        self.literal_text = self.render_input(dict.fromkeys(self.columns, " "))
        self.trailing_whitespace = style.template.removeprefix(style.template.rstrip())
        self.joins_columns = style.template == " ".join(f"{{{name}}}" for name in dict.fromkeys(self.columns))
        self.fingerprint = self._compute_fingerprint(task)

    def _compute_fingerprint(self, task: TaskDefinition | None) -> str:
        style = self._style
        fields: list[object] = [style.template, style.digits, self.bin_edges]
        if style.find_non_default_fields("missing"):
            fields.append(style.missing)
        if style.significant_digits:
            fields.append(style.significant_digits)
        names = style.find_non_default_fields("preprocessor", "choices")
        fields += [(name, getattr(style, name)) for name in names]
        if task and (task.choices or task.find_non_default_fields("separator")):
            fields.append((task.choices, task.separator, self._uses_letters))
        return repr(tuple(fields))

    def preprocess_table(self, table: pa.Table) -> pa.Table:
        return apply_preprocessor(self._style.preprocessor, table)

    def _format_column(self, name: str, column: pa.ChunkedArray) -> list[str]:
        if name in self.bin_edges:
            values = column.to_numpy()
            one_based_bins = np.searchsorted(self.bin_edges[name], values) + 1
            column = pa.array(one_based_bins, mask=np.isnan(values))
        format_value: Callable[[Any], str] = str
        if pa.types.is_floating(column.type):
            format_value = partial(
                format_input_number,
                digit_count=self._digit_counts.get(name, _DEFAULT_DIGIT_COUNT),
                significant_digit_count=self._style.significant_digits,
            )
        elif pa.types.is_large_list(column.type):
            is_lettered = self._uses_letters and name in self.option_columns
            format_value = _format_lettered_options if is_lettered else self._separator.join
        missing_text = "" if name in self.optional_columns else self.missing_text
        return [missing_text if value is None else format_value(value) for value in column.to_pylist()]

    def render_input(self, cells: Cells) -> str:
        texts = []
        for literal, column in self._parts:
            if column is None:
                texts.append(literal)
            elif cells[column] or column not in self.optional_columns:
                texts.append(literal + cells[column])
            else:
                texts.append(_remove_column_label(literal, column))
        return "".join(texts)

    def render_options(self, table: SplitTable) -> list[list[str]]:
        if self._choice_prompts:
            option_texts = [prompt.render_inputs(table.table) for prompt in self._choice_prompts]
            return list(map(list, zip(*option_texts, strict=True)))
        if self._uses_letters:
            return [_list_letters(len(options)) for options in table.choices]
        return table.choices

    def describe_template(self) -> dict[str, object]:
        style = self._style
        return {
            "template": style.template,
            "digits": {name: self._digit_counts.get(name, _DEFAULT_DIGIT_COUNT) for name in self.columns},
            "significant_digits": style.significant_digits,
            "bins": self.bin_edges,
            **style.model_dump(include={"preprocessor", "choices"}, exclude_defaults=True),
            "optional": [name for name in self.columns if name in self.optional_columns],
            "separator": self._separator,
            "letters": self._uses_letters,
        }


def _remove_column_label(literal: str, column: str) -> str:
    """Remove a trailing `column: ` from `literal`, with the whitespace before it."""
    return re.sub(rf"(?i)(?:(?:^|\s+){re.escape(column)}:)?\s*\Z", "", literal)


def _list_letters(option_count: int) -> list[str]:
    return [encode_index(index, string.ascii_uppercase) for index in range(option_count)]


def _format_lettered_options(options: list[str]) -> str:
    letters = _list_letters(len(options))
    return "\n".join(f"{letter}. {option}" for letter, option in zip(letters, options, strict=True))


def compute_bin_edges(style: PromptStyle, table: pa.Table) -> BinEdges:
    """Return the edges of `style.bins` quantile bins for each numeric column of `table` that `style` uses."""
    assert style.bins is not None
    quantiles = np.arange(1, style.bins) / style.bins
    columns = {name: table[name].drop_null() for name in style.columns}
    return {
        name: np.quantile(column.to_numpy(), quantiles).tolist()
        for name, column in columns.items()
        if len(column) and pa.types.is_primitive(column.type)
    }
