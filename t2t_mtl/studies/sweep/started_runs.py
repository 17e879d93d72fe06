"""The runs that a sweep directory already has, and how those of an earlier protocol affect its plan."""

import logging
from pathlib import Path

from t2t_mtl.config.protocol import CURRENT_PROTOCOL
from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.runs.baselines import BASELINE_NAME
from t2t_mtl.runs.directory import Run
from t2t_mtl.runs.discovery import find_runs
from t2t_mtl.studies.sweep.experiment import SweepRun

logger = logging.getLogger(__name__)


def find_started_runs(directory: Path) -> list[Run]:
    return [run for run in find_runs([directory]) if run.is_started] if directory.is_dir() else []


def _find_legacy_runs(directory: Path) -> list[Run]:
    return [
        run for run in find_started_runs(directory) if run.protocol != CURRENT_PROTOCOL and run.has_progress
    ]


def find_legacy_seeds(directory: Path) -> set[int]:
    return {getattr(run.config, "seed", 0) for run in _find_legacy_runs(directory)}


def avoid_legacy_directory(directory: Path, sweep_directory: Path) -> Path:
    if not _find_legacy_runs(sweep_directory / directory):
        return directory
    return Path(f"{directory}-protocol-{CURRENT_PROTOCOL}")


def list_legacy_baselines(sweep_directory: Path, seeds: list[int]) -> list[SweepRun]:
    """Return the baselines that an earlier protocol finished or left stopped, with their stored settings."""
    baselines = [
        SweepRun(
            config=config.model_copy(update={"log_dir": run.path}),
            run=run,
            seed=config.seed,
            is_resolved=True,
        )
        for run in _find_legacy_runs(sweep_directory / BASELINE_NAME)
        if isinstance(config := run.config, TrainConfig) and config.seed in seeds
    ]
    if baselines:
        logger.warning(
            "%s has runs of an earlier protocol, for which no further baselines can be trained. For a "
            "current comparison, pass a new --log-dir.",
            sweep_directory,
        )
    return baselines
