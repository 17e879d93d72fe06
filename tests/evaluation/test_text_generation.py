"""Generation tasks through `train` and `evaluate`."""

import pytest
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from t2t_mtl import EvaluateConfig, UserError, evaluate
from t2t_mtl.commands.runtime import build_runtime, prepare_tasks
from tests.support.datasets import write_parquet_task
from tests.support.evaluated_inputs import list_evaluated_inputs
from tests.support.run_files import read_predictions
from tests.support.training import train_with_settings

T5_SMALL = "google-t5/t5-small"


def write_generation_task(directory, targets):
    """Write a task with one example for each of `targets`, and return the settings that select it."""
    columns = {"text": ["cat", "dog", "bird"][: len(targets)], "label": targets}
    task_path = write_parquet_task(directory, columns, kind="generation", labels={}, metrics=["em"])
    return {"tasks": [task_path], "data_dir": directory}


@pytest.mark.slow
@pytest.mark.network
def test_t5_small_learns_to_generate_added_characters(tmp_path):
    targets = ["SELECT Item FROM table WHERE Price < 30", "Señor {x}"]
    settings = write_generation_task(tmp_path, targets)
    run = train_with_settings(settings, model=T5_SMALL, steps=40, batch_size=2, lr=1e-3)
    assert [record["prediction"] for record in read_predictions(run.path)] == targets


@pytest.mark.slow
def test_long_target_is_truncated_only_by_max_target_tokens(tmp_path, model_directory):
    long_target = "".join(map(str, range(1, 36)))
    assert len(long_target) > 60
    settings = write_generation_task(tmp_path, [long_target, "no"])
    settings |= {"model": model_directory, "batch_size": 2}
    run = train_with_settings(settings, steps=300, lr=1e-2)
    assert run.scores["test"]["custom"]["em"] == 100
    assert run.evaluation["lost_text"]["test"]["custom"]["cut_off_outputs"] == 0
    truncated_run = train_with_settings(settings, steps=1, max_target_tokens=20)
    assert truncated_run.evaluation["training"]["custom"]["truncated_targets"] == 1


def test_targets_in_script_outside_vocabulary_are_user_error(tmp_path, model_directory):
    with pytest.raises(UserError, match=r"targets of custom.*mT5"):
        train_with_settings(write_generation_task(tmp_path, ["这部电影很好看"]), model=model_directory)


@pytest.mark.slow
@pytest.mark.network
def test_translations_equal_transformers_beam_search(reference_directory):
    settings = {"tasks": ["decanlp/iwslt"], "data_dir": reference_directory / "data"}
    run = evaluate(
        EvaluateConfig(**settings, model=T5_SMALL, eval_limit=6, eval_splits=["test"], precision="fp32")
    )
    model = AutoModelForSeq2SeqLM.from_pretrained(T5_SMALL)
    tokenizer = AutoTokenizer.from_pretrained(T5_SMALL)
    texts = list_evaluated_inputs(run, "decanlp/iwslt", settings["data_dir"])
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    output_ids = model.generate(**inputs, max_new_tokens=150, num_beams=4, length_penalty=0.6)
    expected = tokenizer.batch_decode(
        output_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    assert [record["prediction"] for record in read_predictions(run.path)] == expected


@pytest.mark.slow
@pytest.mark.network
def test_truncated_squad_inputs_end_with_complete_question(reference_directory):
    config = EvaluateConfig(
        tasks=["decanlp/squad"], data_dir=reference_directory / "data", model=T5_SMALL, max_input_tokens=64
    )
    runtime = build_runtime(prepare_tasks(config, ["test"]))
    [evaluation_set] = runtime.build_evaluation_sets(["test"], limit=None)
    features = evaluation_set.features
    assert features.truncated_mask.mean() > 0.8
    assert features.inputs.lengths.max() == 64
    questions = evaluation_set.table.table["question"].to_pylist()
    question_tokens = runtime.featurizer.tokenizer.encode_inputs(questions).tolist()
    for input_ids, question_ids in zip(features.inputs.tolist(), question_tokens, strict=True):
        assert input_ids[-len(question_ids) :] == question_ids
