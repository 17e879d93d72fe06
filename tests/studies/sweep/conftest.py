from pathlib import Path

import pytest
import yaml

import t2t_mtl
from t2t_mtl import SweepConfig
from t2t_mtl.studies.sweep import command
from t2t_mtl.studies.sweep.worker import execute_request
from t2t_mtl.training.train_step import TrainStep


@pytest.fixture
def study_settings(model_directory, glue_directory):
    """Return the `base` of a study whose runs take about a second."""
    return {
        "model": str(model_directory),
        "data_dir": str(glue_directory),
        "tasks": ["glue/sst2", "glue/mnli", "glue/mnli-mm"],
        "steps": 3,
        "batch_size": 2,
        "precision": "fp32",
        "eval_limit": 4,
    }


@pytest.fixture
def write_study():
    """Return a function that writes its keyword arguments to a study file, and returns the file name."""

    def write_study_file(**study_keys):
        Path("study.yaml").write_text(yaml.safe_dump(study_keys, sort_keys=False))
        return "study.yaml"

    return write_study_file


@pytest.fixture
def run_study(write_study, monkeypatch):
    """Return a function that sweeps a study into `out`, with its jobs executed in this process."""

    def run_jobs(take_ready_job, _environments, _progress_bar):
        while job := take_ready_job():
            yield job, execute_request(job.build_request())

    def sweep_study(*, keep_models=True, **study_keys):
        config = SweepConfig(study=write_study(**study_keys), log_dir="out", keep_models=keep_models)
        return t2t_mtl.sweep(config)

    monkeypatch.setattr(command, "run_jobs", run_jobs)
    return sweep_study


@pytest.fixture
def trained_steps(monkeypatch):
    """Return a list to which every optimizer step appends its number."""
    steps = []
    original_run_step = TrainStep.run_step

    def run_step(train_step, batch, learning_rate, step, *arguments):
        steps.append(step)
        return original_run_step(train_step, batch, learning_rate, step, *arguments)

    monkeypatch.setattr(TrainStep, "run_step", run_step)
    return steps
