"""Runs on SuperGLUE: golden outputs of pretrained models, every family, and the guide's examples."""

import json
import re
import shlex
import zipfile
from pathlib import Path
from statistics import fmean

import pytest
import torch
import yaml
from scipy.special import log_softmax
from transformers import AutoModelForCausalLM, AutoTokenizer

import t2t_mtl
from t2t_mtl import EvaluateConfig, TrainConfig
from t2t_mtl.cli.main import main
from t2t_mtl.data.registry import list_builtin_files
from tests.support.run_files import read_predictions
from tests.support.superglue import (
    GOLDEN_TASK_NAMES,
    SYNTHETIC_TASKS,
    load_golden_values,
    write_json_lines,
    write_original_files,
)

GUIDE_PATH = Path(__file__).parents[2] / "docs/superglue.md"
GOLDEN_OUTPUT_TOKEN_LIMIT = 32
CAUSAL_MODEL_NAME = "HuggingFaceTB/SmolLM2-135M"


def read_original_records(reference_directory, name, stem):
    path = reference_directory / "data/superglue" / SYNTHETIC_TASKS[name].directory_name / f"{stem}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_validation_file(data_directory, name, records):
    write_json_lines(data_directory / SYNTHETIC_TASKS[name].directory_name / "val.jsonl", records)


def write_task_variant(name, variant_name, **changes):
    """Write a copy of a built-in task file with `changes`, and return its path."""
    keys = yaml.safe_load(list_builtin_files()[f"superglue/{name}"].read_text())
    path = Path(f"{variant_name}.yaml")
    path.write_text(json.dumps(keys | changes | {"name": variant_name}))
    return str(path)


def select_records(run, task_name):
    return [record for record in read_predictions(run.path) if record["task"] == task_name]


def select_first_questions(multirc_record, answer_count):
    questions = []
    for question in multirc_record["passage"]["questions"]:
        if answer_count > 0:
            questions.append(question)
        answer_count -= len(question["answers"])
    return multirc_record | {"passage": multirc_record["passage"] | {"questions": questions}}


def write_golden_t5_rows(reference_directory, data_directory, golden_entries):
    """Write the rows of `golden_entries` as validation files. ReCoRD's training rows follow its own."""
    for name in ("boolq", "cb", "copa", "rte", "wic", "wsc"):
        records = read_original_records(reference_directory, name, "val")
        write_validation_file(data_directory, name, records[: len(golden_entries[name]["rows"])])
    multirc_record, *_ = read_original_records(reference_directory, "multirc", "val")
    answer_count = len(golden_entries["multirc"]["rows"])
    write_validation_file(data_directory, "multirc", [select_first_questions(multirc_record, answer_count)])
    passage_ids = {row["idx"]["passage"] for row in golden_entries["record_train"]["rows"]}
    training_records = read_original_records(reference_directory, "record", "train")
    records = read_original_records(reference_directory, "record", "val")
    records += [record for record in training_records if record["idx"] in passage_ids]
    write_validation_file(data_directory, "record", records)


@pytest.mark.slow
@pytest.mark.network
def test_t5_small_gives_golden_outputs_and_scores(reference_directory, tmp_path):
    entries = load_golden_values(reference_directory)["t5_small"]
    write_golden_t5_rows(reference_directory, tmp_path, entries)
    referent_task = write_task_variant(
        "wsc-referent", "referent", max_output_tokens=GOLDEN_OUTPUT_TOKEN_LIMIT
    )
    config = EvaluateConfig(
        tasks=["superglue", referent_task],
        model="google-t5/t5-small",
        data_dir=tmp_path,
        eval_splits=["test"],
        max_input_tokens=1024,
        precision="fp32",
    )
    run = t2t_mtl.evaluate(config)

    task_names = GOLDEN_TASK_NAMES | {"wsc": "referent"}
    scores = {}
    for task_name in dict.fromkeys(task_names.values()):
        task_entries = [entry for name, entry in entries.items() if task_names[name] == task_name]
        rows = [row for entry in task_entries for row in entry["rows"]]
        outputs = [record.get("output", record["prediction"]) for record in select_records(run, task_name)]
        assert outputs == [row["output"].strip() for row in rows], task_name
        row_counts = [len(entry["rows"]) for entry in task_entries]
        scores[task_name] = [
            fmean([entry["scores"][metric_name] for entry in task_entries], row_counts)
            for metric_name in task_entries[0]["scores"]
        ]
        *run_scores, row_count, _invalid_count = run.scores["test"][task_name].values()
        assert (run_scores, row_count) == (pytest.approx(scores[task_name], abs=1e-5), len(rows)), task_name
    del scores["referent"]
    expected_overall_score = fmean(map(fmean, scores.values()))
    assert run.read_evaluation().aggregate_scores["test"]["superglue_score"] == pytest.approx(
        expected_overall_score
    )


@pytest.mark.slow
@pytest.mark.network
def test_smollm2_gives_golden_log_likelihoods(reference_directory, tmp_path):
    entries = load_golden_values(reference_directory)["smollm2_135m"]
    for name in ("copa", "boolq"):
        records = read_original_records(reference_directory, name, "val")
        write_validation_file(tmp_path, name, records[: len(entries[name]["rows"])])
    style = {
        "template": "{premise} {question}",
        "preprocessor": "copa_harness",
        "choices": ["{choice1}", "{choice2}"],
    }
    single_space_task = write_task_variant(
        "copa", "copa_single_space", prompts={"default": style, "harness": style}
    )
    config = EvaluateConfig(
        tasks=["superglue/copa", "superglue/boolq", single_space_task],
        model=CAUSAL_MODEL_NAME,
        prompt_style="harness",
        data_dir=tmp_path,
        eval_splits=["test"],
        max_input_tokens=1024,
        precision="fp32",
    )
    run = t2t_mtl.evaluate(config)
    for name, entry in entries.items():
        task_name = GOLDEN_TASK_NAMES.get(name, name)
        for record, row in zip(select_records(run, task_name), entry["rows"], strict=True):
            assert record["log_likelihoods"] == pytest.approx(row["log_likelihoods"], abs=1e-3)
            assert record["loss"] == pytest.approx(
                -log_softmax(row["log_likelihoods"])[row["label"]], abs=1e-3
            )
        assert run.scores["test"][task_name]["accuracy"] == pytest.approx(entry["accuracy"])


def format_copa_request(record):
    """Return the context and the continuations that lm-evaluation-harness builds from an original record."""
    connective = {"cause": "because", "effect": "therefore"}[record["question"]]
    choices = [record["choice1"], record["choice2"]]
    return f"{record['premise'][:-1]} {connective}", [f"  {text[0].lower()}{text[1:]}" for text in choices]


@pytest.mark.slow
@pytest.mark.network
def test_smollm2_few_shot_log_likelihoods_equal_transformers(reference_directory, tmp_path):
    [shot_record, *_] = read_original_records(reference_directory, "copa", "train")
    write_json_lines(tmp_path / "COPA/train.jsonl", [shot_record])
    test_records = read_original_records(reference_directory, "copa", "val")[:2]
    write_validation_file(tmp_path, "copa", test_records)
    config = EvaluateConfig(
        tasks=["superglue/copa"],
        model=CAUSAL_MODEL_NAME,
        prompt_style="harness",
        shots=1,
        data_dir=tmp_path,
        eval_splits=["test"],
        precision="fp32",
    )
    predictions = read_predictions(t2t_mtl.evaluate(config).path)

    model = AutoModelForCausalLM.from_pretrained(CAUSAL_MODEL_NAME, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(CAUSAL_MODEL_NAME)
    shot_context, shot_continuations = format_copa_request(shot_record)
    prefix = f"{shot_context}{shot_continuations[shot_record['label']]}\n\n"
    for prediction, record in zip(predictions, test_records, strict=True):
        context, continuations = format_copa_request(record)
        context_length = len(tokenizer(prefix + context).input_ids)
        for log_likelihood, continuation in zip(prediction["log_likelihoods"], continuations, strict=True):
            token_ids = tokenizer(prefix + context + continuation, return_tensors="pt").input_ids
            with torch.inference_mode():
                log_probabilities = model(token_ids).logits[0, context_length - 1 : -1].log_softmax(-1)
            expected_value = log_probabilities.gather(1, token_ids[0, context_length:, None]).sum().item()
            assert log_likelihood == pytest.approx(expected_value, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["heads", "decoders"])
def test_family_trains_on_and_scores_every_task(family, model_directory, tmp_path):
    config = TrainConfig(
        tasks=["superglue"],
        family=family,
        model=model_directory,
        data_dir=write_original_files(tmp_path),
        keep_overlap=True,
        steps=1,
        precision="fp32",
    )
    run = t2t_mtl.train(config)
    assert len(run.scores["test"]) == 8
    assert 0 <= run.read_evaluation().aggregate_scores["test"]["superglue_score"] <= 100

    # The prediction must not depend on whether the highlights arrive joined, which shifts every offset.
    row = {"query": "@placeholder ran", "entities": ["cat", "dog"]}
    rows = [row | {"passage": f"a{separator}the cat saw the dog"} for separator in ("\n@highlight\n", ". ")]
    original_record, joined_record = t2t_mtl.TrainedModel(run.path, "superglue/record").predict(rows)
    assert original_record["prediction"] == joined_record["prediction"]


@pytest.mark.slow
def test_guide_commands_run(model_directory, tmp_path):
    data_directory = write_original_files(tmp_path / "data")
    blocks = re.findall(r"```sh\n(.*?)```", GUIDE_PATH.read_text("utf-8"), re.DOTALL)
    for line in "".join(blocks).replace("\\\n", "").splitlines():
        line = re.sub(r"--model (?!runs/)\S+", f"--model {model_directory}", line)
        _program, *arguments = shlex.split(re.sub(r"--steps \d+", "--steps 1 --keep-overlap", line))
        assert main([*arguments, "--data-dir", str(data_directory), "--precision", "fp32"]) == 0, line
    assert (
        "superglue_score"
        in t2t_mtl.Run(tmp_path / "runs/superglue").read_evaluation().aggregate_scores["test"]
    )
    assert len(zipfile.ZipFile("superglue.zip").namelist()) == 10
