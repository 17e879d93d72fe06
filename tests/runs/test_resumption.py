"""A repeated command continues its stored run, whatever the hardware and the Hub now suggest."""

import shutil
from pathlib import Path

import pytest

from t2t_mtl import Run, TrainConfig, UserError
from t2t_mtl.commands.runtime import prepare_tasks
from t2t_mtl.kernels.device import CpuProfile
from t2t_mtl.pretrained import model_source
from t2t_mtl.runs.resumption import validate_planned_run
from t2t_mtl.training.train_step import TrainStep
from tests.support.training import record_calls, train_and_stop, train_with_settings

FIRST_COMMIT = "a" * 40
SECOND_COMMIT = "b" * 40
SETTINGS = {"tasks": ["demo/mood"], "model": "example/tiny", "steps": 3, "batch_size": 2, "eval_limit": 1}


@pytest.fixture
def branches(model_directory, tmp_path, monkeypatch):
    """Replace the Hub by two commits with the same files. Return the mutable commit of each branch."""
    commits_by_branch = {"main": FIRST_COMMIT}
    for commit in (FIRST_COMMIT, SECOND_COMMIT):
        shutil.copytree(model_directory, tmp_path / commit)

    def fetch_snapshot(_repository_id, _repository_type, revision, *_arguments, **_options):
        return tmp_path / commits_by_branch.get(revision or "main", revision)

    monkeypatch.setattr(model_source, "fetch_snapshot", fetch_snapshot)
    monkeypatch.setattr(CpuProfile, "has_fast_bf16", lambda _profile: False)
    return commits_by_branch


@pytest.mark.parametrize(
    "overrides",
    [{}, {"log_dir": "runs/named"}, {"model_revision": "main"}],
    ids=["default", "named", "branch"],
)
def test_run_resumes_with_recorded_revision_and_precision(overrides, branches, monkeypatch):
    settings = SETTINGS | overrides
    train_and_stop(settings, step_count=1)
    branches["main"] = SECOND_COMMIT
    monkeypatch.setattr(CpuProfile, "has_fast_bf16", lambda _profile: True)
    step_calls = record_calls(monkeypatch, TrainStep, "run_step")
    train_and_stop(settings, step_count=1)
    run = train_with_settings(settings)
    assert train_with_settings(settings) == run
    assert len(step_calls) == 2
    assert list(Path("runs").resolve().iterdir()) == [run.path]
    assert (run.evaluation["model"]["revision"], run.config.precision) == (FIRST_COMMIT, "fp32")


@pytest.mark.usefixtures("branches")
def test_other_explicit_revision_or_precision_is_another_run():
    train_and_stop(SETTINGS, step_count=1, model_revision=SECOND_COMMIT)
    [directory] = Path("runs").resolve().iterdir()
    with pytest.raises(UserError, match=r"model differed \(revision\)"):
        train_with_settings(SETTINGS, log_dir=directory, model_revision=FIRST_COMMIT)
    with pytest.raises(UserError, match="precision is fp32 there and bf16 here"):
        train_with_settings(SETTINGS, log_dir=directory, precision="bf16")
    assert train_with_settings(SETTINGS).evaluation["model"]["revision"] == FIRST_COMMIT
    assert not Run(directory).is_finished


def test_planned_run_is_accepted_after_new_commit_but_not_with_other_settings(branches):
    config = TrainConfig(**SETTINGS, log_dir="run")
    train_and_stop(SETTINGS, step_count=1, log_dir="run")
    branches["main"] = SECOND_COMMIT
    prepared = prepare_tasks(config, ["train", "dev", "test"])
    validate_planned_run(Run(config.log_dir), config, prepared.tasks, prepared.source)
    with pytest.raises(UserError, match="seed is 0 there and 1 here"):
        validate_planned_run(
            Run(config.log_dir), config.model_copy(update={"seed": 1}), prepared.tasks, prepared.source
        )
