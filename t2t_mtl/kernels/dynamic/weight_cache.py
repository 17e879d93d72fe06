"""Cast and repacked copies of weights, reused for as long as the weights do not change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

type Repack = Callable[[Tensor], Tensor]


class WeightCache:
    def __init__(self) -> None:
        self._entries: dict[tuple[Tensor, torch.dtype, Repack], Tensor] | None = None

    @property
    def is_enabled(self) -> bool:
        return self._entries is not None

    @contextmanager
    def enable_caching(self) -> Iterator[None]:
        """Keep entries until the outermost such context exits."""
        outer_entries = self._entries
        if outer_entries is None:
            self._entries = {}
        try:
            yield
        finally:
            self._entries = outer_entries

    def get_weight(self, weight: Tensor, dtype: torch.dtype, repack: Repack = Tensor.contiguous) -> Tensor:
        """Return `repack(weight.to(dtype))`, without a gradient."""
        entries = {} if self._entries is None else self._entries
        key = (weight, dtype, repack)
        if key not in entries:
            entries[key] = repack(weight.detach().to(dtype))
        return entries[key]
