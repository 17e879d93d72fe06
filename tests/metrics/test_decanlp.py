"""decaNLP's metrics, against the values that its reference implementation computed."""

import json

import pytest

from t2t_mtl.metrics import dialogue, sql, text
from t2t_mtl.metrics.predictions import TextPredictions
from t2t_mtl.metrics.scoring import compute_scores

METRIC_NAMES_BY_DECANLP_NAME = {
    "corpus_f1": "cf1",
    "avg_rouge": "rouge",
    "rougeL": "rouge_l",
    "joint_goal_em": "dsem",
    "turn_goal_em": "turn_goal",
    "turn_request_em": "turn_request",
}
# The only intended difference: decaNLP sorts turn ids as strings, which puts the eleventh turn third.
EXPECTED_OVERRIDES = {
    "turn_ids_sort_as_text": {"joint_goal_em": 100 * 10 / 11, "avg_dialogue": 100 * 10 / 11}
}
TEXT_SCORERS = {
    "text": text.score_overlap,
    "corpus_f1": text.score_corpus_f1,
    "bleu": text.score_bleu,
    "rouge": text.score_rouge,
}


def score_dialogue_case(case):
    turns = []
    for turn_id, value, references in zip(
        case["turn_ids"], case["predictions"], case["references"], strict=True
    ):
        _, dialogue_id, turn_number, *_ = turn_id.split("_")
        turns.append((int(turn_number), value, references, dialogue_id))
    turns.sort(key=lambda turn: turn[0])
    _, values, references, dialogue_ids = zip(*turns, strict=True)
    row_scores = dialogue.score_dialogue_state(TextPredictions(values, references, dialogue_ids))
    return row_scores | {"avg_dialogue": (row_scores["dsem"] + row_scores["turn_request"]) / 2}


def score_case(group_name, case):
    """Return the row scores of a golden case, by metric name."""
    if group_name == "dialogue":
        return score_dialogue_case(case)
    if group_name == "logical_form":
        details = [json.dumps(reference) for reference in case["references"]]
        return sql.score_logical_form(TextPredictions(case["predictions"], references=[], details=details))
    return TEXT_SCORERS[group_name](TextPredictions(case["predictions"], case["references"]))


def test_scorers_match_golden_values(reference_directory):
    golden = json.loads((reference_directory / "golden/decanlp_metrics.json").read_text())
    assert sum(map(len, golden["cases"].values())) == 89
    for group_name, cases in golden["cases"].items():
        tolerance = golden["tolerance"].get(group_name, golden["tolerance"]["default"])
        for case in cases:
            row_scores = score_case(group_name, case)
            expected_scores = case["expected"] | EXPECTED_OVERRIDES.get(case["name"], {})
            for decanlp_name, expected in expected_scores.items():
                score = row_scores[METRIC_NAMES_BY_DECANLP_NAME.get(decanlp_name, decanlp_name)].mean()
                assert score == pytest.approx(expected, abs=tolerance), case["name"]


def test_exact_match_ignores_case_and_counts_empty_output_as_invalid():
    predictions = TextPredictions(["Oslo", ""], [["oslo"], ["Bergen"]])
    assert compute_scores(predictions, ["em"]).to_dict() == {"em": 50, "n": 2, "invalid": 1}


def test_logical_form_counts_unparsable_query_as_invalid():
    details = json.dumps({"header": ["Price", "Item"], "sql": {"sel": 1, "agg": 0, "conds": [[0, 2, 30]]}})
    values = ["SELECT Item FROM table WHERE Price < 30", "SELECT Price FROM table", "hello"]
    scores = compute_scores(TextPredictions(values, [["-"]] * 3, [details] * 3), ["lfem"])
    assert scores.to_dict() == pytest.approx({"lfem": 100 / 3, "n": 3, "invalid": 1})


def test_dialogue_state_counts_unparsable_turn_as_invalid():
    values = ["Food: Thai;", "None", "what?"]
    references = [["food: thai;"], ["None"], ["area: east;"]]
    scores = compute_scores(TextPredictions(values, references, ["7"] * 3), ["dsem"])
    assert scores.to_dict() == pytest.approx({"dsem": 200 / 3, "n": 3, "invalid": 1})
