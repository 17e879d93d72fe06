"""Time rank scoring, from text to log-likelihoods, against lm-evaluation-harness on the same requests.

The harness is not a dependency of the project:

    scripts/uv.sh run --with lm-eval python scripts/benchmarks/harness_scoring.py --data-dir DATA_DIRECTORY
"""

import argparse
import json
import logging
import tempfile
import time
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import yaml
from harness import PACKAGE_SIDE, report_results, time_sides
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from t2t_mtl import EvaluateConfig
from t2t_mtl.commands.runtime import Runtime, build_runtime, prepare_tasks
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.kernels.device import retain_heap_memory
from t2t_mtl.pretrained.library_logging import suppress_transformers_logging

CAUSAL_MODEL = "HuggingFaceTB/SmolLM2-135M"
T5_MODEL = "google-t5/t5-small"
RECORD_TASK = "record"
# Far above the rounding error of a summed log-likelihood, and far below the effect of one wrong token.
MAX_DIFFERENCES = {"fp32": 2e-3, "bf16": 2.0}


class Workload(NamedTuple):
    model: str
    task: str
    shot_count: int
    row_count: int


WORKLOADS = {
    "smollm2-copa": Workload(CAUSAL_MODEL, "superglue/copa", 0, 32),
    "smollm2-cb": Workload(CAUSAL_MODEL, "superglue/cb", 0, 8),
    "smollm2-record": Workload(CAUSAL_MODEL, RECORD_TASK, 0, 1),
    "smollm2-copa-5-shot": Workload(CAUSAL_MODEL, "superglue/copa", 5, 8),
    "smollm2-cb-2-shot": Workload(CAUSAL_MODEL, "superglue/cb", 2, 6),
    "t5-copa": Workload(T5_MODEL, "superglue/copa", 0, 50),
    "t5-cb": Workload(T5_MODEL, "superglue/cb", 0, 10),
    "t5-record": Workload(T5_MODEL, RECORD_TASK, 0, 1),
    "t5-copa-5-shot": Workload(T5_MODEL, "superglue/copa", 5, 16),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True, help="contains the original SuperGLUE files")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--scale", type=int, default=1, help="multiplies the rows of each workload")
    parser.add_argument("--precision", default="auto", help="of both sides")
    parser.add_argument(
        "--peer-rows", type=int, nargs="+", default=[1, 4, 16, 64], help="batch sizes that the harness tries"
    )
    parser.add_argument("--rounds", type=int, default=2, help="timed rounds")
    parser.add_argument("--output", type=Path, help="JSON file name, to which each workload's name is added")
    # Selecting the batch size warms up the harness, and the first scoring warms up the package.
    parser.set_defaults(warm_up=0)
    return parser.parse_args()


def write_record_task(data_directory: Path, output_directory: Path) -> str:
    """Write ReCoRD as the harness scores it: each option is the query, completed with one entity."""
    rows = []
    for line in (data_directory / "superglue/ReCoRD/train.jsonl").read_text().splitlines():
        record = json.loads(line)
        passage = record["passage"]["text"]
        entities = sorted(
            {passage[span["start"] : span["end"] + 1] for span in record["passage"]["entities"]}
        )
        question = record["qas"][0]
        options = [question["query"].replace("@placeholder", entity) for entity in entities]
        rows.append({"passage": passage.strip(), "options": options, "label": 0})
    (output_directory / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    definition = {
        "name": RECORD_TASK,
        "kind": "multiple-choice",
        "source": {"test": "rows.jsonl"},
        "inputs": ["passage"],
        "choices": "options",
        "target": "label",
        "prompts": {"default": "{passage}", "harness": "{passage}"},
    }
    task_path = output_directory / "record.yaml"
    task_path.write_text(yaml.safe_dump(definition))
    return str(task_path)


def load_runtime(workload: Workload, arguments: argparse.Namespace) -> Runtime[EvaluateConfig]:
    with tempfile.TemporaryDirectory() as directory:
        task = workload.task
        if task == RECORD_TASK:
            task = write_record_task(arguments.data_dir, Path(directory))
        settings: dict[str, Any] = {
            "model": workload.model,
            "tasks": [task],
            "shots": workload.shot_count,
            "prompt_style": "harness",
            "rank_tokens": "harness",
            "max_input_tokens": 2048,
            "data_dir": arguments.data_dir,
            "precision": arguments.precision,
        }
        return build_runtime(prepare_tasks(EvaluateConfig(**settings), ["test"]))


def score_with_package(runtime: Runtime[EvaluateConfig], rows: EvaluationSet, round_index: int) -> np.ndarray:
    """Render and tokenize `rows` anew, without the disk cache, and score them."""
    evaluation_set = EvaluationSet.from_unlabeled_rows(
        rows.task, rows.table, 0, runtime.featurizer, runtime.config
    )
    [result] = runtime.evaluate_sets([evaluation_set])
    return np.concatenate([prediction.log_likelihoods for prediction in result.predictions])


def build_requests(rows: EvaluationSet) -> list[Instance]:
    """Lay out the text as the harness does, with a blank line after each shot and a space before a target."""
    prompt = rows.task_format.prompt
    shots = "".join(f"{shot.input_text} {shot.target_text}\n\n" for shot in prompt.shots[: prompt.shot_count])
    texts = zip(prompt.render_inputs(rows.table.table), prompt.render_options(rows.table), strict=True)
    return [
        Instance("loglikelihood", {}, (shots + context, f" {option}"), index)
        for context, options in texts
        for index, option in enumerate(options)
    ]


@cache
def load_peer(model_name: str, device: torch.device, dtype: torch.dtype) -> HFLM:
    with suppress_transformers_logging():
        return HFLM(model_name, device=device.type, dtype=dtype, max_length=2048, softmax_dtype=torch.float32)


def score_with_peer(peer: HFLM, requests: list[Instance], batch_size: int, round_index: int) -> np.ndarray:
    peer.batch_size_per_gpu = batch_size
    return np.array([score for score, _ in peer.loglikelihood(requests, disable_tqdm=True)])


@retain_heap_memory()
def select_batch_size(peer: HFLM, requests: list[Instance], batch_sizes: list[int]) -> int:
    score_with_peer(peer, requests[:1], 1, 0)
    seconds = {}
    for batch_size in dict.fromkeys(min(size, len(requests)) for size in batch_sizes):
        start_time = time.perf_counter()
        score_with_peer(peer, requests, batch_size, 0)
        seconds[batch_size] = time.perf_counter() - start_time
    print("harness by batch size:", ", ".join(f"{size}: {value:.2f} s" for size, value in seconds.items()))
    return min(seconds, key=seconds.__getitem__)


def run_workload(name: str, arguments: argparse.Namespace) -> None:
    workload = WORKLOADS[name]
    runtime = load_runtime(workload, arguments)
    context = runtime.context
    [rows] = runtime.build_evaluation_sets(["test"], workload.row_count * arguments.scale)
    requests = build_requests(rows)
    print(f"== {name}: {len(rows)} rows, {len(requests)} options", flush=True)
    peer = load_peer(workload.model, context.device, context.matmul_dtype)
    batch_size = select_batch_size(peer, requests, arguments.peer_rows)
    score_with_package(runtime, rows, 0)
    peer_side = f"lm-eval {version('lm-eval')}"
    sides = {
        PACKAGE_SIDE: partial(score_with_package, runtime, rows),
        peer_side: partial(score_with_peer, peer, requests, batch_size),
    }
    seconds, scores = time_sides(sides, arguments)
    max_difference = float(np.abs(np.subtract(scores[PACKAGE_SIDE], scores[peer_side])).max())
    statistics = {
        PACKAGE_SIDE: {"rows": len(rows), "options": len(requests)},
        peer_side: {"batch_size": batch_size, "max_log_likelihood_difference": max_difference},
    }
    output = arguments.output and arguments.output.with_stem(f"{arguments.output.stem}-{name}")
    report_results(
        seconds, statistics, argparse.Namespace(**vars(arguments) | {"workloads": [name], "output": output})
    )
    if max_difference > MAX_DIFFERENCES[context.precision]:
        raise SystemExit(f"The log-likelihoods of {name} differ by up to {max_difference:.3g}.")


def main() -> None:
    arguments = parse_arguments()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    for name in arguments.workloads:
        run_workload(name, arguments)


if __name__ == "__main__":
    main()
