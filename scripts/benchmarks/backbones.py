"""Time a training step on each architecture against a tuned transformers loop and Trainer's defaults.

All sides start from the same weights and train on the same token ids with the same optimizer, without
dropout. The proof of equal work is the loss of the first and the last step.
"""

import argparse
import multiprocessing
import pickle
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from harness import PACKAGE_SIDE, RunRound, build_parser, compare_sides
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from t2t_mtl import TrainConfig
from t2t_mtl.commands.runtime import Runtime, build_runtime, prepare_tasks
from t2t_mtl.data.batch import Batch
from t2t_mtl.data.train_loader import TrainLoader
from t2t_mtl.distributed.context import DistributedContext
from t2t_mtl.models.backbones.loading import load_model_config
from t2t_mtl.pretrained.library_logging import suppress_transformers_logging
from t2t_mtl.pretrained.model_source import resolve_model_source
from t2t_mtl.training.train_step import TrainStep

WORKLOADS = {
    "encoder-only": {"model": "distilbert/distilbert-base-uncased", "family": "heads", "lr": 2e-5},
    "encoder-decoder": {"model": "facebook/bart-base", "lr": 2e-5},
    "decoder-only": {"model": "HuggingFaceTB/SmolLM2-135M", "lora_rank": 8, "lr": 1e-4},
}
# Each has two classes, so one head serves them all, and a peer needs no multi-task code.
TASKS = ["glue/sst2", "glue/cola", "glue/mrpc", "glue/rte"]
TRAINER_SIDE = "Trainer"
TUNED_PREFIX = "tuned, rows "
MAX_GRADIENT_NORM = 1.0
IGNORED_LABEL = -100


def create_runtime(arguments: argparse.Namespace) -> Runtime[TrainConfig]:
    config = TrainConfig(
        **WORKLOADS[arguments.workload] | ({"model": arguments.model} if arguments.model else {}),
        tasks=arguments.tasks,
        data_dir=arguments.data_dir,
        precision=arguments.precision,
        batch_size=arguments.batch_size,
        steps=max(2, arguments.warm_up + arguments.rounds),
        grad_clip=MAX_GRADIENT_NORM,
        head_lr_factor=1,
        keep_overlap=True,
    )
    return build_runtime(prepare_tasks(config, ["train"]))


def write_initial_state(arguments: argparse.Namespace) -> None:
    """Export the untrained model, and store the batches with every example in the first task."""
    runtime = create_runtime(arguments)
    runtime.model.save_pretrained(arguments.state_directory)
    loader = TrainLoader(runtime.tasks, runtime.config, runtime.featurizer)
    rng = np.random.default_rng(0)
    batches = []
    for step in range(1, runtime.config.steps + 1):
        batch = loader.get_batch(step)
        batch = batch.select_rows(rng.permutation(len(batch)))
        batches.append(replace(batch, task_indices=np.zeros_like(batch.task_indices)))
    (arguments.state_directory / "state.pickle").write_bytes(
        pickle.dumps((batches, runtime.model.describe_export()))
    )


class Peer:
    """The exported model in plain transformers and peft."""

    def __init__(self, export: dict[str, Any], arguments: argparse.Namespace):
        self.context = DistributedContext(arguments.precision)
        self.learning_rate = WORKLOADS[arguments.workload]["lr"]
        directory = arguments.state_directory
        auto_class_name = export["auto_class"] or "AutoModelForSequenceClassification"
        if export["sequence_classification"]:
            directory /= next(iter(export["sequence_classification"].values()))
        config = load_model_config(resolve_model_source(str(directory)), dropout=0.0)
        with suppress_transformers_logging():
            model = getattr(transformers, auto_class_name).from_pretrained(directory, config=config)
        if export["adapter"]:
            from peft import PeftModel

            # The untrained adapter is zero, so the merged weights are the base weights.
            model = PeftModel.from_pretrained(model, directory / export["adapter"], is_trainable=True)
        self.model = model.to(self.context.device).train()
        self.config = config
        self.is_classifier = bool(export["sequence_classification"])

    def collate_rows(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Pad to the longest row. `labels` are aligned with the logits."""
        inputs = batch.inputs.tolist()
        targets = batch.targets.tolist()
        if self.is_classifier:
            tensors = {"labels": torch.tensor(batch.target_values).long()}
        elif getattr(self.config, "is_encoder_decoder", False):
            decoder_inputs = [[self.config.decoder_start_token_id, *target[:-1]] for target in targets]
            tensors = {
                "labels": pad_lists(targets, IGNORED_LABEL),
                "decoder_input_ids": pad_lists(decoder_inputs),
            }
        else:
            pairs = list(zip(inputs, targets, strict=True))
            labels = [[IGNORED_LABEL] * (len(prompt) - 1) + target for prompt, target in pairs]
            tensors = {"labels": pad_lists(labels, IGNORED_LABEL)}
            inputs = [prompt + target[:-1] for prompt, target in pairs]
        tensors |= {
            "input_ids": pad_lists(inputs),
            "attention_mask": pad_lists([[1] * len(row) for row in inputs]),
        }
        return {name: tensor.to(self.context.device) for name, tensor in tensors.items()}

    def count_terms(self, batch: Batch) -> int:
        return len(batch) if self.is_classifier else int(batch.targets.lengths.sum())


def pad_lists(rows: list[list[int]], padding_value: int = 0) -> torch.Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=padding_value)


def compute_loss(outputs: Any, labels: torch.Tensor, num_items_in_batch: int) -> torch.Tensor:
    logits = outputs["logits"].float().flatten(0, -2)
    return functional.cross_entropy(logits, labels.flatten(), reduction="sum") / num_items_in_batch


def build_tuned_side(peer: Peer, batches: list[Batch], rows_per_pass: int) -> RunRound:
    """Sort each batch by length into micro-batches, and use fused AdamW and the package's precision."""
    parameters = [parameter for parameter in peer.model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=peer.learning_rate, weight_decay=0, fused=True)
    peer.config.use_cache = peer.model.config.use_cache = False

    def run_round(round_index: int) -> float:
        batch = batches[round_index]
        row_order = np.argsort(-batch.token_counts, kind="stable")
        losses = []
        with torch.autocast(
            peer.context.device.type, torch.bfloat16, enabled=peer.context.precision == "bf16"
        ):
            for rows in np.split(row_order, range(rows_per_pass, len(batch), rows_per_pass)):
                inputs = peer.collate_rows(batch.select_rows(rows))
                labels = inputs.pop("labels")
                loss = compute_loss(peer.model(**inputs), labels, peer.count_terms(batch))
                with torch.autocast(peer.context.device.type, enabled=False):
                    loss.backward()
                losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return sum(losses).item()

    return run_round


def build_trainer_side(peer: Peer, batches: list[Batch], output_directory: Path) -> RunRound:
    """Call Trainer's step with its defaults: fp32, and unsorted micro-batches of 8. Its loop is not timed."""
    training_arguments = transformers.TrainingArguments(
        str(output_directory), learning_rate=peer.learning_rate
    )
    trainer = transformers.Trainer(peer.model, training_arguments, compute_loss_func=compute_loss)
    trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1
    rows_per_pass = training_arguments.per_device_train_batch_size

    def run_round(round_index: int) -> float:
        batch = batches[round_index]
        losses = [
            trainer.training_step(
                peer.model, peer.collate_rows(batch.select_rows(rows)), peer.count_terms(batch)
            )
            for rows in np.split(np.arange(len(batch)), range(rows_per_pass, len(batch), rows_per_pass))
        ]
        torch.nn.utils.clip_grad_norm_(peer.model.parameters(), training_arguments.max_grad_norm)
        trainer.optimizer.step()
        peer.model.zero_grad()
        return sum(losses).item()

    return run_round


def build_side(side_name: str, arguments: argparse.Namespace) -> RunRound:
    """Return a function that trains on the batch of a round and returns its loss."""
    batches, export = pickle.loads((arguments.state_directory / "state.pickle").read_bytes())
    if side_name == TRAINER_SIDE:
        return build_trainer_side(Peer(export, arguments), batches, arguments.state_directory / "trainer")
    if side_name != PACKAGE_SIDE:
        return build_tuned_side(Peer(export, arguments), batches, int(side_name.removeprefix(TUNED_PREFIX)))
    runtime = create_runtime(arguments)
    train_step = TrainStep(runtime.engine, np.ones(len(runtime.tasks)), runtime.config)
    return lambda round_index: (
        train_step.run_step(batches[round_index], runtime.config.lr).read_values().task_losses[0]
    )


def main() -> None:
    parser = build_parser(__doc__, round_count=4)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--batch-size", type=int, default=4, help="examples per task")
    parser.add_argument("--peer-rows", type=int, nargs="+", default=[4, 8], help="tuned micro-batch sizes")
    parser.set_defaults(model=None, tasks=TASKS)
    arguments = parser.parse_args()
    side_names = [PACKAGE_SIDE, *(f"{TUNED_PREFIX}{rows}" for rows in arguments.peer_rows), TRAINER_SIDE]
    for workload in arguments.workloads:
        print(f"== {workload}", flush=True)
        with tempfile.TemporaryDirectory() as state_directory:
            overrides = {
                "workload": workload,
                "state_directory": Path(state_directory),
                "memory": arguments.memory or "lora_rank" in WORKLOADS[workload],
                "output": arguments.output
                and arguments.output.with_stem(f"{arguments.output.stem}-{workload}"),
            }
            run_in_new_process(run_workload, side_names, argparse.Namespace(**vars(arguments) | overrides))


def run_workload(side_names: list[str], arguments: argparse.Namespace) -> None:
    run_in_new_process(write_initial_state, arguments)
    compare_sides(
        side_names, build_side, lambda losses: {"first_loss": losses[0], "last_loss": losses[-1]}, arguments
    )


def run_in_new_process(function: Any, *arguments: Any) -> None:
    """Keep this process small, because the peak memory of a child starts from what its parent holds."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


if __name__ == "__main__":
    main()
