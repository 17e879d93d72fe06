"""The schema of task files and suite files, for built-in tasks and users' tasks alike."""

import re
import reprlib
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from t2t_mtl.config.base import StrictModel
from t2t_mtl.config.data_source import FileSource, HubSource, SourceDefinition
from t2t_mtl.config.metric import MetricEntry, get_metric_name
from t2t_mtl.config.number_grid import NumberGrid as NumberGrid
from t2t_mtl.config.prompt_style import PromptStyle as PromptStyle
from t2t_mtl.config.settings import MULTIPROMPT as MULTIPROMPT
from t2t_mtl.config.task_kinds import KIND_SPECS, AnswerFormat, KindSpec
from t2t_mtl.config.task_kinds import TaskKind as TaskKind
from t2t_mtl.config.task_shorthand import drop_empty_keys, normalize_task_keys

type ColumnType = Literal["text", "number"]

MAX_INPUT_COUNT = 2000
MAX_CLASS_COUNT = 1000
MAX_LABEL_LENGTH = 1000
MAX_TASK_COLUMN_VALUE_COUNT = 500


def _get_label_style_tag(style: object) -> str:
    return "words" if isinstance(style, list) else "grid"


type LabelStyle = Annotated[
    Annotated[list[str], Tag("words")] | Annotated[NumberGrid, Tag("grid")],
    Discriminator(_get_label_style_tag),
]


class Multiprompt(StrictModel):
    """The templates that the `multiprompt` style samples from: promptsource's, or the task's prompts."""

    promptsource: str | None = None
    prompts: list[str] = []
    templates: list[str] = Field(
        [], description="the promptsource templates to use (default: all of the original task)"
    )
    evaluate: str = Field(description="name of the template for dev and test")


class Span(StrictModel):
    """The location of the answer in a span task."""

    context: str
    text: str | None = Field(None, description="column with the text of the span, if it is not the target")
    start: str | None = Field(None, description="column with the span's character offset in the context")
    no_answer: str | None = Field(None, description="target of a row whose context contains no answer")


class Submission(StrictModel):
    """The task's file in a leaderboard submission."""

    file: str = Field(pattern=r"^[\w-]+\.(tsv|jsonl)$")
    rows: int
    labels: list[str] = []
    ids: list[str] = Field([], description="the source's id columns, outermost first")


class HoldOut(StrictModel):
    """The fractions of the training rows that become the splits that the source lacks."""

    dev: float | None = Field(None, ge=0, le=0.45)
    test: float | None = Field(None, ge=0, le=0.45)


class TaskDefinition(StrictModel):
    """A task file. Omitted prompts, labels, metrics, types and span are inferred from the rows."""

    name: str
    description: str = ""
    kind: TaskKind
    source: SourceDefinition
    for_each: str | None = Field(None, description="path of a list, each element of which is one example")
    chat: str | None = Field(None, description="list of messages, each assistant turn of which is an example")
    where: dict[str, list[str]] = Field({}, description="reads only the rows that have one of these values")
    task_column: str | None = Field(None, description="column with one task for each of its values")
    inputs: list[str] = Field(min_length=1)
    separator: str = Field(", ", description="text between the elements of a list-valued input")
    never_truncate: list[str] = []
    target: str
    choices: list[str] = Field([], description="a column for each option, or one column that lists them")
    choice_keys: str | None = Field(None, description="column that lists the target's name for each option")
    answer_format: AnswerFormat | None = Field(None, description="how the target names options or labels")
    references: str | None = Field(None, description="column that lists every accepted answer")
    details: str | None = Field(None, description="metadata column that the task's metric reads")
    group: str | None = Field(None, description="column whose consecutive equal values are scored together")
    disjoint: str | None = Field(None, description="column whose values must not occur in two splits")
    span: Span | None = None
    types: dict[str, ColumnType] = {}
    hold_out: HoldOut | None = None
    skip_bad_rows: bool = False
    allow_empty: list[str] = Field([], description="inputs that may be empty in every row of a split")
    stacked: dict[str, TaskKind] = Field({}, description="kind of every target of a multi-target table")
    standardized: bool = Field(
        default=False, description="the numeric family uses the columns unscaled, with no intercept"
    )
    prompts: dict[str, PromptStyle] = {}
    labels: dict[str, LabelStyle] = {}
    label_map: dict[str, str] = Field({}, description="default label of each target cell; set by `labels`")
    no_label: list[str] | None = Field(None, description="target cells that mean that a row has no label")
    exact_labels: bool = Field(
        default=False, description="a generated label counts only if it equals a label exactly"
    )
    train_on_each_reference: bool = Field(
        default=False, description="train on one example for each accepted answer"
    )
    train_where: dict[str, str] = Field(
        {}, description="train only on the rows with these values; dev and test keep all rows"
    )
    multiprompt: Multiprompt | None = None
    metrics: list[MetricEntry] = []
    positive_class: str | None = Field(None, description="label of the class whose F1 is reported")
    macro_f1: bool = Field(default=False, description="f1 of two classes is their mean, not that of class 1")
    case_sensitive: bool | None = Field(None, description="whether em, bleu and chrf distinguish letter case")
    beams: int = Field(1, ge=1, le=64)
    length_penalty: float = 0.6
    max_output_tokens: int | None = Field(
        None, ge=1, le=100_000, description="limit of generated text (default: from the training targets)"
    )
    batch_share: float = Field(1.0, gt=0, description="multiplier of the task's sampling weight")
    loss_weight: float = Field(1.0, gt=0, description="multiplier of the task's loss in the gradient")
    trained_as: str | None = Field(None, description="parent task, of which this is an additional test set")
    submission: Submission | None = None

    @property
    def kind_spec(self) -> KindSpec:
        return KIND_SPECS[self.kind]

    @property
    def has_text_target(self) -> bool:
        return self.kind_spec.has_text_target

    @property
    def is_fully_specified(self) -> bool:
        """Whether nothing must be inferred, and no key or user's file requires a scan of the rows."""
        if isinstance(self.source, FileSource):
            return False
        if self.types or self.hold_out or self.skip_bad_rows or self.stacked:
            return False
        if self.label_map or self.no_label is not None or self.allow_empty:
            return False
        if self.for_each or self.chat or self.where or self.task_column or self.choice_keys:
            return False
        if self.kind == "span" and self.span is None:
            return False
        if self.kind_spec.has_choices or self.kind_spec.has_list_target:
            # Only the reader of a benchmark returns these targets as ids.
            is_benchmark = isinstance(self.source, HubSource) and (self.source.convert or self.source.raw)
            if not is_benchmark:
                return False
        has_labels = self.kind_spec.label_form is None or "default" in self.labels
        return "default" in self.prompts and bool(self.metrics) and has_labels

    @property
    def prompt_columns(self) -> list[str]:
        """The columns that a prompt may use, which together identify an example: inputs and choices."""
        return list(dict.fromkeys([*self.inputs, *self.choices]))

    @property
    def list_columns(self) -> list[str]:
        """The columns whose resolved cells are lists of strings."""
        column_names = [None if self.references == self.target else self.references]
        if len(self.choices) == 1:
            column_names += self.choices
        if self.kind_spec.has_word_input:
            column_names += self.inputs
        return [name for name in column_names if name]

    @property
    def columns(self) -> list[str]:
        """Every column that the task uses."""
        column_names = [*self.prompt_columns, self.target, self.references]
        column_names += [self.details, self.group, self.disjoint]
        if self.span:
            column_names += [self.span.text, self.span.start]
        return list(dict.fromkeys(name for name in column_names if name))

    @property
    def label_columns(self) -> list[str]:
        """The columns that an unlabeled split need not have."""
        column_names = [self.target, *self.stacked, self.references, self.choice_keys]
        if self.span:
            column_names += [self.span.text, self.span.start]
        return [name for name in column_names if name]

    @property
    def label_names(self) -> list[str]:
        """The default name of each class, label or tag, by id. Empty for the kinds that have none."""
        default_style = self.labels.get("default")
        return default_style if isinstance(default_style, list) else []

    @property
    def classes(self) -> list[str]:
        """The default label of each class, by class id. Empty unless the task is a classification."""
        return self.label_names if self.kind_spec.has_classes else []

    @property
    def metric_names(self) -> list[str]:
        return [get_metric_name(entry) for entry in self.metrics]

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, values: Any) -> Any:
        return normalize_task_keys(values) if isinstance(values, dict) else values

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", name):
            raise ValueError("use letters, digits and _ . - / only, beginning with a letter or digit.")
        return name

    @field_validator(
        "inputs", "metrics", "never_truncate", "allow_empty", "no_label", "choices", mode="before"
    )
    @classmethod
    def _expand_single_name(cls, names: Any) -> Any:
        return [names] if isinstance(names, str | dict) else names

    @model_validator(mode="after")
    def _validate_inputs(self) -> Self:
        if len(self.inputs) > MAX_INPUT_COUNT:
            raise ValueError(
                f"inputs names {len(self.inputs):,} columns, and the limit is {MAX_INPUT_COUNT:,}."
            )
        for target in [self.target, *self.stacked]:
            if target in self.inputs:
                hint = f" For a conversation, replace inputs and target by `chat: {target}`."
                is_chat = target in ("messages", "conversations", "conversation")
                raise ValueError(
                    f"the target '{target}' is also an input, which leaks the label.{hint if is_chat else ''}"
                )
        if len(set(self.inputs)) < len(self.inputs):
            raise ValueError("inputs names a column twice.")
        if self.kind_spec.has_word_input and len(self.inputs) > 1:
            raise ValueError(f"a {self.kind} task has one input, its list of words, but inputs names more.")
        for name in self.prompt_columns:
            if "{" in name or "}" in name:
                raise ValueError(f"write the input '{name}' without its braces. It still matches the column.")
        return self

    @model_validator(mode="after")
    def _validate_column_references(self) -> Self:
        for key, column_names in self._collect_column_references().items():
            input_names = set(self.inputs if key in ("span", "types") else self.prompt_columns)
            for name in column_names:
                if name in input_names:
                    continue
                message = f"{key} uses '{name}', which is not among the inputs {reprlib.repr(self.inputs)}."
                has_format_specifier = re.split("[:!]", name)[0] in self.inputs
                if has_format_specifier:
                    message += " Braces may contain only a column name: set 'digits' to format numbers."
                raise ValueError(message)
        return self

    def _collect_column_references(self) -> dict[str, list[str]]:
        """Return the input columns that each key of the task file refers to."""
        references = {f"prompts.{name}": style.columns for name, style in self.prompts.items()}
        references["never_truncate"] = self.never_truncate
        references["allow_empty"] = self.allow_empty
        references["span"] = [self.span.context] if self.span else []
        references["types"] = list(self.types)
        for name, style in self.prompts.items():
            if isinstance(style.digits, dict):
                references[f"prompts.{name}.digits"] = list(style.digits)
        return references

    @model_validator(mode="after")
    def _validate_answer_format(self) -> Self:
        if self.answer_format and self.answer_format not in self.kind_spec.answer_formats:
            raise ValueError(f"`answer_format: {self.answer_format}` does not apply to a {self.kind} task.")
        return self

    @model_validator(mode="after")
    def _validate_choices(self) -> Self:
        if not self.kind_spec.has_choices:
            if keys := self.find_non_default_fields("choices", "choice_keys"):
                raise ValueError(f"{keys[0]} needs `kind: multiple-choice`, but kind is {self.kind}.")
            return self
        if not self.choices:
            raise ValueError(
                "a multiple-choice task needs `choices`: a column for each option, as in `choices: [a, b, "
                "c]`, or one column that lists them."
            )
        if len(set(self.choices)) < len(self.choices):
            raise ValueError("choices names a column twice.")
        if self.target in self.choices:
            raise ValueError(
                f"the target '{self.target}' is also a choice, so the correct option would always have the "
                "same index. Shuffle each row's options, and name the correct one in another column."
            )
        if self.choice_keys and self.answer_format:
            raise ValueError("choice_keys and answer_format both say how to read the target. Remove one.")
        return self

    @model_validator(mode="after")
    def _validate_training_keys(self) -> Self:
        if self.train_on_each_reference and not self.references:
            raise ValueError("train_on_each_reference needs `references`, the column of accepted answers.")
        for name in self.train_where:
            if name not in self.columns:
                raise ValueError(f"train_where uses '{name}', which is not a column that the task uses.")
        return self

    @model_validator(mode="after")
    def _validate_splits(self) -> Self:
        if not self.source.splits:
            raise ValueError("the source names no split. Set train, dev or test.")
        if self.trained_as and "train" in self.source.splits:
            raise ValueError(f"a task that is trained as {self.trained_as} cannot have a train split.")
        return self

    @model_validator(mode="after")
    def _validate_prompts(self) -> Self:
        if MULTIPROMPT in self.prompts or MULTIPROMPT in self.labels:
            raise ValueError("multiprompt is set by the key of that name, not under prompts or labels.")
        if self.multiprompt and bool(self.multiprompt.promptsource) == bool(self.multiprompt.prompts):
            raise ValueError("multiprompt needs either promptsource or prompts.")
        for name, style in self.prompts.items():
            if style.choices and len(style.choices) != len(self.classes):
                raise ValueError(
                    f"prompts.{name}.choices needs one entry for each class that `labels` lists. For each "
                    "example's own options, use `kind: multiple-choice`."
                )
        if self.span and self.kind != "span":
            raise ValueError("only a span task has the key span.")
        if self.span and any(style.columns.count(self.span.context) != 1 for style in self.prompts.values()):
            raise ValueError(f"every prompt of a span task must contain {{{self.span.context}}} once.")
        return self

    @model_validator(mode="after")
    def _validate_labels(self) -> Self:
        if self.kind_spec.label_form is None and self.labels:
            reason = "each example has its own choices" if self.choices else "its target column is the text"
            raise ValueError(f"a {self.kind} task has no labels: {reason}.")
        if not set(self.label_map.values()) <= set(self.label_names):
            raise ValueError("every value of label_map must be one of the default labels.")
        has_label_names = self.kind_spec.has_label_names
        for name, style in self.labels.items():
            if isinstance(style, list) != has_label_names:
                expected_form = "a list of words" if has_label_names else "low, high and step"
                raise ValueError(f"labels.{name} must give {expected_form} for {self.kind}.")
            if not isinstance(style, list):
                continue
            if len(style) < 2 or len(set(style)) < len(style):
                raise ValueError(f"labels.{name} must give two or more words, all different.")
            if len(style) > MAX_CLASS_COUNT or max(map(len, style)) > MAX_LABEL_LENGTH:
                raise ValueError(
                    f"labels.{name} exceeds the limit of {MAX_CLASS_COUNT:,} labels, or of "
                    f"{MAX_LABEL_LENGTH:,} characters in one."
                )
            if isinstance(self.labels.get("default"), list) and len(style) != len(self.label_names):
                raise ValueError(
                    f"labels.{name} must give a word for each of the {len(self.label_names)} classes."
                )
        return self


class TaskState(StrictModel):
    """What training derived from a task's data: everything needed to render new rows for the model."""

    definition: TaskDefinition
    types: dict[str, ColumnType] = {}
    bins: dict[str, dict[str, list[float]]] = {}
    """Quantile bin edges, by prompt style and column."""
    output_limit: int | None = None
    """The maximum length of a generated output, in tokens."""
    missing_rates: dict[str, float] = {}
    """The fraction of training rows in which an input has no value, for the inputs where it is not 0."""
    shots: dict[str, list[tuple[str, str, int]]] = {}
    """The rendered in-context examples, so that predicting needs no training file."""


class SuiteDefinition(StrictModel):
    """A list of tasks. Its name is accepted wherever a task name is."""

    name: str
    description: str = ""
    tasks: list[str] = Field(min_length=1)
    total: str | None = Field(None, description="name of the sum of the tasks' primary metrics")
    average: str | None = Field(
        None, description="name of the mean over the tasks of each task's mean metric"
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, values: Any) -> Any:
        return drop_empty_keys(values) if isinstance(values, dict) else values
