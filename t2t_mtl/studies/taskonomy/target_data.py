"""The examples of a target task, and their hidden states under a frozen encoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.data.batch import Batch, split_micro_batches
from t2t_mtl.data.features.base import Featurizer
from t2t_mtl.data.task import Task
from t2t_mtl.data.train_loader import build_examples
from t2t_mtl.engines.base import ExecutionEngine
from t2t_mtl.progress import track_progress
from t2t_mtl.ragged import RaggedArray, compute_span_indices


@dataclass(frozen=True)
class TargetData:
    task: Task
    examples: Batch
    """The readouts' training rows, then the dev rows, then the test rows."""
    train_row_count: int
    dev_row_count: int

    @classmethod
    def from_task(
        cls, task: Task, featurizer: Featurizer, *, max_train_row_count: int, eval_limit: int | None
    ) -> Self:
        train_table = task.splits["train"].sample_rows(max_train_row_count)
        dev_table = task.splits["dev"].sample_for_evaluation(eval_limit)
        test_table = task.splits["test"].sample_for_evaluation(eval_limit)
        batches = [build_examples(task, table, featurizer) for table in (train_table, dev_table, test_table)]
        return cls(task, Batch.concatenate(batches), len(train_table), len(dev_table))

    @property
    def is_pooled(self) -> bool:
        """Whether the target is one class or number, which a ridge readout predicts from a pooled state."""
        return self.task.definition.kind_spec.target_type in ("class", "number")

    @property
    def target_scale(self) -> float:
        """The scale by which the fully supervised model's regression head standardizes the target."""
        return self.task.splits["train"].targets.std() or 1.0

    def drop_training_rows(self) -> Self:
        held_out_indices = np.arange(self.train_row_count, len(self.examples))
        return replace(self, examples=self.examples.select_rows(held_out_indices), train_row_count=0)

    def collapse_inputs(self) -> Self:
        """Return a copy with one placeholder token per row, which is the layout of pooled hidden states."""
        inputs = RaggedArray.from_single_values(np.zeros(len(self.examples)))
        return replace(self, examples=replace(self.examples, inputs=inputs))

    def gather_token_states(self, state_tensors: Sequence[Tensor], row_indices: np.ndarray) -> Tensor:
        """Return the tokens of the rows at `row_indices`, concatenated along the hidden dimension.

        Each of `state_tensors` is `[token_count, hidden_size]`, with the layout of `examples.inputs`.
        """
        inputs = self.examples.inputs
        token_indices = torch.from_numpy(
            compute_span_indices(inputs.starts[row_indices], inputs.lengths[row_indices])
        )
        return torch.cat([states.index_select(0, token_indices) for states in state_tensors], dim=1)

    @torch.no_grad()
    def collect_held_out_losses(
        self, compute_losses: Callable[[np.ndarray], Tensor], token_budget: int
    ) -> np.ndarray:
        """Return the losses of the dev and test rows, from `compute_losses(row_indices)` per micro-batch."""
        token_counts = self.examples.token_counts[self.train_row_count :]
        losses = np.zeros(len(token_counts))
        for held_out_indices in split_micro_batches(token_counts, token_budget):
            losses[held_out_indices] = compute_losses(held_out_indices + self.train_row_count).cpu().numpy()
        return losses


@torch.no_grad()
def encode_target(engine: ExecutionEngine, target: TargetData, description: str) -> Tensor:
    """Return the hidden states of all of `target.examples` under `engine.model`, on the host.

    A pooled target gets `[row_count, hidden_size]` states. Any other gets `[token_count, hidden_size]`
    states, which are large and therefore stored in the engine's matmul precision.
    """
    inputs = target.examples.inputs
    token_dtype = engine.context.matmul_dtype
    states_by_row: dict[int, Tensor] = {}
    with track_progress(f"Encoding {description}", len(inputs)) as progress_bar, engine.enable_autocast():
        for row_indices in split_micro_batches(inputs.lengths, engine.token_budget):
            encoded = engine.encode_inputs(inputs.select_rows(row_indices))
            if target.is_pooled:
                row_states = engine.model.pool_rows(encoded).cpu().split(1)
            else:
                row_states = encoded.values.to("cpu", token_dtype).split(inputs.lengths[row_indices].tolist())
            states_by_row.update(zip(row_indices.tolist(), row_states, strict=True))
            progress_bar.advance(len(row_indices))
    return torch.cat([states_by_row[row_index] for row_index in range(len(inputs))])
