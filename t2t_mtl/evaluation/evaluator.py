"""Predicting every row of some evaluation sets exactly once, over all ranks."""

from collections.abc import Hashable, Sequence

import torch

from t2t_mtl.data.batch import split_micro_batches
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.engines.base import ExecutionEngine
from t2t_mtl.evaluation.results import TaskResult
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.models.families.base import MultiTaskModel
from t2t_mtl.models.predictors import Prediction, Predictor
from t2t_mtl.progress import ProgressBar, track_progress
from t2t_mtl.ragged import RaggedArray

# A cached position or an encoded token takes under an eighth of the memory of a token in training. Each
# decoding step reads all the decoder's weights, so it gains much from large batches.
POSITIONS_PER_TOKEN = 8


def evaluate_sets(engine: ExecutionEngine, evaluation_sets: Sequence[EvaluationSet]) -> list[TaskResult]:
    with track_progress("Evaluating", sum(map(len, evaluation_sets)), unit="examples") as progress_bar:
        return list(map(TaskResult, evaluation_sets, predict_sets(engine, evaluation_sets, progress_bar)))


def predict_sets(
    engine: ExecutionEngine, evaluation_sets: Sequence[EvaluationSet], progress_bar: ProgressBar
) -> list[list[Prediction]]:
    """Return the predictions for each set, on every rank. All ranks must call this together."""
    if not evaluation_sets:
        return []
    model = engine.strategy.gather_inference_model().eval()
    predictors = {evaluation_set: model.build_predictor(evaluation_set) for evaluation_set in evaluation_sets}
    groups: dict[Hashable, list[EvaluationSet]] = {}
    for evaluation_set, predictor in predictors.items():
        groups.setdefault(predictor.batch_key, []).append(evaluation_set)
    predictions: dict[EvaluationSet, list[Prediction]] = {}
    with torch.no_grad(), engine.enable_autocast():
        for group in groups.values():
            # Removed, so that the key-value cache of a finished predictor is freed.
            first_predictor, *other_predictors = map(predictors.pop, group)
            predictor = first_predictor.merge_predictors(other_predictors)
            inputs = RaggedArray.concatenate([evaluation_set.features.inputs for evaluation_set in group])
            group_predictions = _predict_rows(engine, model, predictor, inputs, progress_bar)
            start = 0
            for evaluation_set in group:
                predictions[evaluation_set] = group_predictions[start : start + len(evaluation_set)]
                start += len(evaluation_set)
    return [predictions[evaluation_set] for evaluation_set in evaluation_sets]


def _predict_rows(
    engine: ExecutionEngine,
    model: MultiTaskModel,
    predictor: Predictor,
    inputs: RaggedArray,
    progress_bar: ProgressBar,
) -> list[Prediction]:
    """Predict in large batches, each of which is encoded in several micro-batches."""
    context = engine.context
    batch_budget = engine.token_budget
    if predictor.extra_token_count:
        batch_budget *= POSITIONS_PER_TOKEN
    row_costs = inputs.lengths + predictor.extra_token_count
    batches = split_micro_batches(row_costs, batch_budget, rank=context.rank, world_size=context.world_size)
    local_predictions: list[tuple[int, Prediction]] = []
    for row_indices in context.iterate_synchronized_items(batches):
        parts = []
        # The rows are sorted by length already, so the micro-batches keep their order.
        for rows in split_micro_batches(inputs.lengths[row_indices], engine.token_budget):
            packed_inputs = PackedTensor.from_ragged(inputs.select_rows(row_indices[rows]), engine.kernels)
            parts.append(model.encode_inputs(packed_inputs))
            if model.has_encoder:
                progress_bar.advance(len(rows) * context.world_size)
        encoded = PackedTensor.concatenate(parts)
        parts.clear()
        local_predictions += zip(
            row_indices.tolist(), predictor.predict_rows(encoded, row_indices), strict=True
        )
        if not model.has_encoder:
            progress_bar.advance(len(row_indices) * context.world_size)
    predictions = dict(context.gather_objects(local_predictions))
    return [predictions[row_index] for row_index in range(len(inputs))]
