import os
import signal
import subprocess
import sys
import time

import numpy as np
from safetensors.numpy import save_file

from t2t_mtl.atomic_write import MAX_IDLE_SECONDS, open_atomic_path, write_text

KILLED_WRITER = """
import os, pathlib, signal, sys
from t2t_mtl.atomic_write import open_atomic_path
with open_atomic_path(pathlib.Path(sys.argv[1])) as path:
    path.write_text("incomplete")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_open_atomic_path_removes_directory_of_killed_writer_only(tmp_path):
    with open_atomic_path(tmp_path / "running") as running_path:
        running_path.write_text("complete")
        process = subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / "killed"], check=False)
        assert process.returncode == -signal.SIGKILL
        assert len(list(tmp_path.glob(".*.partial"))) == 2
        write_text(tmp_path / "later", "text")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["later", "running"]


def test_open_atomic_path_removes_directory_of_other_host_when_idle(tmp_path):
    idle_names = [f".{'a' * 32}-0-1.partial", f".{'b' * 32}.partial", ".notes.partial"]
    active_name = f".{'c' * 32}-0-1.partial"
    for name in [*idle_names, active_name]:
        (tmp_path / name).mkdir()
    for name in idle_names:
        os.utime(tmp_path / name, (0, time.time() - MAX_IDLE_SECONDS - 1))
    write_text(tmp_path / "output", "text")
    assert {path.name for path in tmp_path.iterdir()} == {"output", active_name, ".notes.partial"}


def test_open_atomic_path_gives_nested_files_permissions_of_umask(tmp_path):
    with open_atomic_path(tmp_path / "model") as directory:
        (directory / "adapter").mkdir(parents=True)
        save_file({"a": np.zeros(1)}, directory / "adapter" / "weights")
    (tmp_path / "plain").touch()
    assert (tmp_path / "model/adapter/weights").stat().st_mode == (tmp_path / "plain").stat().st_mode
