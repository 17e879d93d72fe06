"""Preparing a `train` or `evaluate` command so that it continues its stored run, if there is one."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from t2t_mtl.commands.parent_run import load_started_tasks
from t2t_mtl.commands.runtime import PreparedTasks, prepare_tasks, resolve_names
from t2t_mtl.config.protocol import LEGACY_PROTOCOL
from t2t_mtl.config.settings import RunSettings, Split
from t2t_mtl.data.task import Task
from t2t_mtl.errors import UserError
from t2t_mtl.runs.directory import Run
from t2t_mtl.runs.identity import compute_default_directory
from t2t_mtl.runs.provenance import compute_provenance
from t2t_mtl.runs.resumption import find_candidate_runs, restore_recorded_settings


def prepare_run[ConfigT: RunSettings](config: ConfigT, splits: Sequence[Split]) -> PreparedTasks[ConfigT]:
    """Like `prepare_tasks`, but with what the stored run of this command recorded.

    The name of a default directory hashes the precision, the model revision and the protocol, so the stored
    run is searched for instead. A finished legacy run is never selected: the command starts a new one.
    """
    config = resolve_names(config)
    if config.log_dir is not None:
        run = Run(config.log_dir)
        return _prepare_started_run(config, splits, run) if run.is_started else prepare_tasks(config, splits)
    candidates = find_candidate_runs(config)
    stopped_legacy_runs = [
        run for run in candidates if run.protocol == LEGACY_PROTOCOL and not run.is_finished
    ]
    if prepared := _find_own_run(config, splits, stopped_legacy_runs):
        return prepared
    prepared = prepare_tasks(config, splits)
    current_runs = [run for run in candidates if run.protocol != LEGACY_PROTOCOL]
    if current_runs and Run(_compute_directory(prepared)) not in current_runs:
        return _find_own_run(config, splits, current_runs, prepared.tasks) or prepared
    return prepared


def _find_own_run[ConfigT: RunSettings](
    config: ConfigT, splits: Sequence[Split], candidates: list[Run], tasks: list[Task] | None = None
) -> PreparedTasks[ConfigT] | None:
    """Prepare `config` for the first of `candidates` whose recorded choices map it to that directory."""
    for run in candidates:
        # The data or the recorded revision of an unrelated run may no longer load.
        with suppress(UserError):
            prepared = _prepare_started_run(config, splits, run, tasks)
            if _compute_directory(prepared) == run.path:
                return prepared
    return None


def _prepare_started_run[ConfigT: RunSettings](
    config: ConfigT, splits: Sequence[Split], run: Run, tasks: list[Task] | None = None
) -> PreparedTasks[ConfigT]:
    restored_config = restore_recorded_settings(config, run)
    if restored_config.is_legacy_run:
        tasks = load_started_tasks(run, restored_config, splits)
    # config.yaml keeps the requested revision, with which the next repetition is compared.
    return prepare_tasks(restored_config, splits, tasks).update_config(model_revision=config.model_revision)


def _compute_directory[ConfigT: RunSettings](prepared: PreparedTasks[ConfigT]) -> Path:
    provenance = compute_provenance(prepared.tasks, prepared.source, prepared.config)
    return compute_default_directory(prepared.config, provenance)
