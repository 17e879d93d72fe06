"""The worker process. It reads requests from standard input, and trains one run for each."""

import gc
import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from queue import Queue

from filelock import FileLock

from t2t_mtl.config.settings import EvaluateConfig, TrainConfig
from t2t_mtl.errors import DivergenceError, UserError, get_first_line
from t2t_mtl.metrics.callables import restore_metric_functions
from t2t_mtl.runs.directory import Run
from t2t_mtl.studies.sweep.protocol import JobRequest, JobResponse


def _read_requests(request_queue: Queue[str]) -> None:
    for line in sys.stdin:
        request_queue.put(line)
    # End of file: the sweep has finished or was killed. On SIGTERM, an active run saves a checkpoint.
    os.kill(os.getpid(), signal.SIGTERM)


def _run_command(request: JobRequest) -> None:
    # These import torch, and the thread that reads the requests must already be running by then.
    from t2t_mtl.commands.evaluate import evaluate
    from t2t_mtl.commands.train import train_study_run

    restore_metric_functions(bytes.fromhex(request.metric_functions))
    if request.command == "evaluate":
        evaluate(EvaluateConfig.model_validate(request.settings))
        return
    train_study_run(
        TrainConfig.model_validate(request.settings),
        is_trial=request.command == "trial",
        selected_trial=Run(Path(request.trial_path)) if request.trial_path else None,
    )


def execute_request(request: JobRequest) -> JobResponse:
    try:
        _run_command(request)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return JobResponse(error_message=str(error), has_diverged=isinstance(error, DivergenceError))
    except Exception as error:
        traceback.print_exc()
        error_message = f"{type(error).__name__}: {get_first_line(error)}."
        return JobResponse(error_message=error_message, is_worker_reusable=False)
    return JobResponse()


def _run_job(request: JobRequest) -> JobResponse:
    """Execute `request`, with standard output and standard error appended to its log file."""
    log_path = Path(request.log_path)
    # Another sweep, or an orphaned worker of a killed sweep, may be training the same run.
    with FileLock(log_path.with_suffix(".lock")), log_path.open("ab") as log_file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log_file.fileno(), stream.fileno())
        return execute_request(request)


def _serve_requests() -> None:
    request_queue = Queue[str]()
    threading.Thread(target=_read_requests, args=[request_queue], daemon=True).start()
    # Responses use a duplicate of the descriptor, because each job redirects standard output.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as response_stream:
        while True:
            request = JobRequest.from_json(request_queue.get())
            response = _run_job(request)
            print(response.to_json(), file=response_stream, flush=True)
            # Reference cycles must not keep the finished run's device memory allocated during the next.
            gc.collect()


if __name__ == "__main__":
    try:
        _serve_requests()
    except (KeyboardInterrupt, BrokenPipeError):
        # Interpreter shutdown would block on the lock of standard input, which the reader thread holds.
        os._exit(1)
