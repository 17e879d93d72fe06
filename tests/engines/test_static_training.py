"""The static engine through `train` and `predict` in one process, on a CPU and on a GPU.

These tests need no network, and neither `datasets` nor `rouge-score`.
"""

import json
import os
import subprocess
import sys
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch

import t2t_mtl
from t2t_mtl import Run, TrainedModel
from t2t_mtl.engines import static
from t2t_mtl.kernels.static.backend import StaticBackend
from tests.support.datasets import generate_sentences, write_custom_task
from tests.support.run_files import read_losses
from tests.support.subprocesses import format_flags
from tests.support.training import (
    assert_predictions_close,
    assert_runs_close,
    assert_runs_identical,
    train_and_stop,
    train_with_settings,
)

STATIC_RECORD = {"name": "static", "fallback_reason": None}
TEXT_FAMILIES = ["text-to-text", "decoders", "heads"]
CONFLICT_SETTINGS = {"conflict_every": 3, "conflict_large_batch": 8, "conflict_small_batch": 2}
# With one example for each task on average, some task has none in most steps.
IDLE_TASK_SETTINGS = {"batch_size": 1, "mixing": "proportional"}
EQUIVALENCE_CASES = {
    "text-to-text-greedy": {"micro_batch_tokens": 90, "conflict_decoder": True, "grad_clip": 0.5},
    "text-to-text-rank-beams": {"balancer": "pcgrad", "scoring": "rank", "beams": 3},
    "decoders": {"family": "decoders", "balancer": "imtl-g", "scoring": "rank", "beams": 2},
    "decoders-idle": {"family": "decoders", "select": "best", "eval_every": 2} | IDLE_TASK_SETTINGS,
    "heads": {"family": "heads", "balancer": "pcgrad", "micro_batch_tokens": 40, "beams": 2},
    "heads-idle": {"family": "heads", "balancer": "mean"} | IDLE_TASK_SETTINGS,
}

pytestmark = pytest.mark.slow


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_type(request):
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("The package selects the GPU, unless CUDA_VISIBLE_DEVICES is empty.")
    return request.param


@pytest.fixture
def large_adam_epsilon(monkeypatch):
    """With its default epsilon, Adam turns the rounding error of a gradient near 0 into a full update."""
    monkeypatch.setattr(torch.optim, "AdamW", partial(torch.optim.AdamW, eps=1e-3))


@pytest.fixture
def settings(base_settings, tmp_path):
    """Return the settings of a short run on a classification, a regression, a generation and a span task."""
    sentences = generate_sentences(np.random.default_rng(0), 40)
    lines = ["text,label\n", *(f"{sentence},{sentence.split()[-1]}\n" for sentence in sentences)]
    task_paths = [
        write_custom_task(
            tmp_path, "".join(lines), test_content="".join(lines[:5]), name=kind, kind=kind, metrics=["em"]
        )
        for kind in ("generation", "span")
    ]
    return base_settings | {
        "tasks": ["glue/sst2", "glue/stsb", *task_paths],
        "steps": 4,
        "batch_size": 3,
        "eval_limit": 4,
        "eval_every": 0,
        "conflict_every": 0,
    }


@pytest.mark.parametrize("case", EQUIVALENCE_CASES)
@pytest.mark.usefixtures("large_adam_epsilon")
def test_static_run_equals_eager_run(case, device_type, settings):
    settings |= CONFLICT_SETTINGS | EQUIVALENCE_CASES[case]
    eager_run = train_with_settings(settings, engine="eager", log_dir="eager")
    static_run = train_with_settings(settings, engine="static")
    assert eager_run.evaluation["engine"] == {"name": "eager", "fallback_reason": None}
    assert static_run.evaluation["engine"] == STATIC_RECORD
    assert static_run.evaluation["hardware"]["device"] == device_type
    assert len(static_run.conflict) == 1
    assert_runs_close(static_run.path, eager_run.path)


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_static_predict_equals_eager_predict(family, device_type, settings, caplog):
    run = train_with_settings(settings, family=family, engine="eager", eval_limit=1)
    sentences = generate_sentences(np.random.default_rng(1), 19, max_word_count=30)
    rows = [{"sentence": sentence, "text": sentence} for sentence in sentences]
    for task, beam_count in [("glue/sst2", None), ("generation", 3)]:
        records = {
            engine: TrainedModel(run.path, task, engine=engine, precision="fp32", beams=beam_count).predict(
                rows
            )
            for engine in ("eager", "static")
        }
        assert_predictions_close(records["static"], records["eager"])
    assert "Using the eager engine" not in caplog.text


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_resumed_static_run_with_dropout_is_identical(family, precision, device_type, settings):
    """On a GPU, the resumed run launches kernels directly in steps where the other run replays graphs."""
    settings |= {
        "family": family,
        "precision": precision,
        "engine": "static",
        "dropout": 0.1,
        "eval_limit": 1,
    }
    settings["steps"] = 8 if device_type == "cuda" else 4
    expected_run = train_with_settings(settings, log_dir="uninterrupted")
    train_and_stop(settings, settings["steps"] // 2)
    resumed_run = train_with_settings(settings)
    assert resumed_run.evaluation["engine"] == STATIC_RECORD
    assert_runs_identical(resumed_run.path, expected_run.path)


@pytest.mark.parametrize(("first_engine", "second_engine"), [("eager", "static"), ("static", "eager")])
@pytest.mark.usefixtures("large_adam_epsilon")
def test_checkpoint_resumes_on_other_engine(first_engine, second_engine, device_type, settings):
    settings |= IDLE_TASK_SETTINGS | {"family": "heads", "steps": 6, "select": "best", "eval_every": 2}
    expected_run = train_with_settings(settings, engine="eager", log_dir="uninterrupted")
    train_and_stop(settings, 3, engine=first_engine)
    first_timings = read_losses(settings["log_dir"], "seconds")
    resumed_run = train_with_settings(settings, engine=second_engine)
    assert read_losses(resumed_run.path, "seconds")[:3] == first_timings
    assert resumed_run.evaluation["engine"] == {"name": second_engine, "fallback_reason": None}
    assert_runs_close(resumed_run.path, expected_run.path)


@pytest.mark.gpu
def test_gpu_checkpoint_resumes_on_cpu(settings):
    settings |= {"steps": 6}
    expected_run = train_with_settings(settings, log_dir="uninterrupted")
    train_and_stop(settings, 3)
    import_paths = [str(Path(t2t_mtl.__file__).parents[1]), *filter(None, sys.path)]
    process = subprocess.run(
        [sys.executable, "-m", "t2t_mtl", "train", *format_flags(**settings)],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(import_paths)},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    assert "Resuming after step 3." in process.stderr
    assert Run(settings["log_dir"]).evaluation["hardware"]["device"] == "cpu"
    assert read_losses(settings["log_dir"]) == pytest.approx(read_losses(expected_run.path), rel=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_auto_engine_on_gpu_is_static_and_close_to_fp32(family, settings):
    settings |= CONFLICT_SETTINGS | {"family": family}
    fp32_run = train_with_settings(settings, engine="eager", log_dir="fp32")
    run = train_with_settings(settings, precision="auto")
    assert run.evaluation["engine"] == STATIC_RECORD
    assert read_losses(run.path) == pytest.approx(read_losses(fp32_run.path), rel=0.05)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"shard": True}, "--shard"),
        ({"activation_checkpointing": True}, "--activation-checkpointing"),
        ({"family": "numeric", "tasks": ["demo/y1", "demo/y2"]}, "the numeric family"),
    ],
    ids=["shard", "activation-checkpointing", "numeric"],
)
def test_unsupported_setting_selects_eager_engine(overrides, reason, device_type, settings, caplog):
    run = train_with_settings(settings | overrides, engine="static", steps=1, eval_limit=1)
    record = json.loads((run.path / "evaluation.json").read_text())["engine"]
    assert record["name"] == "eager"
    assert reason in record["fallback_reason"]
    assert f"Using the eager engine instead of the static one: {record['fallback_reason']}." in caplog.text


def get_backend_class(device_type):
    if device_type == "cpu":
        return StaticBackend
    from t2t_mtl.kernels.cuda.backend import CudaBackend  # It imports Triton.

    return CudaBackend


def inject_wrong_gradient(monkeypatch, backend_class):
    add_weight_gradient = backend_class._add_weight_gradient

    def add_scaled_gradient(backend, weight, output_gradient, inputs):
        add_weight_gradient(backend, weight, 1.1 * output_gradient, inputs)

    monkeypatch.setattr(backend_class, "_add_weight_gradient", add_scaled_gradient)


def inject_stale_replay(monkeypatch, backend_class):
    """From its third call on, run a pass on the inputs of that call, as a graph that captured them would."""
    run_pass = static._run_pass
    call_counters = {}
    captured_buffers = {}

    def run_stale_pass(model, kernels, key, input_buffer):
        if next(call_counters.setdefault(key, count(1))) >= 3:
            input_buffer = captured_buffers.setdefault(key, input_buffer.clone())
        return run_pass(model, kernels, key, input_buffer)

    monkeypatch.setattr(static, "_run_pass", run_stale_pass)
    monkeypatch.setattr(backend_class, "build_replayable", lambda _backend, function: function)


def inject_kernel_error(monkeypatch, backend_class):
    def raise_error(*_arguments):
        raise RuntimeError("The kernel does not compile")

    monkeypatch.setattr(backend_class, "_add_weight_gradient", raise_error)


@pytest.mark.parametrize(
    ("inject_fault", "reason"),
    [
        (inject_wrong_gradient, "differs from the eager engine"),
        (inject_stale_replay, "differs from its first run"),
        (inject_kernel_error, "RuntimeError: The kernel does not compile"),
    ],
    ids=["gradient", "replay", "exception"],
)
@pytest.mark.usefixtures("large_adam_epsilon")
def test_failed_startup_check_falls_back_to_eager_engine(
    inject_fault, reason, device_type, settings, monkeypatch, caplog
):
    settings |= {"family": "heads", "dropout": 0.1, "steps": 2, "eval_limit": 2}
    eager_run = train_with_settings(settings, engine="eager", log_dir="eager")
    inject_fault(monkeypatch, get_backend_class(device_type))
    run = train_with_settings(settings, engine="static")
    assert run.evaluation["engine"]["name"] == "eager"
    assert reason in run.evaluation["engine"]["fallback_reason"]
    assert reason in caplog.text
    if device_type == "cpu":
        assert_runs_identical(run.path, eager_run.path)
    else:  # The eager engine's sums have no fixed order on a GPU.
        assert_runs_close(run.path, eager_run.path)
