"""The settings that determine how rows are read, rendered and sampled."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from t2t_mtl.config.base import ArgumentKind, SettingGroup, SettingRole, StrictModel
from t2t_mtl.config.protocol import ProtocolSettings
from t2t_mtl.config.registry import DEFAULT_FAMILY, FAMILY_SPECS, FamilySpec
from t2t_mtl.config.settings.value_types import AbsolutePath, FamilyName, Mixing, NameOrPath, Split

MULTIPROMPT = "multiprompt"
MAX_STEP_COUNT = 10_000_000
MAX_SHOT_COUNT = 1000
# These replace the family's defaults when the shared part of a numeric model is not linear.
NONLINEAR_DEFAULTS = {"steps": 2000, "batch_size": 1024, "lr": 0.01}
TASKS_HELP = "suites (glue), tasks (glue/rte) or paths of task files"


class FileOptions(StrictModel):
    """Properties of a table file that cannot be detected reliably."""

    encoding: Annotated[str | None, SettingGroup.FILE_FORMAT] = Field(
        None, description="character encoding of a text file that is not Unicode, such as cp1252"
    )
    decimal: Annotated[Literal[".", ","] | None, SettingGroup.FILE_FORMAT] = Field(
        None, description="decimal separator, if it is ambiguous"
    )
    quotes: Annotated[bool, SettingGroup.FILE_FORMAT] = Field(
        default=True, description="treat quotation marks in CSV and TSV as field quoting"
    )
    sheet: Annotated[str | None, SettingGroup.FILE_FORMAT] = Field(
        None, description="worksheet to read, if several have the required columns"
    )
    columns: Annotated[list[str], SettingGroup.FILE_FORMAT] = Field(
        [], description="names of all columns, in order, of a file without a header"
    )


class DataSettings(ProtocolSettings):
    """The settings that determine a model's input and target tokens."""

    tasks: Annotated[list[NameOrPath], SettingGroup.DATA, SettingRole.COMPARED_SEPARATELY] = Field(
        min_length=1, description=TASKS_HELP
    )
    eval_tasks: Annotated[list[NameOrPath], SettingGroup.DATA, SettingRole.COMPARED_SEPARATELY] = Field(
        [], description="further tasks that are scored, and never trained on or used to select a model"
    )
    data_dir: Annotated[AbsolutePath | None, SettingGroup.DATA, SettingRole.EXECUTION] = Field(
        None, description="directory with local copies of tasks; the others are read from the Hub"
    )
    model: Annotated[
        NameOrPath, SettingGroup.MODEL, SettingRole.COMPARED_SEPARATELY, SettingRole.THROUGHPUT
    ] = Field("google/t5-v1_1-small", description="Hub id, model directory, LoRA adapter or run directory")
    model_revision: Annotated[str | None, SettingGroup.MODEL, SettingRole.BACKBONE, SettingRole.EXECUTION] = (
        Field(
            None,
            description="branch, tag or commit of a Hub model (default: the one the run recorded, or main)",
        )
    )
    family: Annotated[FamilyName, SettingGroup.MODEL, SettingRole.THROUGHPUT] = Field(
        DEFAULT_FAMILY,
        description="one shared decoder, a decoder per task, a head per task, or tables read as numbers",
    )
    prompt_style: Annotated[str, SettingGroup.PROMPTS] = Field(
        "default",
        description="default, canonical (no prompt; the default of heads), multiprompt, or a style of the "
        "task file",
    )
    label_style: Annotated[str, SettingGroup.PROMPTS] = Field(
        "default",
        description="verbalizer: default, nonsemantic-overlap, nonsemantic-no-overlap, multiprompt, or a "
        "style of the task file",
    )
    templates_dir: Annotated[AbsolutePath | None, SettingGroup.PROMPTS, SettingRole.EXECUTION] = Field(
        None, description="directory of promptsource templates (default: the installed package's)"
    )
    hold_out_templates: Annotated[int, SettingGroup.PROMPTS] = Field(
        0, ge=0, description="multiprompt templates per task that are excluded from training"
    )
    shots: Annotated[int, SettingGroup.PROMPTS, SettingRole.BACKBONE, SettingRole.THROUGHPUT] = Field(
        0, ge=0, le=MAX_SHOT_COUNT, description="in-context examples from the train split, before each input"
    )
    shot_seed: Annotated[int | None, SettingGroup.PROMPTS, SettingRole.BACKBONE] = Field(
        None, ge=0, description="random seed of the in-context examples (default: the run's seed)"
    )
    rank_tokens: Annotated[
        Literal["auto", "training", "harness", "t0"], SettingGroup.DECODING, SettingRole.BACKBONE
    ] = Field(
        "auto",
        description="end-of-sequence tokens in rank scoring: as in training, none after the option as in "
        "lm-evaluation-harness, or none after the input as in T0",
    )
    max_input_tokens: Annotated[int, SettingGroup.DATA, SettingRole.THROUGHPUT] = Field(
        512, ge=8, description="longer inputs are truncated at the end of their longest field"
    )
    max_target_tokens: Annotated[int, SettingGroup.DATA] = Field(
        512, ge=2, description="longer training targets are truncated"
    )

    def apply_model_defaults(self, defaults: Mapping[str, object]) -> Self:
        """Return a copy in which `defaults` replace the fields that were not set explicitly."""
        unset_names = type(self).model_fields.keys() - self.model_fields_set
        return self.model_copy(
            update={name: value for name, value in defaults.items() if name in unset_names}
        )

    @property
    def family_spec(self) -> FamilySpec:
        return FAMILY_SPECS[self.family]

    @model_validator(mode="before")
    @classmethod
    def _apply_dependent_defaults(cls, values: Any) -> Any:
        """Add the defaults that depend on other settings to the raw `values`."""
        if not isinstance(values, dict):
            return values
        defaults = _get_family_defaults(values)
        values = {name: value for name, value in defaults.items() if name in cls.model_fields} | values
        if values.get("prompt_style") == MULTIPROMPT and values.get("label_style", "default") == "default":
            values["label_style"] = MULTIPROMPT
        if values.get("early_stopping"):
            values.setdefault("select", "best")
        return values

    @model_validator(mode="after")
    def _validate_family_support(self) -> Self:
        reasons = dict(self.family_spec.unsupported_settings)
        if not self.family_spec.has_backbone:
            reasons |= dict.fromkeys(self.find_settings(SettingRole.BACKBONE), "has no pretrained backbone")
        setting_names = [name for name in type(self).model_fields if name in reasons]
        if unsupported_names := self.find_non_default_fields(*setting_names):
            name = unsupported_names[0]
            raise ValueError(f"the {self.family} family {reasons[name]}. Leave out {name}.")
        return self

    @model_validator(mode="after")
    def _validate_styles(self) -> Self:
        is_multiprompt = self.prompt_style == MULTIPROMPT
        if not self.family_spec.has_verbalizers and self.label_style != "default":
            style = MULTIPROMPT if is_multiprompt else f"the label style {self.label_style}"
            raise ValueError(
                f"the {self.family} family has no verbalizers, so {style} does not apply. "
                "Change the family or the style."
            )
        if is_multiprompt and self.label_style != MULTIPROMPT:
            raise ValueError(
                "multiprompt templates define their verbalizers, which the label style "
                f"{self.label_style} would contradict. Leave out label_style."
            )
        if not is_multiprompt and self.label_style == MULTIPROMPT:
            raise ValueError(
                "multiprompt labels come from its templates. Set prompt_style to multiprompt too."
            )
        if not is_multiprompt and self.hold_out_templates:
            raise ValueError("hold_out_templates needs several templates. Set prompt_style to multiprompt.")
        return self


def _get_family_defaults(values: dict[str, Any]) -> dict[str, object]:
    """Return the defaults of the family in the unvalidated `values`, or none if the family is invalid."""
    family_spec = FAMILY_SPECS.get(str(values.get("family", DEFAULT_FAMILY)))
    if family_spec is None:
        return {}
    defaults = dict(family_spec.default_settings)
    is_nonlinear = str(values.get("shared_depth", 1)) != "1" or values.get("shared_module") is not None
    if not family_spec.has_backbone and is_nonlinear:
        defaults |= NONLINEAR_DEFAULTS
    if values.get("epochs") is not None:
        defaults.pop("steps", None)
    return defaults


class OverlapSettings(StrictModel):
    """The treatment of examples that would be both trained on and scored."""

    keep_overlap: Annotated[bool, SettingGroup.DATA] = Field(
        default=False,
        description="train on examples that another task scores, and score those that --model was trained on",
    )


class SamplingSettings(OverlapSettings, DataSettings):
    """The settings that determine which examples a run trains on."""

    steps: Annotated[int, SettingGroup.OPTIMIZATION] = Field(
        1000, ge=1, le=MAX_STEP_COUNT, description="number of optimizer steps"
    )
    epochs: Annotated[float | None, SettingGroup.OPTIMIZATION] = Field(
        None,
        gt=0,
        le=MAX_STEP_COUNT,
        description="sets steps to this many passes over all tasks' examples together",
    )
    batch_size: Annotated[int, SettingGroup.OPTIMIZATION] = Field(
        16, ge=1, le=1_000_000, description="examples per task and step, summed over all processes"
    )
    train_limit: Annotated[int | None, SettingGroup.DATA] = Field(
        None, ge=1, description="train on a fixed random sample of N examples of each task"
    )
    exclude_overlap_with: Annotated[list[NameOrPath], SettingGroup.DATA, SettingRole.EXECUTION] = Field(
        [], description="further tasks whose dev and test examples are left out of training"
    )
    mixing: Annotated[Mixing, SettingGroup.MULTI_TASK, SettingRole.MULTI_TASK] = Field(
        "equal", description="each task's share of the examples and of the gradient"
    )
    temperature: Annotated[float, SettingGroup.MULTI_TASK, SettingRole.MULTI_TASK] = Field(
        2.0, gt=0, description="temperature mixing weights a task by example_count^(1/temperature)"
    )
    mixing_limit: Annotated[int | None, SettingGroup.MULTI_TASK, SettingRole.MULTI_TASK] = Field(
        None, ge=1, description="caps a task's size in its mixing rate: min(example_count, K)^(1/temperature)"
    )
    small_task_epochs: Annotated[
        float, SettingGroup.MULTI_TASK, SettingRole.MULTI_TASK, SettingRole.BACKBONE
    ] = Field(
        30.0,
        ge=0,
        description="maximum epochs of a task of under 200 examples beside a larger one; 0 disables it",
    )
    smooth_labels: Annotated[bool, SettingGroup.DATA, SettingRole.BACKBONE] = Field(
        default=False, description="smooth the class labels of every task, and not only of a small one"
    )
    balance_classes: Annotated[bool, SettingGroup.DATA, SettingRole.BACKBONE] = Field(
        default=False, description="sample the classes of each classification task equally often"
    )
    seed: Annotated[int, SettingGroup.OPTIMIZATION, SettingRole.COMPARED_SEPARATELY] = Field(
        0, ge=0, description="random seed of the example order, new weights and dropout"
    )

    @property
    def is_linear(self) -> bool:
        """Whether the model is linear in the table's columns."""
        return not self.family_spec.has_backbone

    @model_validator(mode="after")
    def _validate_mixing(self) -> Self:
        if self.mixing_limit is not None and self.mixing == "equal":
            raise ValueError(
                "mixing_limit has no effect on equal mixing. Set mixing to proportional or temperature."
            )
        if self.find_non_default_fields("temperature") and self.mixing != "temperature":
            raise ValueError(f"temperature has no effect on {self.mixing} mixing. Set mixing to temperature.")
        return self


class TasksConfig(SamplingSettings):
    """List tasks, show their examples as the model reads them, audit their data, or fill the token cache."""

    action: Annotated[Literal["list", "show", "audit", "prepare"], ArgumentKind.POSITIONAL] = Field(
        description="action to perform"
    )
    tasks: Annotated[list[NameOrPath], ArgumentKind.POSITIONAL_OR_FLAG] = Field([], description=TASKS_HELP)
    split: Split | None = Field(None, description="for show: the split (default: the task's first)")
    rows: int = Field(5, ge=1, description="for show: number of examples per task")

    @model_validator(mode="after")
    def _validate_tasks(self) -> Self:
        if self.action != "list" and not self.tasks:
            raise ValueError(f"name the tasks to {self.action}, as in: t2t-mtl tasks {self.action} glue/rte")
        return self
