"""Two processes, two machines, sharding and the static engine give the run of one process.

The ranks of the layouts are forked, which saves their imports. The launchers are tested separately.
"""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from t2t_mtl import Run, TrainedModel
from t2t_mtl.commands.run_writer import RunWriter
from t2t_mtl.distributed.strategy import get_local_shard
from tests.support.ranks import run_on_ranks
from tests.support.subprocesses import find_free_port, format_flags, wait_for_exit_codes
from tests.support.training import assert_runs_close, train_with_settings

SCRIPTS_DIRECTORY = Path(__file__).parents[2] / "scripts"
# Their test splits include one of 7 rows and one of a single row.
GLUE_TASKS = {"tasks": ["glue/sst2", "glue/stsb", "glue/mnli", "glue/mnli-mm"]}
NUMERIC_TASKS = {"tasks": ["demo/y1", "demo/y2"], "family": "numeric", "batch_size": 33}
CONFLICT_SETTINGS = {"conflict_every": 4, "conflict_large_batch": 15, "conflict_small_batch": 3}
IDLE_TASK_SETTINGS = {"batch_size": 1, "mixing": "proportional"}
CASES = {
    "uneven-batches": {
        **GLUE_TASKS,
        **CONFLICT_SETTINGS,
        "batch_size": 3,
        "micro_batch_tokens": 90,
        "conflict_decoder": True,
        "grad_clip": 0.5,
    },
    "fewer-rows-than-ranks": {"tasks": ["glue/sst2"], "batch_size": 1, "select": "best"},
    "idle-heads": {
        **GLUE_TASKS,
        **IDLE_TASK_SETTINGS,
        **CONFLICT_SETTINGS,
        "family": "heads",
        "balancer": "mean",
    },
    "idle-decoders": {
        **GLUE_TASKS,
        **IDLE_TASK_SETTINGS,
        "family": "decoders",
        "balancer": "imtl-g",
        "activation_checkpointing": True,
    },
    "pcgrad": {**GLUE_TASKS, "batch_size": 3, "balancer": "pcgrad"},
    "numeric-network": {**NUMERIC_TASKS, "shared_depth": 2},
    "numeric-linear": {**NUMERIC_TASKS, **CONFLICT_SETTINGS, "balancer": "pcgrad"},
}
LAYOUT_CASES = {
    "replicated": list(CASES),
    "sharded": list(CASES),
    "static": ["uneven-batches", "fewer-rows-than-ranks", "idle-heads", "pcgrad"],
    "machines": ["uneven-batches", "idle-heads", "pcgrad"],
}
# The sharded runs request the static engine, so that they also test the fallback to the eager one.
LAYOUT_SETTINGS = {"sharded": {"shard": True, "engine": "static"}, "static": {"engine": "static"}}

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("layouts")]


def start_program(*arguments, **environment):
    environment |= {"OMP_NUM_THREADS": "1", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return subprocess.Popen(
        list(map(str, arguments)), env=os.environ | environment, stderr=subprocess.PIPE, text=True
    )


def wait_for_success(*processes):
    for process in processes:
        _, stderr = process.communicate(timeout=400)
        assert process.returncode == 0, stderr


def write_stub_programs(directory, **bodies):
    """Write a shell script for each of `bodies`, and return a PATH that finds them first."""
    for name, body in bodies.items():
        (directory / name).write_text(f"#!/bin/sh\n{body}\n")
        (directory / name).chmod(0o755)
    return f"{directory}:{os.environ['PATH']}"


def run_accelerate(arguments):
    from accelerate.commands.launch import launch_command, launch_command_parser

    launch_command(launch_command_parser().parse_args(arguments))


def train_and_record_weights(jobs):
    """Train each of `jobs` on this rank, and write a summary of the rank's weights beside the run."""
    save_model = RunWriter.save_model

    def record_and_save_model(writer, runtime):
        weights = [parameter.detach() for parameter in runtime.model.parameters()]
        full_weights = [
            weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in weights
        ]
        local_size = sum(get_local_shard(weight).numel() for weight in weights)
        record = {
            "weight_sums": [weight.double().sum().item() for weight in full_weights],
            "local_fraction": local_size / sum(weight.numel() for weight in full_weights),
        }
        Path(f"{writer.run.path}.{runtime.context.rank}.json").write_text(json.dumps(record))
        save_model(writer, runtime)

    RunWriter.save_model = record_and_save_model
    for job in jobs:
        train_with_settings(job)


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory, model_directory, glue_directory):
    """Return the directory that has a run at `LAYOUT/CASE`, with the layout `single` for one process."""
    directory = tmp_path_factory.mktemp("layouts")
    common_settings = {
        "model": str(model_directory),
        "data_dir": str(glue_directory),
        "precision": "fp32",
        "steps": 4,
        "eval_every": 2,
        "eval_limit": 7,
        "checkpoint_every": 3,
    }

    def build_job(layout, case):
        log_directory = str(directory / layout / case)
        return common_settings | CASES[case] | LAYOUT_SETTINGS.get(layout, {}) | {"log_dir": log_directory}

    def train_layouts(*layouts, machine_count):
        jobs = [build_job(layout, case) for layout in layouts for case in LAYOUT_CASES[layout]]
        run_on_ranks(train_and_record_weights, jobs, machine_count=machine_count, timeout=400)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("T2T_MTL_CACHE", str(directory / "cache"))
        for case in CASES:
            train_with_settings(build_job("single", case))
        monkeypatch.chdir(directory)
        train_layouts("replicated", "sharded", "static", machine_count=1)
        train_layouts("machines", machine_count=2)
    return directory


@pytest.mark.parametrize(
    ("layout", "case"), [(layout, case) for layout, cases in LAYOUT_CASES.items() for case in cases]
)
def test_two_rank_run_equals_single_process_run(layout, case, runs_directory):
    run = Run(runs_directory / layout / case)
    assert run.evaluation["hardware"]["processes"] == 2
    assert run.evaluation["engine"]["name"] == ("static" if layout == "static" else "eager")
    assert bool(run.evaluation["engine"]["fallback_reason"]) == (layout == "sharded")
    assert_runs_close(run.path, runs_directory / "single" / case)
    first_rank, second_rank = (json.loads(Path(f"{run.path}.{rank}.json").read_text()) for rank in (0, 1))
    assert first_rank["weight_sums"] == second_rank["weight_sums"]
    is_sharded = layout == "sharded" and CASES[case].get("family") != "numeric"
    assert first_rank["local_fraction"] == pytest.approx(0.5 if is_sharded else 1, abs=0.02)


def test_launch_script_predicts_each_row_once(runs_directory):
    Path("rows.csv").write_text("sentence\n" + "".join(f"the cat {'sat ' * index}\n" for index in range(5)))
    model_path = runs_directory / "single" / "idle-heads"
    flags = format_flags(
        model=model_path, task="glue/sst2", input="rows.csv", output="output.jsonl", precision="fp32"
    )
    launch_script = SCRIPTS_DIRECTORY / "launch.sh"
    wait_for_success(start_program(launch_script, 2, "predict", *flags, MAIN_PORT=str(find_free_port())))
    expected_records = TrainedModel(model_path, "glue/sst2", precision="fp32").predict("rows.csv")
    for line, expected in zip(Path("output.jsonl").read_text().splitlines(), expected_records, strict=True):
        assert json.loads(line)["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)


def test_machines_config_starts_one_rank_on_each_machine(tmp_path):
    write_stub_programs(tmp_path, worker='echo "$WORLD_SIZE $LOCAL_WORLD_SIZE $LOCAL_RANK" > "$0.$RANK"')
    flags = format_flags(
        config_file=SCRIPTS_DIRECTORY / "accelerate" / "machines.yaml",
        main_process_ip="127.0.0.1",
        main_process_port=find_free_port(),
        no_python=True,
    )
    launchers = []
    for machine_rank in (0, 1):
        arguments = [*flags, *format_flags(machine_rank=machine_rank), str(tmp_path / "worker")]
        launchers.append(
            multiprocessing.get_context("forkserver").Process(target=run_accelerate, args=[arguments])
        )
        launchers[-1].start()
    assert wait_for_exit_codes(launchers) == [0, 0]
    assert [(tmp_path / f"worker.{rank}").read_text() for rank in (0, 1)] == ["2 1 0\n"] * 2


def test_launch_script_forwards_sigusr1_and_waits_for_workers():
    # `python -m t2t_mtl` finds this module in the working directory first.
    Path("t2t_mtl.py").write_text(
        "import os, pathlib, signal, sys\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])\n"
        "os.write(2, b'ready\\n')\n"
        "if signal.sigtimedwait([signal.SIGUSR1], 120):\n"
        "    pathlib.Path('stopped.' + os.environ['RANK']).touch()\n"
    )
    launcher = start_program(SCRIPTS_DIRECTORY / "launch.sh", 2, "train", MAIN_PORT=str(find_free_port()))
    for _ in range(2):
        assert "ready\n" in launcher.stderr  # Reads up to that line.
    launcher.send_signal(signal.SIGUSR1)
    launcher.communicate(timeout=120)
    assert launcher.returncode == 128 + signal.SIGUSR1
    assert sorted(path.name for path in Path().glob("stopped.*")) == ["stopped.0", "stopped.1"]


@pytest.mark.parametrize(
    ("disposition", "is_forwarded"), [("--default-signal", True), ("--ignore-signal", False)]
)
def test_launch_script_forwards_sighup_unless_it_is_ignored(disposition, is_forwarded, tmp_path):
    search_path = write_stub_programs(tmp_path, accelerate="echo $PET_SIGNALS_TO_HANDLE")
    command = [
        "env",
        f"{disposition}=HUP",
        f"PATH={search_path}",
        SCRIPTS_DIRECTORY / "launch.sh",
        "2",
        "train",
    ]
    assert ("SIGHUP" in subprocess.check_output(command, text=True)) == is_forwarded


def test_launch_script_derives_thread_count_from_affinity_mask(tmp_path):
    search_path = write_stub_programs(tmp_path, getconf="echo 64", accelerate="echo $OMP_NUM_THREADS")
    core_index = min(os.sched_getaffinity(0))
    command = ["taskset", "-c", str(core_index), SCRIPTS_DIRECTORY / "launch.sh", "2", "train"]
    assert subprocess.check_output(command, env={"PATH": search_path}, text=True) == "1\n"


def test_slurm_script_passes_machine_rank_to_launcher(tmp_path):
    search_path = write_stub_programs(
        tmp_path,
        scontrol="printf 'first\\nsecond\\n'",
        srun='shift; SLURM_NODEID=1 "$@"',
        accelerate='echo "$T2T_MTL_PROCESSES $*"',
    )
    environment = {
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "",
        "SLURM_GPUS_ON_NODE": "8",
        "PATH": search_path,
    }
    command_line = subprocess.check_output(
        ["bash", "scripts/slurm.sbatch", "train", "--tasks", "glue"],
        cwd=SCRIPTS_DIRECTORY.parent,
        env=os.environ | environment,
        text=True,
    )
    assert command_line.startswith("16 launch")
    assert "/machines.yaml --num_processes 16" in command_line
    assert command_line.endswith(
        "--num_machines 2 --machine_rank 1 --main_process_ip first -m t2t_mtl train --tasks glue\n"
    )


def test_launch_that_starts_one_process_of_two_fails():
    launcher = ["accelerate", "launch", "--cpu", "--num_processes", 2]
    process = start_program(*launcher, "-m", "t2t_mtl", "train", "--tasks", "demo")
    _, stderr = process.communicate(timeout=200)
    assert "was asked for several processes, but started one" in stderr
    assert process.returncode != 0
