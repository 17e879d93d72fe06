"""Time a conflict measurement against the paper's method on transformers, on the same rows."""

import argparse

import numpy as np
from harness import PACKAGE_SIDE, RunRound, build_parser, compare_sides, select_settings
from peers import copy_to_transformers, measure_conflict
from proofs import summarize_gram_matrix

from t2t_mtl import TrainConfig
from t2t_mtl.commands.runtime import build_runtime, prepare_tasks
from t2t_mtl.data.batch import Batch
from t2t_mtl.data.features.base import Featurizer
from t2t_mtl.data.task import Task, get_training_tasks
from t2t_mtl.data.train_loader import TaskLoader
from t2t_mtl.training.gradient_conflict import ConflictEstimator, compute_sample_sizes

PEER_PREFIX = "paper's method, "


def sample_examples(
    tasks: list[Task], sample_counts: np.ndarray, seed: int, featurizer: Featurizer
) -> list[Batch]:
    return [
        TaskLoader(0, task, sample_count, seed, featurizer).get_examples(0, sample_count)
        for task, sample_count in zip(tasks, sample_counts.tolist(), strict=True)
    ]


def build_side(side_name: str, arguments: argparse.Namespace) -> RunRound:
    """Return a function that measures on the rows of a round and returns the Gram matrix."""
    runtime = build_runtime(prepare_tasks(TrainConfig(**select_settings(arguments, TrainConfig)), ["train"]))
    tasks = get_training_tasks(runtime.tasks)
    batch_counts, batch_sizes = compute_sample_sizes(tasks, runtime.config)
    samples_by_round = [
        sample_examples(tasks, batch_counts * batch_sizes, seed, runtime.featurizer)
        for seed in range(arguments.warm_up + arguments.rounds)
    ]
    if side_name == PACKAGE_SIDE:
        estimator = ConflictEstimator(runtime.engine)

        def run_round(round_index: int) -> np.ndarray:
            record = estimator.measure_samples(samples_by_round[round_index], batch_counts, batch_sizes)
            return np.array(record["gram"])

        return run_round

    peer = copy_to_transformers(runtime, side_name.removeprefix(PEER_PREFIX)).eval()
    use_bf16 = runtime.context.precision == "bf16"

    def run_peer_round(round_index: int) -> np.ndarray:
        gram_matrix, _ = measure_conflict(
            peer, samples_by_round[round_index], batch_counts, use_bf16=use_bf16
        )
        return gram_matrix.cpu().numpy()

    return run_peer_round


def main() -> None:
    parser = build_parser(__doc__, round_count=3)
    parser.add_argument(
        "--conflict-large-batch", type=int, default=64, help="examples per task; time is proportional to it"
    )
    arguments = parser.parse_args()
    side_names = [PACKAGE_SIDE, *(PEER_PREFIX + attention for attention in arguments.attention)]
    compare_sides(side_names, build_side, lambda results: summarize_gram_matrix(results[0]), arguments)


if __name__ == "__main__":
    main()
