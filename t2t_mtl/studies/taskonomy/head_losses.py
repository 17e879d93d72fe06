"""The losses of a single-task model's head on cached hidden states."""

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.data.batch import Batch
from t2t_mtl.engines.base import ExecutionEngine
from t2t_mtl.kernels.base import KernelBackend
from t2t_mtl.kernels.packed import PackedLayout, PackedTensor
from t2t_mtl.models.heads.base import Head
from t2t_mtl.models.heads.pooled import ClassificationHead, RegressionHead
from t2t_mtl.models.micro_batch import Segment
from t2t_mtl.studies.taskonomy.ridge_readout import compute_calibrated_losses
from t2t_mtl.studies.taskonomy.target_data import TargetData


def get_single_head(engine: ExecutionEngine) -> Head:
    """Return the head of `engine.model`, which is a single-task model of the `heads` family."""
    [head] = engine.model.get_heads()
    assert isinstance(head, Head)
    return head


def compute_head_losses(head: Head, hidden_states: Tensor, examples: Batch, kernels: KernelBackend) -> Tensor:
    """Return `[row_count]` losses. `hidden_states` is on the device, in the layout of `examples.inputs`."""
    segment = Segment.from_batch(examples, kernels)
    return head(PackedTensor(hidden_states, segment.input_layout), segment)


@torch.no_grad()
def evaluate_trained_head(engine: ExecutionEngine, target: TargetData, hidden_states: Tensor) -> np.ndarray:
    """Return the losses of `engine.model` on the dev and test rows of `target`, comparable to a readout's.

    `hidden_states` is the result of `encode_target` for that model. A classifier is calibrated on the dev
    rows, and a regressor's losses are in units of `target.target_scale`.
    """
    head = get_single_head(engine)
    device = engine.kernels.device
    if isinstance(head, ClassificationHead):
        pooled_states = hidden_states[target.train_row_count :].to(device)
        layout = PackedLayout.from_lengths(np.ones(len(pooled_states), np.int64), engine.kernels)
        logits = head.compute_outputs(PackedTensor(pooled_states, layout)).double().cpu().numpy()
        labels = target.examples.target_values[target.train_row_count :]
        return compute_calibrated_losses(
            logits,
            labels,
            calibration_logits=logits[: target.dev_row_count],
            calibration_labels=labels[: target.dev_row_count],
        )
    if target.is_pooled:
        target = target.collapse_inputs()

    def compute_row_losses(row_indices: np.ndarray) -> Tensor:
        row_states = target.gather_token_states([hidden_states], row_indices).to(device, torch.float32)
        return compute_head_losses(head, row_states, target.examples.select_rows(row_indices), engine.kernels)

    with engine.enable_autocast():
        losses = target.collect_held_out_losses(compute_row_losses, engine.token_budget)
    if isinstance(head, RegressionHead):
        # Each head standardizes by its own training rows, and the low-data baseline has only a sample.
        losses *= (float(head.target_scale) / target.target_scale) ** 2
    return losses
