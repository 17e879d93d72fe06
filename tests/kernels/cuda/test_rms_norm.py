import pytest
import torch

from t2t_mtl.kernels.cuda import rms_norm
from t2t_mtl.kernels.cuda.rms_norm import add_rms_norm

# Large enough to affect the results.
EPSILON = 0.01


def run_oracle(residual, update, weight):
    new_residual = residual.double() if update is None else residual.double() + update.double()
    return new_residual, torch.rms_norm(new_residual, weight.shape, weight.double(), EPSILON)


def sample_inputs(target, token_count, hidden_size, *, has_update=True):
    residual = target.sample_normal(token_count, hidden_size, dtype=torch.float32)
    update = target.sample_normal(token_count, hidden_size) if has_update else None
    weight = target.sample_normal(hidden_size, dtype=torch.float32)
    return residual, update, weight


def assert_matches_oracle(target, inputs, output_indices=(0, 1)):
    """Compare the outputs, and the gradients that come from the outputs at `output_indices`."""
    outputs = add_rms_norm(*inputs, epsilon=EPSILON, output_dtype=target.dtype)
    expected_outputs = run_oracle(*inputs)
    new_residual, normalized = outputs
    expected_residual, expected_normalized = expected_outputs
    assert normalized.dtype == target.dtype
    assert torch.equal(new_residual, expected_residual.float())
    target.assert_close(normalized, expected_normalized)
    target.assert_gradients_close(
        [outputs[index] for index in output_indices],
        [expected_outputs[index] for index in output_indices],
        [tensor for tensor in inputs if tensor is not None and tensor.requires_grad],
    )


@pytest.mark.parametrize(("token_count", "hidden_size"), [(1, 16), (70, 40), (9, 512), (5, 768), (3, 4096)])
@pytest.mark.parametrize("has_update", [False, True])
def test_add_rms_norm_matches_oracle(target, token_count, hidden_size, has_update):
    assert_matches_oracle(target, sample_inputs(target, token_count, hidden_size, has_update=has_update))


def test_add_rms_norm_sums_weight_gradient_over_tiles_of_one_program(target, monkeypatch):
    monkeypatch.setattr(rms_norm, "MAX_BACKWARD_PROGRAM_COUNT", 2)
    assert_matches_oracle(target, sample_inputs(target, 37, 512))


def test_add_rms_norm_supports_unused_new_residual(target):
    assert_matches_oracle(target, sample_inputs(target, 9, 40), output_indices=[1])


def test_add_rms_norm_supports_unused_normalized_output(target):
    residual, update, weight = sample_inputs(target, 9, 40)
    assert_matches_oracle(target, (residual, update, weight.detach()), output_indices=[0])


@pytest.mark.parametrize("frozen_index", range(3))
def test_add_rms_norm_supports_frozen_input(target, frozen_index):
    inputs = sample_inputs(target, 9, 40)
    inputs[frozen_index].requires_grad = False
    assert_matches_oracle(target, inputs)


def test_add_rms_norm_supports_fp32_update_with_any_output_dtype(target):
    residual, update, weight = sample_inputs(target, 9, 40)
    assert_matches_oracle(target, (residual, update.detach().float().requires_grad_(), weight))
