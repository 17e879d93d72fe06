"""The code in a model card, which uses only transformers and the exported files, predicts alike."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt
from transformers import GenerationConfig

from t2t_mtl import TrainedModel
from tests.support.architectures import save_checkpoint
from tests.support.model_card import load_card_function
from tests.support.task_kinds import generate_rows, make_kind_task
from tests.support.training import train_with_settings

ANIMALS = ["cat", "dog", "bird"]
ROWS = [
    {"text": "the cat sat", "size: cm": 0.00123},
    {"text": "a {dog} ran", "size: cm": None},
    {"text": "the bird", "size: cm": -12.34},
]
TASK_KEYS = {
    "animal": {"kind": "classification", "prompts": "{{which}} {text} at {size: cm}"},
    "rating": {"kind": "regression", "prompts": {"default": {"template": "{size: cm} {text}", "bins": 3}}},
    "reply": {"kind": "generation"},
}


def write_tasks(*names, **overrides):
    """Write a synthetic table and the task files `names`, and return their paths."""
    lines = [
        f"the {ANIMALS[row % 3]} {row},{row * 0.37 - 2:.3f},{ANIMALS[row % 3]},{row % 4},a film"
        for row in range(12)
    ]
    Path("rows.csv").write_text("\n".join(["text,size: cm,animal,rating,reply", *lines]))
    for name in names:
        keys = {"name": name, "source": "rows.csv", "inputs": list(ROWS[0]), "target": name}
        Path(f"{name}.yaml").write_text(yaml.safe_dump(keys | TASK_KEYS[name] | overrides))
    return [f"{name}.yaml" for name in names]


def assert_card_code_predicts_alike(run, task_names, rows=ROWS):
    directory = shutil.copytree(run.model_directory, Path("published"))
    predict_row = load_card_function(directory)
    for task_name in task_names:
        expected = [record["prediction"] for record in TrainedModel(run.path, task_name).predict(rows)]
        assert None not in expected
        predictions = [predict_row(directory, task_name, row) for row in rows]
        assert predictions == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("t5", {"steps": 20, "lr": 0.02}),
        ("bart", {"scoring": "rank", "beams": 2}),
        ("gpt2", {"scoring": "rank"}),
        ("llama", {"scoring": "rank", "lora_rank": 2}),
        ("bert", {"family": "heads"}),
    ],
)
def test_card_code_predicts_like_package(model_type, overrides, model_directory):
    model = model_directory if model_type == "t5" else save_checkpoint(Path("initial"), model_type)
    task_names = ["animal", "rating"] if "family" in overrides else list(TASK_KEYS)
    settings = {
        "tasks": write_tasks(*task_names),
        "model": model,
        "precision": "fp32",
        "steps": 1,
        "batch_size": 4,
    }
    assert_card_code_predicts_alike(train_with_settings(settings | overrides), task_names)


@pytest.mark.slow
def test_export_has_prompts_of_parent_run(model_directory):
    settings = {"precision": "fp32", "steps": 1, "batch_size": 2, "scoring": "rank"}
    parent_settings = {
        "model": model_directory,
        "prompt_style": "sentence",
        "label_style": "nonsemantic-overlap",
    }
    parent = train_with_settings(settings | parent_settings, tasks=write_tasks("animal"))
    run = train_with_settings(settings, tasks=write_tasks("reply", beams=3), model=parent.path)
    assert_card_code_predicts_alike(run, ["animal"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["multi-label", "tagging"])
def test_card_code_predicts_label_lists_with_encoder(kind):
    rows = generate_rows(kind, 3, seed=1)
    task = make_kind_task(kind, rows, train=generate_rows(kind, 20, seed=0))
    model = save_checkpoint(Path("initial"), "bert")
    run = train_with_settings(
        {"tasks": [task], "model": model, "family": "heads", "steps": 1}, precision="fp32"
    )
    predict_row = load_card_function(run.model_directory)
    expected = [record["prediction"] for record in run.read_predictions() if record["split"] == "test"]
    assert [predict_row(run.model_directory, kind, row) for row in rows] == expected


@pytest.mark.parametrize(
    ("label_style", "prompt"), [("default", "{text} | {options}"), ("letters", "{{{text}}}\n{options}")]
)
def test_card_code_renders_options_like_package(label_style, prompt, model_directory):
    rows = generate_rows("multiple-choice", 4, seed=1)
    task = make_kind_task(
        "multiple-choice", rows, prompts=prompt, train=generate_rows("multiple-choice", 9, 0)
    )
    settings = {"tasks": [task], "model": model_directory, "label_style": label_style, "precision": "fp32"}
    assert_card_code_predicts_alike(train_with_settings(settings, steps=1), ["multiple-choice"], rows)


def test_generation_config_has_decoding_settings_of_only_task(model_directory):
    run = train_with_settings({"tasks": write_tasks("reply", beams=3), "model": model_directory, "steps": 1})
    config = GenerationConfig.from_pretrained(run.model_directory)
    assert (config.num_beams, config.length_penalty, config.eos_token_id) == (3, 0.6, 1)
    assert config.max_new_tokens == run.evaluation["shown"]["reply"]["output_limit"]


def test_card_lists_scores_and_shows_markup_as_text(model_directory, tmp_path):
    template = "<b>[x](y)</b> | `a`\n# ``` *{text}* {size: cm}"
    tasks = write_tasks("animal", prompts=template, source={"train": "rows.csv", "test": "rows.csv"})
    run = train_with_settings({"tasks": tasks, "model": model_directory, "steps": 1, "scoring": "rank"})
    card = (run.model_directory / "README.md").read_text("utf-8")
    tokens = MarkdownIt().enable("table").parse(card)
    texts = [token.children[0].content for token in tokens if len(token.children or ()) == 1]
    assert template.replace("\n", " ") in texts
    assert float(texts[texts.index("accuracy") + 1]) == pytest.approx(
        run.scores["test"]["animal"]["accuracy"], rel=1e-3
    )
    prompts_text = (run.model_directory / "prompts.json").read_text("utf-8")
    assert json.loads(prompts_text)["tasks"]["animal"]["template"] == template
    assert str(tmp_path.parent) not in card + prompts_text
