"""A worker process: it writes the inputs, and runs the phases of one job at a time."""

import gc
import logging
import math
import os
import statistics
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers
from synthetic import write_model, write_tasks

from gpu_suite.jobs import Job, Record, SuiteOptions
from gpu_suite.workloads import RunItem, Workload, build_workload
from t2t_mtl.errors import get_first_line

# The device is synchronized only before and after a block, which lasts at least this long.
MIN_BLOCK_SECONDS = 0.1
TIMING_SECONDS = 0.4
# Time is unimodal in the variants, so the search ends at one that is this much slower than the fastest.
SLOWER_VARIANT_FACTOR = 1.1
RUN_TRAIN_ROW_COUNT = 8192
# So that every label occurs in the training rows.
MIN_TRAIN_ROW_COUNT = 8
PROFILE_ROW_COUNT = 30


def serve_requests(connection: Connection, options: SuiteOptions) -> None:
    """Answer the scheduler's requests until it closes `connection` or kills this process."""
    logging.getLogger("t2t_mtl").setLevel(logging.WARNING)
    transformers.logging.set_verbosity_error()
    handlers: dict[str, Callable[[Any], object]] = {
        "describe": lambda _: describe_environment(),
        "write_model": lambda job: _write_job_model(job, options),
        "write_tasks": lambda job: _write_job_tasks(job, options),
        "run_job": lambda job: _run_job_or_report_error(job, options, connection),
    }
    while True:
        try:
            request_name, job = connection.recv()
        except EOFError:
            return
        connection.send(handlers[request_name](job))


def describe_environment() -> dict[str, object]:
    has_gpu = torch.cuda.is_available()
    return {
        "device": torch.cuda.get_device_name() if has_gpu else "cpu",
        "device_gigabytes": round(torch.cuda.get_device_properties(0).total_memory / 1e9) if has_gpu else 0,
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }


def _write_job_model(job: Job, options: SuiteOptions) -> None:
    write_model(options.get_model_directory(job), job.shape)


def _write_job_tasks(job: Job, options: SuiteOptions) -> None:
    train_row_count = 2 * options.batch_size * options.conflict_batch_count
    if job.workload == "run":
        train_row_count = min(RUN_TRAIN_ROW_COUNT, options.batch_size * options.step_count)
    write_tasks(
        options.get_task_directory(job),
        job.lengths,
        train_row_count=max(MIN_TRAIN_ROW_COUNT, train_row_count),
        test_row_count=options.eval_limit,
    )


def _run_job_or_report_error(job: Job, options: SuiteOptions, connection: Connection) -> Record:
    def wait_for_next_phase() -> None:
        connection.send(None)
        connection.recv()

    try:
        record = run_job(job, options, wait_for_next_phase)
        # The scheduler counts this job's memory as free once it has the record.
        gc.collect()
        torch.cuda.empty_cache()
    except (EOFError, BrokenPipeError):  # The scheduler was killed.
        os._exit(1)
    except Exception as error:
        traceback.print_exc()
        # A failure during a capture is followed by a less informative one at the end of that capture.
        errors = [error] if error.__context__ is None else [error.__context__, error]
        descriptions = [f"{type(cause).__name__}: {get_first_line(cause)}" for cause in errors]
        return Record(job, error=", then ".join(descriptions))
    return record


def run_job(job: Job, options: SuiteOptions, wait_for_next_phase: Callable[[], None]) -> Record:
    record = Record(job)
    _restore_cuda_defaults()
    # Such as the cuBLAS workspaces of this process's earlier jobs.
    initial_bytes = torch.cuda.memory_allocated() if torch.cuda.is_available() else 0

    start_time = time.perf_counter()
    workload = build_workload(job, options)
    _synchronize_device()
    gc.collect()
    torch.cuda.empty_cache()
    record.phase_seconds["set_up"] = time.perf_counter() - start_time
    wait_for_next_phase()

    start_time = time.perf_counter()
    peak_bytes = {variant: _warm_up(workload, run_item) for variant, run_item in workload.variants.items()}
    # Otherwise a full collection, over all that torch and transformers import, may fall into a timed block.
    gc.collect()
    record.phase_seconds["warm_up"] = time.perf_counter() - start_time
    wait_for_next_phase()

    start_time = time.perf_counter()
    record.variant_seconds = _time_variants(workload)
    record.variant = min(workload.variants, key=lambda variant: record.variant_seconds.get(variant, math.inf))
    run_item = workload.variants[record.variant]
    workload.reset_state()
    _reset_peak_memory()
    record.block_seconds, outputs = _time_blocks(workload, run_item)
    record.seconds = statistics.median(record.block_seconds)
    # A replay allocates nothing, so the memory of a graph shows only in the warm-up, which captures it.
    record.peak_gigabytes = (max(peak_bytes[record.variant], _get_peak_memory()) - initial_bytes) / 1e9
    record.proof, record.texts = workload.summarize_outputs(outputs)
    if options.profile:
        record.profile_table = _profile_items(workload, run_item)
    record.phase_seconds["timing"] = time.perf_counter() - start_time
    return record


def _restore_cuda_defaults() -> None:
    """Undo the global settings of a peer that ran earlier in this process."""
    torch.backends.cuda.enable_cudnn_sdp(enabled=True)
    if torch.cuda.is_available():
        torch.cuda.set_stream(torch.cuda.default_stream())


def _synchronize_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _reset_peak_memory() -> None:
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()


def _get_peak_memory() -> int:
    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0


def _warm_up(workload: Workload, run_item: RunItem) -> int:
    """Run every item until its shapes are compiled and captured. Return the peak allocated bytes."""
    _reset_peak_memory()
    for item_index in list(range(workload.item_count)) * workload.warm_up_round_count:
        run_item(item_index)
        _synchronize_device()
    return _get_peak_memory()


def _time_block(workload: Workload, run_item: RunItem, round_count: int) -> tuple[float, list[Any]]:
    """Run all items `round_count` times. Return the seconds per item, and the outputs."""
    item_indices = list(range(workload.item_count)) * round_count
    _synchronize_device()
    start_time = time.perf_counter()
    outputs = [run_item(item_index) for item_index in item_indices]
    _synchronize_device()
    return (time.perf_counter() - start_time) / len(item_indices), outputs


def _time_variants(workload: Workload) -> dict[int | None, float]:
    variant_seconds: dict[int | None, float] = {}
    if len(workload.variants) > 1:
        for variant, run_item in workload.variants.items():
            variant_seconds[variant], _ = _time_block(workload, run_item, round_count=1)
            if variant_seconds[variant] > SLOWER_VARIANT_FACTOR * min(variant_seconds.values()):
                break
    return variant_seconds


def _time_blocks(workload: Workload, run_item: RunItem) -> tuple[list[float], list[Any]]:
    """Return the seconds per item of each block, and the outputs of the rounds that the proof needs."""
    proof_output_count = workload.item_count * workload.proof_round_count
    block_seconds = []
    outputs = []
    round_count = 1
    end_time = time.perf_counter() + TIMING_SECONDS
    while len(outputs) < proof_output_count or time.perf_counter() < end_time:
        item_seconds, block_outputs = _time_block(workload, run_item, round_count)
        outputs += block_outputs[: proof_output_count - len(outputs)]
        block_seconds.append(item_seconds)
        round_count = math.ceil(MIN_BLOCK_SECONDS / (item_seconds * workload.item_count))
    return block_seconds, outputs


def _profile_items(workload: Workload, run_item: RunItem) -> str:
    """Return the kernels with the most device time per item. Without a GPU, return the operators."""
    with torch.profiler.profile() as profiler:
        _time_block(workload, run_item, round_count=1)
    events = profiler.key_averages()
    rows = [
        (event.self_device_time_total, event.count, event.key)
        for event in events
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    rows = rows or [(event.self_cpu_time_total, event.count, event.key) for event in events]
    total_row = (sum(row[0] for row in rows), sum(row[1] for row in rows), "total")
    lines = [f"{'ms':>9}{'calls':>7}  kernel"]
    for microseconds, call_count, name in [total_row, *sorted(rows, reverse=True)[:PROFILE_ROW_COUNT]]:
        milliseconds = microseconds / 1000 / workload.item_count
        lines.append(f"{milliseconds:9.3f}{call_count / workload.item_count:7.0f}  {name[:100]}")
    return "\n".join(lines)
