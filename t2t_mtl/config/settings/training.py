"""The settings of the `train` command."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PositiveInt,
    field_serializer,
    model_validator,
)

from t2t_mtl.config.base import SettingGroup, SettingRole, StrictModel
from t2t_mtl.config.settings.data import (
    SamplingSettings,
)
from t2t_mtl.config.settings.evaluation import RunSettings
from t2t_mtl.config.settings.value_types import (
    BalancerName,
    OptimizerName,
    ScheduleName,
    TaskValues,
)


class NumericSettings(StrictModel):
    """The network of the numeric family."""

    shared_columns: Annotated[list[str], SettingGroup.NUMERIC] = Field(
        [], description="input columns of the shared layers (default: all that the tasks have in common)"
    )
    shared_depth: Annotated[int, SettingGroup.NUMERIC] = Field(
        1, ge=1, le=64, description="number of shared layers; 1 is the linear map B1.X"
    )
    shared_width: Annotated[int | None, SettingGroup.NUMERIC] = Field(
        None, ge=1, le=4096, description="output size of the shared layers (default: 1 at depth 1, else 32)"
    )
    shared_module: Annotated[Any, SettingGroup.NUMERIC] = Field(
        None, description="from Python only: an nn.Module that replaces the shared layers"
    )
    prior: Annotated[float | None, SettingGroup.NUMERIC] = Field(
        None,
        gt=0,
        description="prior standard deviation of head coefficients (default: 2.5, or 1 for a single task)",
    )

    @field_serializer("shared_module")
    def _serialize_module(self, module: Any) -> str | None:
        return None if module is None else str(module)


class LoraSettings(StrictModel):
    """Low-rank adaptation of the backbone, through peft."""

    lora_rank: Annotated[int, SettingGroup.MODEL, SettingRole.BACKBONE, SettingRole.THROUGHPUT] = Field(
        0, ge=0, le=4096, description="train LoRA adapters of this rank; 0 trains all weights"
    )
    lora_alpha: Annotated[float | None, SettingGroup.MODEL, SettingRole.BACKBONE] = Field(
        None,
        gt=0,
        description="the adapters' output is scaled by lora_alpha / lora_rank (default: twice the rank)",
    )
    lora_dropout: Annotated[float, SettingGroup.MODEL, SettingRole.BACKBONE] = Field(
        0.0, ge=0, lt=1, description="dropout probability of the adapters' input"
    )
    lora_modules: Annotated[list[str], SettingGroup.MODEL, SettingRole.BACKBONE, SettingRole.THROUGHPUT] = (
        Field(
            [],
            description="names of the modules that get adapters (default: all linear layers of the blocks)",
        )
    )

    @model_validator(mode="after")
    def _validate_lora(self) -> Self:
        lora_names = self.find_non_default_fields(*LoraSettings.model_fields)
        if lora_names and not self.lora_rank:
            raise ValueError(f"{lora_names[0]} has no effect without adapters. Set lora_rank too.")
        return self


class TrainConfig(LoraSettings, NumericSettings, SamplingSettings, RunSettings):
    """Train one model on all the tasks, evaluate it, and write a run directory."""

    optimizer: Annotated[
        OptimizerName, SettingGroup.OPTIMIZATION, SettingRole.BACKBONE, SettingRole.THROUGHPUT
    ] = Field("adamw", description="adafactor stores factored second moments and no momentum")
    lr: Annotated[float, SettingGroup.OPTIMIZATION] = Field(
        5e-4,
        gt=0,
        description="peak learning rate (default: 5e-4 for T5, 5e-5 for other models, 1e-3 with LoRA)",
    )
    schedule: Annotated[ScheduleName, SettingGroup.OPTIMIZATION] = Field(
        "cosine", description="learning rate schedule after the warmup"
    )
    warmup: Annotated[float, SettingGroup.OPTIMIZATION] = Field(
        0.05, ge=0, lt=1, description="warmup ratio: the fraction of steps in which the learning rate rises"
    )
    weight_decay: Annotated[float, SettingGroup.OPTIMIZATION] = Field(
        0.0, ge=0, description="decoupled weight decay"
    )
    dropout: Annotated[float, SettingGroup.OPTIMIZATION, SettingRole.BACKBONE] = Field(
        0.0, ge=0, lt=1, description="dropout probability in every layer of the backbone"
    )
    grad_clip: Annotated[float, SettingGroup.OPTIMIZATION] = Field(
        5.0, ge=0, description="maximum gradient norm; 0 disables clipping"
    )
    reset_decoder: Annotated[bool, SettingGroup.MODEL, SettingRole.BACKBONE] = Field(
        default=False, description="initialize the decoder's blocks randomly"
    )
    add_characters: Annotated[
        str, SettingGroup.MODEL, SettingRole.BACKBONE, SettingRole.COMPARED_SEPARATELY
    ] = Field(
        "", description="characters to add to the tokenizer, besides those that the training text needs"
    )
    head_lr_factor: Annotated[float, SettingGroup.OPTIMIZATION, SettingRole.BACKBONE] = Field(
        10.0, gt=0, description="learning rate multiplier of linear heads (default: 10, or 1 with LoRA)"
    )
    standardize_targets: Annotated[bool, SettingGroup.MODEL, SettingRole.BACKBONE] = Field(
        default=True, description="train regression heads on z-scores"
    )
    select: Annotated[Literal["last", "best", "best-per-task"], SettingGroup.EVALUATION] = Field(
        "last", description="report the last checkpoint, the best one on dev, or each task's best one on dev"
    )
    early_stopping: Annotated[int | None, SettingGroup.EVALUATION] = Field(
        None,
        ge=1,
        description="stop after N dev evaluations without improvement; select then defaults to best",
    )
    eval_every: Annotated[int, SettingGroup.EVALUATION] = Field(
        500, ge=0, description="steps between dev evaluations; 0 disables them"
    )
    eval_untrained: Annotated[bool, SettingGroup.EVALUATION, SettingRole.MEASUREMENT] = Field(
        default=False, description="also evaluate the model before training, for comparison"
    )
    checkpoint_every: Annotated[int, SettingGroup.OUTPUT, SettingRole.EXECUTION] = Field(
        500, ge=0, description="steps between checkpoints; 0 disables them"
    )
    conflict_every: Annotated[int | None, SettingGroup.CONFLICT, SettingRole.MEASUREMENT] = Field(
        None,
        ge=0,
        description="steps between measurements; 0 disables them (default: a tenth of the training time)",
    )
    conflict_steps: Annotated[list[PositiveInt], SettingGroup.CONFLICT, SettingRole.MEASUREMENT] = Field(
        [], description="measure after these steps; conflict_every then defaults to 0"
    )
    balancer: Annotated[
        BalancerName, SettingGroup.MULTI_TASK, SettingRole.MULTI_TASK, SettingRole.THROUGHPUT
    ] = Field("sum", description="how the tasks' gradients of the shared parameters are combined")
    cagrad_c: Annotated[float, SettingGroup.MULTI_TASK, SettingRole.MULTI_TASK] = Field(
        0.5, ge=0, description="CAGrad's radius around the mean gradient, relative to its norm"
    )
    loss_weights: Annotated[TaskValues, SettingGroup.MULTI_TASK, SettingRole.MULTI_TASK] = Field(
        {}, description="TASK=WEIGHT pairs that override loss_weight of the task files"
    )
    shard: Annotated[bool, SettingGroup.HARDWARE, SettingRole.EXECUTION] = Field(
        default=False, description="shard parameters and optimizer state across the processes (FSDP2)"
    )
    activation_checkpointing: Annotated[bool, SettingGroup.HARDWARE, SettingRole.EXECUTION] = Field(
        default=False, description="save memory by recomputing each block in the backward pass"
    )
    trackers: Annotated[list[Literal["tensorboard", "wandb"]], SettingGroup.OUTPUT, SettingRole.EXECUTION] = (
        Field([], description="experiment trackers to log to")
    )

    @property
    def is_linear(self) -> bool:
        return super().is_linear and self.shared_depth == 1 and self.shared_module is None

    def compute_conflict_steps(self) -> frozenset[int]:
        """Return the steps after which conflict is measured. `conflict_every=None` contributes none."""
        steps = set(self.conflict_steps)
        if self.conflict_every:
            steps.update(range(self.conflict_every, self.steps + 1, self.conflict_every))
        return frozenset(steps)

    def find_conflict_steps_error(self) -> str | None:
        """Return an error message if `conflict_steps` has a step that the run never reaches."""
        last_step = max(self.conflict_steps, default=0)
        if last_step <= self.steps:
            return None
        return f"conflict_steps includes step {last_step:,}, but the run has steps={self.steps:,}. Lower it."

    def find_static_engine_limitation(self) -> str | None:
        if limitation := super().find_static_engine_limitation():
            return limitation
        if self.lora_rank:
            return "--lora-rank runs on transformers, which needs dynamic shapes"
        if self.shard:
            return "--shard reallocates the parameters in every step"
        if self.activation_checkpointing:
            return "--activation-checkpointing recomputes blocks in the backward pass"
        return None

    @model_validator(mode="after")
    def _validate_training(self) -> Self:
        # The step count of `epochs` is known only after the tasks are loaded, so `Trainer` checks it again.
        step_count = math.inf if self.epochs else self.steps
        if self.select != "last" and not 0 < self.eval_every < step_count:
            name = "early_stopping" if self.early_stopping else f"select {self.select}"
            raise ValueError(f"{name} needs dev scores to choose from. Set eval_every below steps.")
        if self.early_stopping and self.select == "last":
            raise ValueError(
                "early_stopping reports the best checkpoint, not the last one. Leave out select."
            )
        if not self.epochs and (message := self.find_conflict_steps_error()):
            raise ValueError(message)
        if self.find_non_default_fields("cagrad_c") and self.balancer != "cagrad":
            raise ValueError("cagrad_c has no effect on this balancer. Set balancer to cagrad.")
        return self

    @model_validator(mode="after")
    def _validate_numeric_network(self) -> Self:
        numeric_names = self.find_non_default_fields(*NumericSettings.model_fields)
        if numeric_names and self.family_spec.has_backbone:
            raise ValueError(f"{numeric_names[0]} belongs to the numeric family. Set family to numeric.")
        shape_names = self.find_non_default_fields("shared_depth", "shared_width")
        if shape_names and self.shared_module is not None:
            raise ValueError(f"shared_module already determines the shape. Leave out {shape_names[0]}.")
        return self
