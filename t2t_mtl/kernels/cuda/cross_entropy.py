"""The cross-entropy loss over a large vocabulary, without an fp32 copy of the logits or a gradient buffer."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from t2t_mtl.kernels.cuda.arguments import build_launch_options, validate_shape


class Tiling(NamedTuple):
    max_tile_size: int
    warp_count: int


FORWARD_TILING = Tiling(max_tile_size=4096, warp_count=8)
BACKWARD_TILING = Tiling(max_tile_size=2048, warp_count=4)


def compute_cross_entropy(logits: Tensor, target_ids: Tensor) -> Tensor:
    """Return the fp32 `[token_count]` negative log-probabilities of `target_ids`.

    The backward pass overwrites `logits` with their gradient. It can therefore run only once, and no other
    operation may need `logits` for its backward pass; autograd raises an error in both cases.

    Args:
        logits: `[token_count, vocabulary_size]` in bf16 or fp32. A non-finite logit gives a NaN loss.
        target_ids: Integer `[token_count]`. An id outside `[0, vocabulary_size)` gives a NaN loss.
    """
    validate_shape("target_ids", target_ids, (len(logits),))
    return _CrossEntropy.apply(logits.contiguous(), target_ids.contiguous())


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target_ids: Tensor) -> Tensor:
        token_count, vocabulary_size = logits.shape
        losses = logits.new_empty(token_count, dtype=torch.float32)
        logsumexp = torch.empty_like(losses)
        tile_size = min(triton.next_power_of_2(vocabulary_size), FORWARD_TILING.max_tile_size)
        _compute_losses[(token_count,)](
            logits,
            target_ids,
            losses,
            logsumexp,
            vocabulary_size,
            tile_size,
            **build_launch_options(FORWARD_TILING.warp_count),
        )
        ctx.save_for_backward(logits, target_ids, logsumexp)
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_gradients: Tensor) -> tuple[Tensor, None]:
        logits, target_ids, logsumexp = ctx.saved_tensors
        token_count, vocabulary_size = logits.shape
        tile_size = min(triton.next_power_of_2(vocabulary_size), BACKWARD_TILING.max_tile_size)
        _overwrite_with_gradients[token_count, triton.cdiv(vocabulary_size, tile_size)](
            logits,
            target_ids,
            logsumexp,
            loss_gradients.contiguous(),
            vocabulary_size,
            tile_size,
            **build_launch_options(BACKWARD_TILING.warp_count),
        )
        # Autograd does not detect the writes of a Triton kernel.
        torch.autograd.graph.increment_version(logits)
        return logits.detach(), None


@triton.jit(do_not_specialize=["target_ids"])
def _compute_losses(
    logits: tl.tensor,
    target_ids: tl.tensor,
    losses: tl.tensor,
    logsumexp: tl.tensor,
    vocabulary_size: tl.constexpr,
    tile_size: tl.constexpr,
) -> None:
    """Write the loss and the logsumexp of one token, in one pass over its logits."""
    token_index = tl.program_id(0).to(tl.int64)
    row = logits + token_index * vocabulary_size
    target_id = tl.load(target_ids + token_index)
    is_valid_target = (target_id >= 0) & (target_id < vocabulary_size)
    target_logit = tl.load(row + target_id, mask=is_valid_target, other=float("nan")).to(tl.float32)

    max_logit = tl.full([], float("-inf"), tl.float32)
    exponential_sums = tl.zeros([tile_size], tl.float32)
    for column_offset in range(0, vocabulary_size, tile_size):
        columns = column_offset + tl.arange(0, tile_size)
        mask = columns < vocabulary_size
        tile = tl.load(row + columns, mask=mask, other=float("-inf")).to(tl.float32)
        new_max_logit = tl.maximum(max_logit, tl.max(tile))
        # NaN and +inf propagate through the exponential, but -inf would give 0 and hide an overflow.
        exponentials = tl.where(mask & (tile == float("-inf")), float("nan"), tl.exp(tile - new_max_logit))
        exponential_sums = exponential_sums * tl.exp(max_logit - new_max_logit) + exponentials
        max_logit = new_max_logit

    log_sum = tl.log(tl.sum(exponential_sums))
    tl.store(logsumexp + token_index, max_logit + log_sum)
    tl.store(losses + token_index, (max_logit - target_logit) + log_sum)


@triton.jit(do_not_specialize=["target_ids", "loss_gradients"])
def _overwrite_with_gradients(
    logits: tl.tensor,
    target_ids: tl.tensor,
    logsumexp: tl.tensor,
    loss_gradients: tl.tensor,
    vocabulary_size: tl.constexpr,
    tile_size: tl.constexpr,
) -> None:
    """Replace one tile of one token's logits with `(softmax - one_hot(target_id)) * loss_gradient`."""
    token_index = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile_size + tl.arange(0, tile_size)
    mask = columns < vocabulary_size
    pointers = logits + token_index * vocabulary_size + columns
    tile = tl.load(pointers, mask=mask, other=float("-inf")).to(tl.float32)
    probabilities = tl.exp(tile - tl.load(logsumexp + token_index))
    gradients = tl.where(columns == tl.load(target_ids + token_index), probabilities - 1, probabilities)
    tl.store(pointers, gradients * tl.load(loss_gradients + token_index), mask=mask)
