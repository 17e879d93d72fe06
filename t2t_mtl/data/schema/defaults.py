"""Default prompts, number grid, span and metrics, for a task file that omits them."""

import math
from itertools import chain, count
from string import ascii_uppercase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2t_mtl.config.base import validate_config
from t2t_mtl.config.task import Multiprompt, PromptStyle, Span, TaskDefinition
from t2t_mtl.config.task_shorthand import CHAT_HISTORY_COLUMN, CHAT_REPLY_COLUMN
from t2t_mtl.data.schema.default_grid import compute_dispersion, infer_number_grid
from t2t_mtl.data.schema.default_metrics import infer_metric_keys
from t2t_mtl.errors import UserError

_MIN_DIGIT_COUNT = 2
# As in 3.10, where the second decimal is written although the value does not need it.
_WRITTEN_ZERO_PATTERN = r"[.,]\d0$"
_MAX_DIGIT_COUNT = 15
# Numbers in a prompt resolve at least this many steps within their column's dispersion.
_INPUT_STEPS_PER_DISPERSION = 50
_SPAN_SAMPLE_ROW_COUNT = 1000
_BIN_COUNT = 9


def apply_defaults(
    task: TaskDefinition, table: pa.Table, cells: pa.Table, source_name: str
) -> TaskDefinition:
    """Return `task` with every omitted key inferred from its training rows.

    `table` has the converted rows, and `cells` the strings that they were converted from.
    """
    updates: dict[str, object] = {
        "prompts": build_default_prompts(task, table, cells),
        **infer_metric_keys(task),
        "multiprompt": task.multiprompt or Multiprompt(prompts=["default", "sentence"], evaluate="default"),
    }
    if task.kind == "regression" and "default" not in task.labels:
        updates["labels"] = {"default": infer_number_grid(table[task.target].to_numpy())} | task.labels
    if task.kind == "span" and not task.span:
        updates["span"] = infer_span(task, table, source_name)
    return validate_config(
        TaskDefinition, dict(task) | updates, f"{task.name}, with the keys inferred from {source_name}"
    )


def build_default_prompts(task: TaskDefinition, table: pa.Table, cells: pa.Table) -> dict[str, PromptStyle]:
    """Return the task's prompt styles, with the built-in table styles that it does not override.

    Each style that does not set `digits` gets a digit count for every number column of `table`.
    """
    clauses = ", ".join(f"{name} is {{{name}}}" for name in task.inputs)
    escaped_target = task.target.replace("{", "{{").replace("}", "}}")
    default_style = task.prompts.get("default") or PromptStyle(template=_build_default_template(task))
    styles = {
        "default": default_style,
        "sentence": PromptStyle(template=f"{clauses}. What is {escaped_target}?"),
        "integers": default_style.model_copy(update={"digits": 0, "significant_digits": None, "bins": None}),
        "bins": default_style.model_copy(update={"bins": _BIN_COUNT}),
    }
    if task.choices:
        styles["choices"] = PromptStyle(template=_build_question_template(task, lists_choices=True))
    styles |= task.prompts

    digit_counts = {
        name: max(infer_digit_count(table[name].to_numpy()), _count_written_digits(cells[name]))
        for name in task.inputs
        if pa.types.is_floating(table[name].type)
    }
    for style_name, style in styles.items():
        if digit_counts and "digits" not in style.model_fields_set:
            styles[style_name] = style.copy_with_significant_digits().model_copy(
                update={"digits": digit_counts}
            )
    return styles


def _build_default_template(task: TaskDefinition) -> str:
    if task.choices:
        return _build_question_template(task, lists_choices=False)
    if task.chat and task.inputs == [CHAT_HISTORY_COLUMN] and task.target == CHAT_REPLY_COLUMN:
        return f"{{{CHAT_HISTORY_COLUMN}}}\nassistant:"
    labeled_inputs = " ".join(f"{name}: {{{name}}}" for name in task.inputs)
    return f"{task.name} {labeled_inputs}"


def _build_question_template(task: TaskDefinition, *, lists_choices: bool) -> str:
    """Return a multiple-choice prompt in the form of lm-evaluation-harness, with one line per input."""
    input_names = [name for name in task.inputs if not (lists_choices and name in task.choices)]
    lines = [f"{name[:1].upper()}{name[1:]}: {{{name}}}" for name in input_names]
    if lists_choices and len(task.choices) == 1:
        lines.append(f"{{{task.choices[0]}}}")
    elif lists_choices:
        markers = chain(ascii_uppercase, map(str, count(len(ascii_uppercase) + 1)))
        lines += [f"{marker}. {{{name}}}" for marker, name in zip(markers, task.choices, strict=False)]
    return "\n".join([*lines, "Answer:"])


def _count_written_digits(cells: pa.ChunkedArray) -> int:
    return _MIN_DIGIT_COUNT if pc.any(pc.match_substring_regex(cells, _WRITTEN_ZERO_PATTERN)).as_py() else 0


def infer_digit_count(values: np.ndarray) -> int:
    """Return the number of decimals for `values` in a prompt.

    It is 2, or more if 1/50 of their dispersion needs more, but never more than the values have.
    """
    values = values[np.isfinite(values)]
    if not len(values):
        return 0
    scale = compute_dispersion(values) or abs(values[0])
    if not scale:
        return 0
    required_digit_count = math.ceil(-math.log10(scale / _INPUT_STEPS_PER_DISPERSION))
    max_digit_count = min(_MAX_DIGIT_COUNT, max(_MIN_DIGIT_COUNT, required_digit_count))
    for digit_count in range(max_digit_count):
        if (values.round(digit_count) == values).all():
            return digit_count
    return max_digit_count


def infer_span(task: TaskDefinition, table: pa.Table, source_name: str) -> Span:
    """Select as context the input that contains the answer most often. Ties go to the longest input."""
    rows = table.slice(0, _SPAN_SAMPLE_ROW_COUNT).to_pylist()
    answers = [row[task.target].lower() for row in rows]
    match_counts = {}
    total_lengths = {}
    for name in task.inputs:
        texts = [str(row[name] or "").lower() for row in rows]
        match_counts[name] = sum(answer in text for answer, text in zip(answers, texts, strict=True))
        total_lengths[name] = sum(map(len, texts))

    context_column = max(task.inputs, key=lambda name: (match_counts[name], total_lengths[name]))
    if not match_counts[context_column]:
        raise UserError(
            f"{source_name}: no input contains the text of '{task.target}', which a span task requires. Add "
            "the column that does to inputs, or set kind to generation."
        )
    if task.types[context_column] != "text" or table[context_column].null_count:
        raise UserError(
            f"{source_name}: the context '{context_column}' is not text in every row. Add `span: {{context: "
            f"{context_column}}}` to the task file to have the invalid rows reported."
        )
    return Span(context=context_column)
