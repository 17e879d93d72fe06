"""Exceptions that are reported to the user, and helpers for their messages."""

import difflib
import textwrap
from collections.abc import Iterable

MAX_QUOTED_LENGTH = 200


class UserError(Exception):
    """An error that the user can correct. The message states the cause and how to correct it."""


class DivergenceError(UserError):
    """Training produced a loss, a gradient or a weight that is not finite, or far too large."""


class SignalInterrupt(KeyboardInterrupt):
    """Raised after a run has stopped in response to the signal `signal_number`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def suggest_choices(value: str, choices: Iterable[str]) -> str:
    """Return a sentence with the `choices` closest to the mistyped `value`, or with all if none is close."""
    sorted_choices = sorted(choices)
    value = value.lower()
    matches = [choice for choice in sorted_choices if choice.endswith(f"/{value}")]
    if not matches:
        matches = difflib.get_close_matches(value, sorted_choices)
    if matches:
        return f"Did you mean {' or '.join(matches)}?"
    return f"Choose from: {', '.join(sorted_choices)}."


def get_first_line(error: BaseException) -> str:
    """Return the first line of a library's `error`, shortened for quoting inside another message."""
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return textwrap.shorten(first_line, MAX_QUOTED_LENGTH, placeholder=" ...") or type(error).__name__
