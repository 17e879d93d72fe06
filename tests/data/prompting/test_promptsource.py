import pytest
import yaml

from t2t_mtl import TasksConfig, TrainConfig
from t2t_mtl.commands.tasks import inspect_tasks
from t2t_mtl.data.features.builder import build_training_featurizer
from t2t_mtl.data.task import load_tasks
from t2t_mtl.data.train_loader import TrainLoader
from tests.support.task_kinds_data import encode_test_set, write_records_task
from tests.support.tokenizers import write_source

ROWS = [
    {
        "premise": f"event {index}",
        "question": question,
        "first": f"cat {index}",
        "second": f"dog {index}",
        "label": index % 2,
    }
    for index, question in enumerate(["cause", "effect", "effect", "other"] * 2)
]
CONDITIONAL_SOURCE = (
    "{% if question == 'NAME' %}{{ premise }} NAME? ||| {{ answer_choices[label] }}{% endif %}"
)
KIND_KEYS = {
    "classification": {"inputs": ["premise", "question", "first", "second"]},
    "multiple-choice": {"inputs": ["premise", "question"], "choices": ["first", "second"]},
}


def write_templates(directory, sources, answer_choices):
    entries = {
        name: {
            "name": name,
            "jinja": source,
            "answer_choices": answer_choices,
            "metadata": {"original_task": True},
        }
        for name, source in sources.items()
    }
    (directory / "dataset").mkdir()
    (directory / "dataset/templates.yaml").write_text(yaml.safe_dump({"templates": entries}))
    return {"prompt_style": "multiprompt", "templates_dir": directory}


@pytest.mark.parametrize("kind", KIND_KEYS)
def test_template_with_own_choices_skips_the_rows_that_render_empty(kind, tmp_path):
    sources = {name: CONDITIONAL_SOURCE.replace("NAME", name) for name in ("cause", "effect")}
    settings = write_templates(tmp_path, sources, "{{ first }} ||| {{ second }}")
    multiprompt = {"promptsource": "dataset", "evaluate": "effect"}
    task_path = write_records_task(
        tmp_path, ROWS, ROWS, kind=kind, target="label", multiprompt=multiprompt, **KIND_KEYS[kind]
    )
    source = write_source(tmp_path / "model", "gpt2")
    evaluation_set, featurizer = encode_test_set(task_path, source, **settings)
    decode_sequences = featurizer.tokenizer.decode_sequences
    assert evaluation_set.row_indices.tolist() == [1, 2, 5, 6]
    assert decode_sequences(evaluation_set.options.tokens.tolist())[:4] == [
        "cat 1",
        "dog 1",
        "cat 2",
        "dog 2",
    ]

    config = TrainConfig(tasks=[task_path], model=source.location, steps=1, batch_size=6, **settings)
    tasks = load_tasks(config, ["train"])
    batch = TrainLoader(tasks, config, build_training_featurizer(tasks, config, source)).get_batch(1)
    pairs = zip(
        decode_sequences(batch.inputs.tolist()), decode_sequences(batch.targets.tolist()), strict=True
    )
    assert sorted(pairs) == [
        (f"{row['premise']} {row['question']}?", row[("first", "second")[row["label"]]])
        for row in ROWS
        if row["question"] != "other"
    ]


def test_template_reads_nested_list_and_integer_columns(tmp_path):
    source = (
        "{{ question.stem.split()[position] }}: {{ choices.text | join(' or ') }} ||| "
        "{{ answer_choices[choices.label.index(key)] }}"
    )
    settings = write_templates(tmp_path, {"nested": source}, "{{ choices.text | join('|||') }}")
    rows = [
        {"question": {"stem": "who ran"}, "position": index, "choices": {"text": ["a|||b", "c"]}, "key": key}
        for index, key in enumerate("BA")
    ]
    task_path = write_records_task(
        tmp_path,
        rows,
        rows,
        kind="multiple-choice",
        inputs=["question.stem", "position"],
        choices="choices.text",
        target="key",
        multiprompt={"promptsource": "dataset", "evaluate": "nested"},
    )
    examples = inspect_tasks(TasksConfig(action="show", tasks=[task_path], **settings))
    assert [(example["input"], example["target"]) for example in examples] == [
        ("who: a|||b or c", "c"),
        ("ran: a|||b or c", "a|||b"),
    ]
