"""The settings of the commands that use a model without writing a run directory."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from t2t_mtl.config.base import SettingGroup, SettingRole
from t2t_mtl.config.registry import AUTO, BACKBONE_SPECS
from t2t_mtl.config.settings.data import TASKS_HELP, DataSettings, FileOptions
from t2t_mtl.config.settings.value_types import AbsolutePath, BackboneName, EngineName, NameOrPath, Precision


class PredictionSettings(DataSettings):
    """The settings that determine how a model's predictions are computed."""

    scoring: Annotated[Literal["greedy", "rank"], SettingGroup.DECODING] = Field(
        "greedy", description="classify by greedy decoding, or rank the labels by log-likelihood"
    )
    beams: Annotated[int | None, SettingGroup.DECODING] = Field(
        None, ge=1, le=64, description="beam count for generated text (default: the task's)"
    )
    precision: Annotated[Precision, SettingGroup.HARDWARE, SettingRole.HARDWARE, SettingRole.THROUGHPUT] = (
        Field("auto", description="dtype of matrix multiplications; auto selects bf16 where it is faster")
    )
    micro_batch_tokens: Annotated[
        int | None, SettingGroup.HARDWARE, SettingRole.EXECUTION, SettingRole.HARDWARE
    ] = Field(
        None,
        ge=1,
        description="micro-batch size in tokens (gradient accumulation), which bounds memory "
        "(default: by device and model size)",
    )
    backbone: Annotated[BackboneName, SettingGroup.MODEL, SettingRole.BACKBONE, SettingRole.THROUGHPUT] = (
        Field(
            AUTO,
            description="implementation of the network; auto selects the native T5 where it applies, and "
            "otherwise transformers",
        )
    )
    engine: Annotated[
        EngineName, SettingGroup.HARDWARE, SettingRole.EXECUTION, SettingRole.HARDWARE, SettingRole.THROUGHPUT
    ] = Field(
        AUTO,
        description="eager uses dynamic shapes; static pads to shape buckets, and replays CUDA graphs on a "
        "GPU; auto selects static on CUDA where it applies",
    )

    def find_static_engine_limitation(self) -> str | None:
        """Return why the static engine cannot run with these settings, or None if it can."""
        if not self.family_spec.has_backbone:
            return f"the {self.family} family has no backbone"
        if self.backbone != AUTO and not BACKBONE_SPECS[self.backbone].supports_static_engine:
            return f"the {self.backbone} backbone needs dynamic shapes"
        return None

    @field_validator("precision", mode="before")
    @classmethod
    def _reject_fp16(cls, precision: Any) -> Any:
        if precision == "fp16":
            raise ValueError("T5 overflows in fp16. Use bf16 or fp32.")
        return precision

    @model_validator(mode="after")
    def _validate_prediction(self) -> Self:
        if self.scoring == "rank" and not self.family_spec.has_verbalizers:
            raise ValueError(f"the {self.family} family has no verbalizers to rank. Leave out scoring.")
        if self.precision == "bf16" and not self.family_spec.has_backbone:
            raise ValueError(
                f"the {self.family} family always computes in double precision. Leave out precision."
            )
        return self


class ModelSettings(PredictionSettings):
    """The settings for using a trained model. Omitted settings are read from its run directory."""

    model: Annotated[NameOrPath, SettingGroup.MODEL] = Field(
        description="run directory, model directory or Hub id"
    )
    tasks: Annotated[list[NameOrPath], SettingGroup.DATA] = Field(
        [], description=f"{TASKS_HELP} (default: the run's tasks)"
    )


class PredictConfig(FileOptions, ModelSettings):
    """Write the model's prediction for each row of a file."""

    task: NameOrPath | None = Field(None, description="task to predict (default: the run's only task)")
    input: AbsolutePath = Field(description="table with the task's input columns")
    output: AbsolutePath = Field(
        description="file to write: .jsonl, .json, .csv, .tsv, .conll, .xlsx or .parquet"
    )
    allow_empty: list[str] = Field([], description="input columns that may be empty in every row")


class SubmitConfig(ModelSettings):
    """Predict the unlabeled test sets of GLUE or SuperGLUE, and write the zip file for its leaderboard."""

    output: AbsolutePath = Field(description="zip file to write")
