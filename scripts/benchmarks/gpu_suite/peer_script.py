"""The equivalent of `t2t-mtl train` on the synthetic classification tasks, written with transformers alone.

It tokenizes, trains with t2t-mtl's default schedule, decodes and scores the test split, and saves the model.
"""

import argparse
import csv
import json
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoTokenizer

from gpu_suite.decoding_peer import build_generate_decoder, collate_sorted_batches, decode_batches
from gpu_suite.jobs import TRAINING_PEERS
from gpu_suite.training_peer import TrainingPeer, collate_micro_batches, load_model

PEAK_LEARNING_RATE = 5e-4
WARMUP_RATIO = 0.05
MAX_NEW_TOKENS = 9
DECODING_TOKEN_BUDGET = 2**17


class Examples(NamedTuple):
    inputs: list[list[int]]
    targets: list[list[int]]


def read_examples(task_path: Path, split: str, tokenizer: Any) -> Examples:
    definition = json.loads(task_path.read_text())
    with task_path.with_name(definition["source"][split]).open(newline="") as file:
        rows = list(csv.DictReader(file))
    prompts = [definition["prompts"].format_map(row) for row in rows]
    label_ids = {label: tokenizer(label).input_ids for label in {row["target"] for row in rows}}
    inputs = tokenizer(prompts, return_attention_mask=False).input_ids
    return Examples(inputs, [label_ids[row["target"]] for row in rows])


def compute_learning_rate(step: int, step_count: int) -> float:
    warmup_step_count = round(WARMUP_RATIO * step_count)
    if step <= warmup_step_count:
        return PEAK_LEARNING_RATE * step / warmup_step_count
    progress = (step - warmup_step_count - 1) / (step_count - warmup_step_count)
    return PEAK_LEARNING_RATE * (1 + math.cos(math.pi * progress)) / 2


def train_model(peer: TrainingPeer, tasks: list[Examples], arguments: argparse.Namespace) -> list[float]:
    """Return the loss of each step. They are read after the last one, so the host runs ahead."""
    rng = np.random.default_rng(0)
    sample_shape = (arguments.steps, arguments.batch_size)
    sampled_rows = [np.resize(rng.permutation(len(task.inputs)), sample_shape).tolist() for task in tasks]
    losses = []
    for step in range(1, arguments.steps + 1):
        batch = Examples([], [])
        example_weights = []
        for task, task_rows in zip(tasks, sampled_rows, strict=True):
            rows = task_rows[step - 1]
            batch.inputs.extend(task.inputs[row] for row in rows)
            batch.targets.extend(task.targets[row] for row in rows)
            example_weights += [1 / sum(len(task.targets[row]) for row in rows)] * len(rows)
        micro_batches = collate_micro_batches(
            *batch,
            np.array(example_weights),
            micro_batch_count=arguments.micro_batch_count,
            row_multiple=arguments.batch_size,
        )
        losses.append(peer.run_step(micro_batches, compute_learning_rate(step, arguments.steps)))
    return torch.stack(losses).tolist()


def compute_accuracy(model: Any, tasks: list[Examples], tokenizer: Any) -> float:
    batches = collate_sorted_batches([row for task in tasks for row in task.inputs], DECODING_TOKEN_BUDGET)
    decode_batch = build_generate_decoder(model.eval(), MAX_NEW_TOKENS, use_static_cache=False)
    output_ids = decode_batches(batches, decode_batch, model.device)
    outputs = tokenizer.batch_decode(output_ids, skip_special_tokens=True)
    labels = tokenizer.batch_decode([row for task in tasks for row in task.targets], skip_special_tokens=True)
    return float(np.mean(np.array(outputs) == np.array(labels)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--tasks", type=Path, nargs="+", required=True)
    parser.add_argument("--log-dir", type=Path, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--precision", choices=["bf16", "fp32"], required=True)
    parser.add_argument("--side", choices=TRAINING_PEERS, required=True)
    parser.add_argument("--attention", required=True)
    parser.add_argument("--micro-batch-count", type=int, required=True)
    arguments = parser.parse_args()

    use_bf16 = arguments.precision == "bf16"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = load_model(arguments.model, arguments.attention)
    peer = TrainingPeer(
        model,
        use_bf16=use_bf16,
        is_compiled="compiled" in arguments.side,
        uses_graphs="graphs" in arguments.side,
    )
    training_tasks = [read_examples(path, "train", tokenizer) for path in arguments.tasks]
    start_time = time.perf_counter()
    losses = train_model(peer, training_tasks, arguments)
    training_seconds = time.perf_counter() - start_time

    model.save_pretrained(arguments.log_dir / "model")
    tokenizer.save_pretrained(arguments.log_dir / "model")
    with (arguments.log_dir / "train_log.csv").open("w", newline="") as log_file:
        csv.writer(log_file).writerows([("loss", "seconds"), *((loss, training_seconds) for loss in losses)])
    model.zero_grad()
    model.to(torch.bfloat16 if use_bf16 else torch.float32)
    test_tasks = [read_examples(path, "test", tokenizer) for path in arguments.tasks]
    print(f"accuracy {compute_accuracy(model, test_tasks, tokenizer):.3f}")


if __name__ == "__main__":
    main()
