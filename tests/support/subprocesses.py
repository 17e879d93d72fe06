"""Run commands in subprocesses, and locate external programs.

The subprocesses are forked from a server process that has already done the slow imports.
"""

import multiprocessing
import os
import resource
import shutil
import socket
import time
from pathlib import Path

import pytest

STDERR_DESCRIPTOR = 2
POLL_INTERVAL_SECONDS = 0.0002
PRELOADED_MODULES = [
    "t2t_mtl.cli.main",
    "t2t_mtl.commands.train",
    "t2t_mtl.commands.evaluate",
    "t2t_mtl.engines.eager",
    "t2t_mtl.models.backbones.t5.backbone",
    "t2t_mtl.models.families.text_to_text",
    "t2t_mtl.models.families.task_heads",
    "torch._dynamo",
    "transformers.models.t5.modeling_t5",
    "pandas",
]

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(PRELOADED_MODULES)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _, port = probe.getsockname()
        return port


def format_flags(**settings):
    """Convert `settings` to command-line arguments. A value of True gives a flag without a value."""
    arguments = []
    for name, value in settings.items():
        arguments.append(f"--{name}")
        if isinstance(value, list):
            arguments.extend(str(element) for element in value)
        elif value is not True:
            arguments.append(str(value))
    return arguments


def _run_command(arguments, working_directory, environment, stderr_path, file_size_limit):
    from t2t_mtl.cli.main import main

    os.chdir(working_directory)
    os.environ.update(environment)
    os.dup2(os.open(stderr_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), STDERR_DESCRIPTOR)
    if file_size_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))
    raise SystemExit(main(arguments))


def start_processes(arguments, process_count=1, file_size_limit=None, **environment):
    """Start the command `arguments` in `process_count` processes that form one process group.

    `file_size_limit` is in bytes, and `environment` holds additional environment variables. Return the
    processes in rank order. Each has a `stderr_path` attribute, the file that receives its standard error.
    """
    environment["T2T_MTL_CACHE"] = os.environ["T2T_MTL_CACHE"]
    port = find_free_port()
    processes = []
    for rank in range(process_count):
        rank_environment = dict(environment)
        if process_count > 1:
            rank_environment |= {
                "WORLD_SIZE": str(process_count),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(port),
                "RANK": str(rank),
                "LOCAL_RANK": str(rank),
            }
        stderr_path = Path(f"stderr-{port}-{rank}.txt").resolve()
        process = _CONTEXT.Process(
            target=_run_command,
            args=(arguments, Path.cwd(), rank_environment, stderr_path, file_size_limit),
            daemon=True,
        )
        process.start()
        process.stderr_path = stderr_path
        processes.append(process)
    return processes


def wait_for_exit_codes(processes, timeout=120):
    """Return the exit codes. A process still running after `timeout` seconds is killed and gives None."""
    for process in processes:
        process.join(timeout)
    exit_codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return exit_codes


def wait_until(condition, process):
    """Poll `condition()` until it is true. Return False if `process` exits first."""
    while not condition():
        if not process.is_alive():
            return False
        time.sleep(POLL_INTERVAL_SECONDS)
    return True


def require_program(program):
    """Return the path of `program`. If it is not on PATH, skip the test, or fail it if `CI` is set."""
    path = shutil.which(program)
    if path is None:
        message = f"{program} is not on PATH. Install it."
        if os.environ.get("CI"):
            pytest.fail(message)
        pytest.skip(message)
    return path
