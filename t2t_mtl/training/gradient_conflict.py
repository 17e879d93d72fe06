"""Measuring how the tasks' gradients agree, without changing the model or any random stream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce
from operator import add

import numpy as np

from t2t_mtl.config.settings import ConflictSettings, TrainConfig
from t2t_mtl.data.batch import Batch
from t2t_mtl.data.features.base import Featurizer
from t2t_mtl.data.task import Task
from t2t_mtl.data.train_loader import TaskLoader
from t2t_mtl.distributed.context import DistributedContext
from t2t_mtl.engines.base import ExecutionEngine
from t2t_mtl.errors import UserError
from t2t_mtl.metrics.gradient_conflict import ConflictStatistics, InnerProducts
from t2t_mtl.models.backbones.base import ParametersByLayer
from t2t_mtl.pretrained.model_source import ModelSource
from t2t_mtl.progress import track_progress
from t2t_mtl.runs.schema import JsonObject
from t2t_mtl.training.gradient_sketches import GradientSketches

MIN_SMALL_BATCH_COUNT = 4
# The arithmetic of a pass grows with hidden size squared times depth. This is T5-small's.
REFERENCE_MODEL_WORK = 512**2 * 6
CONFLICT_TIME_FRACTION = 0.1
INTERVAL_MULTIPLE = 50


def compute_sample_sizes(tasks: Sequence[Task], settings: ConflictSettings) -> tuple[np.ndarray, np.ndarray]:
    """Return each task's number of small batches, and their size. A small task gets smaller batches."""
    row_counts = np.minimum([len(task.splits["train"]) for task in tasks], settings.conflict_large_batch)
    batch_sizes = np.clip(row_counts // MIN_SMALL_BATCH_COUNT, 1, settings.conflict_small_batch)
    return row_counts // batch_sizes, batch_sizes


def compute_default_interval(
    tasks: Sequence[Task], config: TrainConfig, source: ModelSource | None, context: DistributedContext
) -> int:
    """Return the steps between measurements that keep them to a tenth of the time, or 0 for none.

    The time is estimated and not measured, so that the same run always measures at the same steps.
    """
    if len(tasks) < 2 or source is None:
        return 0
    batch_counts, batch_sizes = compute_sample_sizes(tasks, config)
    model_work = source.hidden_size**2 * source.layer_count
    # In examples. The fixed cost of a pass counts for more in a smaller model.
    pass_overhead = context.profile.pass_overhead_examples * max(1, REFERENCE_MODEL_WORK / model_work)
    step_cost = len(tasks) * config.batch_size + pass_overhead
    cost_in_steps = batch_counts @ (batch_sizes + pass_overhead) / step_cost
    if config.conflict_decoder:
        cost_in_steps *= 2
    if config.shard:  # Every pass gathers the whole model.
        cost_in_steps = max(cost_in_steps, batch_counts.sum())
    return math.ceil(cost_in_steps / CONFLICT_TIME_FRACTION / INTERVAL_MULTIPLE) * INTERVAL_MULTIPLE


@dataclass(frozen=True)
class _SmallBatch:
    index: int
    """Among the small batches of all tasks."""
    task_index: int
    batch: Batch
    example_weight: float


def _group_small_batches(small_batches: Sequence[_SmallBatch], token_budget: int) -> list[list[_SmallBatch]]:
    """Return runs of one task's small batches that fit in `token_budget` together."""
    groups: list[list[_SmallBatch]] = []
    group_token_count = 0
    for small_batch in small_batches:
        token_count = int(small_batch.batch.token_counts.sum())
        is_same_task = bool(groups) and groups[-1][0].task_index == small_batch.task_index
        if not is_same_task or group_token_count + token_count > token_budget:
            groups.append([])
            group_token_count = 0
        groups[-1].append(small_batch)
        group_token_count += token_count
    return groups


def _select_trainable(layers: ParametersByLayer) -> ParametersByLayer:
    trainable = {
        name: [weight for weight in weights if weight.requires_grad] for name, weights in layers.items()
    }
    return {name: weights for name, weights in trainable.items() if weights}


class ConflictEstimator:
    def __init__(self, engine: ExecutionEngine, *, include_decoder: bool = False):
        self._engine = engine
        self._encoder_layers = _select_trainable(engine.model.get_conflict_parameters())
        self._decoder_layers = {}
        if include_decoder:
            self._decoder_layers = _select_trainable(engine.model.get_decoder_conflict_parameters())
        if not self._encoder_layers:
            raise UserError(
                "This model shares no parameters between tasks, so there is no conflict to measure."
            )

    def measure_tasks(
        self, tasks: list[Task], featurizer: Featurizer, settings: ConflictSettings, seed: int, step: int
    ) -> JsonObject:
        """Return a line of `conflict.jsonl`, from training examples sampled without replacement."""
        batch_counts, batch_sizes = compute_sample_sizes(tasks, settings)
        sample_counts = (batch_counts * batch_sizes).tolist()
        sample_seed = int(np.random.SeedSequence([seed, step]).generate_state(3)[2])
        samples = []
        for task, sample_count in zip(tasks, sample_counts, strict=True):
            task_index = self._engine.model.get_task_index(task.name)
            loader = TaskLoader(task_index, task, sample_count, sample_seed, featurizer)
            samples.append(loader.get_examples(0, sample_count))
        return {
            "step": step,
            "tasks": [task.name for task in tasks],
            "large_batch": sample_counts,
            "small_batch": batch_sizes.tolist(),
            **({"parameters": "adapters"} if getattr(settings, "lora_rank", 0) else {}),
            **self.measure_samples(samples, batch_counts, batch_sizes),
        }

    def measure_samples(
        self, samples: list[Batch], batch_counts: np.ndarray, batch_sizes: np.ndarray
    ) -> JsonObject:
        """Return the encoder's statistics, and under `decoder` the decoder's if it is measured.

        `samples` has one batch for each task, of `batch_counts * batch_sizes` examples.
        """
        small_batches = self._split_samples(samples, batch_counts)

        def measure_layers(layers: ParametersByLayer) -> JsonObject:
            products = self._compute_inner_products(layers, small_batches, batch_counts)
            overall = ConflictStatistics(reduce(add, products.values()), batch_counts, batch_sizes)
            by_layer = {
                name: ConflictStatistics(layer_products, batch_counts, batch_sizes).get_cosine_matrices()
                for name, layer_products in products.items()
            }
            return {"summary": overall.compute_summary(), **overall.compute_details(), "layers": by_layer}

        # In separate passes, so that not even the encoder's rounding depends on `include_decoder`.
        record = measure_layers(self._encoder_layers)
        if self._decoder_layers:
            record["decoder"] = measure_layers(self._decoder_layers)
        return record

    def _split_samples(self, samples: list[Batch], batch_counts: np.ndarray) -> list[_SmallBatch]:
        small_batches: list[_SmallBatch] = []
        for task_index, (sample, batch_count) in enumerate(zip(samples, batch_counts.tolist(), strict=True)):
            # By the terms of the whole sample, so that the mean gradient is that of the task's loss.
            example_weight = batch_count / max(1, int(self._engine.model.count_loss_terms(sample).sum()))
            for rows in np.split(np.arange(len(sample)), batch_count):
                small_batches.append(
                    _SmallBatch(len(small_batches), task_index, sample.select_rows(rows), example_weight)
                )
        return small_batches

    def _compute_inner_products(
        self, layers: ParametersByLayer, small_batches: list[_SmallBatch], batch_counts: np.ndarray
    ) -> dict[str, InnerProducts]:
        engine = self._engine
        strategy = engine.strategy
        engine.model.eval()
        parameters = [parameter for layer in layers.values() for parameter in layer]
        sketches = GradientSketches(engine, parameters, batch_counts)
        get_recorder = cache(sketches.build_recorder)
        local_batches = strategy.select_local_batches(small_batches)
        groups = _group_small_batches(local_batches, engine.token_budget)
        with (
            track_progress("Measuring conflict", len(local_batches)) as progress_bar,
            engine.enable_autocast(),
        ):
            for group in engine.context.iterate_synchronized_items(groups):
                record_gradient = get_recorder(group[0].task_index)
                batches = [small_batch.batch for small_batch in group]
                for index in engine.iterate_gradients(batches, group[0].example_weight, parameters):
                    record_gradient(group[index].index)
                    progress_bar.advance()
        strategy.sum_over_replicas([*sketches.means.matrix, sketches.squared_norms, sketches.sketches])
        products = {}
        start = 0
        for name, layer in layers.items():
            fields = sketches.compute_inner_products(slice(start, start + len(layer)))
            strategy.sum_over_shards(fields)
            products[name] = InnerProducts(*(field.cpu().numpy() for field in fields))
            start += len(layer)
        return products


def build_log_columns(record: JsonObject) -> dict[str, float | None]:
    """Return the columns of `train_log.csv` for a line of `conflict.jsonl`."""
    groups = {"conflict": record, "conflict/decoder": record.get("decoder", {})}
    return {
        f"{prefix}/{name}": value
        for prefix, group in groups.items()
        for name, value in group.get("summary", {}).items()
    }
