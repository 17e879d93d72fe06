import numpy as np
import pytest
import torch
from torch.nn import functional

from t2t_mtl.kernels.cpu.backend import CpuBackend
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.models.backbones.t5.backbone import T5Backbone
from tests.support.models import build_tiny_model, generate_token_rows


@pytest.mark.parametrize("variant", ["t5", "v1.1"])
def test_prepacked_weights_and_distinct_tokens_change_no_bf16_loss(variant):
    backbone = T5Backbone.from_transformers(build_tiny_model(variant)).eval()
    kernels = CpuBackend(torch.device("cpu"), use_sparse_gradients=False)
    rng = np.random.default_rng(0)
    inputs = PackedTensor.from_ragged(generate_token_rows(rng, 9, 90), kernels)
    targets = PackedTensor.from_ragged(generate_token_rows(rng, 9, 5), kernels)

    def compute_losses():
        with torch.autocast("cpu", torch.bfloat16), kernels.cache_weights():
            return backbone.decoder(backbone.encoder(inputs), targets)

    for _ in range(2):
        # Both optimizations apply only without gradients.
        expected = compute_losses()
        with torch.no_grad():
            torch.testing.assert_close(compute_losses(), expected, rtol=0.02, atol=0.02)
            # A prepacked weight must not outlive this change.
            backbone.decoder.stack.blocks[0].feed_forward.output.weight.mul_(-5)


@pytest.mark.parametrize("token_count", [1, 16, 300])
def test_linear_in_inference_matches_torch_in_fp32(token_count):
    kernels = CpuBackend(torch.device("cpu"), use_sparse_gradients=False)
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(1030, 256, generator=generator)
    states = torch.randn(token_count, 256, generator=generator)
    for _ in range(2):
        with torch.no_grad(), kernels.cache_weights():
            output = kernels.apply_linear(states, weight)
        torch.testing.assert_close(output, functional.linear(states, weight), rtol=1e-4, atol=1e-4)
        weight.neg_()  # A prepacked weight must not outlive this change.
