"""Start each run of a sweep when its dependencies are complete, and delete weights that none needs."""

import logging
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from t2t_mtl.atomic_write import remove_path
from t2t_mtl.errors import UserError
from t2t_mtl.progress import ProgressBar
from t2t_mtl.runs.directory import STEP_MODELS_DIRECTORY_NAME
from t2t_mtl.runs.study_record import StudyRecord, read_study_record, write_study_record
from t2t_mtl.runs.trial_checkpoint import get_trial_checkpoint_path
from t2t_mtl.studies.sweep.experiment import SweepRun
from t2t_mtl.studies.sweep.protocol import JobResponse
from t2t_mtl.studies.sweep.run_resolution import build_study_record, resolve_run
from t2t_mtl.studies.sweep.tuning import remove_rejected_checkpoints

logger = logging.getLogger(__name__)


def select_shard(sweep_runs: list[SweepRun], shard_number: int, shard_count: int) -> list[SweepRun]:
    """Return every `shard_count`-th set of runs that depend on each other, in the order of `sweep_runs`."""
    components = {sweep_run: [sweep_run] for sweep_run in sweep_runs}
    for sweep_run in sweep_runs:
        for dependency in sweep_run.dependencies:
            component = components[dependency]
            if (merged_component := components[sweep_run]) is not component:
                component.extend(merged_component)
                components.update(dict.fromkeys(merged_component, component))
    representatives = list(dict.fromkeys(component[0] for component in components.values()))
    selected = set(representatives[shard_number - 1 :: shard_count])
    return [sweep_run for sweep_run in sweep_runs if components[sweep_run][0] in selected]


def update_study_record(sweep_run: SweepRun) -> None:
    record = build_study_record(sweep_run)
    if record.model_dump() != read_study_record(sweep_run.run).model_dump():
        try:
            sweep_run.run.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot write in {sweep_run.run.path}: {error.strerror}.") from error
        write_study_record(sweep_run.run, record)


class Scheduler:
    def __init__(
        self, sweep_runs: list[SweepRun], directory: Path, progress_bar: ProgressBar, *, keep_models: bool
    ):
        self._waiting_runs = [sweep_run for sweep_run in sweep_runs if not sweep_run.is_complete]
        # The files cannot tell this: a worker writes a run's results before it reports them.
        self._unfinished_runs = set(self._waiting_runs)
        self._directory = directory
        self._progress_bar = progress_bar
        self._keep_models = keep_models
        self._descendants: dict[SweepRun, list[SweepRun]] = defaultdict(list)
        for sweep_run in sweep_runs:
            for ancestor in sweep_run.iterate_ancestors():
                self._descendants[ancestor].append(sweep_run)

    def take_ready_run(self) -> SweepRun | None:
        """Return the first run that can start, resolved, or None if none can until an active run ends."""
        for sweep_run in list(self._waiting_runs):
            if not self._unfinished_runs.isdisjoint(sweep_run.dependencies):
                continue
            self._waiting_runs.remove(sweep_run)
            try:
                self._prepare_run(sweep_run)
            except UserError as error:
                self.finish_run(sweep_run, JobResponse(error_message=str(error)))
                continue
            if not sweep_run.is_complete:
                return sweep_run
            self.finish_run(sweep_run, JobResponse())
        return None

    def finish_run(self, sweep_run: SweepRun, response: JobResponse) -> None:
        self._unfinished_runs.remove(sweep_run)
        relative_path = sweep_run.run.path.relative_to(self._directory)
        if response.has_diverged and sweep_run.role == "trial":
            write_study_record(sweep_run.run, StudyRecord(role="trial", has_diverged=True))
            remove_path(sweep_run.run.checkpoint_path)
            logger.info("%s: diverged, and is rejected.", relative_path)
        elif response.error_message:
            sweep_run.error = response.error_message
            logger.warning("%s: failed. %s", relative_path, response.error_message)
        else:
            logger.info("%s: done.", relative_path)
        self._remove_unused_weights(sweep_run)
        self._progress_bar.advance()

    def _prepare_run(self, sweep_run: SweepRun) -> None:
        for dependency in sweep_run.dependencies:
            if dependency.error:
                raise UserError(f"It needs {dependency.run.path.relative_to(self._directory)}, which failed.")
        if not sweep_run.is_resolved:
            resolve_run(sweep_run)
        update_study_record(sweep_run)

    def _remove_unused_weights(self, sweep_run: SweepRun) -> None:
        if sweep_run.error:
            return
        if sweep_run.role == "trial":
            assert sweep_run.experiment is not None
            _remove_models(sweep_run)
            # `resolve_run` reports why trials cannot be compared.
            with suppress(UserError):
                remove_rejected_checkpoints(sweep_run.experiment.trials)
        elif (trial := sweep_run.selected_trial) and trial.seed == sweep_run.seed:
            remove_path(get_trial_checkpoint_path(trial.run))
        if self._keep_models:
            return
        # An adapter is loaded together with the model of an earlier stage, so all descendants count.
        for owner in (sweep_run, *sweep_run.iterate_ancestors()):
            if all(self._is_complete(descendant) for descendant in self._descendants[owner]):
                _remove_models(owner)

    def _is_complete(self, sweep_run: SweepRun) -> bool:
        return sweep_run not in self._unfinished_runs and not sweep_run.error


def _remove_models(sweep_run: SweepRun) -> None:
    remove_path(sweep_run.run.model_directory)
    remove_path(sweep_run.run.path / STEP_MODELS_DIRECTORY_NAME)
