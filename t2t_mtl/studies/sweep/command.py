"""The `sweep` command."""

import logging
from dataclasses import dataclass
from pathlib import Path

from t2t_mtl.config.studies import SweepConfig
from t2t_mtl.data.load_cache import cache_loaded_tasks
from t2t_mtl.environment import require_single_process
from t2t_mtl.errors import UserError
from t2t_mtl.progress import track_progress
from t2t_mtl.runs.directory import Run
from t2t_mtl.studies.sweep.directory_names import LOG_DIRECTORY_NAME
from t2t_mtl.studies.sweep.experiment import SweepRun
from t2t_mtl.studies.sweep.planner import plan_runs
from t2t_mtl.studies.sweep.scheduler import Scheduler, select_shard, update_study_record
from t2t_mtl.studies.sweep.variants import get_study_name
from t2t_mtl.studies.sweep.worker_pool import Job, run_jobs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepResult:
    directory: Path
    runs: list[SweepRun]

    @property
    def failed(self) -> list[SweepRun]:
        return [sweep_run for sweep_run in self.runs if sweep_run.error]

    def get_log_path(self, run: Run) -> Path:
        """Return the file that receives the standard output and standard error of `run`."""
        file_stem = "--".join(run.path.relative_to(self.directory).parts)
        return self.directory / LOG_DIRECTORY_NAME / f"{file_stem}.log"


def sweep(config: SweepConfig) -> SweepResult:
    """Train the unfinished runs of `config.study`.

    A failed run does not stop the others, and is listed in the result's `failed`. If `config.dry_run` is set,
    nothing is trained, and each unfinished run gets an `estimated_seconds`.
    """
    require_single_process("sweep")
    sweep_directory = config.log_dir or Path("runs", get_study_name(config)).resolve()
    if sweep_directory.is_file() or Run(sweep_directory).is_started:
        raise UserError(
            f"{sweep_directory} is a file or a run directory, so it cannot contain the runs of a sweep. "
            "Pass a different --log-dir."
        )
    shard_number, shard_count = map(int, config.part.split("/"))
    with cache_loaded_tasks():
        sweep_runs = select_shard(plan_runs(config, sweep_directory), shard_number, shard_count)
        result = SweepResult(sweep_directory, sweep_runs)
        pending_runs = [sweep_run for sweep_run in sweep_runs if not sweep_run.is_complete]
        if config.dry_run:
            from t2t_mtl.studies.sweep.dry_run import estimate_runs  # Imports torch.

            estimate_runs([sweep_run for sweep_run in pending_runs if not sweep_run.run.is_finished])
            return result
    for sweep_run in sweep_runs:
        if sweep_run.is_complete:
            update_study_record(sweep_run)
    finished_count = len(sweep_runs) - len(pending_runs)
    logger.info("%d of %d runs in %s are already done.", finished_count, len(sweep_runs), sweep_directory)
    if pending_runs:
        _train_runs(result, pending_runs, config)
    return result


def _train_runs(result: SweepResult, pending_runs: list[SweepRun], config: SweepConfig) -> None:
    from t2t_mtl.studies.sweep.allocation import build_worker_environments  # Imports torch.

    try:
        (result.directory / LOG_DIRECTORY_NAME).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot write to {result.directory}: {error.strerror}. Pass a different --log-dir."
        ) from error
    initial_configs = [sweep_run.candidate_configs[0] for sweep_run in pending_runs]
    environments = build_worker_environments(initial_configs, config.jobs)
    finished_count = len(result.runs) - len(pending_runs)
    with track_progress("Runs", len(result.runs), finished_count) as progress_bar:
        scheduler = Scheduler(result.runs, result.directory, progress_bar, keep_models=config.keep_models)

        def take_ready_job() -> Job | None:
            sweep_run = scheduler.take_ready_run()
            return Job(sweep_run, result.get_log_path(sweep_run.run)) if sweep_run else None

        for job, response in run_jobs(take_ready_job, environments, progress_bar):
            scheduler.finish_run(job.sweep_run, response)
