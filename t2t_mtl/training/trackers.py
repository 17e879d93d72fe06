"""Forward the training log to TensorBoard and Weights & Biases, through Accelerate's trackers."""

import uuid
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Self

from t2t_mtl.atomic_write import write_text
from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.errors import UserError, get_first_line
from t2t_mtl.fingerprint import compute_sha256
from t2t_mtl.runs.directory import Run

if TYPE_CHECKING:
    from accelerate.tracking import GeneralTracker

_WANDB_PROJECT = "t2t-mtl"
_WANDB_ID_FILE = "wandb_id.txt"
_LEGACY_WANDB_ID_LENGTH = 16


def validate_trackers(config: TrainConfig) -> None:
    """Raise `UserError` if the package of one of `config.trackers` is not installed."""
    for name in config.trackers:
        if find_spec(name) is None:
            raise UserError(f"--trackers {name} needs that package. Run `pip install {name}`.")


class TrackerGroup:
    """The started trackers of one run. As a context manager, it finishes them on exit."""

    def __init__(self) -> None:
        self._trackers: list[GeneralTracker] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        for tracker in self._trackers:
            tracker.finish()

    def start_trackers(self, config: TrainConfig, run: Run, first_step: int) -> None:
        """Start each of `config.trackers`. A resumed run continues its curves from `first_step`."""
        for name in dict.fromkeys(config.trackers):
            tracker = _build_tracker(name, config, run, first_step)
            try:
                tracker.start()
            except Exception as error:  # Each tracker raises its own exception types.
                raise UserError(
                    f"Cannot start {name} ({get_first_line(error)}). Configure it, or omit --trackers."
                ) from error
            self._trackers.append(tracker)

    def log_values(self, values: Mapping[str, float | None], step: int) -> None:
        """Send a row of the training log, without its `step` column and its empty cells."""
        for tracker in self._trackers:
            scalars = {name: value for name, value in values.items() if value is not None and name != "step"}
            tracker.log(scalars, step)


def _build_tracker(name: str, config: TrainConfig, run: Run, first_step: int) -> "GeneralTracker":
    from accelerate import tracking

    if name == "tensorboard":
        return tracking.TensorBoardTracker(name, run.path, purge_step=first_step)
    return tracking.WandBTracker(
        _WANDB_PROJECT,
        name=_get_display_name(run),
        id=_get_or_create_wandb_id(config, run),
        resume="allow",
        dir=run.path,
        config=config.model_dump(mode="json"),
    )


def _get_display_name(run: Run) -> str:
    """Return the run's path, relative if possible. Its last component alone is `seed-N` in every sweep."""
    working_directory = Path.cwd()
    is_nested = working_directory in run.path.parents
    return (run.path.relative_to(working_directory) if is_nested else run.path).as_posix()


def _get_or_create_wandb_id(config: TrainConfig, run: Run) -> str:
    """Return a random id for a run that starts from step 0, and the same id when that run is resumed."""
    if config.is_legacy_run:
        return compute_sha256(f"{run.path} {run.provenance}", length=_LEGACY_WANDB_ID_LENGTH)
    id_path = run.path / _WANDB_ID_FILE
    if not (id_path.exists() and run.checkpoint_path.exists()):
        write_text(id_path, uuid.uuid4().hex)
    return id_path.read_text("utf-8")
