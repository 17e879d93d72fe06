"""Settings of glibc's allocator that let a step reuse the memory of the step before."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
# Never shrink the heap, and allocate large blocks on it too.
_RETAINING_OPTIONS = {M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0}
_DEFAULT_OPTIONS = {M_TRIM_THRESHOLD: 2**26, M_MMAP_MAX: 65536}


@cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _set_options(options: dict[int, int]) -> None:
    if glibc := _load_glibc():
        for option, value in options.items():
            glibc.mallopt(option, value)


def release_heap_memory() -> None:
    """Return free pages to the system. Call periodically, or fragmentation accumulates over a long run."""
    if glibc := _load_glibc():
        glibc.malloc_trim(0)


@contextmanager
def retain_heap_memory() -> Iterator[None]:
    """Keep freed memory on the heap. By default glibc unmaps large tensors, so each step has page faults."""
    _set_options(_RETAINING_OPTIONS)
    try:
        yield
    finally:
        _set_options(_DEFAULT_OPTIONS)
        release_heap_memory()
