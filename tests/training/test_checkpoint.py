"""However a run is stopped, the same command ends with the log and weights of an uninterrupted run."""

import multiprocessing
import os
import pty
import select
import signal
import sys
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from t2t_mtl import Run, UserError
from t2t_mtl.cli.main import main
from t2t_mtl.commands.run_writer import RunWriter
from t2t_mtl.errors import SignalInterrupt
from t2t_mtl.signals import install_signal_handlers
from t2t_mtl.training.gradient_conflict import ConflictEstimator
from t2t_mtl.training.train_step import TrainStep
from t2t_mtl.training.trainer import Trainer
from tests.support.ranks import run_on_ranks
from tests.support.run_files import load_weights, read_losses
from tests.support.subprocesses import format_flags, start_processes, wait_for_exit_codes, wait_until
from tests.support.training import (
    assert_runs_identical,
    read_checkpoint_steps,
    record_calls,
    send_signal_at_call,
    train_and_stop,
    train_with_settings,
)

CONFLICT_SETTINGS = {"conflict_every": 3, "conflict_large_batch": 4, "conflict_small_batch": 1}
KILL_COUNT = 20

pytestmark = pytest.mark.slow


def train_uninterrupted(settings):
    return train_with_settings(settings, log_dir="uninterrupted")


def list_partial_files(run_directory):
    return list(run_directory.glob(".*.partial"))


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"select": "best"},
        {"family": "heads", "mixing": "proportional", "batch_size": 1},
        {"family": "decoders", "select": "best"},
        {"prompt_style": "multiprompt"},
    ],
    ids=str,
)
def test_interrupted_run_resumes_from_periodic_checkpoint(overrides, base_settings, monkeypatch):
    settings = base_settings | {"steps": 10, "batch_size": 3, "dropout": 0.1, "checkpoint_every": 3}
    settings |= {"eval_every": 2, "eval_untrained": True} | overrides
    expected_run = train_uninterrupted(settings)

    def interrupt_eighth_call(call_number):
        if call_number == 8:
            raise KeyboardInterrupt

    step_calls = record_calls(monkeypatch, TrainStep, "run_step", interrupt_eighth_call)
    with pytest.raises(KeyboardInterrupt):
        train_with_settings(settings)
    resumed_run = train_with_settings(settings)
    assert len(step_calls) == 8 + 4  # The last checkpoint was after step 6.
    assert_runs_identical(resumed_run.path, expected_run.path)
    assert resumed_run.evaluation | {"seconds": None} == expected_run.evaluation | {"seconds": None}


def test_run_killed_at_random_time_resumes(short_run_settings, tmp_path):
    settings = short_run_settings | CONFLICT_SETTINGS
    settings |= {"dropout": 0.1, "balancer": "pcgrad", "select": "best", "checkpoint_every": 1}
    expected_run = train_uninterrupted(settings)
    run_seconds = sum(expected_run.evaluation["seconds"].values())
    rng = np.random.default_rng(0)
    interrupted_write_count = 0
    for index in range(KILL_COUNT):
        run_directory = tmp_path / str(index)
        [process] = start_processes(["train", *format_flags(**settings | {"log_dir": run_directory})])
        assert wait_until(run_directory.exists, process)
        delay = rng.uniform(0, 0.7 * run_seconds)
        if index > 1:  # The first two processes are killed during start-up.
            time.sleep(delay)
        if index % 2:
            wait_until(lambda directory=run_directory: list_partial_files(directory), process)
        process.kill()
        process.join()
        if list_partial_files(run_directory):
            interrupted_write_count += 1
        train_with_settings(settings, log_dir=run_directory)
        assert_runs_identical(run_directory, expected_run.path)
    assert interrupted_write_count >= 3


@pytest.mark.parametrize(
    ("signal_number", "owner", "method_name", "call_number", "remaining_step_count"),
    [
        (signal.SIGTERM, Trainer, "run_steps", 1, 8),
        (signal.SIGINT, TrainStep, "run_step", 5, 3),
        (signal.SIGTERM, ConflictEstimator, "measure_samples", 2, 2),
        (signal.SIGUSR1, RunWriter, "save_model", 1, 0),
    ],
    ids=["before-first-step", "in-step", "in-conflict-measurement", "in-final-evaluation"],
)
def test_stop_signal_saves_checkpoint_without_losing_steps(
    signal_number, owner, method_name, call_number, remaining_step_count, short_run_settings, monkeypatch
):
    settings = short_run_settings | CONFLICT_SETTINGS | {"checkpoint_every": 0, "select": "best"}
    expected_run = train_uninterrupted(settings)
    original_handler = signal.getsignal(signal_number)
    with monkeypatch.context() as patch:
        send_signal_at_call(patch, owner, method_name, call_number, signal_number)
        assert main(["train", *format_flags(**settings, trackers="tensorboard")]) == 128 + signal_number
    assert signal.getsignal(signal_number) == original_handler
    assert Run(settings["log_dir"]).checkpoint_path.exists()
    step_calls = record_calls(monkeypatch, TrainStep, "run_step")
    run = train_with_settings(settings, trackers=["tensorboard"])
    assert len(step_calls) == remaining_step_count

    events_directory = (run.path / "tensorboard").rename("events")
    events = EventAccumulator(str(events_directory)).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 9))
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(read_losses(run.path))
    assert [event.step for event in events.Scalars("conflict/cosine")] == [3, 6]
    assert_runs_identical(run.path, expected_run.path)


def train_in_terminal(arguments, terminal_name):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    os.login_tty(os.open(terminal_name, os.O_RDWR))
    sys.stdout = os.fdopen(os.dup(1), "w")  # The inherited object assumes a seekable file.
    os.environ["TERM"] = "xterm"
    raise SystemExit(main(arguments))


def test_closed_terminal_saves_checkpoint(short_run_settings):
    settings = short_run_settings | {"steps": 10_000, "checkpoint_every": 0, "eval_every": 0}
    controller, terminal = pty.openpty()
    arguments = (["train", *format_flags(**settings)], os.ttyname(terminal))
    process = multiprocessing.get_context("forkserver").Process(target=train_in_terminal, args=arguments)
    process.start()
    output = b""
    while b"loss" not in output:
        assert select.select([controller], [], [], 120)[0], output
        output += os.read(controller, 4096)
    os.close(terminal)
    os.close(controller)
    assert wait_for_exit_codes([process]) == [128 + signal.SIGHUP]
    step, _ = read_checkpoint_steps(settings["log_dir"])
    assert step > 0


def test_ignored_sighup_does_not_stop_run(short_run_settings, monkeypatch):
    send_signal_at_call(monkeypatch, TrainStep, "run_step", 1, signal.SIGHUP)
    with install_signal_handlers([signal.SIGHUP], signal.SIG_IGN):
        assert train_with_settings(short_run_settings, steps=2).is_finished


def test_checkpoint_with_zeroed_bytes_is_refused(short_run_settings):
    train_and_stop(short_run_settings, step_count=1)
    checkpoint_path = Run(short_run_settings["log_dir"]).checkpoint_path
    with checkpoint_path.open("rb+") as file:
        file.seek(checkpoint_path.stat().st_size // 2)
        file.write(bytes(4096))
    with pytest.raises(UserError, match="does not match its checksum"):
        train_with_settings(short_run_settings)
    checkpoint_path.unlink()
    assert train_with_settings(short_run_settings).is_finished


def stop_and_resume_with_idle_head(settings):
    """Stop before step 1, then after steps 1 and 2, in which the second head has no example."""
    run = Run(settings["log_dir"])
    with pytest.MonkeyPatch.context() as monkeypatch:
        send_signal_at_call(monkeypatch, Trainer, "run_steps", 1)
        with pytest.raises(SignalInterrupt):
            train_with_settings(settings)
    assert read_checkpoint_steps(run.path) == (0, set())
    for step in (1, 2):
        train_and_stop(settings, step_count=1)
        assert read_checkpoint_steps(run.path) == (step, {step})
        names = list(load_file(run.checkpoint_path))
        assert any(name.startswith("optimizer/heads.0.") for name in names)
        assert not any(name.startswith("optimizer/heads.1.") for name in names)
    train_with_settings(settings)
    assert_runs_identical(run.path, train_uninterrupted(settings).path)


def stop_and_resume(settings):
    train_and_stop(settings, step_count=2)
    assert_runs_identical(train_with_settings(settings).path, train_uninterrupted(settings).path)


def test_sharded_lora_run_resumes_without_frozen_weights(short_run_settings):
    settings = {
        "lora_rank": 2,
        "shard": True,
        "steps": 3,
        "eval_every": 0,
        "eval_limit": 1,
        "family": "heads",
    }
    run_on_ranks(stop_and_resume, short_run_settings | settings, timeout=300)


@pytest.mark.parametrize("world_size", [1, 2], ids=["single-process", "fsdp"])
def test_idle_head_has_no_optimizer_state_after_resume(world_size, short_run_settings):
    settings = short_run_settings | {"family": "heads", "mixing": "proportional", "batch_size": 1}
    settings |= {"eval_every": 0, "eval_limit": 1, "weight_decay": 0.1}
    if world_size == 1:
        stop_and_resume_with_idle_head(settings)
    else:
        run_on_ranks(stop_and_resume_with_idle_head, settings | {"shard": True})
    is_idle = np.isnan(read_losses(settings["log_dir"], "glue/rte/loss"))
    assert is_idle[:2].all()
    assert not is_idle.all()


@pytest.mark.parametrize(
    ("overrides", "signal_number", "expected_exit_codes", "resumed_process_count"),
    [
        ({}, signal.SIGTERM, [143, 143], 1),
        ({"shard": True}, signal.SIGTERM, [143, 143], 1),
        ({"shard": True}, signal.SIGKILL, [1, -9], 2),
        ({}, signal.SIGSTOP, [1], 1),
    ],
    ids=["terminated", "terminated-sharded", "killed-sharded", "unresponsive"],
)
def test_signal_to_one_rank_stops_both_and_any_world_size_resumes(
    overrides, signal_number, expected_exit_codes, resumed_process_count, short_run_settings
):
    settings = short_run_settings | {"steps": 16, "family": "heads", "select": "best", "eval_every": 2}
    settings |= overrides
    run = Run(settings["log_dir"])
    arguments = ["train", *format_flags(**settings)]
    environment = {"T2T_MTL_TIMEOUT": "8"} if signal_number == signal.SIGSTOP else {}
    processes = start_processes(arguments, 2, **environment)
    main_process, other_process = processes
    assert wait_until(run.checkpoint_path.exists, main_process)
    os.kill(other_process.pid, signal_number)
    exit_codes = wait_for_exit_codes(processes[: len(expected_exit_codes)])
    other_process.kill()
    assert exit_codes == expected_exit_codes
    stderr = main_process.stderr_path.read_text()
    assert "Traceback" not in stderr
    if signal_number == signal.SIGTERM:
        assert "Saved a checkpoint" in stderr
    else:
        assert "Another process of this run has died" in stderr

    resumed_processes = start_processes(arguments, resumed_process_count)
    assert wait_for_exit_codes(resumed_processes) == [0] * resumed_process_count
    assert "Resuming after step" in resumed_processes[0].stderr_path.read_text()
    expected_run = train_uninterrupted(settings)
    assert read_losses(run.path) == pytest.approx(read_losses(expected_run.path), rel=1e-4)
    torch.testing.assert_close(load_weights(run.path), load_weights(expected_run.path), atol=2e-4, rtol=0)


@pytest.mark.parametrize("process_count", [1, 2])
def test_full_disk_stops_run_with_last_checkpoint_intact(process_count, short_run_settings):
    """A file size limit makes a write fail as a full disk does."""
    settings = short_run_settings | {"steps": 16}
    run = Run(settings["log_dir"])
    arguments = ["train", *format_flags(**settings)]
    [first_process] = start_processes(arguments)
    assert wait_until(run.checkpoint_path.exists, first_process)
    first_process.kill()
    first_process.join()
    checkpoint_bytes = run.checkpoint_path.read_bytes()
    processes = start_processes(arguments, process_count, file_size_limit=len(checkpoint_bytes) // 2)
    assert wait_for_exit_codes(processes) == [1] * process_count
    for process in processes:
        stderr = process.stderr_path.read_text()
        assert f"error: Cannot write {run.checkpoint_path}" in stderr
        assert "Traceback" not in stderr
    assert run.checkpoint_path.read_bytes() == checkpoint_bytes
    assert_runs_identical(train_with_settings(settings).path, train_uninterrupted(settings).path)


def test_second_run_in_locked_directory_is_refused(short_run_settings):
    arguments = ["train", *format_flags(**short_run_settings | {"steps": 10_000})]
    [first_process] = start_processes(arguments)
    try:
        assert wait_until(Run(short_run_settings["log_dir"]).checkpoint_path.exists, first_process)
        other_processes = start_processes(arguments, 2)
        assert wait_for_exit_codes(other_processes) == [1, 1]
        assert first_process.is_alive()
    finally:
        first_process.kill()
    for process in other_processes:
        assert "Another run is using" in process.stderr_path.read_text()
