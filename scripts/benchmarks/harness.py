"""What the CPU benchmarks have in common: their flags, interleaved timing, and the report."""

import argparse
import atexit
import json
import multiprocessing
import os
import resource
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from pydantic import BaseModel
from synthetic import SHAPES, write_model, write_tasks

from t2t_mtl.distributed.context import DistributedContext
from t2t_mtl.kernels.device import retain_heap_memory
from t2t_mtl.pretrained.library_logging import suppress_transformers_logging

PACKAGE_SIDE = "t2t-mtl"
RECORDED_VARIABLES = ("THP_MEM_ALLOC_ENABLE", "ONEDNN_MAX_CPU_ISA", "OMP_NUM_THREADS")
# The optimizer state exists from the second round.
MEMORY_ROUND_COUNT = 2

type RunRound = Callable[[int], Any]
"""Does one side's work for the round with this index, and returns its result."""
type BuildSide = Callable[[str, argparse.Namespace], RunRound]
"""Takes the name of a side."""
type Statistics = dict[str, float]


def build_parser(description: str | None, round_count: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--tasks", nargs="+", default=["glue"])
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument(
        "--random", choices=SHAPES, help="random weights and synthetic tasks instead of --model and --tasks"
    )
    parser.add_argument("--precision", default="auto", help="of t2t-mtl and the tuned peers")
    parser.add_argument(
        "--attention", nargs="+", default=["eager", "sdpa"], help="implementations that the tuned peer tries"
    )
    parser.add_argument("--warm-up", type=int, default=1, help="rounds that are not timed")
    parser.add_argument("--rounds", type=int, default=round_count, help="timed rounds")
    parser.add_argument(
        "--memory", action="store_true", help="also measure each side's peak memory, in a separate process"
    )
    parser.add_argument("--output", type=Path, help="JSON file to write the results to")
    return parser


def select_settings(arguments: argparse.Namespace, config_class: type[BaseModel]) -> dict[str, Any]:
    """Return the arguments that are fields of `config_class`."""
    settings = {name: value for name, value in vars(arguments).items() if name in config_class.model_fields}
    if arguments.random:
        settings |= _write_synthetic_inputs(arguments.random)
    return settings


@cache
def _write_synthetic_inputs(shape: str) -> dict[str, Any]:
    directory = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, directory)
    with suppress_transformers_logging():
        return {"model": write_model(directory / "model", shape), "tasks": write_tasks(directory)}


def compare_sides(
    side_names: list[str],
    build_side: BuildSide,
    summarize_results: Callable[[list[Any]], Statistics],
    arguments: argparse.Namespace,
) -> None:
    """Time and report the sides. `summarize_results` turns a side's results into proof of equal work."""
    side_statistics: dict[str, Statistics] = {name: {} for name in side_names}
    # First, because the peak memory of a child process starts from what its parent holds.
    if arguments.memory:
        for name in side_names:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                future = pool.submit(measure_peak_gigabytes, build_side, name, arguments)
                side_statistics[name]["peak_gigabytes"] = future.result()
    seconds, results = time_sides({name: build_side(name, arguments) for name in side_names}, arguments)
    for name in side_names:
        side_statistics[name] |= summarize_results(results[name])
    report_results(seconds, side_statistics, arguments)


@retain_heap_memory()
def measure_peak_gigabytes(build_side: BuildSide, side_name: str, arguments: argparse.Namespace) -> float:
    """Call in a new process, whose peak then belongs to this side alone."""
    run_round = build_side(side_name, arguments)
    for round_index in range(MEMORY_ROUND_COUNT):
        run_round(round_index)
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


@retain_heap_memory()  # As the package's commands do, and therefore for the peers too.
def time_sides(
    sides: dict[str, RunRound], arguments: argparse.Namespace
) -> tuple[dict[str, list[float]], dict[str, list[Any]]]:
    """Run each side once per round, in rotating order. Return the seconds and the results of each side.

    Warm-up rounds have results but no times.
    """
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    results: dict[str, list[Any]] = {name: [] for name in sides}
    side_names = list(sides)
    for round_index in range(arguments.warm_up + arguments.rounds):
        is_timed = round_index >= arguments.warm_up
        offset = round_index % len(side_names)
        for name in side_names[offset:] + side_names[:offset]:
            start_time = time.perf_counter()
            results[name].append(sides[name](round_index))
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            if is_timed:
                seconds[name].append(time.perf_counter() - start_time)
        if is_timed:
            descriptions = [f"{name} {side_seconds[-1]:.2f} s" for name, side_seconds in seconds.items()]
            print(f"round {round_index}: {', '.join(descriptions)}", flush=True)
    return seconds, results


def report_results(
    seconds: dict[str, list[float]], side_statistics: dict[str, Statistics], arguments: argparse.Namespace
) -> None:
    """Print each side's median time, its per-round ratios to t2t-mtl, and its entry of `side_statistics`."""
    side_records = {}
    for name, side_seconds in seconds.items():
        rounds = zip(side_seconds, seconds[PACKAGE_SIDE], strict=True)
        ratios = [round_seconds / package_seconds for round_seconds, package_seconds in rounds]
        summary = {
            "median_seconds": statistics.median(side_seconds),
            "ratio": statistics.median(ratios),
            "lowest_ratio": min(ratios),
            "highest_ratio": max(ratios),
            **side_statistics.get(name, {}),
        }
        print(f"{name:24}" + "  ".join(f"{key} {value:.4g}" for key, value in summary.items()))
        side_records[name] = {
            **{key: round(value, 4) for key, value in summary.items()},
            "seconds": [round(round_seconds, 3) for round_seconds in side_seconds],
        }
    if arguments.output:
        _write_record(side_records, arguments)


def _write_record(side_records: dict[str, Any], arguments: argparse.Namespace) -> None:
    context = DistributedContext(arguments.precision)
    settings = {name: value for name, value in vars(arguments).items() if not isinstance(value, Path)}
    record = {
        "settings": settings | {"precision": context.precision},
        "environment": {name: os.environ[name] for name in RECORDED_VARIABLES if name in os.environ},
        "hardware": context.describe_hardware(),
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "sides": side_records,
    }
    arguments.output.write_text(json.dumps(record, indent=1) + "\n")
