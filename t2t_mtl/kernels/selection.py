"""Choosing the kernel backend for a device."""

import torch
from torch import nn

from t2t_mtl.kernels.base import KernelBackend
from t2t_mtl.kernels.cpu.backend import CpuBackend
from t2t_mtl.kernels.dynamic.backend import DynamicBackend
from t2t_mtl.kernels.static.backend import StaticBackend


def create_dynamic_backend(device: torch.device, *, allow_sparse_gradients: bool = False) -> KernelBackend:
    """Create the kernels of the eager engine.

    With `allow_sparse_gradients`, an embedding's `.grad` may be a sparse tensor.
    """
    if device.type == "cpu":
        return CpuBackend(device, use_sparse_gradients=allow_sparse_gradients)
    return DynamicBackend(device)


def create_static_backend(device: torch.device, model: nn.Module, dtype: torch.dtype) -> StaticBackend:
    """Create the kernels of the static engine, for matrix multiplications of `model` in `dtype`."""
    if device.type == "cuda":
        from t2t_mtl.kernels.cuda.backend import CudaBackend  # Triton exists on Linux only.

        return CudaBackend(device, model, dtype)
    return StaticBackend(device, model, dtype)
