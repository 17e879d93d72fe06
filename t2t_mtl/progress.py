"""Log messages and progress on standard error: a bar in a terminal, and a periodic line otherwise."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from t2t_mtl.environment import get_rank

# Importing the package imports this module, so rich is imported only when there is output.
if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

PACKAGE_LOGGER_NAME = "t2t_mtl"
LOG_INTERVAL_SECONDS = 15
_MIN_INTEGER_RATE = 10

logger = logging.getLogger(__name__)
_open_displays: list["Progress"] = []


class ConsoleHandler(logging.Handler):
    """Prints log messages to standard error on rank 0, above the progress bars if any are open."""

    def emit(self, record: logging.LogRecord) -> None:
        if _is_printed_by_application(record):
            return
        console = _open_displays[0].console if _open_displays else _create_console()
        try:
            console.print(self.format(record), soft_wrap=True)
        except Exception:
            self.handleError(record)


def install_console_handler() -> None:
    """Print the package's messages from level INFO, unless the application has already set a level."""
    package_logger = logging.getLogger(PACKAGE_LOGGER_NAME)
    if package_logger.level == logging.NOTSET:
        package_logger.setLevel(logging.INFO)
    if not any(isinstance(handler, ConsoleHandler) for handler in package_logger.handlers):
        package_logger.addHandler(ConsoleHandler())


def _is_printed_by_application(record: logging.LogRecord) -> bool:
    """Return whether a handler of the application, as from `logging.basicConfig`, prints `record` too."""
    package_logger = logging.getLogger(PACKAGE_LOGGER_NAME)
    handlers = list(package_logger.handlers)
    if package_logger.propagate:
        handlers += logging.getLogger().handlers
    return any(
        isinstance(handler, logging.StreamHandler)
        and handler.stream is sys.stderr
        and handler.level <= record.levelno
        for handler in handlers
    )


class ProgressBar:
    """Counts completed work, and estimates the throughput and the remaining time.

    Both are means since the bar was opened. A moving window misses work that recurs at longer intervals, such
    as dev evaluations or the runs of a sweep.
    """

    def __init__(
        self, display: "Progress", description: str, total: int | None, completed: int, unit: str | None
    ) -> None:
        self._display = display
        self._description = description
        self._total = total
        self._initial_count = completed
        self._completed_count = completed
        self._unit = unit
        self._start_time = time.perf_counter()
        self._unit_count = 0
        self._remaining_time_text = ""
        self._task_id = display.add_task(description, total=total, completed=completed, note="")
        self._last_log_time = time.monotonic()

    def advance(self, amount: int = 1, note: str = "", *, unit_count: int | None = None) -> None:
        """Add `amount` to the completed count, and show the estimates and `note` after the bar.

        `unit_count` is the same work in the unit of the throughput, if that is not `amount`.
        """
        elapsed_seconds = time.perf_counter() - self._start_time
        self._completed_count += amount
        self._unit_count += amount if unit_count is None else unit_count
        if amount:
            self._remaining_time_text = self._format_remaining_time(elapsed_seconds)
        note_parts = [self._remaining_time_text, self._format_throughput(elapsed_seconds), note]
        note = "  ".join(part for part in note_parts if part)
        self._display.update(self._task_id, completed=self._completed_count, note=note)
        if self._display.disable and time.monotonic() - self._last_log_time >= LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            self._log_progress(note)

    def close(self) -> None:
        self._display.remove_task(self._task_id)

    def _format_remaining_time(self, elapsed_seconds: float) -> str:
        """Return an empty string if the total is unknown."""
        if self._total is None:
            return ""
        seconds_per_item = elapsed_seconds / (self._completed_count - self._initial_count)
        remaining_count = max(0, self._total - self._completed_count)
        return f"{timedelta(seconds=round(seconds_per_item * remaining_count))} left"

    def _format_throughput(self, elapsed_seconds: float) -> str:
        """Return an empty string if the bar has no unit."""
        if self._unit is None or not elapsed_seconds:
            return ""
        rate = self._unit_count / elapsed_seconds
        return f"{rate:,.0f} {self._unit}/s" if rate >= _MIN_INTEGER_RATE else f"{rate:.2g} {self._unit}/s"

    def _log_progress(self, note: str) -> None:
        message = f"{self._description}: {self._completed_count}"
        if self._total is not None:
            message += f"/{self._total}"
        logger.info(f"{message}  {note}".rstrip())


@contextmanager
def track_progress(
    description: str, total: int | None = None, completed: int = 0, *, unit: str | None = None
) -> Iterator[ProgressBar]:
    """Yield a progress bar that starts at `completed` of `total` units. `total` is None if unknown.

    With a `unit`, such as `examples`, the bar shows their number per second. A nested call adds a line to the
    same display. Bars are hidden if the log level is above INFO.
    """
    display = _open_displays[0] if _open_displays else _create_display()
    progress_bar = ProgressBar(display, description, total, completed, unit)
    _open_displays.append(display)
    display.start()
    try:
        yield progress_bar
    finally:
        _open_displays.pop()
        progress_bar.close()
        if not _open_displays and not display.disable:
            display.stop()


def _create_console() -> "Console":
    from rich.console import Console

    return Console(stderr=True, quiet=get_rank() != 0, markup=False, emoji=False, highlight=False)


def _create_display() -> "Progress":
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    console = _create_console()
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal or not logger.isEnabledFor(logging.INFO),
        refresh_per_second=2,
    )
