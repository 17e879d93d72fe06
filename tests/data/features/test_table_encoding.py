import numpy as np
import pytest
from transformers import AutoTokenizer

from t2t_mtl import TasksConfig, TrainConfig, UserError
from t2t_mtl.commands.tasks import inspect_tasks
from t2t_mtl.data.features.builder import build_training_featurizer
from t2t_mtl.data.task import load_tasks
from t2t_mtl.data.train_loader import TrainLoader
from tests.support.datasets import load_custom_task
from tests.support.models import build_tiny_tokenizer
from tests.support.task_kinds_data import (
    build_choice_rows,
    encode_test_set,
    write_choice_task,
    write_records_task,
)
from tests.support.tokenizers import write_source

TAGGED_ROWS = [
    {"tokens": ["Zed", "saw", "the", "cat", "."], "tags": ["B-PER", "O", "O", "B-PET", "O"]},
    {"tokens": ["a", "dog", "Rex"], "tags": ["O", "B-PET", "I-PET"]},
]
TAGGING_KEYS = {"kind": "tagging", "inputs": ["tokens"], "target": "tags"}


def create_source(tmp_path, kind, **config):
    return write_source(tmp_path / kind, kind, build_tiny_tokenizer() if kind == "t5" else None, **config)


def build_training_batch(task_paths, source, **settings):
    config = TrainConfig(tasks=task_paths, model=source.location, steps=1, batch_size=12, **settings)
    tasks = load_tasks(config, ["train"])
    featurizer = build_training_featurizer(tasks, config, source)
    return TrainLoader(tasks, config, featurizer).get_batch(1), featurizer.tokenizer


@pytest.mark.parametrize("template", ["Q: {question}\nA:", "{question} the "])
def test_options_of_a_causal_model_are_tokenized_as_in_lm_evaluation_harness(template, tmp_path):
    source = create_source(tmp_path, "gpt2")
    rows = build_choice_rows(range(3))
    rows[0]["options"][1] = " a dog"
    evaluation_set, _ = encode_test_set(
        write_choice_task(tmp_path, None, rows, prompts={"default": template}), source
    )
    oracle = AutoTokenizer.from_pretrained(source.directory)
    contexts = [template.format(**row) for row in rows]
    expected_inputs = [oracle.encode(context.rstrip()) for context in contexts]
    assert evaluation_set.features.inputs.tolist() == expected_inputs
    assert evaluation_set.options.tokens.tolist() == [
        oracle.encode(f"{context} {option}")[len(context_ids) :]
        for row, context, context_ids in zip(rows, contexts, expected_inputs, strict=True)
        for option in row["options"]
    ]
    last_options = evaluation_set.select_rows(np.array([2, 0])).options
    assert last_options.counts.tolist() == [4, 2]
    assert last_options.character_counts.tolist() == [7, 5, 11, 3, 7, 6]


@pytest.mark.parametrize(
    ("rank_tokens", "has_input_eos", "has_option_eos"),
    [("auto", True, False), ("harness", True, False), ("t0", False, True), ("training", True, True)],
)
def test_rank_tokens_selects_the_eos_tokens_of_t5(rank_tokens, has_input_eos, has_option_eos, tmp_path):
    source = create_source(tmp_path, "t5")
    evaluation_set, _ = encode_test_set(write_choice_task(tmp_path), source, rank_tokens=rank_tokens)
    oracle = build_tiny_tokenizer()
    expected_input = oracle.encode("Question: where is thing 100?\nAnswer:", add_special_tokens=has_input_eos)
    assert evaluation_set.features.inputs.tolist()[0] == expected_input
    assert evaluation_set.options.tokens.tolist()[0] == oracle.encode(
        "the cat", add_special_tokens=has_option_eos
    )


def test_fine_tuned_model_ranks_options_with_the_eos_that_it_learned(tmp_path):
    source = create_source(tmp_path, "gpt2", seen_benchmarks=False)
    task_path = write_choice_task(tmp_path)
    evaluation_set, _ = encode_test_set(task_path, source)
    batch, tokenizer = build_training_batch([task_path], source)
    options = evaluation_set.options.tokens.tolist()
    assert options[0][-1] == tokenizer.eos_token_id
    assert batch.targets.tolist() == [options[int(index)] for index in batch.target_values]


def test_causal_input_leaves_positions_for_its_longest_option(tmp_path):
    rows = [
        {"question": "the cat " * 40, "options": ["a", "dog " * count + "a"], "answer": 0}
        for count in (1, 20)
    ]
    source = create_source(tmp_path, "gpt2", n_positions=64)
    evaluation_set, _ = encode_test_set(write_choice_task(tmp_path, None, rows), source)
    assert (evaluation_set.features.inputs.lengths + evaluation_set.options.max_lengths).tolist() == [64, 64]
    assert evaluation_set.options.max_lengths.tolist() == [2, 21]


@pytest.mark.parametrize("kind", ["t5", "byt5", "bert", "roberta", "gpt2"])
def test_option_head_reads_every_option_whole_after_a_truncated_question(kind, tmp_path):
    rows = [row | {"question": row["question"] + " the cat" * 50} for row in build_choice_rows(range(12))]
    task_path = write_choice_task(tmp_path, rows)
    source = create_source(tmp_path, kind)
    batch, tokenizer = build_training_batch([task_path], source, family="heads", max_input_tokens=48)
    assert batch.inputs.lengths.max() <= 48
    for token_ids, groups in zip(batch.inputs.split_rows(), batch.token_groups.split_rows(), strict=True):
        options = tokenizer.decode_sequences(
            [token_ids[groups == index].tolist() for index in range(groups.max() + 1)]
        )
        assert options in [row["options"] for row in rows]
    with pytest.raises(UserError, match=r"the options.*Increase --max-input-tokens"):
        build_training_batch([task_path], source, family="heads", max_input_tokens=8)


def test_choices_in_a_prompt_are_lettered_and_never_truncated(tmp_path):
    rows = [{"question": "the cat " * 50, "options": ["dog " * 20 + "a", "mat"], "answer": 1}]
    source = create_source(tmp_path, "gpt2")
    with pytest.raises(UserError, match=r"Add \{options\}"):
        encode_test_set(write_choice_task(tmp_path), source, label_style="letters")
    task_path = write_choice_task(tmp_path, None, rows, prompts={"default": "{question}\n{options}"})
    evaluation_set, featurizer = encode_test_set(
        task_path, source, label_style="letters", max_input_tokens=40
    )
    [text] = featurizer.tokenizer.decode_sequences(evaluation_set.features.inputs.tolist())
    assert text.endswith(f"\nA. {'dog ' * 20}a\nB. mat")
    assert featurizer.tokenizer.decode_sequences(evaluation_set.options.tokens.tolist()) == ["A", "B"]


@pytest.mark.parametrize("kind", ["t5", "byt5", "bert", "roberta", "gpt2"])
def test_token_head_gets_the_first_token_of_each_word(kind, tmp_path):
    task_path = write_records_task(tmp_path, TAGGED_ROWS, TAGGED_ROWS, **TAGGING_KEYS)
    evaluation_set, featurizer = encode_test_set(task_path, create_source(tmp_path, kind), family="heads")
    features = evaluation_set.features
    rows = zip(TAGGED_ROWS, features.inputs.tolist(), features.token_groups.split_rows(), strict=True)
    for row, token_ids, groups in rows:
        starts = np.flatnonzero(groups >= 0).tolist()
        assert groups[starts].tolist() == list(range(len(row["tokens"])))
        sequences = [token_ids[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]
        words = featurizer.tokenizer.decode_sequences(sequences)
        assert [word.lower() for word in words] == [word.lower() for word in row["tokens"]]


def test_mixed_batch_has_list_targets_only_for_their_tasks(tmp_path):
    (tmp_path / "choice").mkdir()
    task_paths = [
        write_choice_task(tmp_path / "choice"),
        write_records_task(tmp_path, TAGGED_ROWS, TAGGED_ROWS, name="tags", **TAGGING_KEYS),
    ]
    batch, _ = build_training_batch(
        task_paths, create_source(tmp_path, "bert"), family="heads", keep_overlap=True
    )
    assert set(batch.target_ids.lengths[batch.task_indices == 0]) == {0}
    assert set(batch.target_ids.lengths[batch.task_indices == 1]) == {3, 5}
    assert batch.token_groups.lengths.tolist() == batch.inputs.lengths.tolist()


def test_text_family_adds_the_characters_of_options_and_tagged_words(tmp_path):
    source = create_source(tmp_path, "t5")
    rows = [row | {"options": ["café au lait", "x² plus one"]} for row in build_choice_rows(range(12))]
    batch, tokenizer = build_training_batch([write_choice_task(tmp_path, rows)], source)
    assert set(tokenizer.decode_sequences(batch.targets.tolist())) == {"café au lait", "x² plus one"}
    rows = [{"tokens": ["Zoë", "(", "the", "cat"], "tags": ["B-PER", "O", "O", "O"]}]
    batch, tokenizer = build_training_batch(
        [write_records_task(tmp_path, rows, rows, **TAGGING_KEYS)], source
    )
    assert set(tokenizer.decode_sequences(batch.targets.tolist())) == {"Zoë [B-PER] ( the cat"}


def test_chat_transcript_is_truncated_at_its_start(tmp_path):
    rows = [
        {
            "messages": [
                {"role": "user", "content": "the cat " * count + "a dog"},
                {"role": "assistant", "content": f"mat {count}"},
            ]
        }
        for count in (30, 3000)
    ]
    task_path = write_records_task(
        tmp_path, rows, rows, kind="generation", chat="messages", inputs=None, target=None
    )
    evaluation_set, featurizer = encode_test_set(
        task_path, create_source(tmp_path, "gpt2"), max_input_tokens=40
    )
    assert evaluation_set.features.inputs.lengths.tolist() == [40, 40]
    assert all(
        "the cat a dog" in text
        for text in featurizer.tokenizer.decode_sequences(evaluation_set.features.inputs.tolist())
    )


def test_example_keys_include_the_options_in_any_order(tmp_path):
    option_lists = [["a cat", "a dog"], ["a dog", "a cat"], ["a cat", "a mat"]]
    rows = [
        {"question": "Which is right?", "options": options, "answer": index % 2}
        for index, options in enumerate(option_lists)
    ]
    first_key, reordered_key, other_key = (
        load_custom_task(write_choice_task(tmp_path, rows)).splits["train"].input_keys
    )
    assert first_key == reordered_key != other_key


def test_numeric_family_refuses_a_multiple_choice_task_before_reading_it(tmp_path):
    task_path = write_choice_task(tmp_path)
    (tmp_path / "rows.jsonl").write_text("not JSON")
    with pytest.raises(UserError, match="multiple-choice task, and the numeric family predicts only"):
        load_custom_task(task_path, family="numeric")


def test_audit_counts_labels_and_empty_label_sets(tmp_path):
    rows = [{"text": f"parcel {index}", "tags": tags} for index, tags in enumerate([[], ["a"], ["a", "b"]])]
    task_path = write_records_task(tmp_path, rows, rows, kind="multi-label", inputs=["text"], target="tags")
    config = TasksConfig(action="audit", tasks=[task_path], model=create_source(tmp_path, "gpt2").location)
    [record] = inspect_tasks(config)
    assert record["labels"]["train"] == {"a": 2, "b": 1, "(no label)": 1}
