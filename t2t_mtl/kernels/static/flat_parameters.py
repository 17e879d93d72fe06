"""A model's parameters, their gradients and their copy in the matmul dtype, each as one buffer."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

# In elements. Matmul kernels need aligned addresses.
ALIGNMENT = 128


class FlatParameters:
    def __init__(self, model: nn.Module, matmul_dtype: torch.dtype):
        """Move the fp32 parameters of `model` into one buffer, of which they become views."""
        self._parameters = list(model.parameters())
        self._starts: dict[int, int] = {}
        size = 0
        for parameter in self._parameters:
            self._starts[id(parameter)] = size
            size += _align_size(parameter.numel())
        self._values = self._parameters[0].new_zeros(size)
        for parameter in self._parameters:
            parameter.data = self._get_view(self._values, parameter).copy_(parameter.data)
        self._matmul_values = self._values.to(matmul_dtype)
        self._matmul_weights = self._build_views(self._matmul_values)

    def refresh_matmul_weights(self) -> None:
        if self._matmul_values is not self._values:
            self._matmul_values.copy_(self._values)

    def get_matmul_weight(self, parameter: Tensor) -> Tensor:
        """Return `parameter` in the matmul dtype, as of the last `refresh_matmul_weights`."""
        return self._matmul_weights[id(parameter)]

    def get_gradient(self, parameter: Tensor) -> Tensor:
        return self._gradient_views[id(parameter)]

    def attach_gradients(self, parameters: Sequence[nn.Parameter] | None = None) -> None:
        """Make `.grad` a view of the gradient buffer again where it was set to None."""
        for parameter in self._parameters if parameters is None else parameters:
            if parameter.grad is None:
                parameter.grad = self.get_gradient(parameter)

    def get_gradient_spans(self, parameters: Sequence[nn.Parameter]) -> list[Tensor]:
        """Return one slice of the gradient buffer for each run of adjacent `parameters`."""
        starts: list[int] = []
        ends: list[int] = []
        for parameter in parameters:
            start = self._starts[id(parameter)]
            if ends and _align_size(ends[-1]) == start:
                ends.pop()
            else:
                starts.append(start)
            ends.append(start + parameter.numel())
        return [self._gradients[start:end] for start, end in zip(starts, ends, strict=True)]

    @cached_property
    def _gradients(self) -> Tensor:
        """Allocated on first use, because inference needs none."""
        return torch.zeros_like(self._values)

    @cached_property
    def _gradient_views(self) -> dict[int, Tensor]:
        return self._build_views(self._gradients)

    def _build_views(self, buffer: Tensor) -> dict[int, Tensor]:
        return {id(parameter): self._get_view(buffer, parameter) for parameter in self._parameters}

    def _get_view(self, buffer: Tensor, parameter: Tensor) -> Tensor:
        start = self._starts[id(parameter)]
        return buffer[start : start + parameter.numel()].view(parameter.shape)


def _align_size(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
