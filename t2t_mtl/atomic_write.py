"""Atomic writes of files and directories."""

import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from t2t_mtl.errors import UserError, get_first_line
from t2t_mtl.fingerprint import compute_sha256

PARTIAL_SUFFIX = ".partial"
DEFAULT_HINT = (
    "The previous content is unchanged. Free disk space or grant write permission, and run the same "
    "command again."
)
# The writer of another host cannot be observed, so its directory is abandoned only after this idle time.
MAX_IDLE_SECONDS = 24 * 60 * 60
_PARTIAL_NAME_PATTERN = re.compile(r"\.[0-9a-f]{32}(-(?P<host>[0-9a-f]+)-(?P<process_id>\d+))?\.partial")
_READ_WRITE_MODE = 0o666


def remove_path(path: Path) -> None:
    """Remove the file or directory tree at `path`, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def open_atomic_path(path: Path, hint: str = DEFAULT_HINT) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which replaces `path` if the block succeeds.

    An operating system error is raised as a `UserError` whose message ends with `hint`. The temporary
    directories that killed processes left beside `path` are removed.
    """
    # A separate directory also collects the temporary files of the library that does the writing.
    temporary_directory = path.with_name(
        f".{uuid.uuid4().hex}-{_get_host_key()}-{os.getpid()}{PARTIAL_SUFFIX}"
    )
    temporary_path = temporary_directory / path.name
    try:
        with translate_write_errors(path, hint):
            temporary_directory.mkdir(parents=True)
            _remove_abandoned_directories(path.parent)
            yield temporary_path
            _finalize_files(temporary_directory)
            if temporary_path.is_dir():
                remove_path(path)
            temporary_path.replace(path)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


@contextmanager
def translate_write_errors(path: Path, hint: str = DEFAULT_HINT) -> Iterator[None]:
    """Convert an operating system error to a `UserError` that names `path` and ends with `hint`."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers wrap operating system errors in exception types of their libraries.
        if isinstance(error, UserError) or not (isinstance(error, OSError) or "(os error" in str(error)):
            raise
        cause = getattr(error, "strerror", None) or get_first_line(error)
        raise UserError(f"Cannot write {path} ({cause}). {hint}") from error


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8 and without newline translation."""
    with open_atomic_path(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def _finalize_files(temporary_directory: Path) -> None:
    """Give the files in `temporary_directory` the permissions of the umask, and flush them to disk.

    safetensors creates files that only their owner can read. Without the flush, a power failure after the
    rename could leave an empty file.
    """
    file_mode = temporary_directory.stat().st_mode & _READ_WRITE_MODE
    for file_path in filter(Path.is_file, temporary_directory.rglob("*")):
        with suppress(OSError):  # Some network file systems have fixed permissions.
            file_path.chmod(file_mode)
        with file_path.open("rb+") as file:
            os.fsync(file.fileno())


@cache
def _get_host_key() -> str:
    """Identify the set of processes that this one can see: its host, and its container if it has one."""
    namespace_path = Path("/proc/self/ns/pid")
    namespace_id = namespace_path.stat().st_ino if namespace_path.exists() else 0
    return compute_sha256(f"{socket.gethostname()} {namespace_id}", length=8)


def _remove_abandoned_directories(parent_directory: Path) -> None:
    for directory in parent_directory.glob(f".*{PARTIAL_SUFFIX}"):
        # The directory may belong to another user, or its writer may finish meanwhile.
        with suppress(OSError):
            if _is_abandoned(directory):
                shutil.rmtree(directory)


def _is_abandoned(directory: Path) -> bool:
    match = _PARTIAL_NAME_PATTERN.fullmatch(directory.name)
    if match is None:
        return False
    if match["host"] != _get_host_key():
        modification_time = max(path.stat().st_mtime for path in [directory, *directory.rglob("*")])
        return time.time() - modification_time > MAX_IDLE_SECONDS
    try:
        os.kill(int(match["process_id"]), 0)  # Signal 0 only tests whether the process exists.
    except ProcessLookupError:
        return True
    return False
