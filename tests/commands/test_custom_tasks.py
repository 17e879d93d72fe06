"""End-to-end tests on users' files, for defects that other tools have shown on such data."""

import pytest

import t2t_mtl
from t2t_mtl import EvaluateConfig, TrainConfig, TrainedModel
from t2t_mtl.cli.main import main
from t2t_mtl.commands.runtime import build_runtime, prepare_tasks
from tests.support.datasets import write_custom_task
from tests.support.run_files import read_predictions
from tests.support.subprocesses import start_processes, wait_for_exit_codes


def decode_test_inputs(task_path, model):
    """Return the test split's inputs as the model receives them, decoded from their tokens."""
    runtime = build_runtime(prepare_tasks(EvaluateConfig(tasks=[task_path], model=model), ["test"]))
    [evaluation_set] = runtime.build_evaluation_sets(["test"], None)
    return runtime.featurizer.tokenizer.decode_sequences(evaluation_set.features.inputs.tolist())


@pytest.mark.slow
def test_train_learns_null_like_labels_and_out_of_vocabulary_characters(tmp_path, model_directory):
    content = "text;label;rule\nnull;None;price < 30\nNA;Señor;None\nNone;NA;{x}\n"
    task_paths = [
        write_custom_task(tmp_path, content, test_content=content, no_label=[]),
        write_custom_task(
            tmp_path, content, test_content=content, name="rule", kind="generation", target="rule"
        ),
    ]
    run = t2t_mtl.train(
        TrainConfig(
            tasks=task_paths, model=model_directory, steps=150, batch_size=3, lr=1e-2, precision="fp32"
        )
    )
    predictions = [record["prediction"] for record in read_predictions(run.path)]
    assert predictions == ["None", "Señor", "NA", "price < 30", "None", "{x}"]
    [record] = TrainedModel(run.path, "rule").predict([{"text": "null"}])
    assert record["prediction"] == "price < 30"


@pytest.mark.network
@pytest.mark.slow
def test_featurizer_escapes_special_tokens_and_truncates_longest_input(tmp_path):
    content = f"text,question,label\ngreat </s> awful,why?,a\n{'word ' * 2000},who sat?,b\n"
    task_path = write_custom_task(tmp_path, content, test_content=content, inputs=["text", "question"])
    special_token_input, truncated_input = decode_test_inputs(task_path, "google-t5/t5-small")
    # The pretrained T5 vocabulary has no piece for "<".
    assert special_token_input == "custom text: great /s> awful question: why?"
    assert truncated_input.endswith("word question: who sat?")


def test_token_cache_is_invalidated_by_edited_data_or_prompt(tmp_path, model_directory):
    def decode_first_input(content, **overrides):
        task_path = write_custom_task(tmp_path, content, test_content=content, **overrides)
        return decode_test_inputs(task_path, model_directory)[0]

    assert decode_first_input("text,label\ncat,a\ndog,b") == "custom text: cat"
    assert decode_first_input("text,label\nbat,a\ndog,b") == "custom text: bat"
    assert decode_first_input("text,label\nbat,a\ndog,b", prompts="is it {text}") == "is it bat"
    assert decode_first_input("text,label\n,a\ndog,b") == "custom"
    prompts = {"default": {"template": "custom text: {text}", "missing": "no"}}
    assert decode_first_input("text,label\n,a\ndog,b", prompts=prompts) == "custom text: no"


@pytest.mark.slow
def test_token_cache_supports_concurrent_runs(tmp_path, model_directory):
    content = "text,label\n" + "".join(f"the cat {index},{'ab'[index % 2]}\n" for index in range(40))
    task_path = write_custom_task(tmp_path, content, test_content=content)
    arguments = ["evaluate", "--tasks", task_path, "--model", str(model_directory), "--scoring", "rank"]
    processes = [
        *start_processes([*arguments, "--log-dir", "first"]),
        *start_processes([*arguments, "--log-dir", "second"]),
    ]
    assert wait_for_exit_codes(processes) == [0, 0]
    assert main([*arguments, "--log-dir", "cached"]) == 0

    def read_scores(run_name):
        return t2t_mtl.Run(tmp_path / run_name).scores["test"]["custom"]

    assert read_scores("first") == read_scores("second")
    assert read_scores("second") == pytest.approx(read_scores("cached"))


def test_train_predicts_unlabeled_test_split_and_reports_skipped_rows(tmp_path, capsys):
    task_path = write_custom_task(
        tmp_path, "text,label\n1,a\n2,b\n3,\n", test_content="text,label\n1,-1\n2,-1\n", skip_bad_rows=True
    )
    assert (
        main(["train", "--tasks", task_path, "--family", "numeric", "--steps", "20", "--log-dir", "run"]) == 0
    )
    records = read_predictions(tmp_path / "run")
    assert [record["prediction"] for record in records] == ["a", "b"]
    assert [record["reference"] for record in records] == [None, None]
    output = capsys.readouterr().out
    assert "nothing was scored" in output
    assert "custom: bad rows were skipped: 1 of train." in output
