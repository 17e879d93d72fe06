"""Comparing training runs, and interrupting them."""

import json
import os
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from t2t_mtl import Run, TrainConfig, train
from t2t_mtl.errors import SignalInterrupt
from t2t_mtl.training.train_step import TrainStep
from tests.support.run_files import load_weights, read_log, read_log_without_timings, read_predictions


def train_with_settings(settings, **overrides):
    return train(TrainConfig(**settings | overrides))


def record_calls(monkeypatch, owner, method_name, on_call=None):
    """Patch a method, and return the list that receives the positional arguments of each call.

    `on_call` receives the number of the call, from 1, before the method runs.
    """
    original_method = getattr(owner, method_name)
    calls = []

    def record_call(*arguments, **keywords):
        calls.append(arguments)
        if on_call:
            on_call(len(calls))
        return original_method(*arguments, **keywords)

    monkeypatch.setattr(owner, method_name, record_call)
    return calls


def send_signal_at_call(monkeypatch, owner, method_name, call_number, signal_number=signal.SIGTERM):
    """Send `signal_number` to this process at the start of call `call_number` of a method."""

    def send_signal(current_number):
        if current_number == call_number:
            os.kill(os.getpid(), signal_number)

    return record_calls(monkeypatch, owner, method_name, send_signal)


def train_and_stop(settings, step_count, **overrides):
    """Start or resume a run, and stop it with SIGTERM after `step_count` more steps, with a checkpoint."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        send_signal_at_call(monkeypatch, TrainStep, "run_step", step_count)
        with pytest.raises(SignalInterrupt):
            train_with_settings(settings, **overrides)


def read_checkpoint_steps(run_directory):
    """Return the number of log rows in the checkpoint, and the set of its optimizer's step counts."""
    tensors = load_file(Run(run_directory).checkpoint_path)
    history = json.loads(tensors["history"].numpy().tobytes())
    optimizer_steps = {int(tensor) for name, tensor in tensors.items() if name.endswith("/step")}
    return len(history["log"]), optimizer_steps


def assert_runs_identical(actual_directory, expected_directory):
    """Assert that the logs, conflict records, predictions, weights and file names are exactly equal."""
    assert read_log_without_timings(actual_directory) == read_log_without_timings(expected_directory)
    assert Run(actual_directory).conflict == Run(expected_directory).conflict
    assert read_predictions(actual_directory) == read_predictions(expected_directory)
    torch.testing.assert_close(
        load_weights(actual_directory), load_weights(expected_directory), rtol=0, atol=0
    )
    actual_names = {path.name for path in actual_directory.iterdir()}
    assert actual_names == {path.name for path in expected_directory.iterdir()}


def assert_runs_close(actual_directory, expected_directory):
    """Assert that two fp32 runs differ only by rounding."""
    for actual, expected in zip(read_log(actual_directory), read_log(expected_directory), strict=True):
        assert actual["lr"] == expected["lr"]
        columns = [name for name in expected if name.endswith(("loss", "weight", "grad_norm"))]
        actual_values = {name: float(actual[name] or "nan") for name in columns}
        expected_values = {name: float(expected[name] or "nan") for name in columns}
        assert actual_values == pytest.approx(expected_values, rel=1e-4, abs=1e-5, nan_ok=True)
    assert_predictions_close(read_predictions(actual_directory), read_predictions(expected_directory))
    for actual, expected in zip(
        Run(actual_directory).conflict, Run(expected_directory).conflict, strict=True
    ):
        _assert_conflict_close(actual, expected)
        if "decoder" in expected:
            _assert_conflict_close(actual["decoder"], expected["decoder"])
    torch.testing.assert_close(
        load_weights(actual_directory), load_weights(expected_directory), rtol=0, atol=2e-4
    )


def assert_predictions_close(actual_records, expected_records):
    for actual, expected in zip(actual_records, expected_records, strict=True):
        for key in ("task", "index", "output", "prediction", "probabilities"):
            assert actual.get(key) == pytest.approx(expected.get(key), abs=1e-4)


def _assert_conflict_close(actual, expected):
    for key in ("gram", "covariance_trace"):
        np.testing.assert_allclose(actual[key], expected[key], rtol=1e-3, atol=1e-4 * np.max(expected[key]))
