import json
import zipfile

import pyarrow.parquet as pq
import pytest

import t2t_mtl
from t2t_mtl import EvaluateConfig, SubmitConfig, TrainConfig, UserError
from t2t_mtl.cli.main import main
from tests.support.run_files import read_predictions
from tests.support.superglue import SYNTHETIC_TASKS, write_original_files

# The rows that are taken from each split of the reference data.
REFERENCE_ROW_COUNT = 24
EXPECTED_ROW_COUNTS = {
    "CoLA": 1063,
    "SST-2": 1821,
    "QQP": 390965,
    "QNLI": 5463,
    "WNLI": 146,
    **dict.fromkeys(["MRPC", "STS-B", "MNLI-m", "MNLI-mm", "AX", "RTE"], REFERENCE_ROW_COUNT),
}
# By SuperGLUE file, the submitted labels that differ from the task's own.
SUBMITTED_LABELS = {
    "BoolQ": {"False": "false", "True": "true"},
    "WiC": {"False": "false", "True": "true"},
    "COPA": {"choice1": 0, "choice2": 1},
    "MultiRC": {"False": 0, "True": 1},
}


def read_submission(path):
    """Return the predictions of each TSV file by its stem, after checking its header and index column."""
    predictions_by_file = {}
    with zipfile.ZipFile(path) as archive:
        for file_name in archive.namelist():
            header, *rows = (line.split("\t") for line in archive.read(file_name).decode().splitlines())
            assert file_name.endswith(".tsv")
            assert header == ["index", "prediction"]
            assert [int(index) for index, _ in rows] == list(range(len(rows)))
            predictions_by_file[file_name.removesuffix(".tsv")] = [prediction for _, prediction in rows]
    return predictions_by_file


def write_first_glue_rows(reference_directory, data_directory):
    for config_name in ("mnli", "ax", "stsb", "mrpc", "rte"):
        (data_directory / "glue" / config_name).mkdir(parents=True)
        for path in (reference_directory / "data/glue" / config_name).glob("*.parquet"):
            table = pq.read_table(path).slice(0, REFERENCE_ROW_COUNT)
            pq.write_table(table, data_directory / "glue" / config_name / path.name)
    return data_directory


@pytest.mark.slow
@pytest.mark.parametrize("family", ["heads", "text-to-text"])
def test_submit_writes_all_files_with_run_predictions(
    family, reference_directory, model_directory, tmp_path, capsys
):
    config = TrainConfig(
        tasks=["glue/mnli", "glue/stsb", "glue/mrpc", "glue/rte"],
        family=family,
        model=model_directory,
        data_dir=write_first_glue_rows(reference_directory, tmp_path),
        steps=1,
        eval_limit=2,
    )
    run = t2t_mtl.train(config)
    assert main(["submit", "--model", str(run.path), "--output", "glue.zip"]) == 0
    stderr = capsys.readouterr().err
    assert "WNLI.tsv: a constant prediction" in stderr
    assert f"RTE.tsv: the data has {REFERENCE_ROW_COUNT} rows" in stderr
    submission = read_submission("glue.zip")
    assert {name: len(predictions) for name, predictions in submission.items()} == EXPECTED_ROW_COUNTS
    assert all(0 <= float(prediction) <= 5 for prediction in submission["STS-B"])

    evaluation_run = t2t_mtl.evaluate(
        EvaluateConfig(model=run.path, tasks=["glue/mrpc", "glue/rte"], eval_splits=["submission"])
    )
    class_names = [record["prediction"] for record in read_predictions(evaluation_run.path)]
    mrpc_class_names = class_names[:REFERENCE_ROW_COUNT]
    rte_class_names = class_names[REFERENCE_ROW_COUNT:]
    # An invalid output becomes class 0, regardless of MRPC's public label.
    assert submission["MRPC"] == ["1" if name == "equivalent" else "0" for name in mrpc_class_names]
    assert submission["RTE"] == [name or "entailment" for name in rte_class_names]
    with pytest.raises(UserError, match="exists already"):
        t2t_mtl.submit(SubmitConfig(model=run.path, output="glue.zip"))


def test_submit_predicts_unlabeled_tsv_file(tmp_path, model_directory):
    (tmp_path / "glue/CoLA").mkdir(parents=True)
    (tmp_path / "glue/CoLA/test.tsv").write_text("index\tsentence\n0\tthe cat\n1\ta dog\n")
    config = SubmitConfig(
        model=model_directory, tasks=["glue/cola"], data_dir=tmp_path, scoring="rank", output="output.zip"
    )
    assert len(read_submission(t2t_mtl.submit(config))["CoLA"]) == 2


def read_json_submission(path):
    with zipfile.ZipFile(path) as archive:
        return {
            file_name.removesuffix(".jsonl"): list(map(json.loads, archive.read(file_name).splitlines()))
            for file_name in archive.namelist()
        }


@pytest.mark.slow
def test_submit_writes_superglue_files_with_official_ids_and_labels(tmp_path, model_directory):
    settings = {"model": model_directory, "data_dir": write_original_files(tmp_path), "scoring": "rank"}
    submission = read_json_submission(
        t2t_mtl.submit(SubmitConfig(tasks=["superglue"], output="output.zip", **settings))
    )
    task_names = [f"superglue/{name}" for name in SYNTHETIC_TASKS]
    run = t2t_mtl.evaluate(EvaluateConfig(tasks=task_names, eval_splits=["submission"], **settings))
    expected_labels = {task.directory_name: [] for task in SYNTHETIC_TASKS.values()}
    for record in read_predictions(run.path):
        file_stem = SYNTHETIC_TASKS[record["task"].removeprefix("superglue/")].directory_name
        prediction = record["prediction"]
        expected_labels[file_stem].append(SUBMITTED_LABELS.get(file_stem, {}).get(prediction, prediction))

    first_label, second_label, third_label = expected_labels.pop("MultiRC")
    expected_questions = [
        {"idx": 2, "answers": [{"idx": 5, "label": first_label}, {"idx": 6, "label": second_label}]},
        {"idx": 3, "answers": [{"idx": 7, "label": third_label}]},
    ]
    assert submission.pop("MultiRC") == [{"idx": 4, "passage": {"questions": expected_questions}}]
    assert submission == {
        file_stem: [
            {"idx": row_id, "label": label}
            for row_id, label in enumerate(labels, 3 if file_stem == "ReCoRD" else 7)
        ]
        for file_stem, labels in expected_labels.items()
    }


def test_submit_reports_superglue_files_without_data(tmp_path, model_directory, caplog):
    write_original_files(tmp_path)
    (tmp_path / "superglue/AX-g/AX-g.jsonl").unlink()
    (tmp_path / "superglue/MultiRC/test.jsonl").unlink()
    config = SubmitConfig(
        model=model_directory, tasks=["superglue/rte"], data_dir=tmp_path, output="output.zip"
    )
    submission = read_json_submission(t2t_mtl.submit(config))
    assert {name: len(records) for name, records in submission.items()} == {
        "RTE": 2,
        "AX-b": 2,
        "AX-g": 356,
        "BoolQ": 3245,
        "CB": 250,
        "COPA": 500,
        "ReCoRD": 10000,
        "WiC": 1400,
        "WSC": 146,
    }
    assert submission["COPA"][-1] == {"idx": 499, "label": 0}
    assert "AX-g.jsonl: a constant prediction, because its data cannot be read" in caplog.text
    assert "MultiRC.jsonl is left out" in caplog.text


@pytest.mark.parametrize(
    ("task_names", "expected_message"),
    [(["glue/rte", "superglue/cb"], "from glue and superglue"), (["demo/mood"], "None of the tasks")],
)
def test_submit_requires_one_benchmark(model_directory, task_names, expected_message):
    with pytest.raises(UserError, match=expected_message):
        t2t_mtl.submit(SubmitConfig(model=model_directory, tasks=task_names, output="output.zip"))
