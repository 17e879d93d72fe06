"""The token cache: encoded splits on disk, keyed by a hash of everything that determines them."""

import logging
from functools import cache
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from t2t_mtl.atomic_write import open_atomic_path
from t2t_mtl.data.cache import get_cache_directory
from t2t_mtl.data.features.base import ExampleFeatures
from t2t_mtl.errors import UserError
from t2t_mtl.fingerprint import compute_sha256
from t2t_mtl.ragged import RaggedArray

logger = logging.getLogger(__name__)

# Increment this whenever the same rows and settings would be encoded differently.
CACHE_VERSION = 2
TOKEN_CACHE_DIRECTORY_NAME = "tokens"
_WRITE_HINT = "Set T2T_MTL_CACHE to a writable directory with free space for the token cache."


def get_entry_path(*key: object) -> Path:
    """Return the path of the cache entry for `key`, whose elements must have a stable `repr`."""
    key_hash = compute_sha256(repr((CACHE_VERSION, key)), length=32)
    return get_cache_directory(TOKEN_CACHE_DIRECTORY_NAME) / f"{key_hash}.safetensors"


def read_entry(path: Path) -> ExampleFeatures | None:
    """Return the cached features, or None if the entry is missing or corrupt."""
    try:
        arrays = load_file(path)
    except (OSError, SafetensorError):
        return None
    input_lengths = arrays["input_lengths"]
    return ExampleFeatures(
        inputs=RaggedArray(arrays["inputs"], input_lengths),
        truncated_mask=arrays["truncated"],
        targets=RaggedArray(arrays["targets"], arrays["target_lengths"]),
        context_offsets=RaggedArray(arrays["offsets"], input_lengths) if "offsets" in arrays else None,
        token_groups=RaggedArray(arrays["groups"], input_lengths) if "groups" in arrays else None,
        shot_counts=arrays.get("shot_counts"),
    )


def write_entry(path: Path, features: ExampleFeatures) -> None:
    """Store `features`, or log a warning if the cache is not writable."""
    arrays = {
        "inputs": features.inputs.values,
        "input_lengths": features.inputs.lengths,
        "truncated": features.truncated_mask,
        "targets": features.targets.values,
        "target_lengths": features.targets.lengths,
    }
    if features.context_offsets is not None:
        arrays["offsets"] = features.context_offsets.values
    if features.token_groups is not None:
        arrays["groups"] = features.token_groups.values
    if features.shot_counts is not None:
        arrays["shot_counts"] = features.shot_counts
    try:
        with open_atomic_path(path, _WRITE_HINT) as temporary_path:
            save_file(arrays, temporary_path)
    except UserError:
        _warn_unwritable(path.parent)


@cache
def _warn_unwritable(directory: Path) -> None:
    logger.warning("Cannot write to %s, so new tokens are not cached. %s", directory, _WRITE_HINT)


def validate_writable() -> None:
    """Raise `UserError` unless an entry can be written."""
    probe_path = get_entry_path()
    with open_atomic_path(probe_path, _WRITE_HINT) as temporary_path:
        temporary_path.touch()
    probe_path.unlink(missing_ok=True)
