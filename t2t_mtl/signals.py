"""The signals that stop a run, and temporary handlers for them."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

# Ctrl-C, a scheduler's request to stop, SLURM's usual warning before the time limit, and a closed terminal.
_STOP_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
_OUTPUT_DESCRIPTORS = (1, 2)


def list_stop_signals() -> list[int]:
    """Return the stop signals that this platform has. SIGHUP is omitted if it is ignored, as under nohup."""
    signal_numbers = {name: getattr(signal, name) for name in _STOP_SIGNAL_NAMES if hasattr(signal, name)}
    if "SIGHUP" in signal_numbers and signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        del signal_numbers["SIGHUP"]
    return list(signal_numbers.values())


def detach_closed_terminal() -> None:
    """Redirect stdout and stderr to the null device if their terminal has hung up, where writes fail."""
    for descriptor in _OUTPUT_DESCRIPTORS:
        try:
            os.write(descriptor, b"")
        except OSError:
            with open(os.devnull, "wb") as null_device:  # noqa: PTH123
                os.dup2(null_device.fileno(), descriptor)


@contextmanager
def install_signal_handlers(
    signal_numbers: Sequence[int], handler: Callable[[int, object], None]
) -> Iterator[None]:
    """Install `handler` for `signal_numbers`, and restore the previous handlers when the block ends.

    This has no effect outside the main thread, where Python does not allow signal handlers.
    """
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in signal_numbers:
            previous_handlers[signal_number] = signal.signal(signal_number, handler)
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler or signal.SIG_DFL)
