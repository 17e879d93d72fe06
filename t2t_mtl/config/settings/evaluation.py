"""The settings of what a run evaluates and measures."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from t2t_mtl.config.base import SettingGroup, SettingRole, StrictModel
from t2t_mtl.config.settings.data import TASKS_HELP, OverlapSettings
from t2t_mtl.config.settings.prediction import PredictionSettings
from t2t_mtl.config.settings.value_types import AbsolutePath, EvaluationSplit, NameOrPath

MIN_SMALL_BATCH_COUNT = 4
MAX_SMALL_BATCH_COUNT = 1024


class ConflictSettings(StrictModel):
    """The settings of a gradient conflict measurement."""

    conflict_large_batch: Annotated[
        int, SettingGroup.CONFLICT, SettingRole.MEASUREMENT, SettingRole.MULTI_TASK
    ] = Field(256, ge=4, le=1_000_000, description="examples per task in one measurement")
    conflict_small_batch: Annotated[
        int, SettingGroup.CONFLICT, SettingRole.MEASUREMENT, SettingRole.MULTI_TASK
    ] = Field(16, ge=1, description="examples in each of the gradients that estimate the noise")
    conflict_decoder: Annotated[
        bool, SettingGroup.CONFLICT, SettingRole.MEASUREMENT, SettingRole.MULTI_TASK
    ] = Field(default=False, description="also measure the shared decoder, as a separate parameter group")

    @model_validator(mode="after")
    def _validate_batch_sizes(self) -> Self:
        small_batch_count = self.conflict_large_batch // self.conflict_small_batch
        if not MIN_SMALL_BATCH_COUNT <= small_batch_count <= MAX_SMALL_BATCH_COUNT:
            raise ValueError(
                f"conflict_large_batch={self.conflict_large_batch} must be from {MIN_SMALL_BATCH_COUNT} to "
                f"{MAX_SMALL_BATCH_COUNT} times conflict_small_batch={self.conflict_small_batch}."
            )
        return self


class RunSettings(OverlapSettings, ConflictSettings, PredictionSettings):
    """The settings that training and evaluation have in common."""

    eval_limit: Annotated[int | None, SettingGroup.EVALUATION] = Field(
        None, ge=1, description="evaluate a fixed random sample of N examples of each split"
    )
    eval_splits: Annotated[list[EvaluationSplit], SettingGroup.EVALUATION, SettingRole.MEASUREMENT] = Field(
        ["dev", "test"], min_length=1, description="splits to evaluate"
    )
    eval_templates: Annotated[Literal["fixed", "all"], SettingGroup.EVALUATION, SettingRole.MEASUREMENT] = (
        Field("fixed", description="all also evaluates every multiprompt template")
    )
    log_dir: Annotated[AbsolutePath | None, SettingGroup.OUTPUT, SettingRole.EXECUTION] = Field(
        None, description="run directory (default: under runs/, named by a hash of the settings)"
    )
    name: Annotated[str | None, SettingGroup.OUTPUT, SettingRole.EXECUTION] = Field(
        None, description="method name in a leaderboard (default: the run directory's name)"
    )

    @model_validator(mode="after")
    def _validate_conflict_decoder(self) -> Self:
        if self.conflict_decoder and not self.family_spec.has_shared_decoder:
            raise ValueError(f"the {self.family} family shares no decoder. Leave out conflict_decoder.")
        return self


class EvaluateConfig(RunSettings):
    """Evaluate a model without training it. A run directory as the model also supplies the data settings."""

    tasks: Annotated[list[NameOrPath], SettingGroup.DATA, SettingRole.COMPARED_SEPARATELY] = Field(
        [], description=f"{TASKS_HELP} (default: the run's tasks)"
    )
    conflict: Annotated[bool, SettingGroup.CONFLICT, SettingRole.MEASUREMENT] = Field(
        default=False, description="also measure gradient conflict, on the training examples"
    )
    seed: Annotated[int, SettingGroup.EVALUATION, SettingRole.COMPARED_SEPARATELY] = Field(
        0, ge=0, description="random seed of the in-context examples and of the conflict measurement"
    )

    @model_validator(mode="after")
    def _validate_conflict(self) -> Self:
        conflict_names = self.find_non_default_fields(*ConflictSettings.model_fields)
        if conflict_names and not self.conflict:
            raise ValueError(f"{conflict_names[0]} has no effect without a measurement. Set conflict too.")
        return self
