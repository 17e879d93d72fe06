"""Capturing functions as CUDA graphs that share one memory pool."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from t2t_mtl.kernels.base import WARMUP_CALL_COUNT


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream for all captures, because the allocator reuses memory only within a stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Keep the collector from destroying an old graph, which would invalidate a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class GraphPool:
    """Graphs overwrite each other's intermediate tensors and results, so they must run one at a time."""

    def __init__(self, device: torch.device):
        self._device = device
        self._handle = torch.cuda.graph_pool_handle()
        # A pool whose graphs have all been destroyed cannot be captured into again.
        self._last_graph: torch.cuda.CUDAGraph | None = None

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        stream = _get_capture_stream(self._device)
        caller_stream = torch.cuda.current_stream(self._device)
        stream.wait_stream(caller_stream)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            caller_stream.wait_stream(stream)

    def capture_graph[Result](self, function: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        """Record `function` without executing it. Each replay writes to the tensors of the result."""
        # During a capture the allocator cannot free its cached blocks to satisfy a request.
        total_memory = torch.cuda.get_device_properties(self._device).total_memory
        cached_memory = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        if cached_memory > total_memory // 8:
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which synchronizes and empties the cache for every capture.
        with _pause_garbage_collection(), self._use_capture_stream():
            # In the default mode, a CUDA call of another thread, such as NCCL's watchdog, aborts the capture.
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                graph.capture_end()
        self._last_graph = graph
        return graph, result


class GraphedFunction[Result]:
    """Calls `function` directly at first, and then replays its graph."""

    def __init__(self, function: Callable[[], Result], pool: GraphPool):
        self._function = function
        self._pool = pool
        self._call_count = 0
        self._capture: tuple[torch.cuda.CUDAGraph, Result] | None = None

    def __call__(self) -> Result:
        self._call_count += 1
        if self._call_count <= WARMUP_CALL_COUNT:
            return self._function()
        if self._capture is None:
            self._capture = self._pool.capture_graph(self._function)
        graph, result = self._capture
        graph.replay()
        return result
