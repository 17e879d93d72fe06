"""Suppression of library warnings that are misleading or that obscure this package's error messages."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any


@contextmanager
def _suppress_warnings(logging_module: ModuleType) -> Iterator[None]:
    previous_verbosity = logging_module.get_verbosity()
    logging_module.set_verbosity_error()
    try:
        yield
    finally:
        logging_module.set_verbosity(previous_verbosity)


def suppress_hub_logging() -> AbstractContextManager[None]:
    """Log only the errors of the Hub client, which otherwise logs two lines per retry when offline."""
    from huggingface_hub.utils import logging

    return _suppress_warnings(logging)


def _create_terminal_progress_bar(
    factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    # With `disable=None`, tqdm draws only if its output is a terminal.
    return factory(*args, **kwargs | {"disable": None})


@contextmanager
def suppress_transformers_logging() -> Iterator[None]:
    """Log only the errors of transformers, and show its progress bars only in a terminal.

    For a checkpoint with untied embeddings, transformers recommends a harmful change of the config.
    """
    from transformers.utils import logging

    previous_hook = logging.set_tqdm_hook(_create_terminal_progress_bar)
    try:
        with _suppress_warnings(logging):
            yield
    finally:
        logging.set_tqdm_hook(previous_hook)
