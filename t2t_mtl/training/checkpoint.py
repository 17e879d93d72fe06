"""All that a stopped run needs to resume, in one safetensors file.

The file holds full tensors, so it resumes on any device and engine, with any world size, sharded or not. Its
keys are `model/NAME`, `best/NAME`, `step-N/NAME` (a task's best), `optimizer/NAME/STATE` and `history`.
Frozen parameters are omitted, because building the model restores them. The metadata holds a checksum, except
in a file that a legacy run has not rewritten yet.

torch's state-dict API is imported on use, because that is slow and a short run never needs it.
"""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from t2t_mtl.atomic_write import open_atomic_path
from t2t_mtl.errors import DivergenceError, UserError
from t2t_mtl.metrics.task_scores import StoredScoreTable
from t2t_mtl.models.families.base import MultiTaskModel
from t2t_mtl.models.weights import to_stored_name
from t2t_mtl.runs.schema import JsonObject
from t2t_mtl.training.train_step import TrainStep

type Weights = dict[str, Tensor]

_CHECKSUM_KEY = "crc32"


class TrainState(BaseModel):
    """The progress of a run. Batches and dropout are functions of the step, so they need no state."""

    model_config = ConfigDict(validate_by_name=True)

    log_rows: list[JsonObject] = Field([], alias="log")
    is_measured: bool = Field(default=True, alias="measured")
    """The dev scores and conflict that are due after the last step are in the log."""
    conflict_records: list[JsonObject] = Field([], alias="conflict")
    conflict_seconds: float = 0.0
    untrained_scores: StoredScoreTable | None = None
    best_step: int | None = None
    best_score: float | None = None
    task_best_steps: dict[str, int] = {}
    task_best_scores: dict[str, float] = {}

    @property
    def step(self) -> int:
        return len(self.log_rows)

    @property
    def best_steps(self) -> set[int]:
        return {step for step in (self.best_step, *self.task_best_steps.values()) if step is not None}

    @property
    def training_seconds(self) -> float:
        return self.log_rows[-1]["seconds"] if self.log_rows else 0.0


class Checkpoint(NamedTuple):
    state: TrainState
    weights: Weights
    best_weights: dict[int, Weights]
    """By step, for `best_step` and each of `task_best_steps`."""
    optimizer_state: dict[str, Weights]


def _get_section_name(step: int, state: TrainState) -> str:
    return "best" if step == state.best_step else f"step-{step}"


def _list_weight_names(model: MultiTaskModel) -> list[str]:
    """List the trainable parameters and the buffers, which a user's module may change as it trains."""
    return [*_list_trainable_names(model), *(name for name, _ in model.named_buffers())]


def _list_trainable_names(model: MultiTaskModel) -> list[str]:
    """List each tied parameter once."""
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


def copy_weights(model: MultiTaskModel) -> Weights:
    """Return full copies of what training changes, on the main rank's host. All ranks must call this."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    # These options gather one tensor at a time, and give the other ranks an empty dictionary.
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=True)
    state = get_model_state_dict(model, options=options)
    return {name: state[name].clone() for name in _list_weight_names(model) if name in state}  # type: ignore[union-attr]


def restore_weights(model: MultiTaskModel, weights: Weights) -> None:
    """Copy the main rank's `weights` into `model`, in place. All ranks must call this together."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    is_distributed = torch.distributed.is_initialized()
    # Not strict, because a tied parameter is stored under one of its names.
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=is_distributed, strict=False)
    set_model_state_dict(model, dict(weights), options=options)


def save_checkpoint(
    path: Path, train_step: TrainStep, state: TrainState, best_weights: dict[int, Weights]
) -> None:
    """Gather the state on the main rank, which writes it. All ranks must call this together."""
    model = train_step.model
    weights = copy_weights(model)
    optimizer_state = _gather_optimizer_state(train_step)

    def write_file() -> None:
        if not all(weight.sum().isfinite() for weight in weights.values()):
            raise DivergenceError(
                f"The weights are not finite after step {state.step}. Train again with a lower --lr."
            )
        tensors = {}
        sections = {_get_section_name(step, state): section for step, section in best_weights.items()}
        for prefix, section in {"model": weights, **sections}.items():
            for name, weight in section.items():
                tensors[f"{prefix}/{to_stored_name(name, model.stored_names)}"] = weight.contiguous()
        for name, moments in optimizer_state.items():
            for key, moment in moments.items():
                tensors[f"optimizer/{to_stored_name(name, model.stored_names)}/{key}"] = moment.contiguous()
        # As a tensor of bytes, because a long log would not fit in the header.
        history = bytearray(json.dumps(state.model_dump(by_alias=True)).encode())
        tensors["history"] = torch.frombuffer(history, dtype=torch.uint8)
        with open_atomic_path(path) as temporary_path:
            save_file(tensors, temporary_path, metadata={_CHECKSUM_KEY: _compute_checksum(tensors)})

    train_step.engine.context.run_on_main_rank(write_file)


def load_checkpoint(path: Path, train_step: TrainStep) -> tuple[TrainState, dict[int, Weights]]:
    """Restore the model and the optimizer. Returns the run's progress, and its best weights if it has any."""
    checkpoint = read_checkpoint(path, train_step.model)
    if checkpoint.optimizer_state:
        _restore_optimizer(train_step, checkpoint.optimizer_state)
    restore_weights(train_step.model, checkpoint.weights)
    return checkpoint.state, checkpoint.best_weights


def read_checkpoint(path: Path, model: MultiTaskModel) -> Checkpoint:
    """Read and verify the checkpoint at `path`, and key its tensors by the parameter names of `model`."""
    state, tensors = _read_verified_file(path)
    names = {to_stored_name(name, model.stored_names): name for name in _list_weight_names(model)}
    sections: dict[str, Weights] = {"model": {}}
    optimizer_state: dict[str, Weights] = {}
    for key, tensor in tensors.items():
        prefix, stored_name, *state_key = key.split("/")
        if prefix == "optimizer":
            optimizer_state.setdefault(names[stored_name], {})[state_key[0]] = tensor.clone()
        elif stored_name in names:
            sections.setdefault(prefix, {})[names[stored_name]] = tensor
    for name in _list_trainable_names(model):
        if name not in sections["model"]:
            raise UserError(f"{path} lacks the weight {name}. Delete it to train from the start.")
    best_weights = {
        step: {name: weight.clone() for name, weight in sections[_get_section_name(step, state)].items()}
        for step in state.best_steps
    }
    return Checkpoint(state, sections["model"], best_weights, optimizer_state)


def _read_verified_file(path: Path) -> tuple[TrainState, Weights]:
    hint = "Restore it from a backup, or delete it to train from the start."
    try:
        with safe_open(path, framework="pt") as file:
            stored_checksum = (file.metadata() or {}).get(_CHECKSUM_KEY)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if stored_checksum not in (None, _compute_checksum(tensors)):
            raise UserError(f"{path} is damaged: its content does not match its checksum. {hint}")
        state = TrainState.model_validate(json.loads(tensors.pop("history").numpy().tobytes()))
    except (SafetensorError, KeyError, ValueError) as error:
        raise UserError(f"{path} is damaged. {hint}") from error
    return state, tensors


def _compute_checksum(tensors: Weights) -> str:
    """Return the CRC-32 of the keys, shapes and bytes of contiguous host `tensors`."""
    checksum = 0
    for key, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{key} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.detach().reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _gather_optimizer_state(train_step: TrainStep) -> dict[str, Weights]:
    """Return the state of each parameter name, on the host of the main rank."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

    if not train_step.optimizer.state:  # torch would create it with a step, which Adam would then count.
        return {}
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    state_dict: Any = get_optimizer_state_dict(train_step.model, train_step.optimizer, options=options)
    return state_dict.get("state", {})


def _restore_optimizer(train_step: TrainStep, optimizer_state: dict[str, Weights]) -> None:
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_optimizer_state_dict

    model = train_step.model
    optimizer = train_step.optimizer
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = [
        group | {"params": [names[parameter] for parameter in group["params"]]}
        for group in optimizer.param_groups
    ]
    optimizer.zero_grad()  # torch creates the state to load into only if no parameter has a gradient.
    options = StateDictOptions(full_state_dict=True, strict=False)
    state_dict: Any = {"state": optimizer_state, "param_groups": groups}
    set_optimizer_state_dict(model, optimizer, state_dict, options=options)
    # A head that has been idle so far has no state, and must not keep the step that torch just counted.
    for parameter, name in names.items():
        if name not in optimizer_state:
            optimizer.state.pop(parameter, None)
