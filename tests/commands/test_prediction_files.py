import csv
import gzip
import json
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from t2t_mtl import UserError
from t2t_mtl.commands.prediction_files import MAX_EXCEL_ROW_COUNT, PredictionFile

TEXTS = ['Señor, "a"\n\tb', "=1+1", "@SUM(A1)", "-3.5", "- item", "007", "#N/A"]
RECORDS = [
    {"index": 0, "line": 2, "prediction": None, "output": "x", "probabilities": {"=a": 0.25, "b": 0.75}},
    {"index": 1, "line": 4, "prediction": "b", "probabilities": {"=a": 0.5, "b": 0.5}}
    | {"truncated": True, "cut_off": False},
]
EXPECTED_COLUMNS = {
    "index": [0, 1],
    "line": [2, 4],
    "prediction": [None, "b"],
    "output": ["x", None],
    "probability_=a": [0.25, 0.5],
    "probability_b": [0.75, 0.5],
    "truncated": [False, True],
    "cut_off": [False, False],
}


def write_records(file_name, records):
    path = Path(file_name).absolute()
    PredictionFile(path).write_records(records)
    return path


def write_texts(file_name, texts):
    return write_records(
        file_name, [{"index": index, "prediction": text} for index, text in enumerate(texts)]
    )


@pytest.mark.parametrize(
    ("file_name", "read_frame"),
    [
        ("a.csv", pd.read_csv),
        ("new/a.CSV.gz", pd.read_csv),
        ("a.tsv", pd.read_table),
        ("a.xlsx", pd.read_excel),
        ("a.parquet", pd.read_parquet),
    ],
)
def test_write_records_writes_table_format_of_suffix(file_name, read_frame):
    frame = read_frame(write_records(file_name, RECORDS))
    assert frame.astype(object).where(frame.notna(), None).to_dict("list") == EXPECTED_COLUMNS


def test_write_records_writes_json_format_of_suffix():
    assert json.loads(write_records("a.json", RECORDS).read_bytes()) == RECORDS
    assert list(map(json.loads, write_records("a.jsonl", RECORDS).read_bytes().splitlines())) == RECORDS
    assert gzip.decompress(write_records("a.jsonl.gz", RECORDS).read_bytes()) == Path("a.jsonl").read_bytes()


def test_write_records_keeps_text_from_becoming_formula():
    with write_texts("a.csv", TEXTS).open(newline="", encoding="utf-8") as file:
        cells = [row["prediction"] for row in csv.DictReader(file)]
    assert cells == [TEXTS[0], "'=1+1", "'@SUM(A1)", "-3.5", "'- item", "007", "#N/A"]
    sheet = openpyxl.load_workbook(write_texts("a.xlsx", [*TEXTS, "\x1b"])).active
    assert [(cell.value, cell.data_type) for cell in sheet["B"][1:-1]] == [(text, "s") for text in TEXTS]
    assert sheet["B"][-1].value == "_x001B_"


def test_prediction_file_replaces_only_unchanged_output():
    write_texts("a.csv", ["first"])
    path = write_texts("a.csv", ["second"])
    edited_content = path.read_bytes().replace(b"second", b"edited")
    path.write_bytes(edited_content)
    with pytest.raises(UserError, match="not an unchanged output of `predict`"):
        PredictionFile(path)
    assert path.read_bytes() == edited_content


def test_write_records_keeps_both_files_if_output_changes_meanwhile(tmp_path):
    path = tmp_path / "outputs" / "a.jsonl"

    def generate_records():
        yield RECORDS[0]
        assert list(path.parent.iterdir()) == []
        path.write_text("notes")

    with pytest.raises(UserError, match="The new output is") as error_info:
        write_records(path, generate_records())
    [alternative_path] = set(path.parent.iterdir()) - {path}
    assert str(alternative_path) in str(error_info.value)
    assert json.loads(alternative_path.read_text()) == RECORDS[0]
    assert path.read_text() == "notes"


def test_prediction_file_rejects_more_rows_than_worksheet_holds(tmp_path):
    PredictionFile(tmp_path / "a.csv").validate_row_count(MAX_EXCEL_ROW_COUNT + 1)
    with pytest.raises(UserError, match="a worksheet holds 1,048,575"):
        PredictionFile(tmp_path / "a.xlsx").validate_row_count(MAX_EXCEL_ROW_COUNT + 1)


LIST_RECORDS = [
    {"index": 0, "prediction": [], "entities": [], "probabilities": [0.5, 0.5]},
    {"index": 1, "prediction": ["a,b", "é"], "entities": [{"start": 0}], "probabilities": [0.5, 0.25, 0.25]},
]


@pytest.mark.parametrize(("file_name", "read_frame"), [("a.csv", pd.read_csv), ("a.xlsx", pd.read_excel)])
def test_table_has_lists_as_json_and_column_for_each_option(file_name, read_frame):
    frame = read_frame(write_records(file_name, LIST_RECORDS))
    assert frame["prediction"].map(json.loads).tolist() == [[], ["a,b", "é"]]
    assert list(frame.columns[-4:]) == ["probability_1", "probability_2", "truncated", "cut_off"]
    assert frame["probability_2"].isna().tolist() == [True, False]


def test_parquet_has_list_types_of_later_batch(monkeypatch):
    monkeypatch.setattr("t2t_mtl.commands.prediction_files._PARQUET_BATCH_CELL_COUNT", 1)
    frame = pd.read_parquet(write_records("a.parquet", LIST_RECORDS))
    assert frame["prediction"].map(list).tolist() == [[], ["a,b", "é"]]
    assert frame["entities"].map(list).tolist() == [[], [{"start": 0}]]


def test_conll_file_has_two_columns():
    records = [
        {"words": ["New York", "."], "prediction": ["B-LOC", "O"]},
        {"words": ["a"], "prediction": ["O"]},
    ]
    assert write_records("a.conll", records).read_text() == "New_York\tB-LOC\n.\tO\n\na\tO\n\n"
