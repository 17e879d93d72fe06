import json

import numpy as np
import pytest
import yaml
from transformers import ByT5Tokenizer

import t2t_mtl
from t2t_mtl import EvaluateConfig, TasksConfig, TrainConfig, UserError
from t2t_mtl.cli.output.runs import print_run_result
from t2t_mtl.commands.tasks import inspect_tasks
from t2t_mtl.config.protocol import LEGACY_PROTOCOL
from t2t_mtl.data.features.text import TextFeaturizer
from t2t_mtl.data.prompting import promptsource
from t2t_mtl.data.registry import resolve_tasks
from t2t_mtl.data.task import load_tasks
from t2t_mtl.data.train_loader import TrainLoader
from t2t_mtl.pretrained.byte_tokenizer import ByteTokenizer
from tests.support.datasets import write_custom_task, write_parquet_task

SINGLE_ROW = {"text": ["a"], "label": [0]}


def show_examples(task_name, **settings):
    return t2t_mtl.tasks(TasksConfig(action="show", tasks=[task_name], **settings))


def load_label_texts(task_names, label_style, data_directory):
    """Return the space-separated labels of each classification task, by name without `glue/`."""
    tasks = load_tasks(TrainConfig(tasks=task_names, label_style=label_style, data_dir=data_directory), [])
    return {
        task.name.removeprefix("glue/"): " ".join(task.formats[0].verbalizer.texts)
        for task in tasks
        if task.definition.classes
    }


def load_templates_by_name(dataset_name):
    return {template.name: template for template in promptsource.load_templates(dataset_name, None)}


def test_overlapping_glue_labels_match_paper(reference_directory):
    labels = load_label_texts(["glue"], "nonsemantic-overlap", reference_directory / "data")
    binary_labels = dict.fromkeys(["cola", "sst2", "mrpc", "qqp", "qnli", "rte"], "z y")
    assert labels == binary_labels | {"mnli": "z x y", "mnli-mm": "z x y"}


def test_non_overlapping_glue_labels_match_paper(reference_directory):
    assert load_label_texts(["glue"], "nonsemantic-no-overlap", reference_directory / "data") == {
        "cola": "z y",
        "rte": "w v",
        "mnli": "u t s",
        "mnli-mm": "u t s",
        "mrpc": "r q",
        "qnli": "p o",
        "qqp": "n m",
        "sst2": "l k",
    }


def test_generated_labels_are_distinct_and_independent_of_other_tasks(tmp_path):
    class_names = [f"class {class_id}" for class_id in range(30)]
    task_path = write_parquet_task(tmp_path, SINGLE_ROW, labels={"default": class_names})
    overlapping_labels = load_label_texts([task_path], "nonsemantic-overlap", tmp_path)["custom"].split()
    assert overlapping_labels[24:28] == ["b", "a", "zz", "zy"]

    joint_labels = load_label_texts(["demo", "tabular", task_path], "nonsemantic-no-overlap", tmp_path)
    single_task_labels = load_label_texts([task_path], "nonsemantic-no-overlap", tmp_path)
    assert joint_labels["custom"] == single_task_labels["custom"]
    all_labels = " ".join(joint_labels.values()).split()
    assert len(all_labels) == 2 + 2 + 3 + 2 + 30
    assert len(set(all_labels)) == len(all_labels)


def test_no_overlap_style_rejects_duplicate_labels(tmp_path):
    mood_labels = load_label_texts(["demo/mood"], "nonsemantic-no-overlap", None)["demo/mood"].split()
    labels = {"default": ["a", "b"], "nonsemantic-no-overlap": mood_labels}
    task_path = write_parquet_task(tmp_path, SINGLE_ROW, labels=labels)
    with pytest.raises(UserError, match="demo/mood and custom would share"):
        load_label_texts(["demo/mood", task_path], "nonsemantic-no-overlap", tmp_path)


@pytest.mark.parametrize(
    ("prompt_style", "expected_prefix"),
    [
        ("default", "y1 13 23 34 "),
        ("canonical", "13 23 34 "),
        ("decimals", "y1 x1: 0.1 x2: -0.1 x3: 0.6 "),
        ("integers", "y1 x1: 0 x2: 0 x3: 1 "),
        ("sentence", "x1 is 0.1, x2 is -0.1, x3 is 0.6, "),
    ],
)
def test_prompt_styles_render_numeric_columns(prompt_style, expected_prefix):
    assert show_examples("tabular/y1", prompt_style=prompt_style)[0]["input"].startswith(expected_prefix)


def test_quantile_bins_are_computed_from_train_split(tmp_path):
    train_columns = {"size": np.arange(100.0) ** 2, "name": ["a"] * 100, "label": [0, 1] * 50}
    test_columns = {"size": [-5.0, 700, 5000, 1e9], "name": list("wxyz"), "label": [0] * 4}
    prompts = {"default": {"template": "{size} {name}", "bins": 4}}
    task_path = write_parquet_task(tmp_path, train_columns, test_columns, prompts=prompts)
    train_bins = [example["input"][0] for example in show_examples(task_path, data_dir=tmp_path, rows=100)]
    assert train_bins == [*"1" * 25, *"2" * 25, *"3" * 25, *"4" * 25]
    test_inputs = [example["input"] for example in show_examples(task_path, data_dir=tmp_path, split="test")]
    assert test_inputs == ["1 w", "2 x", "3 y", "4 z"]


@pytest.mark.slow
def test_promptsource_templates_match_golden_renderings(reference_directory):
    golden_lines = (reference_directory / "golden/promptsource_glue.jsonl").read_text().splitlines()
    cases = [json.loads(line) for line in golden_lines]
    assert len(cases) == 174
    for task_name in {case["task"] for case in cases}:
        templates = load_templates_by_name(f"glue/{task_name}")
        examples = show_examples(
            f"glue/{task_name}",
            prompt_style="multiprompt",
            data_dir=reference_directory / "data",
            split="test",
            rows=130,
        )
        for case in (case for case in cases if case["task"] == task_name):
            template = templates[case["template"]]
            expected_pair = [case["input"], case["target"]]
            assert template.render_example(case["row"]) == (expected_pair if case["input"] else [""])
            assert template.answer_choices == case["answer_choices"]
            assert template.is_original_task == case["original_task"]
            rendered_pairs = [
                [example["input"], example["target"]]
                for example in examples
                if example["prompt"] == template.name
            ]
            if case["original_task"]:
                assert expected_pair in rendered_pairs
            else:
                assert not rendered_pairs


def sample_mnli_examples(data_directory, **settings):
    """Return the `(input, target)` texts of all batches of a short multiprompt run."""
    config = TrainConfig(
        tasks=["glue/mnli"],
        data_dir=data_directory,
        prompt_style="multiprompt",
        steps=20,
        batch_size=30,
        max_input_tokens=999,
        **settings,
    )
    tokenizer = ByteTokenizer(ByT5Tokenizer())
    loader = TrainLoader(load_tasks(config, ["train"]), config, TextFeaturizer(tokenizer, config))
    pairs = []
    for step in range(1, config.steps + 1):
        batch = loader.get_batch(step)
        inputs = tokenizer.decode_sequences(batch.inputs.tolist())
        targets = tokenizer.decode_sequences(batch.targets.tolist())
        pairs += zip(inputs, targets, strict=True)
    return pairs


@pytest.fixture
def mnli_template_names(glue_directory):
    """Return the template name of every `(input, target)` pair that an MNLI training row can render as."""
    examples = show_examples("glue/mnli", prompt_style="multiprompt", data_dir=glue_directory, rows=30)
    return {(example["input"], example["target"]): example["prompt"] for example in examples}


def test_multiprompt_renders_input_and_label_with_same_template(glue_directory, mnli_template_names):
    pairs = sample_mnli_examples(glue_directory)
    assert len({mnli_template_names[pair] for pair in pairs}) == 15
    # Each of the 30 rows is paired with different templates in later epochs.
    assert len(set(pairs)) > 200


def test_multiprompt_never_samples_held_out_templates(glue_directory, mnli_template_names):
    pairs = sample_mnli_examples(glue_directory, hold_out_templates=4)
    sampled_names = {mnli_template_names[pair] for pair in pairs}
    [definition] = resolve_tasks(["glue/mnli"])
    assert len(sampled_names) == 11
    assert definition.multiprompt.evaluate not in sampled_names


def test_eval_templates_all_scores_every_template(base_settings, capsys):
    config = TrainConfig(
        **base_settings | {"tasks": ["glue/sst2"]},
        prompt_style="multiprompt",
        eval_templates="all",
        hold_out_templates=2,
        scoring="rank",
        steps=2,
    )
    run = t2t_mtl.train(config)
    template_scores = run.evaluation["templates"]["test"]["glue/sst2"]
    assert [scores["held_out"] for scores in template_scores.values()] == [True, True, False, False, False]
    assert template_scores["positive negative after"] == run.scores["test"]["glue/sst2"] | {"held_out": True}
    assert run.config.label_style == "multiprompt"
    print_run_result(run, config)
    assert "Over templates" in capsys.readouterr().out

    default_style_run = t2t_mtl.evaluate(EvaluateConfig(model=run.path, prompt_style="default"))
    assert default_style_run.config.label_style == "default"
    assert default_style_run.config.scoring == "rank"


def test_promptsource_template_treats_cells_as_literal_text():
    template = load_templates_by_name("glue/sst2")["said"]
    input_text, target = template.render_example({"sentence": "a ||| {{ 1 + 1 }}", "label": 1})
    assert '"a ||| {{ 1 + 1 }}"' in input_text
    assert target == "happy"


@pytest.mark.parametrize(
    ("jinja_source", "expected_message"),
    [
        ("{{ text.__class__.__mro__ }} ||| {{ answer_choices[label] }}", "cannot be rendered"),
        ("Route this ||| {{ answer_choices[label] }}", "uses no input"),
        ("{{ txt }} ||| {{ answer_choices[label] }}", "'txt' is undefined"),
        ("{{ text }} ||| {{ answer_choices[1 - label] }}", "does not ask for the target"),
        ("{{ text }} {{ label }} ||| {{ answer_choices[label] }}", "does not ask for the target"),
        ("{{ text ||| x", "not a promptsource template file"),
    ],
)
def test_promptsource_rejects_unsafe_or_invalid_templates(jinja_source, expected_message, tmp_path):
    entry = {
        "name": "custom",
        "jinja": jinja_source,
        "answer_choices": "no ||| yes",
        "metadata": {"original_task": True},
    }
    (tmp_path / "dataset").mkdir()
    (tmp_path / "dataset/templates.yaml").write_text(yaml.safe_dump({"templates": {"id": entry}}))
    task_path = write_parquet_task(
        tmp_path,
        {"text": ["a", "b"], "label": [0, 1]},
        multiprompt={"promptsource": "dataset", "evaluate": "custom"},
    )
    with pytest.raises(UserError, match=expected_message):
        show_examples(task_path, prompt_style="multiprompt", data_dir=tmp_path, templates_dir=tmp_path)


def test_missing_promptsource_error_names_install_command(monkeypatch, glue_directory):
    monkeypatch.setattr(promptsource, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install --no-deps --ignore-requires-python promptsource"):
        show_examples("glue/rte", prompt_style="multiprompt", data_dir=glue_directory)


@pytest.mark.parametrize(
    ("keys", "model_protocol", "expected_input"),
    [
        ({}, None, "custom instruction: Greet me count: missing"),
        ({}, LEGACY_PROTOCOL, "custom instruction: Greet me input: missing count: missing"),
        (
            {"prompts": {"default": {"template": "{instruction}: {input}", "missing": "?"}}},
            None,
            "Greet me: ?",
        ),
    ],
)
def test_empty_text_cell_is_omitted_with_its_label(keys, model_protocol, expected_input, tmp_path):
    content = "instruction,input,count,output\nGreet me,,,Hello\nRepeat it,a cat,2,a cat\n"
    task_path = write_custom_task(
        tmp_path,
        content,
        kind="generation",
        inputs=["instruction", "input", "count"],
        target="output",
        **keys,
    )
    config = TasksConfig(action="show", tasks=[task_path])
    if model_protocol:
        config = config.copy_with_protocols(protocol=config.protocol, model_protocol=model_protocol)
    assert inspect_tasks(config)[0]["input"] == expected_input
