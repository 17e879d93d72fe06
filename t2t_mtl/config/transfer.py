"""The settings of the transfer studies: taskonomy, group and fewshot."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from t2t_mtl.config.base import ArgumentKind, SettingGroup, SettingRole, StrictModel, validate_config
from t2t_mtl.config.settings import (
    TASKS_HELP,
    AbsolutePath,
    BackboneName,
    EngineName,
    FileOptions,
    NameOrPath,
    Precision,
    TaskValues,
    TrainConfig,
)


def _expand_single_name(names: object) -> object:
    return [names] if isinstance(names, str) else names


type TableMethod = Literal["maml", "pretrained", "ridge", "neighbours", "forest"]
type TextMethod = Literal["maml", "joint", "untouched"]
type NameList = Annotated[list[str], BeforeValidator(_expand_single_name)]


def _inherit_train_field(name: str) -> Any:
    """Return an optional field with the description, bounds, group and roles of `TrainConfig`'s `name`.

    Its default is None, which leaves the value to `TrainConfig` or to the study.
    """
    train_field = TrainConfig.model_fields[name]
    description = train_field.description
    if train_field.default is not None:
        description = f"{description} (default: as in train)"
    optional_field: Any = Field(None, description=description)
    optional_field.metadata.extend(train_field.metadata)
    return optional_field


class NetworkSettings(StrictModel):
    """The settings of `train` that a study passes on to the networks that it trains."""

    tasks: Annotated[list[NameOrPath], SettingGroup.DATA] = Field([], description=TASKS_HELP)
    data_dir: AbsolutePath | None = _inherit_train_field("data_dir")
    model: NameOrPath | None = _inherit_train_field("model")
    model_revision: str | None = _inherit_train_field("model_revision")
    lora_rank: int | None = _inherit_train_field("lora_rank")
    lora_alpha: float | None = _inherit_train_field("lora_alpha")
    lora_modules: list[str] | None = _inherit_train_field("lora_modules")
    keep_overlap: bool | None = _inherit_train_field("keep_overlap")
    prompt_style: str | None = _inherit_train_field("prompt_style")
    steps: int | None = _inherit_train_field("steps")
    batch_size: int | None = _inherit_train_field("batch_size")
    lr: float | None = _inherit_train_field("lr")
    max_input_tokens: int | None = _inherit_train_field("max_input_tokens")
    micro_batch_tokens: int | None = _inherit_train_field("micro_batch_tokens")
    precision: Precision | None = _inherit_train_field("precision")
    eval_limit: int | None = _inherit_train_field("eval_limit")
    backbone: BackboneName | None = _inherit_train_field("backbone")
    engine: EngineName | None = _inherit_train_field("engine")

    def build_train_config(self, **overrides: Any) -> TrainConfig:
        """Return a `TrainConfig` with these settings and `overrides`, and no periodic measurements."""
        explicit_settings = self.model_dump(include=set(NetworkSettings.model_fields), exclude_none=True)
        values = explicit_settings | {"eval_every": 0, "conflict_every": 0} | overrides
        return validate_config(TrainConfig, values, "Settings")


class TaskonomyConfig(FileOptions, NetworkSettings):
    """Select the tasks to label fully within a budget, and the sources to transfer from to the others."""

    affinities: Annotated[AbsolutePath | None, SettingGroup.DATA] = Field(
        None, description="table of target, sources and affinity to solve, instead of training on tasks"
    )
    budget: Annotated[float, SettingGroup.BUDGET] = Field(
        ge=0, description="total cost of the fully supervised networks; each costs 1 unless costs is set"
    )
    target_only: Annotated[NameList, SettingGroup.BUDGET] = Field(
        [], description="tasks that cannot be labeled fully"
    )
    source_only: Annotated[NameList, SettingGroup.BUDGET] = Field(
        [], description="tasks that need not be solved"
    )
    costs: Annotated[TaskValues, SettingGroup.BUDGET] = Field(
        {}, description="TASK=COST pairs: the cost of labeling a source"
    )
    weights: Annotated[TaskValues, SettingGroup.BUDGET] = Field(
        {}, description="TASK=WEIGHT pairs: the weight of a target in the objective"
    )
    transfer_cost: Annotated[float, SettingGroup.BUDGET] = Field(
        0.0, ge=0, description="cost of the labels for one readout"
    )
    max_order: Annotated[int | None, SettingGroup.BUDGET] = Field(
        None, ge=1, description="maximum number of sources in a transfer (default: 5; no limit for a table)"
    )
    score: Annotated[Literal["affinity", "sqrt"], SettingGroup.BUDGET] = Field(
        "affinity", description="objective: the sum of the affinities, or of their square roots"
    )
    beam: Annotated[int, SettingGroup.READOUT] = Field(
        5, ge=2, le=10, description="number of best sources per target, of which every combination is tried"
    )
    readout_rows: Annotated[int, SettingGroup.READOUT] = Field(
        1000, ge=8, le=20_000, description="labeled examples of a target that a readout trains on"
    )
    readout_steps: Annotated[int, SettingGroup.READOUT] = Field(
        200, ge=1, description="optimizer steps of a span or text readout; the others are solved exactly"
    )
    seed: Annotated[int, SettingGroup.OPTIMIZATION] = Field(
        0, ge=0, description="random seed of the networks and readouts"
    )
    log_dir: Annotated[AbsolutePath | None, SettingGroup.OUTPUT, SettingRole.EXECUTION] = Field(
        None, description="directory for the networks and results (default: runs/taskonomy)"
    )

    @model_validator(mode="after")
    def _validate_mode(self) -> Self:
        if bool(self.tasks) == bool(self.affinities):
            raise ValueError("give either tasks, to measure their affinities, or affinities.")
        if self.affinities:
            mode = "affinities"
            unused_names = [*NetworkSettings.model_fields, "beam", "readout_rows", "readout_steps", "seed"]
        else:
            mode = "tasks"
            unused_names = list(FileOptions.model_fields)
        if invalid_names := self.find_non_default_fields(*unused_names):
            raise ValueError(f"{invalid_names[0]} has no effect with {mode}. Leave it out.")
        return self


class GroupConfig(StrictModel):
    """Propose task groups from a run's gradient conflict, and write the study that tests them."""

    folders: Annotated[list[AbsolutePath], ArgumentKind.POSITIONAL] = Field(
        min_length=1, description="directory of a joint run, or of several seeds of one"
    )
    models: int = Field(ge=1, description="maximum number of models to divide the tasks among")
    output: AbsolutePath = Field(description="study file to write")


class TableSettings(FileOptions):
    """The settings of a few-shot study on a table."""

    table: Annotated[AbsolutePath | None, SettingGroup.TABLE, SettingRole.TRIAL_SELECTION] = Field(
        None, description="table with one row per example, with its group and features"
    )
    responses: Annotated[AbsolutePath | None, SettingGroup.TABLE, SettingRole.TRIAL_SELECTION] = Field(
        None, description="second table with the targets, joined on id"
    )
    id: Annotated[str | None, SettingGroup.TABLE] = Field(None, description="column that identifies a row")
    group: Annotated[str | None, SettingGroup.TABLE] = Field(
        None, description="column whose values are held out in turn"
    )
    target: Annotated[NameList, SettingGroup.TABLE, SettingRole.TRIAL_SELECTION] = Field(
        [], description="columns to predict (default: all columns of responses)"
    )
    features: Annotated[NameList, SettingGroup.TABLE] = Field(
        [], description="column names, or patterns such as 'expr_*' (default: all other numeric columns)"
    )
    min_rows: Annotated[int, SettingGroup.TABLE] = Field(
        15, ge=3, description="a group with fewer rows is used for training only"
    )
    ridge_penalties: Annotated[list[Annotated[float, Field(gt=0)]], SettingGroup.TABLE] = Field(
        [1000, 0.1, 1, 10, 100, 10_000],
        min_length=1,
        description="candidate penalties; the first is selected unless another is clearly better",
    )
    refit_forest: Annotated[bool, SettingGroup.TABLE] = Field(
        default=False, description="refit the random forest for each sample of k rows, which is much slower"
    )


class FewshotConfig(TableSettings, NetworkSettings):
    """Hold out each group of a table, or each text task, and compare how methods adapt from k examples."""

    hold_out: Annotated[NameList, SettingGroup.PROTOCOL, SettingRole.TRIAL_SELECTION] = Field(
        [], description="groups or tasks to test on (default: each in turn)"
    )
    methods: Annotated[list[TableMethod | TextMethod], SettingGroup.PROTOCOL, SettingRole.TRIAL_SELECTION] = (
        Field([], description="methods to compare (default: all that apply)")
    )
    shots: Annotated[list[Annotated[int, Field(ge=0, le=100)]], SettingGroup.PROTOCOL] = Field(
        list(range(11)), min_length=1, description="values of k"
    )
    repeats: Annotated[int, SettingGroup.PROTOCOL] = Field(
        20, ge=1, le=1000, description="number of random samples of k examples"
    )
    seed: Annotated[int, SettingGroup.PROTOCOL] = Field(
        0, ge=0, description="random seed of sampling and training"
    )
    log_dir: Annotated[AbsolutePath | None, SettingGroup.OUTPUT, SettingRole.EXECUTION] = Field(
        None, description="directory for the results (default: runs/fewshot)"
    )

    @model_validator(mode="after")
    def _validate_mode(self) -> Self:
        if bool(self.tasks) == bool(self.table):
            raise ValueError("give either table, with group and target, or tasks.")
        mode = "a table" if self.table else "tasks"
        unused_settings = NetworkSettings if self.table else TableSettings
        if invalid_names := self.find_non_default_fields(*unused_settings.model_fields):
            raise ValueError(f"{invalid_names[0]} has no effect with {mode}. Leave it out.")
        if self.table and not (self.group and (self.target or self.responses)):
            raise ValueError("a table needs group and target, the names of two of its columns.")
        if self.responses and not self.id:
            raise ValueError("responses needs id, the column that both files have.")
        return self
