"""Reuse of loaded tables within one operation, such as planning a study, during which no file changes."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_active_cache: ContextVar[dict[Hashable, Any] | None] = ContextVar("load_cache", default=None)


@contextmanager
def cache_loaded_tasks() -> Iterator[None]:
    """Enable `load_cached` until the outermost of these contexts exits."""
    cache = _active_cache.get()
    token = _active_cache.set({} if cache is None else cache)
    try:
        yield
    finally:
        _active_cache.reset(token)


def load_cached[ValueT](key: Hashable, load_value: Callable[[], ValueT]) -> ValueT:
    """Return `load_value()`. Inside `cache_loaded_tasks`, call it only once for each `key`."""
    cache = _active_cache.get()
    if cache is None:
        return load_value()
    if key not in cache:
        cache[key] = load_value()
    return cache[key]
