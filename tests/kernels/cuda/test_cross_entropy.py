import pytest
import torch
from torch.nn import functional

from t2t_mtl.kernels.cuda.cross_entropy import compute_cross_entropy


@pytest.mark.parametrize(("token_count", "vocabulary_size"), [(1, 30), (7, 4097), (3, 32_128), (2, 250_112)])
def test_cross_entropy_matches_oracle(target, token_count, vocabulary_size):
    logits = target.sample_normal(token_count, vocabulary_size, scale=5)
    target_ids = torch.randint(vocabulary_size, (token_count,)).to(target.device)
    target_ids[0] = vocabulary_size - 1
    losses = compute_cross_entropy(logits.clone(), target_ids)
    expected_losses = functional.cross_entropy(logits.double(), target_ids, reduction="none")
    torch.testing.assert_close(losses, expected_losses.float())
    target.assert_gradients_close([losses], [expected_losses], [logits])


@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_cross_entropy_supports_large_logits_and_int32_ids(target, offset):
    logits = target.sample_normal(2, 30, scale=100) + offset
    target_ids = target.to_int32([0, 29])
    expected_losses = functional.cross_entropy(logits.double(), target_ids.long(), reduction="none")
    torch.testing.assert_close(compute_cross_entropy(logits, target_ids), expected_losses.float())


@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
def test_cross_entropy_is_not_finite_for_non_finite_logit(target, value):
    logits = target.sample_normal(4, 4097).detach()
    logits[0, 0] = float(value)
    logits[1, 5] = float(value)
    logits[2, -1] = float(value)
    losses = compute_cross_entropy(logits, target.to_int32([5, 5, 5, 5]))
    assert losses.isfinite().tolist() == [False, False, False, True]


def test_cross_entropy_is_nan_for_target_outside_vocabulary(target):
    losses = compute_cross_entropy(target.sample_normal(3, 30), target.to_int32([-1, 30, 0]))
    assert losses.isnan().tolist() == [True, True, False]


def test_cross_entropy_rejects_second_backward_pass(target):
    loss = compute_cross_entropy(target.sample_normal(2, 30).clone(), target.to_int32([0, 1])).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
def test_cross_entropy_supports_offsets_beyond_int32():
    vocabulary_size = 250_112
    token_count = 2**31 // vocabulary_size + 2
    logits = torch.zeros(token_count, vocabulary_size, device="cuda", dtype=torch.bfloat16)
    logits[-1, 0] = 12
    target_ids = torch.zeros(token_count, device="cuda", dtype=torch.int64)
    last_logits = logits[-1].double().requires_grad_()
    expected_loss = functional.cross_entropy(last_logits, target_ids[-1])
    (expected_gradient,) = torch.autograd.grad(expected_loss, last_logits)

    losses = compute_cross_entropy(logits.requires_grad_(), target_ids)
    (gradients,) = torch.autograd.grad(losses.sum(), logits)

    torch.testing.assert_close(losses[-1], expected_loss.float())
    torch.testing.assert_close(gradients[-1], expected_gradient.bfloat16())
