"""CUDA graphs for the peers. They do not use the package's own, which are part of what is measured."""

from collections.abc import Callable
from functools import cache

import torch


@cache
def _get_capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


class GraphRecorder:
    """Captures functions into one memory pool. Without a GPU, or if disabled, it only calls them."""

    def __init__(self, *, is_enabled: bool):
        """Make the capture stream the current one, because the default stream cannot be captured.

        Autograd nodes and cached memory belong to a stream, so all of the peer's work must use the same one.
        """
        self.is_enabled = is_enabled and torch.cuda.is_available()
        self._pool = torch.cuda.graph_pool_handle() if self.is_enabled else None
        # A pool whose graphs have all been destroyed cannot be captured into again.
        self._last_graph: torch.cuda.CUDAGraph | None = None
        if self.is_enabled:
            torch.cuda.synchronize()
            torch.cuda.set_stream(_get_capture_stream())

    def run_and_capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Execute `function` once, and return a function that repeats it. It must write in place."""
        # This call also compiles kernels, and allocates workspaces and optimizer state.
        function()
        if not self.is_enabled:
            return function
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which synchronizes and empties the cache for every capture.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            function()
        finally:
            graph.capture_end()
        self._last_graph = graph
        return graph.replay
