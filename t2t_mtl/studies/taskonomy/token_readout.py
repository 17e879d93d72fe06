"""The readout for targets other than a class or number: an adapter between frozen encoders and a head."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from t2t_mtl.engines.base import ExecutionEngine
from t2t_mtl.models.weights import fork_seeded_rng
from t2t_mtl.studies.taskonomy.head_losses import compute_head_losses, get_single_head
from t2t_mtl.studies.taskonomy.target_data import TargetData
from t2t_mtl.training.schedules import compute_learning_rate

ADAPTER_HIDDEN_SIZE = 64
BATCH_SIZE = 16
PEAK_LEARNING_RATE = 3e-3
WARMUP_RATIO = 0.05


class _Adapter(nn.Module):
    """Maps the concatenated hidden states of several sources to one. It is initialized to their mean."""

    def __init__(self, source_count: int, hidden_size: int):
        super().__init__()
        self.source_count = source_count
        self.down_projection = nn.Linear(source_count * hidden_size, ADAPTER_HIDDEN_SIZE)
        self.up_projection = nn.Linear(ADAPTER_HIDDEN_SIZE, hidden_size, bias=False)
        nn.init.zeros_(self.up_projection.weight)

    def forward(self, hidden_states: Tensor) -> Tensor:
        mean_states = hidden_states.unflatten(1, (self.source_count, -1)).mean(dim=1)
        return mean_states + self.up_projection(self.down_projection(hidden_states).relu())


class TokenReadout:
    """Trains an adapter below a newly initialized linear head, or below the checkpoint's frozen decoder."""

    def __init__(self, engine: ExecutionEngine, target: TargetData):
        """Take the head of `engine.model`, which is the untrained single-task model of `target`."""
        self._engine = engine
        self._target = target
        self._initial_head = get_single_head(engine)
        self._initial_head.requires_grad_(self._initial_head.is_linear)

    def compute_losses(self, source_states: list[Tensor], *, step_count: int, seed: int) -> np.ndarray:
        """Train on the target's training rows, and return the losses of its dev and test rows.

        `source_states` holds one `[token_count, hidden_size]` host tensor per source.
        """
        engine = self._engine
        target = self._target
        # A linear head is trained, so each readout needs a copy.
        head = copy.deepcopy(self._initial_head) if self._initial_head.is_linear else self._initial_head
        with fork_seeded_rng(seed):
            adapter = _Adapter(len(source_states), hidden_size=source_states[0].shape[1])
        adapter.to(engine.kernels.device)

        def compute_row_losses(row_indices: np.ndarray) -> Tensor:
            hidden_states = target.gather_token_states(source_states, row_indices)
            with engine.enable_autocast():
                adapted_states = adapter(hidden_states.to(engine.kernels.device, torch.float32))
                return compute_head_losses(
                    head, adapted_states, target.examples.select_rows(row_indices), engine.kernels
                )

        parameters = [*adapter.parameters(), *head.parameters()]
        trainable_parameters = [parameter for parameter in parameters if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trainable_parameters, lr=PEAK_LEARNING_RATE)
        [parameter_group] = optimizer.param_groups
        rng = np.random.default_rng(seed)
        term_counts = head.count_loss_terms(target.examples)
        batch_size = min(target.train_row_count, BATCH_SIZE)
        for step in range(1, step_count + 1):
            row_indices = rng.choice(target.train_row_count, batch_size, replace=False)
            parameter_group["lr"] = compute_learning_rate(step, step_count, PEAK_LEARNING_RATE, WARMUP_RATIO)
            loss = compute_row_losses(row_indices).sum() / max(1, term_counts[row_indices].sum())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return target.collect_held_out_losses(compute_row_losses, engine.token_budget)
