import json
from pathlib import Path

import pytest

import t2t_mtl
from t2t_mtl import EvaluateConfig, Run, TrainConfig, UserError
from t2t_mtl.runs.discovery import find_runs
from t2t_mtl.runs.schema import EvaluationRecord
from tests.support.run_factory import create_finished_run

COMMON_KEYS = ["lost_text", "notes", "model", "data", "versions", "hardware", "engine"]


def test_records_reproduce_stored_json_exactly():
    runs = [run for run in find_runs([Path(__file__).parent]) if run.is_finished]
    assert runs
    for run in runs:
        evaluation = {"format": 1, **run.read_evaluation().to_dict()}
        provenance = {"format": 1, "command": run.provenance["command"], **run.read_provenance().to_dict()}
        assert json.dumps(evaluation) == json.dumps(run.evaluation)
        assert json.dumps(provenance) == json.dumps(run.provenance)


def test_template_scores_round_trip(tmp_path):
    templates = {"test": {"task": {"first": {"f1": 50.0, "n": 4, "invalid": 1, "held_out": True}}}}
    stored_evaluation = create_finished_run(tmp_path / "run", {"task": 30}).evaluation
    evaluation = EvaluationRecord.model_validate(stored_evaluation | {"templates": templates})
    template_scores = evaluation.template_scores["test"]["task"]["first"]
    assert template_scores.is_held_out
    assert template_scores.scores.values == {"f1": 50.0}
    assert json.dumps(evaluation.to_dict()["templates"]) == json.dumps(templates)


@pytest.mark.parametrize(
    "scores",
    [{"n": 40, "invalid": 0}, {"accuracy": "high", "n": 40}, {"accuracy": float("nan"), "n": 40}, []],
)
def test_damaged_scores_raise_user_error(scores, tmp_path):
    run = create_finished_run(tmp_path / "run", {"task": 30})
    (run.path / "evaluation.json").write_text(
        json.dumps(run.evaluation | {"scores": {"test": {"task": scores}}})
    )
    with pytest.raises(UserError, match=r"evaluation\.json is damaged: .*scores\.test\.task"):
        Run(run.path).read_evaluation()


def test_evaluate_stores_format_1_keys(base_settings):
    evaluation = t2t_mtl.evaluate(EvaluateConfig(**base_settings, engine="eager")).evaluation
    assert list(evaluation) == ["format", "scores", "totals", "templates", "seconds", *COMMON_KEYS]
    assert evaluation["engine"] == {"name": "eager", "fallback_reason": None}


def test_train_stores_format_1_keys(base_settings):
    evaluation = t2t_mtl.train(TrainConfig(**base_settings, steps=1, eval_untrained=True)).evaluation
    training_keys = ["step", "seconds", "training", "added_characters", "shown", "untrained_scores"]
    assert list(evaluation) == ["format", "scores", "totals", "templates", *training_keys, *COMMON_KEYS]
