"""The gated activation of a feed-forward layer, fused into one kernel in each direction."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from t2t_mtl.kernels.cuda.arguments import build_launch_options, make_rows_contiguous, validate_shape

ACTIVATIONS = ("gelu_new", "gelu", "silu", "relu")
TILE_SIZE = 1024
WARP_COUNT = 4

GELU_TANH_SCALE = tl.constexpr(math.sqrt(2 / math.pi))
GELU_CUBIC_COEFFICIENT = tl.constexpr(0.044715)
INVERSE_SQRT_2 = tl.constexpr(1 / math.sqrt(2))
INVERSE_SQRT_2_PI = tl.constexpr(1 / math.sqrt(2 * math.pi))


def apply_gated_activation(gate_input: Tensor, linear_input: Tensor, activation: str) -> Tensor:
    """Return `activation(gate_input) * linear_input`, computed in fp32, in the dtype of `gate_input`.

    Args:
        gate_input: `[token_count, column_count]`, with any row stride.
        linear_input: `[token_count, column_count]`, with any row stride.
        activation: One of `ACTIVATIONS`. "gelu_new" is the tanh approximation of "gelu".
    """
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, but is {activation!r}.")
    validate_shape("linear_input", linear_input, gate_input.shape)
    return _GatedActivation.apply(
        make_rows_contiguous(gate_input), make_rows_contiguous(linear_input), activation
    )


def _launch_kernel(
    kernel: triton.JITFunction, gate_input: Tensor, linear_input: Tensor, *tensors: Tensor, activation: str
) -> None:
    """Launch `kernel` with one program for each tile of each row. `tensors` must be contiguous."""
    token_count, column_count = gate_input.shape
    kernel[token_count, triton.cdiv(column_count, TILE_SIZE)](
        gate_input,
        linear_input,
        *tensors,
        gate_stride=gate_input.stride(0),
        linear_stride=linear_input.stride(0),
        column_count=column_count,
        activation=activation,
        tile_size=TILE_SIZE,
        **build_launch_options(WARP_COUNT),
    )


class _GatedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_input: Tensor, linear_input: Tensor, activation: str) -> Tensor:
        output = gate_input.new_empty(gate_input.shape)
        _launch_kernel(_compute_gated_output, gate_input, linear_input, output, activation=activation)
        ctx.save_for_backward(gate_input, linear_input)
        ctx.activation = activation
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        gate_input, linear_input = ctx.saved_tensors
        gate_gradient = gate_input.new_empty(gate_input.shape)
        linear_gradient = linear_input.new_empty(linear_input.shape)
        _launch_kernel(
            _compute_gated_gradients,
            gate_input,
            linear_input,
            output_gradient.contiguous(),
            gate_gradient,
            linear_gradient,
            activation=ctx.activation,
        )
        return gate_gradient, linear_gradient, None


@triton.jit
def _evaluate_activation(inputs: tl.tensor, activation: tl.constexpr) -> tuple:
    """Return the values and the derivatives of `activation`, which has the form `x * factor(x)`."""
    if activation == "gelu_new":
        # (1 + tanh(u)) / 2 equals sigmoid(2 * u).
        cubic_terms = inputs * inputs * GELU_CUBIC_COEFFICIENT
        factors = tl.sigmoid(inputs * (1 + cubic_terms) * (2 * GELU_TANH_SCALE))
        factor_derivatives = factors * (1 - factors) * (2 * GELU_TANH_SCALE) * (1 + 3 * cubic_terms)
    elif activation == "gelu":
        factors = 0.5 * (1 + tl.erf(inputs * INVERSE_SQRT_2))
        factor_derivatives = tl.exp(-0.5 * inputs * inputs) * INVERSE_SQRT_2_PI
    elif activation == "silu":
        factors = tl.sigmoid(inputs)
        factor_derivatives = factors * (1 - factors)
    else:
        tl.static_assert(activation == "relu")
        factors = tl.where(inputs > 0, 1.0, 0.0)
        factor_derivatives = 0.0
    return inputs * factors, factors + inputs * factor_derivatives


@triton.jit
def _compute_gated_output(
    gate_input: tl.tensor,
    linear_input: tl.tensor,
    output: tl.tensor,
    gate_stride: tl.tensor,
    linear_stride: tl.tensor,
    column_count: tl.constexpr,
    activation: tl.constexpr,
    tile_size: tl.constexpr,
) -> None:
    token_index = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile_size + tl.arange(0, tile_size)
    mask = columns < column_count
    gate_tile = tl.load(gate_input + token_index * gate_stride + columns, mask=mask).to(tl.float32)
    linear_tile = tl.load(linear_input + token_index * linear_stride + columns, mask=mask).to(tl.float32)
    gates, _ = _evaluate_activation(gate_tile, activation)
    tl.store(output + token_index * column_count + columns, gates * linear_tile, mask=mask)


@triton.jit
def _compute_gated_gradients(
    gate_input: tl.tensor,
    linear_input: tl.tensor,
    output_gradient: tl.tensor,
    gate_gradient: tl.tensor,
    linear_gradient: tl.tensor,
    gate_stride: tl.tensor,
    linear_stride: tl.tensor,
    column_count: tl.constexpr,
    activation: tl.constexpr,
    tile_size: tl.constexpr,
) -> None:
    token_index = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile_size + tl.arange(0, tile_size)
    mask = columns < column_count
    offsets = token_index * column_count + columns
    gate_tile = tl.load(gate_input + token_index * gate_stride + columns, mask=mask).to(tl.float32)
    linear_tile = tl.load(linear_input + token_index * linear_stride + columns, mask=mask).to(tl.float32)
    gradient_tile = tl.load(output_gradient + offsets, mask=mask).to(tl.float32)
    gates, gate_derivatives = _evaluate_activation(gate_tile, activation)
    tl.store(gate_gradient + offsets, gradient_tile * linear_tile * gate_derivatives, mask=mask)
    tl.store(linear_gradient + offsets, gradient_tile * gates, mask=mask)
