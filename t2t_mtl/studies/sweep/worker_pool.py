"""A pool of worker processes, so that a crash of one run cannot terminate the sweep.

A worker serves one run after another, which saves the imports and the kernel compilation of later runs.
"""

import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from t2t_mtl.errors import SignalInterrupt
from t2t_mtl.metrics.callables import serialize_metric_functions
from t2t_mtl.progress import ProgressBar
from t2t_mtl.runs.identity import get_command
from t2t_mtl.signals import install_signal_handlers, list_stop_signals
from t2t_mtl.studies.sweep.experiment import SweepRun
from t2t_mtl.studies.sweep.protocol import JobRequest, JobResponse

_POLL_INTERVAL_SECONDS = 2
_LOG_TAIL_BYTES = 400
_MAX_NOTE_LENGTH = 60
# The return code of a process that received SIGKILL, which the out-of-memory killer sends.
_SIGKILL_RETURN_CODE = -9


@dataclass(frozen=True)
class Job:
    sweep_run: SweepRun
    log_path: Path

    def build_request(self) -> JobRequest:
        sweep_run = self.sweep_run
        trial = sweep_run.selected_trial
        return JobRequest(
            # A setting that is not set gets the default of the run's backbone.
            settings=sweep_run.config.model_dump(mode="json", exclude_unset=True),
            log_path=str(self.log_path),
            command="trial" if sweep_run.role == "trial" else get_command(sweep_run.config),
            trial_path=str(trial.run.path) if trial and trial.seed == sweep_run.seed else None,
            metric_functions=serialize_metric_functions().hex(),
        )


class _Worker:
    """The parent's handle of a worker. `submit_job` starts the process if it is not running."""

    def __init__(self, environment: dict[str, str]):
        self._environment = environment
        self._process: subprocess.Popen[str] | None = None

    def submit_job(self, job: Job) -> None:
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | self._environment,
            )
        with suppress(BrokenPipeError):  # If the process has exited, `read_response` reports it.
            print(job.build_request().to_json(), file=self._process.stdin, flush=True)

    def read_response(self) -> JobResponse:
        """Block until the submitted job ends or the process exits."""
        assert self._process is not None
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return JobResponse.from_json(line)
        return_code = self._process.wait()
        error_message = f"The worker process exited with status {return_code}."
        if return_code == _SIGKILL_RETURN_CODE:
            error_message += " The system may have run out of memory."
        return JobResponse(error_message=error_message, is_worker_reusable=False)

    def request_stop(self) -> None:
        """Close the worker's standard input, upon which it saves a checkpoint of its run and exits."""
        if self._process is not None and self._process.stdin is not None:
            with suppress(BrokenPipeError):
                self._process.stdin.close()

    def stop_process(self) -> None:
        self.request_stop()
        if self._process is not None:
            self._process.wait()
        self._process = None


def run_jobs(
    take_ready_job: Callable[[], Job | None], environments: list[dict[str, str]], progress_bar: ProgressBar
) -> Iterator[tuple[Job, JobResponse]]:
    """Run jobs on one worker for each of `environments`, until none is ready and none is active.

    Yield each job when it ends. The note of `progress_bar` displays the last log line of the oldest active
    job.
    """
    workers = [_Worker(environment) for environment in environments]
    idle_workers = deque(workers)
    active_jobs: dict[Future[JobResponse], tuple[_Worker, Job]] = {}
    stop_signals = [number for number in list_stop_signals() if number != signal.SIGINT]
    with (
        install_signal_handlers(stop_signals, _raise_signal_interrupt),
        ThreadPoolExecutor(len(workers)) as executor,
    ):
        try:
            while True:
                while idle_workers and (job := take_ready_job()):
                    worker = idle_workers.popleft()
                    worker.submit_job(job)
                    active_jobs[executor.submit(worker.read_response)] = (worker, job)
                if not active_jobs:
                    return
                futures = wait(active_jobs, timeout=_POLL_INTERVAL_SECONDS, return_when=FIRST_COMPLETED)
                for future in futures.done:
                    worker, job = active_jobs.pop(future)
                    response = future.result()
                    if not response.is_worker_reusable:
                        worker.stop_process()
                    idle_workers.append(worker)
                    yield job, response
                if active_jobs:
                    _, oldest_job = next(iter(active_jobs.values()))
                    progress_bar.advance(0, note=_describe_progress(oldest_job))
        finally:
            _stop_workers(workers)


def _stop_workers(workers: list[_Worker]) -> None:
    """Notify all workers before waiting for any, so that they save their checkpoints concurrently."""
    for worker in workers:
        worker.request_stop()
    for worker in workers:
        worker.stop_process()


def _raise_signal_interrupt(signal_number: int, _frame: object) -> None:
    """Unwind the stack, so that the sweep waits for the workers' checkpoints.

    A scheduler kills all processes of a job as soon as the first process exits.
    """
    raise SignalInterrupt(signal_number)


def _describe_progress(job: Job) -> str:
    last_line = _read_last_line(job.log_path) or "starting"
    return f"{job.sweep_run.config.name}, seed {job.sweep_run.seed}: {last_line[:_MAX_NOTE_LENGTH]}"


def _read_last_line(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _LOG_TAIL_BYTES))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        return None
    return lines[-1] if lines else None
