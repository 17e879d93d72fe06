"""Converting between packed and padded tensors, for a model that cannot run on packed sequences."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.kernels.packed import PackedLayout, PackedTensor, copy_to_device


class PaddedTensor(NamedTuple):
    values: Tensor
    """`[row_count, max_length, ...]`, with zeros outside each row."""
    mask: Tensor
    """`[row_count, max_length]`: true on tokens."""

    def select_rows(self, row_indices: Tensor) -> "PaddedTensor":
        return PaddedTensor(self.values[row_indices], self.mask[row_indices])


def pad_rows(packed: PackedTensor, *, on_left: bool = False) -> PaddedTensor:
    """Pad every row of `packed`, which has dynamic shapes, to the length of the longest."""
    layout = packed.layout
    max_length = int(layout.host_lengths.max())
    mask = torch.arange(max_length, device=packed.values.device) < layout.lengths[:, None]
    columns = layout.positions
    if on_left:
        mask = mask.flip(1)
        columns = columns + (max_length - layout.lengths)[layout.row_indices]
    values = packed.values.new_zeros(layout.row_count, max_length, *packed.values.shape[1:])
    values[layout.row_indices, columns] = packed.values
    return PaddedTensor(values, mask)


def unpad_rows(padded: Tensor, layout: PackedLayout) -> Tensor:
    """Return the `[token_count, ...]` entries of the right-padded `padded` that are tokens of `layout`."""
    return padded.flatten(0, 1).index_select(0, layout.row_indices * padded.shape[1] + layout.positions)


def merge_groups(parts: list[Tensor], groups: list[np.ndarray], lengths: np.ndarray) -> Tensor:
    """Restore the row order of packed `parts`, each of which has the rows of one of `groups`."""
    row_order = np.concatenate(groups)
    token_order = np.argsort(np.repeat(row_order, lengths[row_order]), kind="stable")
    return torch.cat(parts).index_select(0, copy_to_device(token_order, parts[0].device))
