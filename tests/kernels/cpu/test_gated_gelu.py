import pytest
import torch
from transformers.activations import NewGELUActivation

from t2t_mtl.kernels.cpu.gated_gelu import apply_gated_gelu


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("gate_scale", [0.1, 3, 1e4])
def test_gated_gelu_and_its_gradients_match_transformers(dtype, tolerance, gate_scale):
    # 700 rows are two chunks.
    gate, linear, output_gradient = torch.randn(3, 700, 400, generator=torch.Generator().manual_seed(0))
    inputs = [tensor.to(dtype).requires_grad_() for tensor in (gate * gate_scale, linear)]
    exact_gate, exact_linear = (tensor.double() for tensor in inputs)
    output = apply_gated_gelu(*inputs)
    expected = NewGELUActivation()(exact_gate) * exact_linear
    output_gradient = output_gradient.to(dtype)
    gradients = torch.autograd.grad(output, inputs, output_gradient)
    expected_gradients = torch.autograd.grad(expected, inputs, output_gradient.double())
    torch.testing.assert_close(output, expected.to(dtype), rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(gradients, expected_gradients, rtol=tolerance, atol=tolerance)
