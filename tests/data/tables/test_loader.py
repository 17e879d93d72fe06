"""A table yields the same rows in every format, or an error that names the cause."""

import csv
import gzip
import io
import json

import openpyxl
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import t2t_mtl
from t2t_mtl import UserError
from t2t_mtl.config.data_source import DataFile
from t2t_mtl.config.settings import FileOptions
from t2t_mtl.data.tables import base, json_reader
from t2t_mtl.data.tables.base import ReadContext
from t2t_mtl.data.tables.full_table import read_all_columns
from t2t_mtl.data.tables.loader import read_table
from tests.support.datasets import load_custom_task, write_custom_task

ROWS = [
    {"text": "Señor, two lines\nhere", "price": 1234.5, "label": "None"},
    {"text": 'say "null"', "price": -0.25, "label": "sales"},
    {"text": "NA", "price": None, "label": "sales"},
    {"text": None, "price": 7.0, "label": "None"},
]
INPUT_NAMES = ["text", "price"]
DATA_FRAME = pd.DataFrame(ROWS)
STANDARD_CSV = DATA_FRAME.to_csv(index=False)
GERMAN_CSV = DATA_FRAME.to_csv(index=False, sep=";", decimal=",")
HEADER_LINE, DATA_LINES = STANDARD_CSV.split("\n", 1)
NUMERIC_LINES = "".join(f"t,{index},{'ab'[index % 2]}\n" for index in range(20))
SHEET_ROWS = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]


def load_rows(directory, content, file_name="rows.csv", **overrides):
    """Write `content` as a task's train file, and return its rows with class names as labels."""
    task_path = write_custom_task(directory, content, file_name, inputs=INPUT_NAMES, **overrides)
    task = load_custom_task(task_path)
    rows = task.splits["train"].table.to_pylist()
    return [row | {"label": task.definition.classes[row["label"]]} for row in rows]


def build_workbook(**rows_by_sheet):
    workbook = openpyxl.Workbook()
    for sheet_name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(sheet_name)
        for row in rows:
            sheet.append(row)
    stream = io.BytesIO()
    workbook.save(stream)
    return stream.getvalue()


def convert_to_dataset(data_frame):
    import datasets

    return datasets.Dataset.from_pandas(data_frame)


EQUIVALENT_FILES = {
    "standard.csv": STANDARD_CSV,
    "semicolons.csv": GERMAN_CSV,
    "thousands-point.csv": GERMAN_CSV.replace("1234,5", "1.234,50"),
    "thousands-comma.csv": STANDARD_CSV.replace("1234.5", '"1,234.5"').replace("-0.25", "\u22120.25"),
    "bom-crlf.csv": "\ufeff" + STANDARD_CSV.replace("\n", "\r\n"),
    "carriage-returns.csv": STANDARD_CSV.replace("\n", "\r"),
    "utf16.txt": DATA_FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "tabs.tsv": DATA_FRAME.to_csv(index=False, sep="\t"),
    "pipes.CSV": DATA_FRAME.to_csv(index=False, sep="|"),
    "title.csv": f"Export of 2026, by text\n\nprice,in euros,\n{STANDARD_CSV}",
    "excel-hint.csv": f"sep=;\n{GERMAN_CSV}",
    "empty-rows.csv": f"{HEADER_LINE}\n\n,,\n{DATA_LINES}\n ,,\n",
    "repeated-header.csv": STANDARD_CSV.replace("NA,", f"{HEADER_LINE}\nNA,"),
    "joined-with-bom.csv": STANDARD_CSV.replace("NA,", '\ufeff"Text",Price,label\nNA,'),
    "joined-with-bom.jsonl": "".join(f"\ufeff{json.dumps(row)}\n" for row in ROWS),
    "rows.csv.gz": gzip.compress(STANDARD_CSV.encode()),
    "utf16.TSV.GZ": gzip.compress(DATA_FRAME.to_csv(index=False, sep="\t").encode("utf-16")),
    "rows.jsonl.gz": gzip.compress(DATA_FRAME.to_json(orient="records", lines=True).encode()),
    "rows.json.gz": gzip.compress(DATA_FRAME.to_json(indent=1).encode()),
    "padded.csv": " Text ,PRICE, Label\n" + DATA_LINES.replace(",sales\n", ",  sales \n"),
    "r.csv": STANDARD_CSV.replace("NA,,", "NA,NA,"),
    "indexed.csv": DATA_FRAME[["label", "price", "text"]].to_csv(),
    "trailing-delimiters.csv": (
        f"{HEADER_LINE},\n" + DATA_LINES.replace("None\n", "None,,\n").replace("sales\n", "sales,,\n")
    ),
    "lines.jsonl": "\n\n".join(
        json.dumps({key.upper(): value for key, value in row.items() if value}) for row in ROWS
    ),
    "lines.json": DATA_FRAME.to_json(orient="records", lines=True),
    "array.jsonl": DATA_FRAME.to_json(orient="records", indent=1),
    "nan.json": json.dumps(DATA_FRAME.to_dict("list")),
    "wrapped.json": json.dumps({"version": 1, "rows": ROWS}),
    **{
        f"{orient}.json": DATA_FRAME.to_json(orient=orient)
        for orient in ("records", "columns", "index", "split", "table")
    },
    "rows.parquet": DATA_FRAME.to_parquet(),
    "rows.xlsx": build_workbook(
        notes=[["text", "about"]], rows=[["A title"], [], *SHEET_ROWS[:2], [], *SHEET_ROWS[2:]]
    ),
}


@pytest.mark.parametrize("file_name", EQUIVALENT_FILES)
def test_read_table_returns_same_rows_for_every_file_format(file_name, tmp_path):
    assert load_rows(tmp_path, EQUIVALENT_FILES[file_name], file_name) == ROWS


@pytest.mark.parametrize(
    "build_table",
    [
        pytest.param(lambda: DATA_FRAME, id="data-frame"),
        pytest.param(lambda: convert_to_dataset(DATA_FRAME), id="dataset"),
        pytest.param(lambda: ROWS, id="dicts"),
    ],
)
def test_read_table_returns_same_rows_for_tables_in_memory(build_table, tmp_path):
    memory_task_path = t2t_mtl.make_task(
        "custom", kind="classification", inputs=INPUT_NAMES, target="label", train=build_table()
    )
    memory_task = load_custom_task(memory_task_path)
    file_task = load_custom_task(write_custom_task(tmp_path, STANDARD_CSV, inputs=INPUT_NAMES))
    assert memory_task.splits["train"].fingerprint == file_task.splits["train"].fingerprint


@given(
    texts=st.lists(st.text('ab ,;\t"\n|é', max_size=8).map(lambda text: f"<{text}>"), min_size=2, max_size=6),
    delimiter=st.sampled_from(",;|"),
    price=st.floats(-1e9, 1e9).map(lambda value: round(value, 2)),
    uses_decimal_comma=st.booleans(),
)
def test_csv_reader_round_trips_csv_module_output(
    tmp_path_factory, texts, delimiter, price, uses_decimal_comma
):
    rows = [
        {"text": text, "price": price + 0.0, "label": "xy"[index % 2]} for index, text in enumerate(texts)
    ]
    formatted_price = f"{price:,.2f}"
    if uses_decimal_comma:
        formatted_price = formatted_price.translate(str.maketrans(",.", ".,"))
    stream = io.StringIO()
    writer = csv.DictWriter(stream, list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(row | {"price": formatted_price} for row in rows)
    assert load_rows(tmp_path_factory.mktemp("rows"), stream.getvalue()) == rows


INVALID_FILES = [
    ("a.csv", "", "a.csv is empty"),
    ("a.csv", "\n \n", "a.csv has no rows"),
    ("a.csv", HEADER_LINE, "a.csv has no rows"),
    ("a.csv", "Title\ntext;cost;label\na;1;b", "no column 'price'. Its columns are 'text', 'cost', 'label'"),
    ("a.csv", DATA_LINES, "no column 'text'"),
    ("a.csv", "text,price,label,label\na,1,b,c", "2 columns named 'label'"),
    ("a.csv", STANDARD_CSV.encode("cp1252"), r"line 2 is not in the encoding UTF-8.*encoding: cp1252"),
    ("a.csv", STANDARD_CSV + "short,1\n", "line 7: it has 2 cells, and the header has 3.*skip_bad_rows"),
    ("a.csv", STANDARD_CSV + "long,1,5,sales\n", "line 7: it has 4 cells"),
    ("a.csv", "text,price,label,note\na,1,x,\nb, c,2,y,", "line 3: it has 5 cells, and line 2 has 4"),
    ("a.csv", STANDARD_CSV + "a,1, \n", "line 7: 'label' is empty"),
    (
        "a.csv",
        f"{HEADER_LINE}\n{NUMERIC_LINES}t,12 kg,a",
        "line 22: 'price' is '12 kg', which is not a number",
    ),
    ("a.csv", "text;price;label\na;1.234;x\nb;2.500;y", r"line 2: 'price' is '1.234'.*decimal"),
    ("a.csv", 'text,price,label\na,"1,234",x\nb,5,y', r"line 2: 'price' is '1,234'.*decimal"),
    (
        "a.csv",
        "id,text,price,label\n1,1,1,0\n2,2,2,1\nTotal,3,3,1",
        "line 4: with 'Total', it looks like a total",
    ),
    ("a.tsv", 'text\tprice\tlabel\na\t1\tx\n"open\t2\ty\nb\t3\tx', "line 3: a cell begins with a quot"),
    ("a.csv", f"{HEADER_LINE}\n{NUMERIC_LINES}Total,190,a", "line 22: with 'Total', it looks like a total"),
    ("a.csv", "x,price,label\na,1,b", "no column 'text'.*Correct the name.$"),
    ("a.csv", "text,price,label\na,1,0\nb,2,1\nc,6,1\nAverage,3,0.67", "line 5: with 'Average'"),
    ("a.csv", STANDARD_CSV + "label,text,price\n", "line 7 repeats the header with the columns in another"),
    ("a.csv", "text,price,label\n-,kg,x\na,1,x\nb,2,y\nc,1,x\nd,2,y", "line 2: 'price' is 'kg'.*holds units"),
    (
        "a.tsv",
        "0\tx\tlate\n1\ty\tsmall, red, cheap, new\n",
        r"'0', 'x', 'late'.*columns: \[NAME1, NAME2, NAME3",
    ),
    ("a.csv", "text,price,label\n,kg,\na,1,x\nb,2,y", "line 2: 'label' is empty. If the row holds units"),
    ("a.csv", "," * 1_100_000, "line 1 has more than the limit of 100,000 columns"),
    ("a.csv.gz", gzip.compress(b"," * 20_000_001, 1), "line 1 is longer than the limit of 20,000,000"),
    ("a.csv.gz", gzip.compress(STANDARD_CSV.encode())[:-20], "Cannot read .*ended before"),
    ("a.csv.gz", STANDARD_CSV, "Cannot read .*Not a gzipped file"),
    ("a.csv", f"{HEADER_LINE}\na,1,x\nb,2,{'y' * 100_000}", "line 3: the label .* limit of 1,000 char"),
    (
        "a.csv",
        f"{STANDARD_CSV}{'x' * 1_000_001},1,sales",
        "line 7: a cell is longer than the limit of 1,000,000",
    ),
    ("a.jsonl", json.dumps(ROWS[0] | {"text": "x" * 1_000_001}), "line 1: 'text' is longer than the limit"),
    ("a.jsonl", f"{json.dumps(ROWS[0])}\n{{broken", "line 2: it is not valid JSON"),
    ("a.jsonl", f"{json.dumps(ROWS[0])}\n[1]", "line 2: it is not an object"),
    ("a.jsonl", json.dumps(ROWS[0] | {"label": ["a", "b"]}), "line 1: 'label' contains several values"),
    ("a.jsonl", json.dumps(ROWS[0] | {"text": "\ud83d"}), "line 1: 'text' contains an unpaired Unicode"),
    ("a.jsonl", '{"text": "a", "label": "b"}', "no column 'price'. Its columns are 'text', 'label'"),
    ("a.json", '[\n{"text": }]', "line 2 is not valid JSON"),
    ("a.json", "[" * 100_000, "nested too deeply"),
    ("a.json", json.dumps({"train": ROWS, "test": ROWS}), r"several tables \(train, test\)"),
    (
        "a.xlsx",
        build_workbook(one=[SHEET_ROWS[0], ["0,5", "1.200", "x"]]),
        "row 2: 'price' is '1.200'.*decimal",
    ),
    ("a.xlsx", STANDARD_CSV, "not a readable workbook"),
    ("a.xlsx", build_workbook(one=SHEET_ROWS, two=SHEET_ROWS), "sheets 'one', 'two'.*sheet: one"),
    ("a.xlsx", build_workbook(one=[*SHEET_ROWS, [], ["a", 1]]), "row 7: 'label' is empty"),
    ("a.parquet", STANDARD_CSV, "not a readable Parquet file"),
    ("a.xls", STANDARD_CSV, "Save it as one of .csv"),
]


@pytest.mark.parametrize(
    ("file_name", "content", "message"), INVALID_FILES, ids=[message for _, _, message in INVALID_FILES]
)
def test_read_table_rejects_invalid_or_ambiguous_file(file_name, content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_rows(tmp_path, content, file_name)


@pytest.mark.parametrize(
    ("file_name", "content", "file_options", "expected_cells"),
    [
        ("a.csv", GERMAN_CSV.encode("cp1252"), {"encoding": "cp1252"}, ROWS[0]),
        ("a.xlsx", build_workbook(one=SHEET_ROWS[:1], Two=SHEET_ROWS), {"sheet": "two"}, ROWS[0]),
        ("a.csv", '\ufeff"text",price,label\n' + DATA_LINES, {"encoding": "utf-8"}, ROWS[0]),
        ("a.json", "\ufeff" + json.dumps(ROWS, indent=1), {"encoding": "utf-8"}, ROWS[0]),
        ("a.csv", "text;price;label\na;1.234;x\nb;5;y", {"decimal": ","}, {"price": 1234}),
        ("a.tsv", 'text\tprice\tlabel\n"open\t2\ty\n5"\t3\tx', {"quotes": False}, {"text": '"open'}),
    ],
    ids=["encoding", "sheet", "csv-bom", "json-bom", "decimal", "quotes"],
)
def test_read_table_applies_file_option(file_name, content, file_options, expected_cells, tmp_path):
    rows = load_rows(tmp_path, content, file_name, source={"train": {"file": file_name, **file_options}})
    assert expected_cells.items() <= rows[0].items()


def test_number_parser_infers_decimal_separator_from_other_columns(tmp_path):
    rows = load_rows(tmp_path, "text;price;label\n0,5;1.234;x\n2;5;y")
    assert [(row["text"], row["price"]) for row in rows] == [(0.5, 1234), (2, 5)]


def test_skip_bad_rows_counts_skipped_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "CHUNK_ROW_COUNT", 3)
    content = f"{HEADER_LINE}\nshort,1\n{NUMERIC_LINES}t,1,\nt,oops,a\n"
    task = load_custom_task(write_custom_task(tmp_path, content, inputs=INPUT_NAMES, skip_bad_rows=True))
    assert task.splits["train"].table["price"].to_pylist() == list(range(20))
    assert task.skipped_row_counts == {"train": 3}
    assert task.data_warning == "bad rows were skipped: 3 of train"
    assert "line 2" in task.notes[0]


def read_chunks(path, column_names, **options):
    return list(read_table(DataFile(file=str(path), **options), ReadContext(str(path), column_names)))


def read_cells(path, column_names, **options):
    chunks = read_chunks(path, column_names, **options)
    return [list(row.values()) for chunk in chunks for row in chunk.table.to_pylist()]


CELL_FRAGMENTS = [*"ab1 ,;|\t\n\"'\\é\0", "\r\n", "yes", "Total", "text,label", "\u2028"]
CELLS = st.lists(st.sampled_from(CELL_FRAGMENTS), max_size=6).map("".join)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    rows=st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=6),
    column_count=st.integers(2, 3),
    delimiter=st.sampled_from(",;|\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    line_terminator=st.sampled_from(["\r\n", "\n"]),
    suffix=st.sampled_from([".csv", ".tsv"]),
)
@example([("Ready?,yes\nor not", "yes", ""), ("or not", "yes", "")], 2, ",", csv.QUOTE_MINIMAL, "\n", ".csv")
@example([("0", "Good lamp\n\tBright", ""), ("1", "a", "")], 2, "\t", csv.QUOTE_MINIMAL, "\r\n", ".tsv")
@example([("a", "1", ""), ("b", "0", ""), ("Total", "1", "")], 2, ",", csv.QUOTE_MINIMAL, "\n", ".csv")
def test_csv_reader_returns_every_cell_that_csv_module_wrote(
    tmp_path_factory, rows, column_count, delimiter, quoting, line_terminator, suffix
):
    header = ["text", "label", "note"][:column_count]
    path = tmp_path_factory.getbasetemp() / f"round-trip{suffix}"
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator=line_terminator)
        writer.writerows([header, *(row[:column_count] for row in rows)])
    trimmed_rows = [
        [cell.replace("\r\n", "\n").strip() or None for cell in row[:column_count]] for row in rows
    ]
    assert read_cells(path, header) == [row for row in trimmed_rows if any(row)]


def test_csv_reader_takes_first_header_of_single_column(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text('text\n""\ntext;more\n')
    assert read_cells(path, ["text"]) == [[None], ["text;more"]]


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("a.tsv", "0\tgood\ta, b, c\n1\tbad\td\n"),
        ("a.csv", "0;good;a, b, c\n1;bad;d\n"),
        ("a.jsonl", '[0, "good", "a, b, c"]\n[1, "bad", "d"]'),
        ("a.json", '[[0, "good", "a, b, c"], [1, "bad", "d"]]'),
        ("a.xlsx", build_workbook(rows=[[0, "good", "a, b, c"], [1, "bad", "d"]])),
    ],
    ids=["tsv", "csv", "jsonl", "json", "xlsx"],
)
def test_columns_option_names_the_columns_of_file_without_header(file_name, content, tmp_path):
    source = {"train": {"file": file_name, "columns": ["id", "label", "text"]}}
    task = load_custom_task(write_custom_task(tmp_path, content, file_name, source=source))
    assert task.definition.classes == ["bad", "good"]
    assert task.splits["train"].table.to_pydict() == {"text": ["a, b, c", "d"], "label": [1, 0]}


def test_columns_option_rejects_wrong_column_count(tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text("0\tgood\ta\n")
    with pytest.raises(UserError, match="line 1: it has 3 cells, and the option `columns` has 2"):
        read_cells(path, ["text"], columns=["label", "text"])


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_read_table_bounds_chunks_by_character_count(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "CHUNK_CHARACTER_COUNT", 1000)
    texts = [f"{index:0300}" for index in range(20)]
    data_frame = pd.DataFrame({"text": texts, "unused": "x" * 2000})
    path = tmp_path / f"a.{suffix}"
    data_frame.to_csv(tmp_path / "a.csv")
    data_frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    data_frame.to_parquet(tmp_path / "a.parquet")
    chunks = read_chunks(path, ["text"])
    assert all(2 <= len(chunk) <= 4 for chunk in chunks)
    assert [text for chunk in chunks for text in chunk.table["text"].to_pylist()] == texts


def test_full_table_omits_date_serials_from_inferred_numeric_columns(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("id,date,salary\na,45294,45294\nb,45300,50000\n")
    table = read_all_columns(path, ["id"], FileOptions())
    assert list(table.parse_numbers(table.other_column_names, skip_text_columns=True)) == ["salary"]


def test_json_reader_rejects_document_over_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(json_reader, "MAX_DOCUMENT_LENGTH", 100)
    with pytest.raises(UserError, match="limit of 100 characters for one JSON document"):
        load_rows(tmp_path, json.dumps(ROWS), "a.json")


def test_csv_reader_notes_multiline_cell_of_tsv_file(tmp_path):
    content = 'text\tlabel\na\tx\n"open\ty\n5"\ty'
    task = load_custom_task(write_custom_task(tmp_path, content, "a.tsv"))
    assert task.splits["train"].table["text"].to_pylist() == ["a", "open\ty\n5"]
    assert "the first at line 3" in task.notes[0]
    assert "quotes: false" in task.notes[0]
