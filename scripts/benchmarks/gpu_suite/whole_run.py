"""Timing a whole run in a new process with empty caches: start-up, training, evaluation and saving."""

import csv
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from gpu_suite.jobs import ENGINES_BY_SIDE, Job, Record, SuiteOptions

CACHE_VARIABLES = ("T2T_MTL_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
DEFAULT_MICRO_BATCH_COUNT = 2
# Of the steps, for the mean of the last losses.
FINAL_STEP_FRACTION = 0.1
# `python -m MODULE ARGUMENT...`, which also writes the peak allocated bytes to the file `peak_bytes`.
RUN_MODULE = """
import pathlib, runpy, sys
del sys.argv[0]
try:
    runpy.run_module(sys.argv[0], run_name="__main__")
finally:
    import torch
    peak_bytes = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
    pathlib.Path("peak_bytes").write_text(str(peak_bytes))
"""


def select_peer_tuning(job: Job, records: Sequence[Record], options: SuiteOptions) -> tuple[Job, int | None]:
    """Return the attention and micro-batch count of the side's fastest step, if `records` has one."""
    if job.side in ENGINES_BY_SIDE:
        return job, None
    step_records = [
        record
        for record in records
        if record.error is None
        and record.job == replace(job, workload="step", attention=record.job.attention)
    ]
    if not step_records:
        return job, next(iter(options.micro_batch_counts), DEFAULT_MICRO_BATCH_COUNT)
    fastest = min(step_records, key=lambda record: record.seconds)
    return replace(job, attention=fastest.job.attention), fastest.variant


def time_whole_run(job: Job, micro_batch_count: int | None, options: SuiteOptions, deadline: float) -> Record:
    with TemporaryDirectory(dir=options.directory) as directory_name:
        directory = Path(directory_name)
        environment = os.environ | {name: str(directory / name.lower()) for name in CACHE_VARIABLES}
        command = [sys.executable, "-c", RUN_MODULE, *_build_arguments(job, micro_batch_count, options)]
        log_path = directory / "output.log"
        start_time = time.monotonic()
        try:
            # Into a file, because a pipe would stay open until Inductor's compilers have exited too.
            with log_path.open("w") as log_file:
                process = subprocess.run(
                    command,
                    cwd=directory,
                    env=environment,
                    stdout=log_file,
                    stderr=subprocess.STDOUT,
                    timeout=max(0, deadline - start_time),
                )
        except subprocess.TimeoutExpired:
            elapsed_seconds = time.monotonic() - start_time
            return Record(job, error=f"not finished within --timeout, after {elapsed_seconds:.0f} s")
        seconds = time.monotonic() - start_time
        if process.returncode:
            log_lines = log_path.read_text().splitlines() or [""]
            print(*log_lines[-30:], sep="\n", file=sys.stderr)
            return Record(job, error=f"exit code {process.returncode}: {log_lines[-1]}")
        return _read_run_record(job, directory, seconds, micro_batch_count)


def _build_arguments(job: Job, micro_batch_count: int | None, options: SuiteOptions) -> list[str]:
    arguments = [
        f"--model={options.get_model_directory(job)}",
        f"--steps={options.step_count}",
        f"--batch-size={options.batch_size}",
        f"--precision={options.precision}",
        "--log-dir=run",
        "--tasks",
        *options.list_task_paths(job),
    ]
    if job.side in ENGINES_BY_SIDE:
        # The peer's script has no dev evaluation, conflict measurement or checkpoint.
        disabled_features = ["--eval-every=0", "--conflict-every=0", "--checkpoint-every=0"]
        engine = f"--engine={ENGINES_BY_SIDE[job.side]}"
        return ["t2t_mtl", "train", *arguments, engine, "--eval-splits=test", *disabled_features]
    tuning = [
        f"--side={job.side}",
        f"--attention={job.attention}",
        f"--micro-batch-count={micro_batch_count}",
    ]
    return ["gpu_suite.peer_script", *arguments, *tuning]


def _read_run_record(job: Job, directory: Path, seconds: float, micro_batch_count: int | None) -> Record:
    run_directory = directory / "run"
    if job.side in ENGINES_BY_SIDE:
        engine = json.loads((run_directory / "evaluation.json").read_text())["engine"]
        if engine["name"] != ENGINES_BY_SIDE[job.side]:
            return Record(job, error=f"the {engine['name']} engine ran: {engine['fallback_reason']}")
    with (run_directory / "train_log.csv").open(newline="") as log_file:
        log_rows = list(csv.DictReader(log_file))
    losses = [float(row["loss"]) for row in log_rows]
    final_step_count = max(1, round(FINAL_STEP_FRACTION * len(losses)))
    return Record(
        job,
        seconds=seconds,
        variant=micro_batch_count,
        peak_gigabytes=int((directory / "peak_bytes").read_text()) / 1e9,
        proof={
            "steps": len(losses),
            "first_loss": losses[0],
            "last_loss": statistics.mean(losses[-final_step_count:]),
        },
        phase_seconds={"training": float(log_rows[-1]["seconds"])},
    )
