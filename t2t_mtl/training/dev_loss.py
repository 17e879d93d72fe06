"""The training objective of each task, computed on its dev examples."""

from collections.abc import Sequence

import numpy as np
import torch

from t2t_mtl.data.batch import Batch, split_micro_batches
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.features.base import Featurizer
from t2t_mtl.engines.base import ExecutionEngine
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.models.families.base import MultiTaskModel
from t2t_mtl.models.micro_batch import MicroBatch, Segment

# The loss takes a forward pass of its own, which must stay cheap beside the predictions of a large split.
MAX_DEV_LOSS_ROW_COUNT = 500


def build_dev_batches(
    model: MultiTaskModel, featurizer: Featurizer, dev_sets: Sequence[EvaluationSet]
) -> dict[str, Batch]:
    """Return by task name evenly spaced rows of each labeled set, encoded as training examples."""
    batches = {}
    for dev_set in dev_sets:
        if dev_set.is_labeled:
            row_count = min(len(dev_set), MAX_DEV_LOSS_ROW_COUNT)
            row_indices = np.arange(row_count) * len(dev_set) // row_count
            task_index = model.get_task_index(dev_set.task.trained_as)
            examples = featurizer.build_training_examples(
                dev_set.table, dev_set.task_format, row_indices, task_index
            )
            batches[dev_set.task.name] = examples.batch
    return batches


def compute_mean_losses(engine: ExecutionEngine, batches: dict[str, Batch]) -> dict[str, float | None]:
    """Return the mean loss term of each task's batch, or None if it has none. All ranks must call this."""
    model = engine.strategy.gather_inference_model().eval()
    losses = {}
    with torch.no_grad(), engine.enable_autocast():
        for task_name, batch in batches.items():
            term_count = int(model.count_loss_terms(batch).sum())
            losses[task_name] = _sum_losses(engine, model, batch) / term_count if term_count else None
    return losses


def _sum_losses(engine: ExecutionEngine, model: MultiTaskModel, batch: Batch) -> float:
    context = engine.context
    route = int(model.assign_routes(batch)[0])
    row_groups = split_micro_batches(
        batch.token_counts, engine.token_budget, rank=context.rank, world_size=context.world_size
    )
    local_sums = []
    for row_indices in context.iterate_synchronized_items(row_groups):
        rows = batch.select_rows(row_indices)
        inputs = PackedTensor.from_ragged(rows.inputs, engine.kernels)
        losses = model(MicroBatch(inputs, [Segment.from_batch(rows, engine.kernels, route)]))
        local_sums.append(losses.sum().item())
    return sum(context.gather_objects(local_sums))
