"""Time the transfer studies against naive versions: re-encoding for every readout, and an episode loop."""

import argparse
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import harness
import numpy as np
import torch
from torch import Tensor

import t2t_mtl
from t2t_mtl.studies.fewshot import maml
from t2t_mtl.studies.fewshot.grouped_dataset import GroupedDataset
from t2t_mtl.studies.taskonomy.source_models import ModelRole, SourceModels
from t2t_mtl.studies.taskonomy.target_data import encode_target
from t2t_mtl.studies.taskonomy.transfer_losses import TargetEvaluator

OUTER_STEP_COUNT = 100
ROW_COUNT = 450
GROUP_COUNT = 9


def compute_model_losses(features: Tensor, targets: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Return the `[model_count]` mean squared errors of the stacked MLPs on one set of rows."""
    first_weight, first_bias, second_weight, second_bias, output_weight, output_bias = parameters
    hidden_states = torch.baddbmm(first_bias, features.expand(len(first_weight), -1, -1), first_weight).relu()
    hidden_states = torch.baddbmm(second_bias, hidden_states, second_weight).relu()
    predictions = torch.baddbmm(output_bias, hidden_states, output_weight).squeeze(-1)
    return (predictions - targets).square().mean(dim=1)


def compute_meta_loss_in_loop(
    layers: list[maml.Layer], inner_learning_rates: Tensor, episodes: maml.EpisodeBatch
) -> Tensor:
    """Compute `maml.compute_meta_loss` one episode at a time, with explicit adapted weights."""
    parameters = list(chain(*layers))
    support, query = episodes
    query_losses = []
    for support_features, support_targets, query_features, query_targets in zip(
        support.features, support.targets, query.features, query.targets, strict=True
    ):
        scaled_loss = (
            compute_model_losses(support_features, support_targets, parameters) @ inner_learning_rates
        )
        updates = torch.autograd.grad(scaled_loss, parameters, create_graph=True)
        adapted_parameters = torch._foreach_sub(parameters, updates)
        query_losses.append(compute_model_losses(query_features, query_targets, adapted_parameters))
    return torch.stack(query_losses).sum() / len(query_losses)


def build_episodes_workload(name: str, arguments: argparse.Namespace) -> Callable[[int], float]:
    """Run outer steps on a synthetic table. Both implementations train one model per rate in one pass."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(ROW_COUNT, arguments.features))
    targets = features[:, 0] + rng.normal(size=ROW_COUNT)
    dataset = GroupedDataset(features, targets, groups=np.arange(ROW_COUNT) % GROUP_COUNT)
    inner_learning_rates = torch.tensor(arguments.rates)
    compute_meta_loss = maml.compute_meta_loss if name == harness.PACKAGE_SIDE else compute_meta_loss_in_loop

    def run_round(_round_index: int) -> float:
        layers = maml.initialize_layers(arguments.features, len(inner_learning_rates), seed=0)
        batches = maml.iterate_episode_batches(dataset, seed=0)
        optimizer = torch.optim.Adam(chain(*layers), lr=1e-3, fused=True)
        for _ in range(OUTER_STEP_COUNT):
            loss = compute_meta_loss(layers, inner_learning_rates, next(batches))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return run_round


def build_taxonomy_workload(name: str, arguments: argparse.Namespace) -> Callable[[int], float]:
    """Run the whole command, including the training of every model."""
    settings = harness.select_settings(arguments, t2t_mtl.TaskonomyConfig)
    # The baseline keeps its models in memory, and encodes a readout's rows once instead of in every epoch.
    load_cached_engine = cache(SourceModels.load_engine)

    def encode_source_states(evaluator: TargetEvaluator, source_name: str) -> Tensor:
        engine = load_cached_engine(evaluator.models, source_name, ModelRole.FULLY_SUPERVISED)
        return encode_target(engine, evaluator.target, source_name)

    def run_round(_round_index: int) -> float:
        disable_state_cache = patch.object(TargetEvaluator, "get_source_states", encode_source_states)
        with (
            TemporaryDirectory() as output_directory,
            nullcontext() if name == harness.PACKAGE_SIDE else disable_state_cache,
        ):
            config = t2t_mtl.TaskonomyConfig(budget=3, log_dir=Path(output_directory), **settings)
            return t2t_mtl.taskonomy(config).solution.objective

    return run_round


def main() -> None:
    workloads = {
        "episodes": ("a loop", build_episodes_workload),
        "taxonomy": ("re-encoding", build_taxonomy_workload),
    }
    parser = harness.build_parser(__doc__, round_count=5)
    parser.add_argument("work", choices=workloads)
    parser.add_argument("--features", type=int, default=837)
    parser.add_argument("--rates", type=float, nargs="+", default=maml.INNER_LEARNING_RATES)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--readout-rows", type=int, default=48)
    parser.add_argument("--eval-limit", type=int, default=40)
    arguments = parser.parse_args()
    baseline_name, build_workload = workloads[arguments.work]
    harness.compare_sides(
        [harness.PACKAGE_SIDE, baseline_name],
        build_workload,
        lambda results: {"result": results[-1]},
        arguments,
    )


if __name__ == "__main__":
    main()
