"""Which fast paths this CPU and this build of torch support."""

import os
import re
from functools import cache

import torch


def _has_onednn_bf16() -> bool:
    """Return False in builds without oneDNN, such as some for macOS, which lack the operator too."""
    if not torch.backends.mkldnn.is_available():
        return False
    is_supported = getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", None)
    return is_supported is not None and bool(is_supported())


def has_native_bf16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    has_instructions = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    # If the instruction set is capped below those instructions, oneDNN emulates bf16, which is slow.
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "ALL"
    is_allowed = bool(re.search("ALL|DEFAULT|BF16|FP16|AMX|AVX10", max_isa.upper()))
    return has_instructions and is_allowed and _has_onednn_bf16()


@cache
def can_prepack_weights(dtype: torch.dtype) -> bool:
    if dtype == torch.float32:
        has_operator = hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
        return has_operator and bool(torch.cpu.get_capabilities().get("avx2"))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16")) and _has_onednn_bf16()
