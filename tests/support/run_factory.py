"""Finished run directories with specified scores, written without training."""

import json

import numpy as np

from t2t_mtl import Run, TrainConfig
from t2t_mtl.runs.schema import EvaluationRecord, Provenance

EXAMPLE_COUNT = 40


def create_finished_run(
    run_directory,
    scores,
    *,
    test_fingerprint="rows",
    train_fingerprint="train",
    metric="accuracy",
    seen_benchmarks=False,
    invalid_count=0,
    **settings,
):
    """Write a finished training run, and return its `Run`.

    `scores` maps each task name to its per-example scores, or to the number of correct predictions out of
    `EXAMPLE_COUNT`. `settings` are passed to `TrainConfig`.
    """
    row_scores = {task_name: _build_row_scores(task_scores) for task_name, task_scores in scores.items()}
    task_names = list(row_scores)
    provenance = {
        "tasks": {task_name: {"kind": "classification"} for task_name in task_names},
        "prompts": dict.fromkeys(task_names, "prompts"),
        "data": {
            task_name: {"train": train_fingerprint, "test": test_fingerprint} for task_name in task_names
        },
        "model": {"revision": "weights", "seen_benchmarks": seen_benchmarks},
    }
    test_scores = {
        task_name: {metric: values.mean(), "n": len(values), "invalid": invalid_count}
        for task_name, values in row_scores.items()
    }
    evaluation = {
        "scores": {"test": test_scores},
        "seconds": {"training": 10.0, "evaluation": 1.0},
        "training": {task_name: {"rows": 100} for task_name in task_names},
        "notes": {},
        "model": provenance["model"],
        "data": provenance["data"],
    }
    run = Run(run_directory)
    config = TrainConfig(tasks=task_names, **settings)
    with run.lock_directory(config, Provenance.model_validate(provenance)):
        run.write_results(
            EvaluationRecord.model_validate(evaluation),
            predictions=[],
            row_scores={"test": row_scores},
            error_examples=[],
        )
    return run


def update_file(run, file_name, **keys):
    """Replace top-level keys of one of the JSON files of `run`."""
    path = run.path / file_name
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def _build_row_scores(task_scores):
    if np.isscalar(task_scores):
        return np.where(np.arange(EXAMPLE_COUNT) < task_scores, 100.0, 0.0)
    return np.array(task_scores, float)
