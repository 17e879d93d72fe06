"""The parsers of the original GLUE and DecaNLP files."""

import json
import shutil

import pytest

from t2t_mtl import TrainConfig, UserError
from t2t_mtl.data.prompting.formats import render_targets
from t2t_mtl.data.registry import resolve_tasks
from t2t_mtl.data.sources.builder import build_data_source
from t2t_mtl.data.split_loader import load_splits
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.data.task import load_tasks
from tests.support.splits import ALL_SPLITS, load_task_splits

GLUE_TASK_NAMES = ["cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "mnli-mm", "qnli", "rte", "wnli"]
# For each DecaNLP task, one of the files that it reads.
DECANLP_FILES = {
    "squad": "squad/dev-v1.1.json",
    "iwslt": "iwslt/en-de/train.tags.en-de.de",
    "cnn_dailymail": "cnn/cnn/stories/00ac882e1a7f4862fa9f1e863b738966625f554d.story",
    "multinli": "multinli/multinli_1.0/multinli_1.0_dev_mismatched.jsonl",
    "sst": "sst/dev_binary_sent.csv",
    "srl": "srl/wiki1.dev.qa",
    "zre": "zre/relation_splits/dev.0",
    "woz": "woz/woz_validate_en.json",
    "wikisql": "wikisql/data/dev.tables.jsonl",
    "schema": "schema/schema.txt",
}


def parse_rte_file(data_directory, content):
    """Write `content` as RTE's dev.tsv, which is the task's test split, and return its rows."""
    (data_directory / "RTE").mkdir(exist_ok=True)
    (data_directory / "RTE/dev.tsv").write_bytes(content.encode())
    return load_task_splits("glue/rte", data_directory, ["test"])["test"].table.to_pylist()


def test_decanlp_parsers_reproduce_golden_examples(reference_directory):
    golden_lines = (reference_directory / "golden/decanlp_examples.jsonl").read_text().splitlines()
    golden_examples = [json.loads(line) for line in golden_lines]
    data_directory = reference_directory / "data"
    checked_count = 0
    for task in load_tasks(TrainConfig(tasks=["decanlp"], data_dir=data_directory), []):
        raw_files = task.definition.source.raw
        [task_format] = task.formats
        data_source = build_data_source(task.definition, data_directory)
        tables = {
            "train": data_source.read_split(raw_files.train),
            "validation": data_source.read_split(raw_files.dev or raw_files.test),
        }
        for example in golden_examples:
            short_name, _, _ = example["task"].partition(".")
            if f"decanlp/{short_name}" != task.name:
                continue
            split_table = SplitTable(tables[example["split"]].slice(example["index"], 1), task.definition)
            [cells] = task_format.prompt.format_cells(split_table.table)
            assert task_format.prompt.render_input(cells) == f"{example['context']} {example['question']}"
            assert render_targets(task_format, split_table) == [example["answer"]]
            if "all_answers" in example:
                assert split_table.references == [example["all_answers"]]
            checked_count += 1
    assert checked_count == 200


@pytest.mark.slow
def test_decanlp_splits_have_expected_sizes(reference_directory):
    config = TrainConfig(tasks=["decanlp"], data_dir=reference_directory / "data/decanlp", keep_overlap=True)
    tasks = {task.name.removeprefix("decanlp/"): task for task in load_tasks(config, ALL_SPLITS)}
    assert {name: list(map(len, task.splits.values())) for name, task in tasks.items()} == {
        "squad": [2036, 128, 810],
        "iwslt": [3000, 993, 1305],
        "cnn_dailymail": [346, 18, 160],
        "multinli": [2850, 150, 1000],
        "sst": [6920, 872, 1821],
        "srl": [6414, 2183, 2201],
        "zre": [3000, 600, 600],
        "woz": [2536, 830, 1646],
        "wikisql": [957, 43, 1000],
        "schema": [80, 82, 100],
    }
    # These have no test files, so the validation set replaces the test set.
    assert [name for name, task in tasks.items() if task.data_warning] == ["cnn_dailymail", "wikisql"]
    assert len(load_task_splits("decanlp/multinli-matched", reference_directory / "data")["test"]) == 500


def test_select_first_rows_keeps_woz_dialogues_complete(reference_directory):
    test_split = load_task_splits("decanlp/woz", reference_directory / "data", ["test"])["test"]
    dialogue_ids = test_split.table["dialogue"].to_pylist()
    for limit in range(1, 30):
        row_count = len(test_split.select_first_rows(limit))
        assert row_count >= limit
        assert dialogue_ids[row_count - 1] == dialogue_ids[limit - 1]
        assert dialogue_ids[row_count] != dialogue_ids[row_count - 1]


@pytest.mark.parametrize("name", DECANLP_FILES)
def test_decanlp_parser_reports_malformed_or_missing_file_with_url(name, reference_directory, tmp_path):
    directory_names = ["cnn", "dailymail"] if name == "cnn_dailymail" else [name]
    for directory_name in directory_names:
        shutil.copytree(
            reference_directory / "data/decanlp" / directory_name,
            tmp_path / "decanlp" / directory_name,
            copy_function=shutil.copyfile,
        )
    path = tmp_path / "decanlp" / DECANLP_FILES[name]
    path.parent.chmod(0o755)
    message = f"{path.name}.*https://"

    truncated_content = path.read_bytes()[:420]
    for content in (truncated_content, b"\xff\xfe\x00binary", b"<html>\nNot found\n</html>\n"):
        path.write_bytes(content)
        with pytest.raises(UserError, match=message):
            load_task_splits(f"decanlp/{name}", tmp_path)
    path.unlink()
    with pytest.raises(UserError, match=message):
        load_task_splits(f"decanlp/{name}", tmp_path)


@pytest.mark.parametrize("name", GLUE_TASK_NAMES)
def test_glue_parser_matches_hub_rows(name, reference_directory):
    [task] = resolve_tasks([f"glue/{name}"])
    tsv_directory = reference_directory / "data/glue-tsv"
    tsv_source = build_data_source(task, tsv_directory)
    tsv_rows = load_splits(task, ["test"], tsv_source)["test"].table.to_pylist()[:200]
    hub_rows = load_task_splits(task.name, reference_directory / "data", ["test"])["test"].table.to_pylist()
    assert tsv_rows == [pytest.approx(row) for row in hub_rows[: len(tsv_rows)]]

    raw_files = task.source.raw
    header_line_count = 0 if name == "cola" else 1
    for file_name in filter(None, [raw_files.train, raw_files.test]):
        path = tsv_directory / raw_files.folder.removeprefix("glue/") / file_name
        line_count = path.read_bytes().count(b"\n")
        assert len(tsv_source.read_split(file_name)) == line_count - header_line_count


def test_glue_parser_preserves_cells_verbatim(tmp_path):
    content = (
        "\ufeffIndex\tSentence1 \tsentence2\tlabel\r\n"
        '0\t"open\tnull\tentailment\r\n\r\n1\tNA\tb\u2028c\tnot_entailment\r\n'
    )
    assert parse_rte_file(tmp_path, content) == [
        {"sentence1": '"open', "sentence2": "null", "label": 0},
        {"sentence1": "NA", "sentence2": "b\u2028c", "label": 1},
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0\ta\tentailment", r"line 2 is malformed \(it has 3 cells"),
        ("0\ta\tb\tmaybe", "line 2 .*maybe"),
        ("0\ta\tb\t", "line 2 is malformed"),
        ("0\ta\tb\tneutral", "line 2 .*neutral"),
    ],
)
def test_glue_parser_reports_malformed_line(line, message, tmp_path):
    with pytest.raises(UserError, match=message):
        parse_rte_file(tmp_path, f"index\tsentence1\tsentence2\tlabel\n{line}\n")


def test_glue_parser_requires_label_column_in_dev_file(tmp_path):
    with pytest.raises(UserError, match="no column 'label'"):
        parse_rte_file(tmp_path, "index\tsentence1\tsentence2\n0\ta\tb\n")
