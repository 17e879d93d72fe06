"""Time evaluation or prediction, from tokens to text, against transformers' `generate` on the same rows."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from harness import PACKAGE_SIDE, RunRound, build_parser, report_results, select_settings, time_sides
from peers import CTranslate2Peer, generate_sorted, load_peer_model
from proofs import list_output_texts

from t2t_mtl import EvaluateConfig
from t2t_mtl.commands.runtime import build_runtime, prepare_tasks
from t2t_mtl.ragged import RaggedArray


def parse_arguments() -> argparse.Namespace:
    parser = build_parser(__doc__, round_count=3)
    parser.add_argument("--eval-limit", type=int, default=114, help="rows per task")
    parser.add_argument("--beams", type=int, default=1, help="for tasks whose target is free text")
    parser.add_argument("--peer-rows", type=int, nargs="+", default=[32], help="batch sizes of the peers")
    parser.add_argument(
        "--probabilities", action="store_true", help="t2t-mtl also computes probabilities, as predict does"
    )
    parser.add_argument("--ctranslate2", action="store_true", help="add CTranslate2 in int8, if installed")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    config = EvaluateConfig(**select_settings(arguments, EvaluateConfig))
    runtime = build_runtime(prepare_tasks(config, ["test"]))
    device = runtime.context.device
    model_name = runtime.config.model
    evaluation_sets = [
        replace(evaluation_set, needs_probabilities=arguments.probabilities)
        for evaluation_set in runtime.build_evaluation_sets(["test"], arguments.eval_limit)
    ]
    inputs = RaggedArray.concatenate([evaluation_set.features.inputs for evaluation_set in evaluation_sets])
    search_options: dict[str, Any] = {
        "max_new_tokens": max(evaluation_set.max_output_length for evaluation_set in evaluation_sets),
        "num_beams": arguments.beams,
    }
    if arguments.beams > 1:
        search_options["length_penalty"] = evaluation_sets[0].task.definition.length_penalty

    def build_peer_side(generate: Callable[..., list[list[int]]], batch_size: int) -> RunRound:
        decode_sequences = runtime.featurizer.tokenizer.decode_sequences
        return lambda _round_index: decode_sequences(generate(inputs, batch_size, **search_options))

    sides = {PACKAGE_SIDE: lambda _round_index: list_output_texts(runtime.evaluate_sets(evaluation_sets))}
    for attention in arguments.attention:
        model = load_peer_model(model_name, device, attention, runtime.context.matmul_dtype)
        for row_count in arguments.peer_rows:
            side_name = f"tuned, {attention}, {row_count} rows"
            sides[side_name] = build_peer_side(partial(generate_sorted, model), row_count)
    if arguments.ctranslate2:
        translator = CTranslate2Peer(model_name, device)
        sides["CTranslate2, int8"] = build_peer_side(translator.generate_sorted, arguments.peer_rows[0])
    seconds, outputs = time_sides(sides, arguments)

    # Once and untimed, as the reference for the agreement.
    fp32_model = load_peer_model(model_name, device, dtype=torch.float32)
    run_fp32_round = build_peer_side(partial(generate_sorted, fp32_model), arguments.peer_rows[0])
    expected_texts = np.array(run_fp32_round(0))
    side_statistics = {
        side_name: {
            "rows": len(expected_texts),
            "percent_same_as_fp32": 100 * float(np.mean(np.array(texts_by_round[0]) == expected_texts)),
        }
        for side_name, texts_by_round in outputs.items()
    }
    report_results(seconds, side_statistics, arguments)


if __name__ == "__main__":
    main()
