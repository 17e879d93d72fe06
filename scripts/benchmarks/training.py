"""Time a training step against transformers, interleaved and on the same rows."""

import argparse
from typing import NamedTuple

from harness import PACKAGE_SIDE, RunRound, build_parser, compare_sides, select_settings
from peers import PcgradPeer, TrainingPeer, compile_blocks, copy_to_transformers
from proofs import summarize_losses

from t2t_mtl import TrainConfig
from t2t_mtl.commands.runtime import build_runtime, prepare_tasks
from t2t_mtl.data.train_loader import TrainLoader
from t2t_mtl.training.train_step import TrainStep

LEARNING_RATE = 1e-4
DEFAULT_PEER = "default peer"
COMPILED_PEER = "tuned, compiled"


class PeerTuning(NamedTuple):
    attention: str | None = None
    micro_batch_size: int | None = None


def list_tuned_peers(arguments: argparse.Namespace) -> dict[str, PeerTuning]:
    """Return the tuning of each tuned peer, by the name of its side."""
    if arguments.balancer == "pcgrad":
        return {f"TorchJD, {attention}": PeerTuning(attention) for attention in arguments.attention}
    peers = {}
    if arguments.compile:
        peers[COMPILED_PEER] = PeerTuning(arguments.attention[0], arguments.peer_rows[-1])
    for attention in arguments.attention:
        for row_count in arguments.peer_rows:
            peers[f"tuned, {attention}, {row_count} rows"] = PeerTuning(attention, row_count)
    return peers


def build_side(side_name: str, arguments: argparse.Namespace) -> RunRound:
    """Return a function that trains on the batch of a round and returns its loss."""
    settings = select_settings(arguments, TrainConfig) | {"steps": arguments.warm_up + arguments.rounds}
    if side_name != PACKAGE_SIDE:
        settings["engine"] = "eager"  # The model is only exported.
    runtime = build_runtime(prepare_tasks(TrainConfig(**settings), ["train"]))
    loader = TrainLoader(runtime.tasks, runtime.config, runtime.featurizer)
    if side_name == PACKAGE_SIDE:
        train_step = TrainStep(runtime.engine, loader.loss_weights, runtime.config)

        def run_round(round_index: int) -> float:
            result = train_step.run_step(loader.get_batch(round_index + 1), LEARNING_RATE, round_index)
            return sum(loss or 0 for loss in result.read_values().task_losses)

        return run_round

    tuning = list_tuned_peers(arguments).get(side_name, PeerTuning())
    model = copy_to_transformers(runtime, tuning.attention)
    use_bf16 = side_name != DEFAULT_PEER and runtime.context.precision == "bf16"
    del runtime  # So that its weights do not count as the peer's memory.
    if side_name == COMPILED_PEER:
        compile_blocks(model)
    if arguments.balancer == "pcgrad":
        peer = PcgradPeer(model, loader.loss_weights, LEARNING_RATE, use_bf16=use_bf16)
    else:
        peer = TrainingPeer(
            model,
            loader.loss_weights,
            LEARNING_RATE,
            use_bf16=use_bf16,
            micro_batch_size=tuning.micro_batch_size,
        )
    return lambda round_index: peer.run_step(loader.get_batch(round_index + 1))


def main() -> None:
    parser = build_parser(__doc__, round_count=5)
    parser.add_argument("--family", choices=["text-to-text", "heads", "decoders"], default="text-to-text")
    parser.add_argument("--tuned-only", action="store_true", help="omit the slow default peer")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--peer-rows", type=int, nargs="+", default=[8, 16], help="tuned micro-batch sizes")
    parser.add_argument("--compile", action="store_true", help="add the tuned peer under torch.compile")
    parser.add_argument("--balancer", choices=["sum", "pcgrad"], default="sum")
    arguments = parser.parse_args()
    side_names = [PACKAGE_SIDE, *list_tuned_peers(arguments)]
    if arguments.balancer == "sum" and not arguments.tuned_only:
        side_names.append(DEFAULT_PEER)
    compare_sides(side_names, build_side, summarize_losses, arguments)


if __name__ == "__main__":
    main()
