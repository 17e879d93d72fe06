"""Running jobs in worker processes: set-up and warm-up in parallel, and timing exclusively.

A job has three phases, and its worker waits for the scheduler before each:

1. Set-up loads the data and the model, and compiles. It needs little GPU memory.
2. Warm-up starts when the job's estimated memory is available.
3. Timing runs while all other workers are suspended. A lock on the GPU would not suffice, because a
   compiler on another core slows down a side that is bound by the host.
"""

import multiprocessing
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from multiprocessing.connection import Connection, wait
from typing import Any, Self

import psutil

from gpu_suite.jobs import Job, Record, SuiteOptions
from gpu_suite.report import Report

# A CUDA context, and a model that waits for its warm-up.
WORKER_GIGABYTES = 1.5
# For the kernels that a suspended worker has already queued.
QUEUE_DRAIN_SECONDS = 0.1
TIMING_TIMEOUT_SECONDS = 120
COMPILE_THREAD_COUNT = 4


class Phase(Enum):
    IDLE = auto()
    SETTING_UP = auto()
    AWAITING_MEMORY = auto()
    WARMING_UP = auto()
    AWAITING_TIMING = auto()


def _start_worker(connection: Connection, options: SuiteOptions) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    os.environ["T2T_MTL_CACHE"] = str(options.directory / f"cache-{os.getpid()}")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(COMPILE_THREAD_COUNT))
    from gpu_suite.worker import serve_requests  # Imports torch, which reads the variables above.

    serve_requests(connection, options)


class WorkerProcess:
    def __init__(self, options: SuiteOptions):
        context = multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=_start_worker, args=(child_connection, options))
        self.process.start()
        child_connection.close()
        self.phase = Phase.IDLE
        self.jobs: deque[Job] = deque()
        """The current job, followed by those with its compilation key."""

    def send_message(self, message: object) -> None:
        # If the process has exited, the next `recv` reports that.
        with suppress(OSError):
            self.connection.send(message)

    def list_processes(self) -> list[psutil.Process]:
        """Return the worker and its descendants, such as Inductor's compilers."""
        if not self.process.is_alive():
            return []
        try:
            process = psutil.Process(self.process.pid)
            return [process, *process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def kill_processes(self) -> None:
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()


class Scheduler:
    def __init__(self, options: SuiteOptions, report: Report, worker_count: int, deadline: float):
        """Start the workers. `deadline` is a value of `time.monotonic`."""
        self._options = options
        self._report = report
        self._deadline = deadline
        self._workers = [WorkerProcess(options) for _ in range(worker_count)]
        self._pending_groups: deque[deque[Job]] = deque()
        self._job_order: list[Job] = []
        self._retried_jobs: set[Job] = set()
        self._available_gigabytes = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        for worker in self._workers:
            worker.kill_processes()
        for worker in self._workers:
            worker.process.join()

    def write_inputs(self, jobs: list[Job]) -> None:
        """Write the models and tasks of `jobs` in parallel, and read the properties of the device."""
        options = self._options
        jobs_by_model = {options.get_model_directory(job): job for job in jobs}
        jobs_by_tasks = {options.get_task_directory(job): job for job in jobs}
        requests = [("describe", None)]
        requests += [("write_model", job) for job in jobs_by_model.values()]
        requests += [("write_tasks", job) for job in jobs_by_tasks.values()]
        workers = [self._workers[index % len(self._workers)] for index in range(len(requests))]
        for worker, request in zip(workers, requests, strict=True):
            worker.send_message(request)
        self._report.environment, *_ = [worker.connection.recv() for worker in workers]
        device_gigabytes = self._report.environment["device_gigabytes"]
        self._available_gigabytes = device_gigabytes - WORKER_GIGABYTES * len(self._workers)

    def run_jobs(self, jobs: list[Job]) -> None:
        """Add one record for each of `jobs` to the report."""
        self._job_order = jobs
        groups: dict[object, deque[Job]] = {}
        # Compilation takes longest, so it starts first.
        for job in sorted(jobs, key=lambda job: not job.is_compiled):
            groups.setdefault(job.compilation_key, deque()).append(job)
        self._pending_groups.extend(groups.values())
        while self._list_unfinished_jobs() and self._remaining_seconds:
            self._start_set_ups()
            self._start_warm_ups()
            self._receive_messages()
            self._time_ready_jobs()
        for job in self._list_unfinished_jobs():
            self._report.add_record(Record(job, error="not finished within --timeout"))

    @property
    def _remaining_seconds(self) -> float:
        return max(0, self._deadline - time.monotonic())

    def _list_unfinished_jobs(self) -> list[Job]:
        groups = [*(worker.jobs for worker in self._workers), *self._pending_groups]
        return [job for group in groups for job in group]

    def _select_workers(self, *phases: Phase) -> list[WorkerProcess]:
        return [worker for worker in self._workers if worker.phase in phases]

    def _start_set_ups(self) -> None:
        for worker in self._select_workers(Phase.IDLE):
            if not worker.jobs and self._pending_groups:
                worker.jobs = self._pending_groups.popleft()
            if worker.jobs:
                worker.send_message(("run_job", worker.jobs[0]))
                worker.phase = Phase.SETTING_UP

    def _get_reserved_gigabytes(self, worker: WorkerProcess) -> float:
        job = worker.jobs[0]
        return float("inf") if job in self._retried_jobs else job.estimated_gigabytes

    def _start_warm_ups(self) -> None:
        waiting_workers = self._select_workers(Phase.AWAITING_MEMORY)
        # A worker with further jobs is on the critical path.
        waiting_workers.sort(key=lambda worker: (-len(worker.jobs), self._job_order.index(worker.jobs[0])))
        for worker in waiting_workers:
            active_workers = self._select_workers(Phase.WARMING_UP, Phase.AWAITING_TIMING)
            gigabytes = sum(map(self._get_reserved_gigabytes, [worker, *active_workers]))
            if not active_workers or gigabytes <= self._available_gigabytes:
                worker.send_message("warm_up")
                worker.phase = Phase.WARMING_UP

    def _receive_messages(self) -> None:
        busy_workers = self._select_workers(Phase.SETTING_UP, Phase.WARMING_UP)
        ready_connections = wait([worker.connection for worker in busy_workers], self._remaining_seconds)
        for worker in busy_workers:
            if worker.connection in ready_connections:
                self._receive_message(worker)

    def _receive_message(self, worker: WorkerProcess) -> None:
        """Advance `worker` to its next phase. It sends None after a phase, and a record after the job."""
        try:
            record = worker.connection.recv()
        except (EOFError, OSError):
            worker.process.join(timeout=1)
            record = Record(worker.jobs[0], error=f"the worker exited with code {worker.process.exitcode}")
        if record is not None:
            self._finish_job(worker, record)
        elif worker.phase == Phase.SETTING_UP:
            worker.phase = Phase.AWAITING_MEMORY
        else:
            worker.phase = Phase.AWAITING_TIMING

    def _finish_job(self, worker: WorkerProcess, record: Record) -> None:
        job = worker.jobs.popleft()
        worker.phase = Phase.IDLE
        # A failed capture or kernel can leave the CUDA context unusable, and Inductor's graphs keep memory.
        if record.error or job.side == "static-cache-compiled":
            worker.kill_processes()
            replacement = WorkerProcess(self._options)
            replacement.jobs = worker.jobs
            self._workers[self._workers.index(worker)] = replacement
        if _is_out_of_memory(record) and job not in self._retried_jobs:
            print(f"{job} ran out of memory, and will warm up alone.", flush=True)
            self._retried_jobs.add(job)
            self._pending_groups.append(deque([job]))
        else:
            self._report.add_record(record)

    def _time_ready_jobs(self) -> None:
        for worker in self._select_workers(Phase.AWAITING_TIMING):
            if not self._remaining_seconds:
                return
            with self._suspend_other_workers(worker):
                worker.send_message("time")
                has_result = worker.connection.poll(min(TIMING_TIMEOUT_SECONDS, self._remaining_seconds))
            if has_result:
                self._receive_message(worker)
            else:
                self._finish_job(worker, Record(worker.jobs[0], error="the timing phase timed out"))

    @contextmanager
    def _suspend_other_workers(self, timed_worker: WorkerProcess) -> Iterator[None]:
        other_workers = [worker for worker in self._workers if worker is not timed_worker]
        # An idle worker may still be importing. One that awaits the scheduler is blocked already.
        running_phases = (Phase.IDLE, Phase.SETTING_UP, Phase.WARMING_UP)
        processes: list[Any] = []
        try:
            for worker in other_workers:
                if worker.phase in running_phases:
                    processes += worker.list_processes()
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            if self._select_workers(Phase.WARMING_UP):
                time.sleep(QUEUE_DRAIN_SECONDS)
            yield
        finally:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.resume()


def _is_out_of_memory(record: Record) -> bool:
    return any(text in (record.error or "") for text in ("out of memory", "ALLOC_FAILED"))
