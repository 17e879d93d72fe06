"""The names and ids that Weights & Biases receives. Its client is replaced by a recorder."""

import shutil
from unittest.mock import Mock

import pytest
from accelerate import tracking

from t2t_mtl.training import trackers
from tests.support.training import train_and_stop, train_with_settings

SETTINGS = {"tasks": ["demo/y2"], "family": "numeric", "steps": 3, "eval_limit": 2, "trackers": ["wandb"]}


@pytest.fixture
def tracker_class(monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", Mock())
    monkeypatch.setattr(tracking, "WandBTracker", Mock())
    return tracking.WandBTracker


def test_wandb_id_is_kept_only_by_resumed_run(tracker_class):
    train_and_stop(SETTINGS, step_count=1, log_dir="run")
    train_with_settings(SETTINGS, log_dir="run")
    shutil.rmtree("run")
    train_with_settings(SETTINGS, log_dir="run", lr=0.01)
    first_id, resumed_id, new_id = (call.kwargs["id"] for call in tracker_class.call_args_list)
    assert first_id == resumed_id != new_id


def test_wandb_name_distinguishes_methods_of_sweep(tracker_class):
    train_with_settings(SETTINGS, log_dir="study/joint/seed-0")
    assert tracker_class.call_args.kwargs["name"] == "study/joint/seed-0"
