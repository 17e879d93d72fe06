"""SuperGLUE's data sources, and the inputs and targets of its prompt styles."""

from collections import Counter

import pytest

from t2t_mtl import TrainConfig, UserError
from t2t_mtl.data.prompting.formats import render_targets
from t2t_mtl.data.registry import resolve_tasks
from t2t_mtl.data.sources.builder import build_data_source
from t2t_mtl.data.sources.hub import HubDownloadDataSource
from t2t_mtl.data.split_table import build_split_table
from t2t_mtl.data.task import load_tasks
from tests.support.mock_hub import serve_mock_hub
from tests.support.splits import ALL_SPLITS, load_task_splits
from tests.support.superglue import (
    GOLDEN_TASK_NAMES,
    SYNTHETIC_TASKS,
    load_golden_values,
    write_hub_repository,
    write_json_lines,
    write_original_files,
)


def load_one_task(task_name, data_directory, splits=("test",), **settings):
    [task] = load_tasks(TrainConfig(tasks=[task_name], data_dir=data_directory, **settings), splits)
    return task


def render_inputs(task_format, split_table):
    return [
        task_format.prompt.render_input(cells) for cells in task_format.prompt.format_cells(split_table.table)
    ]


def read_examples(task_name, data_directory):
    """Return the rows of each split, with the ids that a submission has."""
    [task] = resolve_tasks([task_name])
    data_source = build_data_source(task, data_directory)
    id_names = task.submission.ids if task.submission else []
    examples = {}
    for split, split_name in data_source.split_names.items():
        table = data_source.read_split(split_name)
        split_table = build_split_table(task, split, table, task_name)
        examples[split] = (
            split_table.table.to_pylist(),
            split_table.fingerprint,
            table.select(id_names).to_pylist(),
        )
    return examples


@pytest.mark.slow
def test_sources_give_same_examples(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    original_directory = write_original_files(tmp_path / "original")
    repository_directory = write_hub_repository(tmp_path / "copy")
    with serve_mock_hub(tmp_path / "hub-cache", monkeypatch) as hub:
        hub.publish_directory("aps/super_glue", repository_directory)
        for name in [*SYNTHETIC_TASKS, "wsc-referent"]:
            expected_examples = read_examples(f"superglue/{name}", original_directory)
            assert read_examples(f"superglue/{name}", tmp_path / "copy") == expected_examples, name
            assert read_examples(f"superglue/{name}", None) == expected_examples, name


def test_official_test_sets_are_unlabeled(tmp_path):
    config = TrainConfig(tasks=["superglue"], data_dir=write_original_files(tmp_path))
    assert [task.splits["submission"].is_labeled for task in load_tasks(config, ["submission"])] == [
        False
    ] * 8


@pytest.mark.parametrize(
    ("task_name", "other_file"), [("superglue/rte", "train.tsv"), ("glue/rte", "train.jsonl")]
)
def test_data_directory_of_other_benchmark_is_not_read(tmp_path, task_name, other_file):
    write_json_lines(tmp_path / "RTE" / other_file, [])
    [task] = resolve_tasks([task_name])
    assert isinstance(build_data_source(task, tmp_path), HubDownloadDataSource)


@pytest.mark.parametrize(
    ("name", "changes", "expected_cause"),
    [
        ("cb", {"label": "maybe"}, "line 2 is malformed .the label 'maybe' is not one of entailment"),
        ("boolq", {"label": None}, "line 2 is malformed .'label' is missing"),
        ("boolq", {"passage": None}, "line 2 is malformed .'passage' is missing"),
        ("copa", {"label": 2}, "row 2: 'label' is 2, but the class ids range from 0 to 1"),
    ],
)
def test_parser_names_malformed_record(tmp_path, name, changes, expected_cause):
    task = SYNTHETIC_TASKS[name]
    first_record, second_record, *_ = task.original_records
    changed_record = {key: value for key, value in (second_record | changes).items() if value is not None}
    write_json_lines(tmp_path / task.directory_name / "val.jsonl", [first_record, changed_record])
    with pytest.raises(UserError, match=expected_cause):
        load_task_splits(f"superglue/{name}", tmp_path, ["test"])


@pytest.mark.parametrize(
    ("name", "expected_input"),
    [
        ("multirc", "multirc question: who ran answer: cat paragraph: the cat ran the dog sat"),
        (
            "record",
            "record query: @placeholder ran entities: Ann, Lee, Tom Lee "
            "passage: Tom Lee met Ann. Lee ran. Ann sat",
        ),
        ("wsc", "wsc text: * The cat * saw the dog as # it # ran"),
        ("wsc-referent", "wsc: The cat saw the dog as *it* ran"),
    ],
)
def test_default_prompt_applies_t5_preprocessing(tmp_path, name, expected_input):
    task = load_one_task(f"superglue/{name}", write_original_files(tmp_path))
    assert render_inputs(task.formats[0], task.splits["test"])[0] == expected_input


@pytest.mark.parametrize(
    ("name", "expected_input", "expected_target"),
    [
        ("cb", "the cat ran\nQuestion: the dog sat. True, False, or Neither?\nAnswer:", "Neither"),
        (
            "wic",
            "Sentence 1: cats ran\nSentence 2: a run\nQuestion: Is the word 'ran' used in the same way "
            "in the two sentences above?\nAnswer:",
            "yes",
        ),
    ],
)
def test_harness_style_has_own_prompt_and_choices(tmp_path, name, expected_input, expected_target):
    task = load_one_task(f"superglue/{name}", write_original_files(tmp_path), prompt_style="harness")
    assert render_inputs(task.formats[0], task.splits["test"])[-1] == expected_input
    assert render_targets(task.formats[0], task.splits["test"])[-1] == expected_target


@pytest.mark.parametrize(
    ("name", "expected_train_targets", "expected_test_targets"),
    [
        ("record", ["Lee", "Tom Lee", "Ann"], ["Lee", "Ann"]),
        ("wsc-referent", ["the dog"], ["The cat", "the dog"]),
    ],
)
def test_training_examples_differ_from_scored_examples(
    tmp_path, name, expected_train_targets, expected_test_targets
):
    task = load_one_task(f"superglue/{name}", write_original_files(tmp_path), ALL_SPLITS)
    assert task.splits["train"].targets.tolist() == expected_train_targets
    assert task.splits["test"].targets.tolist() == expected_test_targets


def test_default_prompts_give_golden_inputs_and_references(reference_directory):
    checked_count = 0
    for entry_name, entry in load_golden_values(reference_directory)["t5_small"].items():
        task = load_one_task(GOLDEN_TASK_NAMES[entry_name], reference_directory / "data", [])
        split = "train" if entry["split"] == "train" else "test"
        split_table = load_task_splits(task.name, reference_directory / "data", [split])[split]
        inputs = render_inputs(task.formats[0], split_table)
        references = (
            split_table.references
            if task.definition.references
            else render_targets(task.formats[0], split_table)
        )
        for row in entry["rows"]:
            assert (inputs[row["row_index"]], references[row["row_index"]]) == (
                row["input"],
                row["reference"],
            )
            checked_count += 1
    assert checked_count == 220


@pytest.mark.parametrize("name", ["copa", "boolq"])
def test_harness_style_gives_golden_requests(reference_directory, name):
    rows = load_golden_values(reference_directory)["smollm2_135m"][name]["rows"]
    task = load_one_task(f"superglue/{name}", reference_directory / "data", prompt_style="harness")
    split_table = task.splits["test"].select_first_rows(len(rows))
    assert render_inputs(task.formats[0], split_table) == [row["context"] for row in rows]
    continuations = [f" {target}" for target in render_targets(task.formats[0], split_table)]
    assert continuations == [row["continuations"][row["label"]] for row in rows]


def test_pronoun_is_marked_in_t5_special_cases(reference_directory):
    task = load_one_task("superglue/wsc-referent", reference_directory / "data", [])
    splits = load_task_splits(task.name, reference_directory / "data")
    inputs = {split: render_inputs(task.formats[0], split_table) for split, split_table in splits.items()}
    assert "might want to use *it* , but" in inputs["test"][42]
    training_inputs = inputs["train"] + inputs["dev"]
    assert sum(text.endswith('"Good for *him* ," he said.') for text in training_inputs) == 3


def test_derived_dev_splits_share_no_passage_with_train(reference_directory):
    for name, column_name in [("multirc", "paragraph"), ("wsc", "text")]:
        splits = load_task_splits(f"superglue/{name}", reference_directory / "data", ["train", "dev"])
        train_passages, dev_passages = (
            set(splits[split].table[column_name].to_pylist()) for split in ("train", "dev")
        )
        assert dev_passages
        assert not train_passages & dev_passages


def test_evaluation_sample_has_whole_multirc_questions(reference_directory):
    split_table = load_task_splits("superglue/multirc", reference_directory / "data", ["test"])["test"]
    answer_counts = Counter(split_table.table["question_idx"].to_pylist())
    sampled_counts = Counter(split_table.sample_for_evaluation(20).table["question_idx"].to_pylist())
    assert (len(split_table), len(answer_counts)) == (736, 148)
    assert 1 < len(sampled_counts) < 20
    assert sampled_counts.items() <= answer_counts.items()


@pytest.mark.slow
def test_multiprompt_has_all_promptsource_templates(tmp_path):
    config = TrainConfig(
        tasks=["superglue"], data_dir=write_original_files(tmp_path), prompt_style="multiprompt"
    )
    tasks = {task.name.removeprefix("superglue/"): task for task in load_tasks(config, ["test"])}
    template_counts = {name: len(task.formats) for name, task in tasks.items()}
    assert template_counts == dict.fromkeys(tasks, 10) | {"cb": 15, "copa": 12}
    [wsc_format] = [
        task_format for task_format in tasks["wsc"].formats if task_format.name == "I think they mean"
    ]
    assert render_inputs(wsc_format, tasks["wsc"].splits["test"])[1] == (
        'The cat saw the dog as it ran I think they mean "the dog ran" Yes or no?'
    )
    [record_format] = [
        task_format for task_format in tasks["record"].formats if task_format.name == "choose_between"
    ]
    assert render_inputs(record_format, tasks["record"].splits["test"])[0].endswith("- Ann\n- Lee\n- Tom Lee")
