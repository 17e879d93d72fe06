import os
import signal
import subprocess
from pathlib import Path

import pytest

import t2t_mtl
from t2t_mtl import Run, Study, SweepConfig
from t2t_mtl.cli.main import main
from tests.support.run_files import read_losses, snapshot_directory
from tests.support.subprocesses import start_processes, wait_for_exit_codes, wait_until

pytestmark = pytest.mark.slow

REPOSITORY_ROOT = Path(__file__).parents[3]
# Makes a worker send itself SIGKILL when it opens the log of the variant `killed`.
KILLING_SITECUSTOMIZE = """
import os
import signal
import sys


def kill_on_log_open(event, arguments):
    if event == "open" and "killed--" in str(arguments[0]):
        os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(kill_on_log_open)
"""


def test_sweep_resumes_after_kill_without_repeating_runs(study_settings, write_study, capsys):
    settings = study_settings | {"tasks": ["glue/sst2"]}
    variants = {"../<b>": {}, "diverges": {"lr": 1e30}, "heads": {"family": "heads"}}
    study_path = write_study(base=settings, variants=variants, seeds=[0, 1])
    command = ["sweep", study_path, "--log-dir", "out", "--jobs", "1"]
    [process] = start_processes(command)
    assert wait_until(Path("out/heads/seed-0/evaluation.json").exists, process)
    os.kill(process.pid, signal.SIGKILL)
    assert wait_for_exit_codes([process]) == [-signal.SIGKILL]
    finished_directories = [path.parent for path in Path("out").rglob("evaluation.json")]
    assert len(finished_directories) in (2, 3)
    finished_paths = [path for directory in finished_directories for path in directory.rglob("*.*")]
    modification_times = [path.stat().st_mtime_ns for path in finished_paths]

    # The second sweep skips the finished runs, and continues after the failing ones.
    assert main([*command, "--no-keep-models"]) == 1
    output = capsys.readouterr()
    assert [path.stat().st_mtime_ns for path in finished_paths] == modification_times
    assert "2 of the runs failed" in output.err
    assert "diverges/seed-1: The loss of glue/sst2 is not finite" in output.err
    assert "4 of 6 runs are done" in output.out
    assert "../&lt;b&gt;" in output.out
    assert "not finite" in Path("out/logs/diverges--seed-1.log").read_text()

    # A run in a reused worker equals the same run in this process.
    worker_run = Run(Path("out/heads/seed-1"))
    assert not worker_run.model_directory.exists()
    direct_run = t2t_mtl.train(worker_run.config.model_copy(update={"log_dir": Path("direct")}))
    assert read_losses(direct_run.path) == read_losses(worker_run.path)

    # An edited study is rejected before any file changes.
    snapshot = snapshot_directory(Path("out"))
    write_study(base=settings | {"steps": 4}, variants=variants, seeds=[0, 1])
    assert main(command) == 1
    assert "steps is 3 there and 4 here" in capsys.readouterr().err
    assert snapshot_directory(Path("out")) == snapshot


def test_sweep_waits_for_checkpoint_on_sigterm(study_settings, write_study):
    study_path = write_study(base=study_settings | {"steps": 100_000, "eval_every": 1})
    [process] = start_processes(["sweep", study_path, "--log-dir", "out"])
    log_path = Path("out/logs/study--seed-0.log")
    assert wait_until(lambda: log_path.exists() and "Step 1" in log_path.read_text(), process)
    os.kill(process.pid, signal.SIGTERM)
    assert wait_for_exit_codes([process]) == [128 + signal.SIGTERM]
    assert Run(Path("out/study/seed-0")).checkpoint_path.exists()


def test_sweep_continues_after_worker_crash(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(KILLING_SITECUSTOMIZE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    settings = {"tasks": ["demo/y1"], "family": "numeric", "steps": 5}
    study = Study(base=settings, variants={"killed": {}, "valid": {}})
    result = t2t_mtl.sweep(SweepConfig(study=study, log_dir="out", jobs=2))
    assert [sweep_run.status for sweep_run in result.runs] == ["failed", "done"]
    assert "out of memory" in result.failed[0].error


def test_slurm_array_covers_every_run_once(study_settings, write_study, tmp_path):
    stub_path = tmp_path / "t2t-mtl"
    stub_path.write_text('#!/bin/sh\necho "$@"')
    stub_path.chmod(0o755)
    study_path = write_study(base=study_settings, seeds=3, baselines=True)
    runs = []
    for array_task_id in ("4", "5"):
        environment = {
            "SLURM_ARRAY_TASK_ID": array_task_id,
            "SLURM_ARRAY_TASK_MIN": "4",
            "SLURM_ARRAY_TASK_MAX": "5",
            "SLURM_ARRAY_TASK_COUNT": "2",
            "PATH": f"{tmp_path}:/usr/bin:/bin",
        }
        script_command = ["bash", REPOSITORY_ROOT / "scripts/sweep.sbatch", study_path]
        arguments = subprocess.check_output(script_command, env=environment, text=True).split()
        assert arguments[:3] == ["sweep", study_path, "--part"]
        result = t2t_mtl.sweep(SweepConfig(study=study_path, part=arguments[3], dry_run=True))
        runs += [sweep_run.run for sweep_run in result.runs]
    assert len(runs) == 9
    assert len(set(runs)) == 9
