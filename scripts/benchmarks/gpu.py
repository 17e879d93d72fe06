"""Time t2t-mtl against tuned transformers set-ups on a GPU, with random weights and synthetic tasks.

It runs from an uninstalled source tree, and downloads nothing. Without --workloads, --shapes and --lengths it
times a selection that leaves out the whole run.
"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from gpu_suite.jobs import ALL_SIDES, WORKLOAD_SIDES, Job, SuiteOptions, select_jobs
from gpu_suite.report import Report
from gpu_suite.scheduler import Scheduler
from gpu_suite.whole_run import select_peer_tuning, time_whole_run
from synthetic import SHAPES, TASK_LENGTHS

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
REPOSITORY_DIRECTORY = SCRIPT_DIRECTORY.parents[1]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOAD_SIDES)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--lengths", nargs="+", choices=TASK_LENGTHS)
    parser.add_argument("--sides", nargs="+", choices=ALL_SIDES)
    parser.add_argument(
        "--attention",
        nargs="+",
        choices=["sdpa", "eager"],
        default=["sdpa", "eager"],
        help="attention implementations that each peer tries",
    )
    parser.add_argument(
        "--micro-batch-counts",
        type=int,
        nargs="+",
        help="micro-batches per step that each peer tries (default: by side and lengths)",
    )
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--batch-size", type=int, default=16, help="examples per task and step")
    parser.add_argument("--eval-limit", type=int, default=512, help="rows per task; generation uses half")
    parser.add_argument("--new-tokens", type=int, default=64, help="tokens that generation decodes per row")
    parser.add_argument("--conflict-batches", type=int, default=16, help="small batches per task")
    parser.add_argument("--steps", type=int, default=1000, help="steps of the whole run")
    parser.add_argument("--profile", action="store_true", help="print torch.profiler's table of each job")
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count() or 1), help="worker processes")
    parser.add_argument(
        "--timeout", type=float, default=3600, help="seconds after which unfinished jobs count as failed"
    )
    parser.add_argument(
        "--output", type=Path, default=Path("gpu.json"), help="JSON file to which the records are appended"
    )
    return parser.parse_args()


def configure_child_processes() -> None:
    """Make this source tree importable, and keep the processes offline."""
    sys.path.insert(1, str(REPOSITORY_DIRECTORY))
    import_paths = [str(REPOSITORY_DIRECTORY), str(SCRIPT_DIRECTORY), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, import_paths))
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


def run_jobs(jobs: list[Job], options: SuiteOptions, report: Report, arguments: argparse.Namespace) -> None:
    deadline = time.monotonic() + arguments.timeout
    with Scheduler(options, report, min(arguments.workers, len(jobs)), deadline) as scheduler:
        scheduler.write_inputs(jobs)
        scheduler.run_jobs([job for job in jobs if job.workload != "run"])
    # A whole run includes its start-up, so nothing else may run beside it.
    for job in jobs:
        if job.workload == "run":
            tuned_job, micro_batch_count = select_peer_tuning(job, report.records, options)
            report.add_record(time_whole_run(tuned_job, micro_batch_count, options, deadline))


def main() -> int:
    arguments = parse_arguments()
    jobs = select_jobs(
        arguments.workloads, arguments.shapes, arguments.lengths, arguments.sides, arguments.attention
    )
    if not jobs:
        raise SystemExit("No job matches --workloads, --lengths and --sides.")
    configure_child_processes()
    # Unwind as for Ctrl-C, so that no suspended worker is left and the table is printed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with TemporaryDirectory() as directory:
        options = SuiteOptions(
            directory=Path(directory),
            precision=arguments.precision,
            batch_size=arguments.batch_size,
            eval_limit=arguments.eval_limit,
            new_token_count=arguments.new_tokens,
            conflict_batch_count=arguments.conflict_batches,
            step_count=arguments.steps,
            micro_batch_counts=tuple(arguments.micro_batch_counts or ()),
            profile=arguments.profile,
        )
        report = Report(arguments.output, options)
        try:
            run_jobs(jobs, options, report, arguments)
        finally:
            report.print_table()
    return 0 if report.is_successful else 1


if __name__ == "__main__":
    raise SystemExit(main())
