"""What the rest of the package needs to know about a device, so that it never tests the device type."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from t2t_mtl.environment import read_integer_variable
from t2t_mtl.kernels.cpu.allocator import release_heap_memory, retain_heap_memory
from t2t_mtl.kernels.cpu.capabilities import has_native_bf16

__all__ = [
    "DeviceProfile",
    "get_default_device_profile",
    "get_device_profile",
    "limit_to_one_thread",
    "list_gpu_memory",
    "release_heap_memory",
    "retain_heap_memory",
]


class DeviceProfile(ABC):
    """Cost constants and capabilities of one device."""

    length_bucket_cost: int
    """The launch overhead of one more length bucket, in attention scores."""
    logits_per_chunk: int
    """How many logits of cross-entropy, or of self-attention in inference, are normalized at once."""
    scored_positions_per_chunk: int
    """How many decoder positions hold their logits at once when labels are scored."""
    pass_overhead_examples: int
    """The fixed cost of a forward and backward pass of T5-small, in examples."""
    is_host: bool
    is_asynchronous: bool
    """Operations are queued, so reading a tensor on the host stalls the device."""
    default_engine: str
    communication_backend: str

    def __init__(self, device: torch.device):
        self.device = device

    @abstractmethod
    def get_name(self) -> str: ...

    @abstractmethod
    def has_fast_bf16(self) -> bool: ...

    @abstractmethod
    def compute_token_budget(self) -> int:
        """Return the micro-batch size in tokens for T5-small, whose activations take 0.2 MB a token."""

    @abstractmethod
    def fork_rng(self) -> AbstractContextManager[None]:
        """Restore the random state of the host and this device on exit."""

    @abstractmethod
    def seed_rng(self, seed: int) -> None:
        """Seed the generators that `fork_rng` restores."""

    @abstractmethod
    def start_host_copy(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Queue a copy of `tensor` to the host. Returns a function that waits for that copy alone."""

    @abstractmethod
    def copy_from_host(self, destination: Tensor, source: Tensor) -> None:
        """Queue a copy of the host tensor `source` into `destination`, without waiting for the device."""


class CpuProfile(DeviceProfile):
    length_bucket_cost = 12_000
    logits_per_chunk = 2**20  # The fp32 copy stays in the cache.
    scored_positions_per_chunk = 256
    pass_overhead_examples = 8
    is_host = True
    is_asynchronous = False
    default_engine = "eager"
    communication_backend = "gloo"

    def get_name(self) -> str:
        return torch.cpu.get_capabilities().get("cpu_name") or platform.machine()

    def has_fast_bf16(self) -> bool:
        return has_native_bf16()

    def compute_token_budget(self) -> int:
        return 8192

    def fork_rng(self) -> AbstractContextManager[None]:
        return torch.random.fork_rng(devices=[])

    def seed_rng(self, seed: int) -> None:
        # `torch.manual_seed` would format a stack trace for each accelerator that is not initialized.
        torch.default_generator.manual_seed(seed)

    def start_host_copy(self, tensor: Tensor) -> Callable[[], Tensor]:
        return lambda: tensor

    def copy_from_host(self, destination: Tensor, source: Tensor) -> None:
        destination.copy_(source)


class CudaProfile(DeviceProfile):
    length_bucket_cost = 2_000_000
    logits_per_chunk = 2**26
    scored_positions_per_chunk = 8192
    pass_overhead_examples = 256
    is_host = False
    is_asynchronous = True
    default_engine = "static"
    communication_backend = "nccl"
    TOKENS_PER_GIB = 1024

    def get_name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def has_fast_bf16(self) -> bool:
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def compute_token_budget(self) -> int:
        memory_gib = torch.cuda.get_device_properties(self.device).total_memory // 2**30
        worker_count = read_integer_variable("T2T_MTL_WORKERS_PER_GPU") or 1
        return self.TOKENS_PER_GIB * memory_gib // worker_count

    def fork_rng(self) -> AbstractContextManager[None]:
        return torch.random.fork_rng(devices=[self.device])

    def seed_rng(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        with torch.cuda.device(self.device):
            torch.cuda.manual_seed(seed)

    def start_host_copy(self, tensor: Tensor) -> Callable[[], Tensor]:
        host_tensor = tensor.to("cpu", non_blocking=True)
        event = torch.cuda.Event()
        event.record()

        def wait_for_copy() -> Tensor:
            event.synchronize()
            return host_tensor

        return wait_for_copy

    def copy_from_host(self, destination: Tensor, source: Tensor) -> None:
        # The caching host allocator does not reuse a pinned block until its copy has finished.
        destination.copy_(source.pin_memory(), non_blocking=True)


@cache
def get_device_profile(device: torch.device) -> DeviceProfile:
    return CudaProfile(device) if device.type == "cuda" else CpuProfile(device)


def get_default_device_profile() -> DeviceProfile:
    """Return the profile of the kind of device that commands use on this machine."""
    return get_device_profile(torch.device("cuda" if torch.cuda.is_available() else "cpu"))


def list_gpu_memory() -> list[int]:
    """Return the memory of each visible GPU, in bytes."""
    gpu_indices = range(torch.cuda.device_count())
    return [torch.cuda.get_device_properties(gpu_index).total_memory for gpu_index in gpu_indices]


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Make the order of floating-point sums independent of the number of cores."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        torch.set_num_threads(thread_count)
