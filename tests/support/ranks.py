"""Calling a test function on the ranks of a process group, where it can patch the package."""

import multiprocessing
import os
from pathlib import Path

from tests.support.subprocesses import STDERR_DESCRIPTOR, find_free_port, wait_for_exit_codes


def _run_rank(function, arguments, environment, stderr_path):
    from t2t_mtl.distributed.context import destroy_process_group

    os.environ.update(environment)
    os.dup2(os.open(stderr_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), STDERR_DESCRIPTOR)
    function(*arguments)
    destroy_process_group()


def run_on_ranks(function, *arguments, world_size=2, machine_count=1, timeout=120):
    """Call the module-level `function` on each rank, and assert that none of the calls raises."""
    local_world_size = world_size // machine_count
    port = find_free_port()
    shared_environment = {
        "T2T_MTL_CACHE": os.environ["T2T_MTL_CACHE"],
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(local_world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    stderr_paths = [Path(f"stderr-{port}-{rank}.txt").resolve() for rank in range(world_size)]
    processes = []
    for rank, stderr_path in enumerate(stderr_paths):
        environment = shared_environment | {"RANK": str(rank), "LOCAL_RANK": str(rank % local_world_size)}
        process = multiprocessing.get_context("forkserver").Process(
            target=_run_rank, args=(function, arguments, environment, stderr_path), daemon=True
        )
        process.start()
        processes.append(process)
    exit_codes = wait_for_exit_codes(processes, timeout)
    assert exit_codes == [0] * world_size, "\n".join(path.read_text() for path in stderr_paths)
