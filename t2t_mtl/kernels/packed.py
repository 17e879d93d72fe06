"""Rows of unequal length, stored end to end in one device tensor."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.ragged import RaggedArray, compute_span_indices

if TYPE_CHECKING:
    from t2t_mtl.kernels.base import KernelBackend


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


class PackedLayout:
    """The position of each row in a packed tensor, and the kernels that operate on that tensor.

    Under static shapes, padding tokens follow the last row and belong to no row, and padding rows have
    length 0.
    """

    def __init__(
        self, kernels: "KernelBackend", lengths: Tensor, token_capacity: int, host_lengths: np.ndarray | None
    ):
        """Describe rows of `lengths` (int64, `[row_count]`) in a tensor of `token_capacity` tokens.

        `host_lengths` is a copy of `lengths`, or None in a pass that a CUDA graph may replay for other rows.
        """
        self.kernels = kernels
        self.lengths = lengths
        self.token_capacity = token_capacity
        self._host_lengths = host_lengths

    @classmethod
    def from_lengths(cls, lengths: np.ndarray, kernels: "KernelBackend") -> "PackedLayout":
        """Build a layout without padding."""
        return cls(kernels, copy_to_device(lengths, kernels.device), int(lengths.sum()), lengths)

    @property
    def row_count(self) -> int:
        return len(self.lengths)

    @property
    def host_lengths(self) -> np.ndarray:
        if self._host_lengths is None:
            raise RuntimeError("host_lengths is not available in a pass with static shapes.")
        return self._host_lengths

    @cached_property
    def offsets(self) -> Tensor:
        """`[row_count + 1]`: the first token of each row, then the end of the last row."""
        return torch.nn.functional.pad(self.lengths.cumsum(0), (1, 0))

    @property
    def starts(self) -> Tensor:
        return self.offsets[:-1]

    @property
    def ends(self) -> Tensor:
        return self.offsets[1:]

    @cached_property
    def token_indices(self) -> Tensor:
        return torch.arange(self.token_capacity, device=self.lengths.device)

    @cached_property
    def row_indices(self) -> Tensor:
        """`[token_capacity]`: the row of each token, and `row_count` for padding tokens."""
        return torch.searchsorted(self.ends, self.token_indices, right=True)

    @cached_property
    def positions(self) -> Tensor:
        """`[token_capacity]`: the index of each token within its row."""
        return self.token_indices - self.offsets[self.row_indices]

    def expand_to_tokens(self, row_values: Tensor) -> Tensor:
        """Repeat `[row_count, ...]` values for each token of their row. Padding tokens get zeros."""
        padded = torch.cat([row_values, torch.zeros_like(row_values[:1])])
        return padded.index_select(0, self.row_indices)

    def reduce_rows(self, token_values: Tensor, reduction: Literal["sum", "max"]) -> Tensor:
        """Reduce `[token_capacity, ...]` values to `[row_count, ...]`, deterministically on any device."""
        return torch.segment_reduce(token_values, reduction, offsets=self.offsets, unsafe=True)

    def compute_log_sum_exp(self, logits: Tensor) -> Tensor:
        """Reduce `[token_capacity, ...]` logits to `[row_count, ...]`. A row of only -inf gives 0."""
        # The maximum of such a row is -inf, and its sum is 0. The sum of any other row is at least 1.
        maxima = self.reduce_rows(logits.detach(), "max").nan_to_num(neginf=0)
        sums = self.reduce_rows((logits - self.expand_to_tokens(maxima)).exp(), "sum")
        return maxima + sums.clamp(min=1).log()


class PackedTensor:
    """Token ids, hidden states or feature vectors: `values` is `[token_capacity, ...]`."""

    def __init__(self, values: Tensor, layout: PackedLayout):
        self.values = values
        self.layout = layout

    @classmethod
    def from_ragged(cls, rows: RaggedArray, kernels: "KernelBackend") -> "PackedTensor":
        values = copy_to_device(rows.values, kernels.device)
        return cls(values, PackedLayout.from_lengths(rows.lengths, kernels))

    @classmethod
    def concatenate(cls, parts: Sequence["PackedTensor"]) -> "PackedTensor":
        """Join the rows of `parts`, which have no padding."""
        if len(parts) == 1:
            return parts[0]
        lengths = np.concatenate([part.layout.host_lengths for part in parts])
        values = torch.cat([part.values for part in parts])
        return cls(values, PackedLayout.from_lengths(lengths, parts[0].kernels))

    @property
    def kernels(self) -> "KernelBackend":
        return self.layout.kernels

    @cached_property
    def row_means(self) -> Tensor:
        """`[row_count, hidden_size]`: the mean over each row's tokens, and zeros for padding rows."""
        return self.layout.reduce_rows(self.values, "sum") / self.layout.lengths.clamp(min=1)[:, None]

    def select_rows(self, row_indices: np.ndarray) -> "PackedTensor":
        lengths = self.layout.host_lengths
        starts = np.cumsum(lengths) - lengths
        token_indices = compute_span_indices(starts[row_indices], lengths[row_indices])
        values = self.values.index_select(0, copy_to_device(token_indices, self.values.device))
        return PackedTensor(values, PackedLayout.from_lengths(lengths[row_indices], self.kernels))

    def shift_right(self, start_token_id: int) -> Tensor:
        """Return each token's predecessor in its row, and `start_token_id` for a row's first token."""
        return self.values.roll(1).masked_fill(self.layout.positions == 0, start_token_id)
