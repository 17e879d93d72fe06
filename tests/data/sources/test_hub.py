"""Hub data sources and converters, against a mock of the Hub."""

import json
import shutil
import zipfile
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from t2t_mtl import TrainConfig, UserError
from t2t_mtl.data.prompting.formats import render_targets
from t2t_mtl.data.registry import resolve_tasks
from t2t_mtl.data.sources.builder import build_data_source
from t2t_mtl.data.split_loader import load_splits
from t2t_mtl.data.task import load_tasks
from tests.support.datasets import write_parquet_task
from tests.support.mock_hub import serve_mock_hub, set_offline
from tests.support.splits import ALL_SPLITS, load_task_splits


class ConversionCase(NamedTuple):
    hub_row: dict[str, Any]
    expected_input_prefix: str
    expected_target: str


WOZ_TURN = {
    "system_acts": [["area"], ["food", "thai"]],
    "transcript": "north  please",
    "belief_state": [
        {"act": "inform", "slots": [["area", "north"]]},
        {"act": "request", "slots": [["slot", "phone"]]},
    ],
}
WIKISQL_CONDITIONS = {"column_index": [1], "operator_index": [2], "condition": ["30"]}
CONVERSION_CASES = {
    "squad": ConversionCase(
        {
            "question": " Who  ran?",
            "context": "A cat ran.",
            "answers": {"text": ["cat", "A cat"], "answer_start": [2, 0]},
        },
        "A cat ran. Who ran?",
        "cat",
    ),
    "cnn_dailymail": ConversionCase(
        {"article": "A cat ran.", "highlights": "Cat runs .\nDog sits", "id": "1"},
        "A cat ran. What is",
        "Cat runs. Dog sits.",
    ),
    "multinli": ConversionCase(
        {"premise": "P", "hypothesis": "H", "label": 2}, 'Premise: "P" Hypothesis: "H"', "contradiction"
    ),
    "sst": ConversionCase({"text": "good", "label": 1, "label_text": "positive"}, "good Is this", "positive"),
    "srl": ConversionCase(
        {
            "sentence": "The cat -LRB- Tom -RRB- ran .",
            "question": ["who", "_", "ran", "?"],
            "answers": ["the cat"],
        },
        "The cat (Tom) ran. who ran?",
        "The cat",
    ),
    "zre": ConversionCase(
        {"question": "Who is XXX?", "subject": "Tom", "context": "Tom ran.", "answers": ["a", "b"]},
        "Tom ran. Who is Tom?",
        "a, b",
    ),
    "woz": ConversionCase(
        {"dialogue_idx": 3, "dialogue": [WOZ_TURN]},
        "area, food: thai -- north please What",
        "area: north; phone",
    ),
    "wikisql": ConversionCase(
        {
            "question": "Cheap?",
            "table": {"header": ["Item", "Price"]},
            "sql": {"sel": 0, "agg": 3, "conds": WIKISQL_CONDITIONS},
        },
        "The table has columns Item, Price and",
        "SELECT COUNT Item FROM table WHERE Price < 30",
    ),
    "schema": ConversionCase(
        {"sentence": "It ran.", "question": "What ran?", "options": ["cat", "dog"], "answer": "dog"},
        "It ran. What ran? cat or dog?",
        "dog",
    ),
}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    with serve_mock_hub(tmp_path / "hub-cache", monkeypatch) as mock_hub:
        yield mock_hub


def write_repository(data_directory, source, hub_row):
    """Write a copy of the repository of `source` with `hub_row` in every split, and return its directory.

    The `relation` column defaults to the split's name, because QA-ZRE requires disjoint relations.
    """
    _, repository_name = source.hub.split("/")
    repository_directory = data_directory / repository_name
    subdirectory = source.config or source.folder or "data"
    hub_splits = {
        part.partition("[")[0] for split_name in source.splits.values() for part in split_name.split("+")
    }
    data_files = []
    for hub_split in hub_splits:
        file_name = f"{hub_split}/0000.parquet" if source.folder else f"{hub_split}-00000-of-00001.parquet"
        relative_path = source.files.get(hub_split, f"{subdirectory}/{file_name}")
        path = repository_directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(
            pa.Table.from_pylist([hub_row | {"relation": hub_row.get("relation", hub_split)}]), path
        )
        data_files.append({"split": hub_split, "path": relative_path})
    if source.config:
        configs = json.dumps([{"config_name": source.config, "data_files": data_files}])
        (repository_directory / "README.md").write_text(f"---\nconfigs: {configs}\n---\n")
    return repository_directory


def download_splits(task, data_directory=None):
    return load_splits(task, ALL_SPLITS, build_data_source(task, data_directory))


def publish_decanlp_task(hub, data_directory, name, hub_row=None):
    [task] = resolve_tasks([f"decanlp/{name}"])
    directory = write_repository(data_directory, task.source, hub_row or CONVERSION_CASES[name].hub_row)
    hub.publish_directory(task.source.hub, directory, task.source.revision)
    return task


def download_decanlp_splits(hub, data_directory, name, hub_row):
    return download_splits(publish_decanlp_task(hub, data_directory, name, hub_row))


def replace_source(task, **changes):
    return task.model_copy(update={"source": task.source.model_copy(update=changes)})


def get_fingerprints(splits):
    return {split: split_table.fingerprint for split, split_table in splits.items()}


@pytest.mark.parametrize("name", CONVERSION_CASES)
def test_converter_produces_expected_example_from_download_and_copy(name, hub, tmp_path):
    case = CONVERSION_CASES[name]
    downloaded_splits = download_decanlp_splits(hub, tmp_path, name, case.hub_row)
    [copied_task] = load_tasks(TrainConfig(tasks=[f"decanlp/{name}"], data_dir=tmp_path), ALL_SPLITS)
    assert get_fingerprints(downloaded_splits) == get_fingerprints(copied_task.splits)

    [task_format] = copied_task.formats
    test_split = downloaded_splits["test"]
    cells = task_format.prompt.format_cells(test_split.table)[0]
    assert task_format.prompt.render_input(cells).startswith(case.expected_input_prefix)
    assert render_targets(task_format, test_split)[0] == case.expected_target


def test_converter_rejects_missing_column(hub, tmp_path):
    with pytest.raises(
        UserError, match=r"no column 'text'. Its columns are \['sentence', 'label', 'relation'\]"
    ):
        download_decanlp_splits(hub, tmp_path, "sst", {"sentence": "good", "label": 1})


def test_converter_rejects_unexpected_schema(hub, tmp_path):
    with pytest.raises(UserError, match="does not have the expected schema"):
        download_decanlp_splits(
            hub, tmp_path, "squad", CONVERSION_CASES["squad"].hub_row | {"answers": "cat"}
        )


def test_load_splits_rejects_disjoint_value_in_two_splits(hub, tmp_path):
    with pytest.raises(UserError, match="the relation 'same' is in both train and dev"):
        download_decanlp_splits(hub, tmp_path, "zre", CONVERSION_CASES["zre"].hub_row | {"relation": "same"})


@pytest.mark.slow
def test_download_matches_local_copy_of_glue(reference_directory, hub):
    data_directory = reference_directory / "data"
    hub.publish_directory("nyu-mll/glue", data_directory / "glue")
    for task in resolve_tasks(["glue/stsb", "glue/mnli-mm", "glue/wnli"]):
        downloaded_splits = download_splits(task)
        copied_splits = load_task_splits(task.name, data_directory)
        assert get_fingerprints(downloaded_splits) == get_fingerprints(copied_splits)


@pytest.mark.parametrize("is_copy", [False, True])
def test_iwslt_archive_is_parsed_from_download_and_copy(is_copy, hub, tmp_path):
    [definition] = resolve_tasks(["decanlp/iwslt"])
    source = definition.source
    archive_path = tmp_path / "iwslt2017" / source.archive
    archive_path.parent.mkdir(parents=True)
    with zipfile.ZipFile(archive_path, "w") as archive:
        for language, sentence in {"en": "Cats & dogs.", "de": "Katzen & Hunde."}.items():
            archive.writestr(
                f"en-de/train.tags.en-de.{language}", f'<doc docid="1">\n<url>x</url>\n{sentence}\n\n</doc>\n'
            )
            escaped_sentence = sentence.replace("&", "&amp;")
            for year in (2013, 2014):
                archive.writestr(
                    f"en-de/IWSLT17.TED.tst{year}.en-de.{language}.xml",
                    f"<mteval><doc><seg id='1'> {year} {escaped_sentence} </seg></doc></mteval>",
                )
    hub.publish_directory(source.hub, tmp_path / "iwslt2017", source.revision)
    [task] = load_tasks(
        TrainConfig(tasks=["decanlp/iwslt"], data_dir=tmp_path if is_copy else None), ALL_SPLITS
    )
    assert bool(hub.requested_paths) != is_copy
    assert [split_table.targets.tolist() for split_table in task.splits.values()] == [
        ["Katzen & Hunde."],
        ["2013 Katzen & Hunde."],
        ["2014 Katzen & Hunde."],
    ]
    assert task.is_substitute


def test_local_copy_reports_corrupt_shard(tmp_path):
    task_path = write_parquet_task(tmp_path, {"text": ["a", "b"], "label": [0, 1]})
    [shard_path] = tmp_path.rglob("train-*")
    shard_path.write_bytes(shard_path.read_bytes()[:50])
    with pytest.raises(UserError, match=r"cannot read .*custom/train"):
        load_task_splits(task_path, tmp_path)


def test_local_copy_reports_missing_shard(tmp_path):
    task_path = write_parquet_task(tmp_path, {"text": ["a", "b"], "label": [0, 1]})
    [shard_path] = tmp_path.rglob("train-*")
    shard_path.rename(shard_path.with_name("train-00000-of-00002.parquet"))
    with pytest.raises(UserError, match="one of 2 files"):
        load_task_splits(task_path, tmp_path)


@pytest.mark.parametrize("name", ["squad", "sst", "srl", "woz", "wikisql", "zre"])
def test_warm_start_sends_no_request_and_works_offline(name, hub, tmp_path, monkeypatch):
    task = publish_decanlp_task(hub, tmp_path, name)
    # Loading one split prepares all of them.
    load_splits(task, ["train"], build_data_source(task, None))
    hub.requested_paths.clear()
    fingerprints = get_fingerprints(download_splits(task))
    assert not hub.requested_paths
    set_offline(monkeypatch)
    shutil.rmtree(tmp_path / "datasets")
    assert get_fingerprints(download_splits(task)) == fingerprints


def test_download_honors_revision_offline(hub, tmp_path, monkeypatch):
    [task] = resolve_tasks(["decanlp/sst"])
    tasks_by_text = {}
    for text in ("first", "second", "third"):
        directory = write_repository(tmp_path, task.source, {"text": text, "label": 1})
        tasks_by_text[text] = replace_source(task, revision=hub.publish_directory(task.source.hub, directory))
    uncached_task = tasks_by_text.pop("third")
    for pinned_task in tasks_by_text.values():
        download_splits(pinned_task)
    set_offline(monkeypatch)
    for text, pinned_task in tasks_by_text.items():
        assert download_splits(pinned_task)["test"].table["context"].to_pylist() == [text]
    with pytest.raises(UserError, match=f"{uncached_task.source.revision} .* HF_HUB_OFFLINE is set"):
        download_splits(uncached_task)


def test_download_fetches_one_config_with_class_names_of_card(hub, tmp_path):
    directory = tmp_path / "repository"
    configs = []
    for name in ("first", "second"):
        (directory / name).mkdir(parents=True)
        (directory / name / "rows.csv").write_text(f"text,label\n{name},1\n")
        configs.append({"config_name": name, "data_files": [{"split": "train", "path": f"{name}/**/*.csv"}]})
    label_feature = {"name": "label", "dtype": {"class_label": {"names": ["bad", "good"]}}}
    dataset_info = {"config_name": "second", "features": [{"name": "text", "dtype": "string"}, label_feature]}
    card = {"configs": configs, "dataset_info": [dataset_info]}
    (directory / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    hub.publish_directory("nyu-mll/glue", directory)
    [task] = resolve_tasks(["glue/rte"])

    table = build_data_source(replace_source(task, config="second"), None).read_split("train")
    assert table.to_pylist() == [{"text": "second", "label": 1}]
    assert b'["bad", "good"]' in table.schema.metadata[b"huggingface"]
    assert not any("first" in path for path in hub.requested_paths)
    with pytest.raises(UserError, match=r"no config 'rte'.*first, second"):
        download_splits(task)


@pytest.mark.parametrize("request_quota", [0, 2, 4, 7, 8])
def test_download_reports_rate_limit_at_once_and_resumes(request_quota, hub, tmp_path):
    task = publish_decanlp_task(hub, tmp_path, "squad")
    hub.request_quota = request_quota
    with pytest.raises(UserError, match=r"rate limit .*HTTP 429.*hf auth login"):
        download_splits(task)
    hub.request_quota = float("inf")
    assert len(download_splits(task)["test"]) == 1


def test_unreachable_hub_fails_only_uncached_task(hub, tmp_path, monkeypatch):
    cached_task = publish_decanlp_task(hub, tmp_path, "squad")
    download_splits(cached_task)
    hub.stop_server()
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("The request was retried."))
    assert len(download_splits(cached_task)["test"]) == 1
    with pytest.raises(UserError, match=r"is unreachable.*hf download nyu-mll/glue.*glue/RTE from https"):
        load_task_splits("glue/rte", tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"), [({"revision": "v9"}, "no such revision"), ({"hub": "a/b"}, "does not exist")]
)
def test_download_reports_wrong_source(changes, message, hub, tmp_path):
    task = publish_decanlp_task(hub, tmp_path, "squad")
    with pytest.raises(UserError, match=message):
        download_splits(replace_source(task, **changes))


@pytest.mark.parametrize("name", ["cnn_dailymail", "sst"])
def test_data_directory_leaves_missing_task_to_hub(name, hub, tmp_path):
    task = publish_decanlp_task(hub, tmp_path / "remote", name)
    data_directory = tmp_path / "data"
    # `decanlp` is the parent of CNN/DailyMail's files, and `sst2` is both a GLUE task and a repository.
    for directory_name in ("decanlp/squad", "sst2"):
        (data_directory / directory_name).mkdir(parents=True)
        (data_directory / directory_name / "train.csv").write_text("other\n1\n")
    assert get_fingerprints(download_splits(task, data_directory)) == get_fingerprints(download_splits(task))


def test_data_directory_reads_copy_in_json_lines(hub, tmp_path):
    (tmp_path / "sst2" / ".cache" / "huggingface").mkdir(parents=True)
    for split in ("train", "dev", "test"):
        (tmp_path / "sst2" / f"{split}.jsonl").write_text(json.dumps({"text": split, "label": 1}))
    assert load_task_splits("decanlp/sst", tmp_path)["dev"].table["context"].to_pylist() == ["dev"]
    assert not hub.requested_paths
