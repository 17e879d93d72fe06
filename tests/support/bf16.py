"""Fast bf16 matrix multiplications on a CPU without bf16 instructions."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from t2t_mtl.kernels.cpu.capabilities import has_native_bf16

aten = torch.ops.aten
MATMUL_OPERATIONS = {aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default}


class _Fp32Accumulation(TorchDispatchMode):
    """Accumulates in fp32 and rounds the result to bf16, as bf16 hardware does."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation in MATMUL_OPERATIONS and args[-1].dtype == torch.bfloat16:
            return operation(*(argument.float() for argument in args), **(kwargs or {})).bfloat16()
        return operation(*args, **(kwargs or {}))


def accelerate_bf16_matmuls():
    """Return a context that replaces torch's scalar fallback, which is many times slower than fp32."""
    return nullcontext() if has_native_bf16() else _Fp32Accumulation()
