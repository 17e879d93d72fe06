"""The environment variables that a distributed launcher sets."""

import os

from t2t_mtl.errors import UserError


def read_integer_variable(name: str) -> int | None:
    """Return the environment variable `name` as a non-negative integer, or None if it is unset or empty."""
    value = os.environ.get(name, "")
    if not value:
        return None
    if not value.isdecimal():
        raise UserError(f"The environment variable {name} is '{value}'. Set it to a non-negative integer.")
    return int(value)


def get_rank() -> int:
    """Return the rank of this process, or 0 without a launcher.

    An invalid value counts as 0, because the logging handler calls this while it reports an error.
    """
    value = os.environ.get("RANK", "")
    return int(value) if value.isdecimal() else 0


def get_world_size() -> int:
    """Return the number of processes of the launch, or 1 without a launcher."""
    return read_integer_variable("WORLD_SIZE") or 1


def is_distributed_launch() -> bool:
    """Return whether a launcher started this process, with any world size."""
    return "WORLD_SIZE" in os.environ


def require_single_process(command_name: str) -> None:
    """Raise `UserError` under a multi-process launcher, for a command that does not divide work by rank."""
    world_size = get_world_size()
    if world_size != 1:
        raise UserError(
            f"WORLD_SIZE={world_size}: every process of the launcher would repeat all of {command_name}'s "
            "work. Run it without a launcher."
        )
