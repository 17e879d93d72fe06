"""Output files that replace only an unchanged earlier output, whose hash is kept in the cache."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from t2t_mtl.atomic_write import open_atomic_path, write_text
from t2t_mtl.data.cache import get_cache_directory
from t2t_mtl.errors import UserError
from t2t_mtl.fingerprint import compute_file_digest, compute_sha256

OUTPUT_HASH_DIRECTORY_NAME = "outputs"


def validate_output_path(path: Path, command_name: str) -> None:
    """Raise `UserError` unless `path` is missing, empty, or exactly what `command_name` last wrote there."""
    if not _is_replaceable(path, command_name):
        raise UserError(
            f"{path} exists already, and is not an unchanged output of `{command_name}`. Delete it, or pass "
            "a different --output."
        )


@contextmanager
def open_output_path(path: Path, command_name: str) -> Iterator[Path]:
    """Yield a temporary path whose file replaces `path`, which must pass `validate_output_path`."""
    with open_atomic_path(path) as temporary_path:
        yield temporary_path
        digest = compute_file_digest(temporary_path).hex()
        if not _is_replaceable(path, command_name):
            # It may have changed while the command ran, whose result must not be lost either.
            alternative_path = temporary_path.replace(path.with_name(f"{digest[:8]}-{path.name}"))
            raise UserError(
                f"{path} is not an unchanged output of `{command_name}`, so it was not replaced. The new "
                f"output is {alternative_path}."
            )
    # Without the hash, the next command refuses to replace this output.
    with suppress(UserError):
        write_text(_get_hash_path(path, command_name), digest)


def _is_replaceable(path: Path, command_name: str) -> bool:
    try:
        if not path.exists():
            return True
        if not path.is_file():
            return False
        if not path.stat().st_size:
            return True
        return _get_hash_path(path, command_name).read_text() == compute_file_digest(path).hex()
    except OSError:
        return False


def _get_hash_path(path: Path, command_name: str) -> Path:
    key = compute_sha256(f"{command_name} {path.resolve()}", length=32)
    return get_cache_directory(OUTPUT_HASH_DIRECTORY_NAME) / key
