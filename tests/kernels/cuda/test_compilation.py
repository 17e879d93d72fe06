"""Compile the kernels to GPU machine code, with the arguments that their wrappers pass. No GPU is needed."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from t2t_mtl.kernels.cuda.activation import apply_gated_activation
from t2t_mtl.kernels.cuda.cross_entropy import compute_cross_entropy
from t2t_mtl.kernels.cuda.indexed_attention import compute_indexed_attention
from t2t_mtl.kernels.cuda.range_attention import compute_range_attention
from t2t_mtl.kernels.cuda.rms_norm import add_rms_norm

pytestmark = pytest.mark.slow

# The limit for one thread block on sm_86 and sm_89, which is below the 163 KiB of sm_80.
MAX_SHARED_MEMORY_BYTES = 99 * 1024
# The largest supported head dimension needs the most shared memory.
HEAD_DIMENSION = 128


@pytest.fixture(params=[pytest.param(80, marks=pytest.mark.exhaustive), 90], ids=["sm_80", "sm_90"])
def compiled_kernels(request, monkeypatch):
    """Make each launch compile its kernel without running it, and return the list of the results."""
    driver = SimpleNamespace(
        # Triton keeps a separate in-memory kernel cache for each device identifier.
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    monkeypatch.setattr(triton.runtime.jit, "driver", SimpleNamespace(active=driver))
    kernels = []
    run_kernel = triton.JITFunction.run

    def compile_kernel(kernel, *arguments, warmup, **keyword_arguments):
        kernels.append(run_kernel(kernel, *arguments, warmup=True, **keyword_arguments))

    monkeypatch.setattr(triton.JITFunction, "run", compile_kernel)
    return kernels


def create_input(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=dtype.is_floating_point)


def launch_range_attention(token_count, dtype, *, is_self_attention):
    ranges = create_input(2, token_count, dtype=torch.int32)
    output = compute_range_attention(
        create_input(token_count, (3 if is_self_attention else 1) * HEAD_DIMENSION, dtype=dtype),
        None if is_self_attention else create_input(token_count, 2 * HEAD_DIMENSION, dtype=dtype),
        key_ranges=ranges,
        query_ranges=ranges,
        bias_table=create_input(1, 257, dtype=torch.float32) if is_self_attention else None,
        head_count=1,
        dropout_probability=0.1,
    )
    output.sum().backward()


def launch_indexed_attention(token_count, *, uses_indices):
    compute_indexed_attention(
        create_input(token_count, HEAD_DIMENSION),
        create_input(token_count, 2 * HEAD_DIMENSION),
        key_starts=None if uses_indices else create_input(token_count, dtype=torch.int32),
        key_counts=create_input(token_count, dtype=torch.int32),
        key_indices=create_input(token_count, token_count, dtype=torch.int32) if uses_indices else None,
        bias_table=create_input(1, 257, dtype=torch.float32) if uses_indices else None,
        head_count=1,
    )


def launch_all_kernels(token_count):
    launch_range_attention(token_count, torch.bfloat16, is_self_attention=True)
    launch_range_attention(token_count, torch.bfloat16, is_self_attention=False)
    launch_range_attention(token_count, torch.float32, is_self_attention=False)
    launch_indexed_attention(token_count, uses_indices=True)
    launch_indexed_attention(token_count, uses_indices=False)
    new_residual, normalized = add_rms_norm(
        create_input(token_count, 768, dtype=torch.float32),
        create_input(token_count, 768),
        create_input(768, dtype=torch.float32),
        epsilon=1e-6,
        output_dtype=torch.bfloat16,
    )
    logits = apply_gated_activation(normalized, normalized, "gelu_new")
    losses = compute_cross_entropy(logits, create_input(token_count, dtype=torch.int64))
    (losses.sum() + new_residual.sum()).backward()


def test_kernels_compile_once_for_all_token_counts(compiled_kernels):
    launch_all_kernels(token_count=48)
    kernel_hashes = {kernel.hash for kernel in compiled_kernels}
    assert len(kernel_hashes) == 14
    for kernel in compiled_kernels:
        assert kernel.asm["cubin"], kernel.name
        assert kernel.metadata.shared <= MAX_SHARED_MEMORY_BYTES, kernel.name
        assert "tf32" not in kernel.asm["ptx"], kernel.name
        assert "tt.atomic" not in kernel.asm["ttir"], kernel.name

    launch_all_kernels(token_count=1)
    launch_all_kernels(token_count=37)
    assert {kernel.hash for kernel in compiled_kernels} == kernel_hashes
