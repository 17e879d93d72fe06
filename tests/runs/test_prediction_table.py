"""`Run.predictions` pairs each prediction with its own inputs, or with none."""

from pathlib import Path

import pytest

import t2t_mtl
from t2t_mtl.runs.directory import INPUTS_FILE

LINES = [f"{row},{row % 7}.5,{row % 2}" for row in range(40)]


def write_rows(lines):
    Path("rows.csv").write_text("\n".join(["number,reference,label", *lines]))


@pytest.fixture
def run():
    write_rows(LINES)
    Path("task.yaml").write_text(
        "{name: parity, kind: classification, source: rows.csv, inputs: [number, reference], target: label, "
        "hold_out: {dev: 0.2, test: 0.4}}"
    )
    return t2t_mtl.train(t2t_mtl.TrainConfig(tasks=["task.yaml"], family="numeric", steps=1, eval_limit=10))


def test_predictions_have_inputs_after_data_is_deleted(run):
    Path("rows.csv").unlink()
    table = run.predictions
    assert list(table.columns[:6]) == ["task", "split", "index", "number", "input.reference", "prediction"]
    assert table["prediction"].tolist() == [record["prediction"] for record in run.read_predictions()]
    assert table["reference"].astype(int).tolist() == (table["number"] % 2).tolist()
    assert table["input.reference"].tolist() == (table["number"] % 7 + 0.5).tolist()


def test_run_without_stored_inputs_reads_unchanged_data(run):
    expected = run.predictions
    (run.path / INPUTS_FILE).unlink()
    assert run.predictions.equals(expected)


@pytest.mark.parametrize("lines", [None, LINES[::-1], [f"1{line}" for line in LINES]])
def test_run_without_stored_inputs_omits_those_of_changed_data(run, lines, caplog):
    (run.path / INPUTS_FILE).unlink()
    if lines is None:
        Path("rows.csv").unlink()
    else:
        write_rows(lines)
    table = run.predictions
    assert "number" not in table
    assert len(table) == len(run.read_predictions())
    assert "The predictions of parity lack inputs" in caplog.text
