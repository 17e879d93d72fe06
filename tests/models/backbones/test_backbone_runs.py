"""A run with `--backbone transformers` equals the run with the native backbone."""

import numpy as np
import pytest
import torch

import t2t_mtl
from t2t_mtl import EvaluateConfig, Run, TrainConfig
from t2t_mtl.training.train_step import TrainStep
from tests.support.run_files import load_weights, read_log, read_log_without_timings, read_losses
from tests.support.span_task import write_span_task
from tests.support.subprocesses import format_flags, start_processes, wait_for_exit_codes

pytestmark = pytest.mark.slow

SPAN_HEAD_FILE = "head-2.safetensors"
CONFLICT_SETTINGS = {"conflict_every": 2, "conflict_large_batch": 8, "conflict_small_batch": 2}
SETTINGS_BY_FAMILY = {
    "text-to-text": {"conflict_decoder": True, "micro_batch_tokens": 200} | CONFLICT_SETTINGS,
    # Adam scales the rounding error of a gradient near 0 to a full step, which happens with seed 0.
    "decoders": {"reset_decoder": True, "scoring": "rank", "activation_checkpointing": True, "seed": 1},
    "heads": {"balancer": "pcgrad"} | CONFLICT_SETTINGS,
}


@pytest.fixture
def settings(base_settings):
    # The span task has a character that the tokenizer lacks, so tokens are added.
    tasks = ["glue/sst2", "glue/stsb", write_span_task(base_settings["data_dir"])]
    return base_settings | {
        "tasks": tasks,
        "steps": 4,
        "batch_size": 3,
        "eval_limit": 6,
        "max_input_tokens": 40,
    }


def assert_predictions_close(run, expected_run):
    for prediction, expected in zip(run.read_predictions(), expected_run.read_predictions(), strict=True):
        assert prediction.keys() == expected.keys()
        for key, value in expected.items():
            assert prediction[key] == pytest.approx(value, abs=1e-4)


def assert_runs_close(run, expected_run):
    columns = read_log(expected_run.path)[0].keys()
    assert read_log(run.path)[0].keys() == columns
    for column in columns - {"seconds"}:
        values = np.array(read_losses(run.path, column))
        expected = np.array(read_losses(expected_run.path, column))
        if column.endswith("noise_scale"):
            # Logged only above its standard error. That is estimated from random sketches of each matrix, and
            # the native backbone fuses matrices that transformers keeps separate.
            logged_mask = np.isfinite(values) & np.isfinite(expected)
            values = values[logged_mask]
            expected = expected[logged_mask]
        # Conflict estimates subtract the gradient noise, and that cancellation amplifies rounding errors.
        tolerance = 1e-3 if "conflict" in column else 1e-4
        np.testing.assert_allclose(values, expected, rtol=tolerance, atol=1e-6, err_msg=column)
    assert_predictions_close(run, expected_run)
    weights = load_weights(run.path)
    expected_weights = load_weights(expected_run.path)
    # The gradient of a span head's bias is 0 by symmetry, and Adam scales its rounding errors to full steps.
    for files in (weights, expected_weights):
        files.get(SPAN_HEAD_FILE, {}).pop("linear.bias", None)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", SETTINGS_BY_FAMILY)
def test_backbones_give_equal_runs_and_interchangeable_models(family, settings):
    settings |= SETTINGS_BY_FAMILY[family] | {"family": family}
    runs = {
        backbone: t2t_mtl.train(TrainConfig(**settings | {"log_dir": backbone}, backbone=backbone))
        for backbone in ("t5", "transformers")
    }
    assert_runs_close(runs["transformers"], runs["t5"])
    for saving_backbone, loading_backbone in [("t5", "transformers"), ("transformers", "t5")]:
        run = runs[saving_backbone]
        config = EvaluateConfig(model=run.path, backbone=loading_backbone, precision="fp32", eval_limit=6)
        assert_predictions_close(t2t_mtl.evaluate(config), run)


@pytest.mark.parametrize("family", ["text-to-text", "decoders"])
def test_transformers_backbone_resumes_exactly(family, settings, monkeypatch):
    settings |= {"backbone": "transformers", "family": family, "dropout": 0.1, "checkpoint_every": 2}
    expected_run = t2t_mtl.train(TrainConfig(**settings | {"log_dir": "uninterrupted"}))
    run_step = TrainStep.run_step
    steps = []

    def fail_first_run_at_step_3(self, batch, learning_rate, step, loss_scales):
        steps.append(step)
        if len(steps) == 3:
            raise InterruptedError
        return run_step(self, batch, learning_rate, step, loss_scales)

    monkeypatch.setattr(TrainStep, "run_step", fail_first_run_at_step_3)
    with pytest.raises(InterruptedError):
        t2t_mtl.train(TrainConfig(**settings))
    run = t2t_mtl.train(TrainConfig(**settings))
    assert steps == [1, 2, 3, 3, 4]
    assert read_log_without_timings(run.path) == read_log_without_timings(expected_run.path)
    torch.testing.assert_close(load_weights(run.path), load_weights(expected_run.path), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["text-to-text", "decoders"])
def test_sharded_transformers_backbone_equals_one_native_process(family, settings):
    settings |= SETTINGS_BY_FAMILY[family] | {"family": family, "checkpoint_every": 2}
    flags = format_flags(**settings, backbone="transformers", shard=True)
    processes = start_processes(["train", *flags], process_count=2)
    expected_run = t2t_mtl.train(TrainConfig(**settings | {"log_dir": "native"}))
    assert wait_for_exit_codes(processes) == [0, 0], processes[0].stderr_path.read_text()
    assert_runs_close(Run(settings["log_dir"]), expected_run)
