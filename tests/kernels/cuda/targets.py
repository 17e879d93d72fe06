"""The device and dtype of a kernel test, and comparisons with a float64 oracle."""

from dataclasses import dataclass

import torch
from torch import Tensor

# The largest accepted error, relative to the largest expected magnitude. TF32 products would give about 1e-3.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class Target:
    device: str
    dtype: torch.dtype

    def sample_normal(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        """Return a leaf tensor that requires a gradient. Its values do not depend on the device."""
        return (torch.randn(shape) * scale).to(self.device, dtype or self.dtype).requires_grad_()

    def to_int32(self, values: Tensor | list) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32, device=self.device)

    def assert_close(self, actual: Tensor, expected: Tensor) -> None:
        magnitude = max(expected.abs().max().item(), 1.0)
        torch.testing.assert_close(
            actual.double(), expected.double(), rtol=0, atol=TOLERANCES[self.dtype] * magnitude
        )

    def assert_gradients_close(
        self, outputs: list[Tensor], expected_outputs: list[Tensor], inputs: list[Tensor]
    ) -> None:
        """Backpropagate the same random gradients through both output lists, and compare them at `inputs`."""
        output_gradients = [torch.randn(output.shape).to(output) for output in outputs]
        expected_gradients = torch.autograd.grad(
            expected_outputs, inputs, [gradient.double() for gradient in output_gradients]
        )
        gradients = torch.autograd.grad(outputs, inputs, output_gradients)
        for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
            self.assert_close(gradient, expected_gradient)
