"""The training loop: seeds, model selection, divergence, and the delayed read of an asynchronous device."""

import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import T5ForConditionalGeneration

from t2t_mtl import EvaluateConfig, Run, UserError, evaluate, train
from t2t_mtl.commands.runtime import build_runtime, prepare_tasks
from t2t_mtl.data.train_loader import build_examples
from t2t_mtl.environment import get_rank
from t2t_mtl.errors import SignalInterrupt
from t2t_mtl.kernels.device import CpuProfile
from t2t_mtl.training import selection
from t2t_mtl.training.train_step import StepResult, TrainStep
from tests.support.engines import compute_reference_loss
from tests.support.ranks import run_on_ranks
from tests.support.run_files import read_losses
from tests.support.training import (
    assert_runs_close,
    assert_runs_identical,
    read_checkpoint_steps,
    record_calls,
    send_signal_at_call,
    train_and_stop,
    train_with_settings,
)

BEST_STEP_DATA_SETTINGS = {"tasks": ["demo/y1"], "eval_limit": 30, "precision": "fp32"}
BEST_STEP_SETTINGS = {"steps": 12, "batch_size": 2, "lr": 3e-2, "eval_every": 1, "select": "best"}

pytestmark = pytest.mark.slow


def test_losses_depend_on_seed_but_not_on_evaluation(base_settings):
    settings = base_settings | {"steps": 6, "batch_size": 3, "dropout": 0.2}
    torch.manual_seed(5)
    rng_state = torch.get_rng_state()
    unevaluated_run = train_with_settings(settings, log_dir="unevaluated", eval_every=0)
    evaluated_run = train_with_settings(settings, log_dir="evaluated", eval_every=2, eval_untrained=True)
    reseeded_run = train_with_settings(settings, log_dir="reseeded", seed=1)
    assert read_losses(evaluated_run.path) == read_losses(unevaluated_run.path)
    assert read_losses(reseeded_run.path) != read_losses(evaluated_run.path)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_task_gets_same_examples_alone_as_jointly(base_settings):
    settings = base_settings | {"steps": 4, "batch_size": 3, "lr": 1e-12}
    joint_losses = read_losses(train_with_settings(settings).path, "glue/stsb/loss")
    single_task_run = train_with_settings(settings, tasks=["glue/stsb"], log_dir="single-task")
    assert read_losses(single_task_run.path) == pytest.approx(joint_losses, rel=1e-5)


@pytest.mark.parametrize("mixing", ["proportional", "temperature"])
def test_task_without_examples_in_step_has_no_loss(mixing, base_settings):
    run = train_with_settings(base_settings, steps=12, batch_size=1, mixing=mixing)
    assert 0 < np.isnan(read_losses(run.path, "glue/mnli/loss")).sum() < 12
    assert np.isfinite(read_losses(run.path)).all()
    assert sum(summary["drawn"] for summary in run.evaluation["training"].values()) == 36


def assert_best_step_reported(run):
    dev_scores = read_losses(run.path, "demo/y1/dev/auc")
    assert run.evaluation["step"] == np.argmax(dev_scores) + 1
    assert dev_scores[-1] < max(dev_scores)
    assert run.scores["dev"]["demo/y1"]["auc"] == max(dev_scores)


def test_select_best_exports_best_dev_step(model_directory):
    run = train_with_settings(BEST_STEP_DATA_SETTINGS | BEST_STEP_SETTINGS, model=model_directory)
    assert_best_step_reported(run)
    assert evaluate(EvaluateConfig(**BEST_STEP_DATA_SETTINGS, model=run.path)).scores == run.scores


def test_select_best_per_task_reports_and_exports_each_best_step(model_directory, monkeypatch):
    step_scores = iter([(1, 1), (3, 0), (2, 4), (2, 3), (0, 0), (1, 4.5)])
    monkeypatch.setattr(
        selection,
        "compute_selection_scores",
        lambda _: dict(zip(["demo/y1", "demo/y2"], next(step_scores), strict=True)),
    )
    data_settings = BEST_STEP_DATA_SETTINGS | {"tasks": ["demo/y1", "demo/y2"]}
    settings = (
        data_settings | BEST_STEP_SETTINGS | {"model": model_directory, "select": "best-per-task", "steps": 6}
    )
    train_and_stop(settings, 5)
    run = train_with_settings(settings)
    task_steps = run.evaluation["task_steps"]
    assert (run.evaluation["step"], task_steps) == (3, {"demo/y1": 2, "demo/y2": 6})
    for task_name, metric_name in {"demo/y1": "auc", "demo/y2": "r2"}.items():
        dev_scores = read_losses(run.path, f"{task_name}/dev/{metric_name}")
        assert run.scores["dev"][task_name][metric_name] == dev_scores[task_steps[task_name] - 1]
        exported_scores = evaluate(
            EvaluateConfig(**data_settings | {"tasks": [task_name]}, model=run.path)
        ).scores
        for split, scores in run.scores.items():
            assert exported_scores[split][task_name] == pytest.approx(scores[task_name], rel=1e-4)


def test_early_stopping_ends_run_after_evaluations_without_improvement(model_directory):
    settings = BEST_STEP_DATA_SETTINGS | BEST_STEP_SETTINGS | {"model": model_directory, "early_stopping": 2}
    del settings["select"]
    train_and_stop(settings, 2)
    run = train_with_settings(settings)
    assert_best_step_reported(run)
    assert len(read_losses(run.path)) == run.evaluation["step"] + 2 < settings["steps"]


def test_dev_loss_equals_transformers_loss(base_settings):
    settings = base_settings | {"tasks": ["demo/mood"], "steps": 2, "eval_limit": 9, "dropout": 0.3}
    run = train_with_settings(settings, micro_batch_tokens=100)
    runtime = build_runtime(prepare_tasks(EvaluateConfig(tasks=["demo/mood"], model=run.path), ["dev"]))
    [dev_set] = runtime.build_evaluation_sets(["dev"], 9)
    batch = build_examples(dev_set.task, dev_set.table, runtime.featurizer)
    reference_model = T5ForConditionalGeneration.from_pretrained(run.model_directory)
    expected_loss = compute_reference_loss(reference_model, batch).item()
    assert read_losses(run.path, "demo/mood/dev/loss")[-1] == pytest.approx(expected_loss, rel=1e-5)


def test_epochs_sample_every_example_that_often(base_settings):
    run = train_with_settings(
        base_settings,
        tasks=["demo/mood"],
        train_limit=12,
        batch_size=8,
        epochs=2,
        eval_limit=1,
        schedule="linear",
        warmup=0,
    )
    assert run.config.steps == 3
    assert run.evaluation["training"]["demo/mood"]["epochs"] == 2
    assert read_losses(run.path, "lr") == pytest.approx(np.array([3, 2, 1]) / 3 * run.config.lr)
    assert train(run.config).path == run.path


def test_adafactor_resumes_exactly_and_shards(short_run_settings, tmp_path):
    settings = short_run_settings | {
        "optimizer": "adafactor",
        "family": "heads",
        "steps": 4,
        "weight_decay": 0.1,
    }
    expected_run = train_with_settings(settings, log_dir="uninterrupted")
    train_with_stop(settings, 2)
    assert_runs_identical(settings["log_dir"], expected_run.path)
    run_on_ranks(train_with_stop, settings | {"shard": True, "log_dir": tmp_path / "sharded"}, 2)
    assert_runs_close(tmp_path / "sharded", expected_run.path)


def train_with_stop(settings, step_count):
    train_and_stop(settings, step_count)
    train_with_settings(settings)


@pytest.mark.parametrize(
    "overrides", [{}, {"shard": True}, {"engine": "static"}], ids=["replicated", "sharded", "static"]
)
def test_select_best_restores_weights_on_both_ranks(overrides, model_directory, tmp_path):
    """The best weights come from a checkpoint, and each rank predicts half of the reported rows with them."""
    settings = BEST_STEP_DATA_SETTINGS | BEST_STEP_SETTINGS | overrides
    settings |= {"model": model_directory, "log_dir": tmp_path / "run", "steps": 4}
    run_on_ranks(train_with_stop, settings, 4)
    run = Run(tmp_path / "run")
    assert run.evaluation["step"] < 4
    assert_best_step_reported(run)
    exported_scores = evaluate(EvaluateConfig(**BEST_STEP_DATA_SETTINGS, model=run.path)).scores
    for split, scores in run.scores.items():
        assert exported_scores[split]["demo/y1"] == pytest.approx(scores["demo/y1"], rel=1e-4)


def test_non_finite_loss_stops_run_with_finite_checkpoint(base_settings):
    run = Run(base_settings["log_dir"])
    with pytest.raises(UserError, match=r"glue/sst2.* (not finite|diverged.*) at step \d+"):
        train_with_settings(base_settings, steps=20, batch_size=2, lr=1e30, checkpoint_every=1)
    assert all(tensor.isfinite().all() for tensor in load_file(run.checkpoint_path).values())
    assert not (run.path / "evaluation.json").exists()


@pytest.mark.parametrize("overrides", [{}, {"balancer": "mgda"}, {"family": "heads"}], ids=str)
def test_divergence_error_names_task_and_step(overrides, short_run_settings):
    with pytest.raises(UserError, match=r"glue/\w+.* at step \d\. The last checkpoint is kept"):
        train_with_settings(short_run_settings | overrides, checkpoint_every=1, lr=1e4)
    assert not Run(short_run_settings["log_dir"]).is_finished


def test_delayed_read_does_not_change_run(short_run_settings, monkeypatch):
    settings = short_run_settings | {
        "checkpoint_every": 0,
        "dropout": 0.1,
        "select": "best",
        "grad_clip": 0.5,
    }
    settings |= {
        "balancer": "pcgrad",
        "conflict_every": 5,
        "conflict_large_batch": 4,
        "conflict_small_batch": 1,
    }
    expected_run = train_with_settings(settings, log_dir="synchronous")
    monkeypatch.setattr(CpuProfile, "is_asynchronous", True)
    queued_steps = record_calls(monkeypatch, TrainStep, "run_step")
    queued_counts = []
    record_calls(monkeypatch, StepResult, "read_values", lambda _: queued_counts.append(len(queued_steps)))
    run = train_with_settings(settings)
    # Each step is read after the next is queued, except 4, 5 and 8, whose weights are measured.
    assert queued_counts == [2, 3, 4, 4, 5, 7, 8, 8]
    assert_runs_identical(run.path, expected_run.path)


@pytest.mark.parametrize(
    ("diverged_step", "has_stop_signal"),
    [(3, False), (4, False), (3, True)],
    ids=["before-checkpoint-step", "at-checkpoint-step", "with-stop-signal"],
)
def test_delayed_read_reports_diverged_step_without_saving_it(
    diverged_step, has_stop_signal, short_run_settings, monkeypatch
):
    def scale_logits(step):
        """Keep the weights finite, so that only the check of the loss can prevent a checkpoint."""
        if step == diverged_step:
            train_step, *_ = calls[-1]
            train_step.model.backbone.decoder.stack.norm.weight.data *= 1e8

    monkeypatch.setattr(CpuProfile, "is_asynchronous", True)
    calls = record_calls(monkeypatch, TrainStep, "run_step", scale_logits)
    if has_stop_signal:
        send_signal_at_call(monkeypatch, TrainStep, "run_step", diverged_step)
    with pytest.raises(
        UserError, match=rf"has diverged.* at step {diverged_step}\. The last checkpoint is kept"
    ):
        train_with_settings(short_run_settings)
    assert read_checkpoint_steps(short_run_settings["log_dir"]) == (2, {2})
    assert len(read_losses(short_run_settings["log_dir"])) == diverged_step - 1


def stop_and_resume_with_delayed_read(settings, signaled_rank, expected_step):
    expected_run = train_with_settings(settings, log_dir="uninterrupted")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(CpuProfile, "is_asynchronous", True)
        if get_rank() == signaled_rank:
            send_signal_at_call(monkeypatch, TrainStep, "run_step", 2)
        with pytest.raises(SignalInterrupt) as interrupt:
            train_with_settings(settings)
        assert interrupt.value.signal_number == signal.SIGTERM
        assert read_checkpoint_steps(settings["log_dir"]) == (expected_step, {expected_step})
        run = train_with_settings(settings)
    assert_runs_identical(run.path, expected_run.path)


def test_delayed_read_saves_consistent_checkpoint_on_signal(short_run_settings):
    settings = short_run_settings | {"checkpoint_every": 0, "dropout": 0.1}
    stop_and_resume_with_delayed_read(settings, signaled_rank=0, expected_step=2)


def test_delayed_read_saves_consistent_checkpoint_on_signal_to_one_rank(short_run_settings):
    """The ranks read their agreement on the signal one step late."""
    settings = short_run_settings | {"checkpoint_every": 0, "dropout": 0.1}
    run_on_ranks(stop_and_resume_with_delayed_read, settings, 1, 3)
