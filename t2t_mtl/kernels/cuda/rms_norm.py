"""The residual addition and T5's RMS norm, fused into one kernel in each direction."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from t2t_mtl.kernels.cuda.arguments import build_launch_options, validate_shape


class Tiling(NamedTuple):
    """The size of a `[token, channel]` tile, which holds at least one token, and the warps of a program."""

    element_count: int
    warp_count: int


FORWARD_TILING = Tiling(element_count=1024, warp_count=4)
BACKWARD_TILING = Tiling(element_count=2048, warp_count=4)
# Bounds the number of partial weight gradients. It is independent of the device, as is the summation order.
MAX_BACKWARD_PROGRAM_COUNT = 512


def add_rms_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, *, epsilon: float, output_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Add `update` to the residual stream and normalize the sum.

    Args:
        residual: fp32 `[token_count, hidden_size]`.
        update: `[token_count, hidden_size]` in bf16 or fp32, or None to add nothing.
        weight: fp32 `[hidden_size]`.
        epsilon: The term that is added to the mean square.
        output_dtype: The dtype of the normalized result.

    Returns:
        The fp32 `new_residual = residual + update`, and
        `new_residual * rsqrt(mean(new_residual ** 2) + epsilon) * weight` in `output_dtype`.
    """
    _, hidden_size = residual.shape
    validate_shape("weight", weight, (hidden_size,))
    if update is not None:
        validate_shape("update", update, residual.shape)
        update = update.contiguous()
    return _AddRmsNorm.apply(residual.contiguous(), update, weight.contiguous(), epsilon, output_dtype)


def _compute_tile_shape(hidden_size: int, tiling: Tiling) -> tuple[int, int]:
    padded_hidden_size = triton.next_power_of_2(hidden_size)
    return max(1, tiling.element_count // padded_hidden_size), padded_hidden_size


class _AddRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor,
        update: Tensor | None,
        weight: Tensor,
        epsilon: float,
        output_dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        token_count, hidden_size = residual.shape
        tile_size, padded_hidden_size = _compute_tile_shape(hidden_size, FORWARD_TILING)
        new_residual = residual if update is None else torch.empty_like(residual)
        normalized = torch.empty_like(residual, dtype=output_dtype)
        _compute_norm_output[(triton.cdiv(token_count, tile_size),)](
            residual,
            update,
            weight,
            new_residual,
            normalized,
            token_count,
            epsilon,
            hidden_size,
            padded_hidden_size,
            tile_size,
            **build_launch_options(FORWARD_TILING.warp_count),
        )
        ctx.save_for_backward(new_residual, weight)
        ctx.set_materialize_grads(False)
        ctx.epsilon = epsilon
        ctx.update_dtype = None if update is None else update.dtype
        return new_residual, normalized

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, new_residual_gradient: Tensor | None, normalized_gradient: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        _, needs_update_gradient, needs_weight_gradient, *_ = ctx.needs_input_grad
        if normalized_gradient is None:
            # Autograd casts the gradient of `update` to its dtype.
            return (
                new_residual_gradient,
                new_residual_gradient if needs_update_gradient else None,
                None,
                None,
                None,
            )

        new_residual, weight = ctx.saved_tensors
        token_count, hidden_size = new_residual.shape
        tile_size, padded_hidden_size = _compute_tile_shape(hidden_size, BACKWARD_TILING)
        program_count = min(triton.cdiv(token_count, tile_size), MAX_BACKWARD_PROGRAM_COUNT)
        residual_gradient = torch.empty_like(new_residual)
        update_gradient = (
            torch.empty_like(new_residual, dtype=ctx.update_dtype) if needs_update_gradient else None
        )
        partial_weight_gradients = (
            weight.new_empty((program_count, hidden_size)) if needs_weight_gradient else None
        )
        _compute_norm_gradients[(program_count,)](
            new_residual,
            weight,
            None if new_residual_gradient is None else new_residual_gradient.contiguous(),
            normalized_gradient.contiguous(),
            residual_gradient,
            update_gradient,
            partial_weight_gradients,
            token_count,
            ctx.epsilon,
            hidden_size,
            padded_hidden_size,
            tile_size,
            **build_launch_options(BACKWARD_TILING.warp_count),
        )
        weight_gradient = None if partial_weight_gradients is None else partial_weight_gradients.sum(0)
        return residual_gradient, update_gradient, weight_gradient, None, None


@triton.jit
def _compute_inverse_rms(tile: tl.tensor, epsilon: tl.tensor, hidden_size: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(tile * tile, 1) / hidden_size + epsilon)[:, None]


@triton.jit(do_not_specialize=["token_count"])
def _compute_norm_output(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    new_residual: tl.tensor,
    normalized: tl.tensor,
    token_count: tl.tensor,
    epsilon: tl.tensor,
    hidden_size: tl.constexpr,
    padded_hidden_size: tl.constexpr,
    tile_size: tl.constexpr,
) -> None:
    """Write `normalized` for `tile_size` tokens, and `new_residual` unless `update` is None."""
    token_indices = tl.program_id(0) * tile_size + tl.arange(0, tile_size)[:, None]
    channels = tl.arange(0, padded_hidden_size)[None, :]
    offsets = token_indices.to(tl.int64) * hidden_size + channels
    mask = (token_indices < token_count) & (channels < hidden_size)

    weight_row = tl.load(weight + channels, mask=channels < hidden_size, other=0.0)
    tile = tl.load(residual + offsets, mask=mask, other=0.0)
    if update is not None:
        tile += tl.load(update + offsets, mask=mask, other=0.0).to(tl.float32)
        tl.store(new_residual + offsets, tile, mask=mask)
    tl.store(
        normalized + offsets, tile * _compute_inverse_rms(tile, epsilon, hidden_size) * weight_row, mask=mask
    )


@triton.jit(do_not_specialize=["token_count"])
def _compute_norm_gradients(
    new_residual: tl.tensor,
    weight: tl.tensor,
    new_residual_gradient: tl.tensor,
    normalized_gradient: tl.tensor,
    residual_gradient: tl.tensor,
    update_gradient: tl.tensor,
    partial_weight_gradients: tl.tensor,
    token_count: tl.tensor,
    epsilon: tl.tensor,
    hidden_size: tl.constexpr,
    padded_hidden_size: tl.constexpr,
    tile_size: tl.constexpr,
) -> None:
    """Write the gradients of this program's tiles, and their sum for the weight.

    `new_residual_gradient`, `update_gradient` and `partial_weight_gradients` may each be None.
    """
    channels = tl.arange(0, padded_hidden_size)[None, :]
    channel_mask = channels < hidden_size
    weight_row = tl.load(weight + channels, mask=channel_mask, other=0.0)
    weight_gradients = tl.zeros([tile_size, padded_hidden_size], tl.float32)
    for token_offset in range(tl.program_id(0) * tile_size, token_count, tl.num_programs(0) * tile_size):
        token_indices = token_offset + tl.arange(0, tile_size)[:, None]
        offsets = token_indices.to(tl.int64) * hidden_size + channels
        mask = (token_indices < token_count) & channel_mask
        tile = tl.load(new_residual + offsets, mask=mask, other=0.0)
        output_gradients = tl.load(normalized_gradient + offsets, mask=mask, other=0.0).to(tl.float32)
        if new_residual_gradient is not None:
            incoming_gradients = tl.load(new_residual_gradient + offsets, mask=mask, other=0.0)

        inverse_rms = _compute_inverse_rms(tile, epsilon, hidden_size)
        unit_tile = tile * inverse_rms
        unit_gradients = output_gradients * weight_row
        projections = tl.sum(unit_gradients * unit_tile, 1)[:, None] / hidden_size
        gradients = (unit_gradients - unit_tile * projections) * inverse_rms
        if new_residual_gradient is not None:
            gradients += incoming_gradients
        tl.store(residual_gradient + offsets, gradients, mask=mask)
        if update_gradient is not None:
            tl.store(update_gradient + offsets, gradients, mask=mask)
        if partial_weight_gradients is not None:
            weight_gradients += tl.where(mask, output_gradients * unit_tile, 0.0)

    if partial_weight_gradients is not None:
        partial_row = partial_weight_gradients + tl.program_id(0) * hidden_size
        tl.store(partial_row + channels, tl.sum(weight_gradients, 0)[None, :], mask=channel_mask)
