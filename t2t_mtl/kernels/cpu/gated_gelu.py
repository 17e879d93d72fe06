"""The gated activation of T5 v1.1 and Flan-T5, without torch's slow CPU kernels for the tanh GELU.

That GELU equals `x * sigmoid(x * (LINEAR_COEFFICIENT + CUBIC_COEFFICIENT * x**2))`. Its forward pass also
computes the derivatives, in fp32 chunks that stay in the cache.
"""

import math
from typing import Any

import torch
from torch import Tensor

LINEAR_COEFFICIENT = 2 * math.sqrt(2 / math.pi)
CUBIC_COEFFICIENT = 0.044715 * LINEAR_COEFFICIENT
CHUNK_SIZE = 2**18


class _GatedGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_input: Tensor, linear_input: Tensor) -> Tensor:
        output = torch.empty_like(gate_input)
        needs_derivatives = any(ctx.needs_input_grad)
        if needs_derivatives:
            gate_derivative = torch.empty_like(output)
            linear_derivative = torch.empty_like(output)
            ctx.save_for_backward(gate_derivative, linear_derivative)
        dtype = torch.promote_types(gate_input.dtype, torch.float32)
        linear_coefficient = torch.tensor(LINEAR_COEFFICIENT, dtype=dtype)
        one = torch.ones((), dtype=dtype)
        rows_per_chunk = max(1, CHUNK_SIZE // gate_input.shape[1])
        for start in range(0, len(gate_input), rows_per_chunk):
            chunk = slice(start, start + rows_per_chunk)
            gate = gate_input[chunk].to(dtype)
            linear = linear_input[chunk].to(dtype)
            sigmoid = (
                torch.addcmul(linear_coefficient, gate, gate, value=CUBIC_COEFFICIENT).mul_(gate).sigmoid_()
            )
            gelu = gate * sigmoid
            torch.mul(gelu, linear, out=output[chunk])
            if needs_derivatives:
                linear_derivative[chunk] = gelu
                # gelu' = sigmoid + (1 - sigmoid) * gelu * (the derivative of the sigmoid's argument)
                argument_derivative = torch.addcmul(
                    linear_coefficient, gate, gate, value=3 * CUBIC_COEFFICIENT
                )
                gelu_derivative = argument_derivative.mul_(gelu).lerp_(one, sigmoid)
                torch.mul(gelu_derivative, linear, out=gate_derivative[chunk])
        return output

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate_derivative, linear_derivative = ctx.saved_tensors
        return output_gradient * gate_derivative, output_gradient * linear_derivative


def apply_gated_gelu(gate_input: Tensor, linear_input: Tensor) -> Tensor:
    """Return `gelu(gate_input, approximate="tanh") * linear_input` for `[token_count, unit_count]` inputs."""
    return _GatedGelu.apply(gate_input, linear_input)
