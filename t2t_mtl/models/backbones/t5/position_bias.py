"""T5's relative position bias (Raffel et al. 2020, section 2.1)."""

import math
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from t2t_mtl.models.backbones.t5.config import T5Architecture


class PositionBias(nn.Module):
    """A learned score for each head and bucket of offsets. Buckets are exact nearby, then logarithmic."""

    def __init__(self, architecture: T5Architecture, *, is_causal: bool):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(architecture.position_bucket_count, architecture.head_count))
        self.is_causal = is_causal
        self.max_distance = architecture.max_distance

    def forward(self) -> Tensor:
        """Return the `[head_count, 2 * max_distance + 1]` table by offset from the query to the key."""
        bucket_mask = _build_bucket_mask(
            len(self.weight), self.max_distance, self.weight.device, is_causal=self.is_causal
        )
        # Not indexing, whose gradient is a scatter-add, which is not deterministic on a GPU.
        return (self.weight.T[:, None] * bucket_mask).sum(2).contiguous()


@cache
def _build_bucket_mask(
    bucket_count: int, max_distance: int, device: torch.device, *, is_causal: bool
) -> Tensor:
    """Return the one-hot bucket of each offset, as `[2 * max_distance + 1, bucket_count]`."""
    offsets = torch.arange(-max_distance, max_distance + 1)
    distances = offsets.abs()
    buckets_per_side = bucket_count if is_causal else bucket_count // 2
    exact_count = buckets_per_side // 2
    log_fractions = (distances.clamp(min=exact_count) / exact_count).log() / math.log(
        max_distance / exact_count
    )
    far_buckets = exact_count + (log_fractions * (buckets_per_side - exact_count)).long()
    buckets = torch.where(distances < exact_count, distances, far_buckets.clamp(max=buckets_per_side - 1))
    if not is_causal:
        buckets = torch.where(offsets > 0, buckets + buckets_per_side, buckets)
    return functional.one_hot(buckets, bucket_count).to(device, torch.float32)
