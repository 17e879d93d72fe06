from functools import partial

import pytest
import torch
from torch.nn import functional

from t2t_mtl.kernels.cuda.activation import apply_gated_activation

ORACLES = {
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "silu": functional.silu,
    "relu": functional.relu,
}


def assert_matches_oracle(target, gate_input, linear_input, activation):
    output = apply_gated_activation(gate_input, linear_input, activation)
    expected_output = ORACLES[activation](gate_input.double()) * linear_input.double()
    assert output.dtype == target.dtype
    target.assert_close(output, expected_output)
    target.assert_gradients_close([output], [expected_output], [gate_input, linear_input])


@pytest.mark.parametrize("shape", [(1, 7), (3, 1104)])
@pytest.mark.parametrize("activation", ORACLES)
def test_gated_activation_matches_oracle(target, activation, shape):
    assert_matches_oracle(
        target, target.sample_normal(*shape, scale=2), target.sample_normal(*shape), activation
    )


def test_gated_activation_supports_views_of_one_matrix(target):
    gate_input, linear_input = target.sample_normal(3, 2 * 48).chunk(2, 1)
    assert_matches_oracle(target, gate_input, linear_input, "gelu_new")


def test_gated_activation_supports_transposed_inputs(target):
    assert_matches_oracle(target, target.sample_normal(7, 3).T, target.sample_normal(7, 3).T, "gelu_new")


@pytest.mark.parametrize("activation", ORACLES)
def test_gated_activation_matches_oracle_at_zero_and_saturation(target, activation):
    gate_input = torch.tensor([[-1e4, -100, -20, 0, 20, 100, 1e4]], device=target.device, dtype=target.dtype)
    assert_matches_oracle(target, gate_input.requires_grad_(), target.sample_normal(1, 7), activation)


def test_gated_activation_rejects_unknown_activation():
    with pytest.raises(ValueError, match=r"activation must be one of .* but is 'tanh'"):
        apply_gated_activation(torch.zeros(1, 4), torch.zeros(1, 4), "tanh")
