import pytest
from transformers import AutoTokenizer

from t2t_mtl import EvaluateConfig, TrainConfig, UserError
from t2t_mtl.config.task import TaskState
from t2t_mtl.data.task import build_task_state, load_tasks, restore_task
from tests.support.datasets import load_custom_task
from tests.support.models import build_tiny_tokenizer
from tests.support.task_kinds_data import build_choice_rows, encode_test_set, write_choice_task
from tests.support.tokenizers import write_source


def list_shots(task):
    prompt = task.formats[0].prompt
    return [(shot.input_text, shot.target_text) for shot in prompt.shots[: prompt.shot_count]]


def format_question(row):
    return f"Question: {row['question']}\nAnswer:"


@pytest.mark.parametrize("kind", ["gpt2", "t5", "chat"])
def test_shots_precede_every_input_in_the_layout_of_the_model(kind, tmp_path):
    source = write_source(tmp_path / kind, kind, build_tiny_tokenizer() if kind == "t5" else None)
    evaluation_set, _ = encode_test_set(write_choice_task(tmp_path), source, shots=3)
    shots = list_shots(evaluation_set.task)
    train_pairs = {
        (format_question(row), row["options"][row["answer"]]) for row in build_choice_rows(range(12))
    }
    assert len(set(shots) & train_pairs) == 3
    oracle = AutoTokenizer.from_pretrained(source.directory)
    for row, token_ids in zip(
        build_choice_rows(range(100, 103)), evaluation_set.features.inputs.tolist(), strict=True
    ):
        if kind == "chat":
            contents = [*(text for shot in shots for text in shot), format_question(row)]
            messages = [
                {"role": ("user", "assistant")[index % 2], "content": text}
                for index, text in enumerate(contents)
            ]
            expected_ids = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        else:
            expected_ids = oracle.encode("\n\n".join([*map(" ".join, shots), format_question(row)]))
        assert token_ids == expected_ids
    assert evaluation_set.stop_text == ("\n\n" if kind == "gpt2" else None)


def test_shots_depend_on_the_seed_and_are_nested(tmp_path):
    task_path = write_choice_task(tmp_path)
    shots = list_shots(load_custom_task(task_path, shots=4))
    assert list_shots(load_custom_task(task_path, shots=2)) == shots[:2]
    assert list_shots(load_custom_task(task_path, shots=4, seed=1)) != shots
    assert list_shots(load_custom_task(task_path, shots=4, seed=1, shot_seed=0)) == shots


def test_shots_never_include_the_example_itself(tmp_path):
    rows = build_choice_rows(range(4))
    task_path = write_choice_task(tmp_path, rows * 2, rows)
    evaluation_set, featurizer = encode_test_set(task_path, write_source(tmp_path / "model", "gpt2"), shots=3)
    for text in featurizer.tokenizer.decode_sequences(evaluation_set.features.inputs.tolist()):
        assert [text.count(row["question"]) for row in rows] == [1, 1, 1, 1]


def test_shots_are_dropped_whole_and_never_displace_the_input(tmp_path):
    source = write_source(tmp_path / "model", "gpt2")
    task_path = write_choice_task(tmp_path, prompts={"default": "{question}"})
    shot_counts = set()
    for max_length in range(20, 100, 9):
        evaluation_set, featurizer = encode_test_set(task_path, source, shots=3, max_input_tokens=max_length)
        features = evaluation_set.features
        *shots, question = featurizer.tokenizer.decode_sequences(features.inputs.tolist())[0].split("\n\n")
        assert question == "where is thing 100?"
        assert set(shots) <= set(map(" ".join, list_shots(evaluation_set.task)))
        assert features.inputs.lengths.max() <= max_length
        assert features.shot_counts[0] == len(shots)
        shot_counts.add(len(shots))
    assert shot_counts == {0, 1, 2, 3}


def test_trained_model_keeps_its_shots_without_the_training_file(tmp_path):
    config = TrainConfig(tasks=[write_choice_task(tmp_path)], shots=2, seed=5, train_limit=4)
    [task] = load_tasks(config, ["train"])
    state = TaskState.model_validate_json(
        build_task_state(task, config).model_dump_json(exclude_defaults=True)
    )
    evaluate_config = EvaluateConfig(tasks=config.tasks, shots=2)
    assert list_shots(load_tasks(evaluate_config, ["test"], {task.name: state})[0]) == list_shots(task)
    (tmp_path / "rows.jsonl").unlink()
    assert list_shots(restore_task(state, evaluate_config)) == list_shots(task)


@pytest.mark.parametrize(
    ("keys", "settings", "expected_message"),
    [
        ({}, {"shots": 13}, "12 different training examples.*Lower --shots"),
        ({}, {"shots": 1, "family": "heads"}, "heads family"),
        ({"source": {"test": "rows.jsonl"}}, {"shots": 1}, "no train split"),
    ],
)
def test_shots_are_refused_with_the_reason(keys, settings, expected_message, tmp_path):
    with pytest.raises(UserError, match=expected_message):
        load_custom_task(write_choice_task(tmp_path, **keys), **settings)
