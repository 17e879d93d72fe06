"""Taskonomy and few-shot adaptation on backbones other than T5, and with LoRA."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForSequenceClassification

import t2t_mtl
from t2t_mtl import FewshotConfig, Run, TaskonomyConfig, UserError
from t2t_mtl.commands.runtime import build_runtime, prepare_tasks
from t2t_mtl.data.train_loader import TaskLoader
from t2t_mtl.studies.fewshot.first_order_maml import INNER_LEARNING_RATE, Episode, compute_meta_gradients
from t2t_mtl.studies.taskonomy.ridge_readout import compute_calibrated_losses
from tests.support.architectures import save_checkpoint
from tests.support.datasets import write_custom_task, write_related_tasks
from tests.support.models import pad_token_rows

pytestmark = pytest.mark.slow

MODEL_CASES = [("bart", None), ("llama", 2), ("distilbert", None)]


def build_settings(directory, model_type, lora_rank=None):
    model_directory = directory / model_type
    save_checkpoint(model_directory, model_type)
    return {
        "tasks": write_related_tasks(directory)[:2],
        "model": model_directory,
        "lora_rank": lora_rank,
        "precision": "fp32",
        "steps": 2,
        "batch_size": 2,
        "eval_limit": 6,
    }


@pytest.mark.parametrize(("model_type", "lora_rank"), MODEL_CASES)
def test_taskonomy_losses_are_those_of_the_source_runs(model_type, lora_rank, tmp_path):
    settings = build_settings(tmp_path, model_type, lora_rank)
    # The span task is trained on the test file of animal1.
    content = Path("animal1-test.csv").read_text().splitlines()[1:]
    rows = [f"{line.split(',')[0]}{' not' * copy},{line.split()[0]}" for line in content for copy in (0, 9)]
    keys = {"kind": "span", "name": "span", "hold_out": {"dev": 0.1}}
    settings["tasks"][1] = write_custom_task(tmp_path, "\n".join(["text,label", *rows]), **keys)
    config = TaskonomyConfig(budget=1, readout_rows=8, readout_steps=1, log_dir="out", **settings)
    assert len(t2t_mtl.taskonomy(config).candidates) == 4

    [audit_record] = Run(Path("out/sources/span")).audit
    assert audit_record["overlap"]["animal1"] > 50
    run = Run(Path("out/sources/animal1"))
    assert run.config.lr == (1e-3 if lora_rank else 5e-5)
    evaluation_run = t2t_mtl.evaluate(t2t_mtl.EvaluateConfig(model=run.path, eval_limit=6, precision="fp32"))
    records = evaluation_run.read_predictions()
    logits = np.log([list(record["probabilities"].values()) for record in records])
    labels = np.array([list(record["probabilities"]).index(record["reference"]) for record in records])
    expected_losses = compute_calibrated_losses(
        logits, labels, calibration_logits=logits[:6], calibration_labels=labels[:6]
    )
    stored_losses = load_file("out/losses/animal1/losses.safetensors")
    [losses] = [losses for key, losses in stored_losses.items() if key.startswith("full")]
    assert np.sort(losses) == pytest.approx(np.sort(expected_losses), abs=1e-4)


def test_taskonomy_rejects_source_runs_of_an_earlier_protocol(tmp_path):
    config = TaskonomyConfig(budget=1, readout_rows=8, log_dir="out", **build_settings(tmp_path, "bert"))
    t2t_mtl.taskonomy(config)
    provenance_path = Path("out/sources/verb1/provenance.json")
    provenance = json.loads(provenance_path.read_bytes())
    del provenance["protocol"]
    provenance_path.write_text(json.dumps(provenance))
    with pytest.raises(UserError, match="splits of an earlier release"):
        t2t_mtl.taskonomy(config)


@pytest.mark.parametrize(("model_type", "lora_rank"), MODEL_CASES)
def test_fewshot_adapts_with_every_method(model_type, lora_rank, tmp_path):
    settings = build_settings(tmp_path, model_type, lora_rank)
    records = t2t_mtl.fewshot(FewshotConfig(hold_out="verb1", shots=[0, 2], repeats=1, **settings)).records
    log_losses = [record["log_loss"] for record in records]
    assert len(set(log_losses)) == 3 * 2
    assert np.isfinite(log_losses).all()


def test_first_order_maml_gradient_of_a_head_matches_transformers(tmp_path):
    config = FewshotConfig(**build_settings(tmp_path, "distilbert")).build_train_config(family="heads")
    runtime = build_runtime(prepare_tasks(config, ["train"]))
    runtime.model.save_pretrained(tmp_path / "initial")
    batch = TaskLoader(1, runtime.tasks[1], 5, 0, runtime.featurizer).get_examples(0, 5)
    support, query = episode = Episode.from_batch(batch, 2)
    oracle = AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "initial/sequence-classification/verb1"
    )

    def compute_oracle_gradients(batch):
        oracle.zero_grad()
        input_ids = pad_token_rows(batch.inputs)
        oracle(input_ids, input_ids > 0, labels=torch.tensor(batch.target_values).long()).loss.backward()

    compute_oracle_gradients(support)
    torch.nn.utils.clip_grad_norm_(oracle.parameters(), 1)
    torch.optim.SGD(oracle.parameters(), INNER_LEARNING_RATE).step()
    compute_oracle_gradients(query)
    meta_gradients = compute_meta_gradients(runtime.engine, [episode])
    gradients = dict(zip(runtime.engine.trainable_parameters, meta_gradients, strict=True))
    other_head, head = runtime.model.get_heads()
    torch.testing.assert_close(
        gradients[head.linear.weight], oracle.classifier.weight.grad, atol=1e-5, rtol=1e-3
    )
    assert not gradients[other_head.linear.weight].any()


@pytest.mark.parametrize(
    ("run_study", "build_config"),
    [
        (t2t_mtl.fewshot, FewshotConfig),
        (t2t_mtl.taskonomy, lambda **settings: TaskonomyConfig(budget=1, **settings)),
    ],
)
def test_study_rejects_a_generation_task_without_a_decoder(run_study, build_config, tmp_path):
    settings = build_settings(tmp_path, "bert")
    task_path = Path(settings["tasks"][0])
    task_path.write_text(task_path.read_text().replace("classification", "generation"))
    with pytest.raises(UserError, match=r"animal1 generates text.* is encoder-only"):
        run_study(build_config(log_dir="out", **settings))
    assert not Path("out").exists()
