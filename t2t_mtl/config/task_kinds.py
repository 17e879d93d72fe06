"""The kinds of task, and the capabilities that other code reads instead of testing a kind's name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

type TaskKind = Literal[
    "classification", "regression", "span", "generation", "multiple-choice", "multi-label", "tagging"
]
type TargetType = Literal["class", "number", "text", "choice", "label_set", "tags"]
type AnswerFormat = Literal["index", "one-based", "letter", "text", "multi-hot"]


@dataclass(frozen=True)
class KindSpec:
    """What the examples of one kind of task contain."""

    target_type: TargetType
    """A class id, a number, a string, an option's index, sorted label ids, or one label id per word."""
    label_form: Literal["words", "grid"] | None = None
    """The form of each style under `labels`, or None if the kind has no such key."""
    has_choices: bool = False
    """Whether each example has its own options, in the columns that `choices` names."""
    has_word_input: bool = False
    """Whether the only input is a list of words."""
    answer_formats: tuple[AnswerFormat, ...] = ()
    """The values that the key `answer_format` may have."""

    @property
    def has_text_target(self) -> bool:
        return self.target_type == "text"

    @property
    def has_list_target(self) -> bool:
        """Whether the target is a list of label ids, which is null where it is withheld."""
        return self.target_type in ("label_set", "tags")

    @property
    def has_label_names(self) -> bool:
        return self.label_form == "words"

    @property
    def has_classes(self) -> bool:
        """Whether the target is exactly one of the task's labels."""
        return self.target_type == "class"


KIND_SPECS: Mapping[TaskKind, KindSpec] = {
    "classification": KindSpec("class", label_form="words"),
    "regression": KindSpec("number", label_form="grid"),
    "span": KindSpec("text"),
    "generation": KindSpec("text"),
    "multiple-choice": KindSpec(
        "choice", has_choices=True, answer_formats=("index", "one-based", "letter", "text")
    ),
    "multi-label": KindSpec("label_set", label_form="words", answer_formats=("multi-hot",)),
    "tagging": KindSpec("tags", label_form="words", has_word_input=True),
}
