"""SHA-256 hashes of values, byte strings and files."""

import hashlib
import json
from collections.abc import Buffer
from pathlib import Path

SHA256_HEX_LENGTH = 64


def compute_fingerprint(value: object, *, length: int = 16) -> str:
    """Return the first `length` hexadecimal digits of the hash of `value` as canonical JSON.

    Keys are sorted, so the result does not depend on the order of any mapping.
    """
    canonical_json = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return compute_sha256(canonical_json, length=length)


def compute_sha256(*chunks: str | Buffer, length: int = SHA256_HEX_LENGTH) -> str:
    """Return the first `length` hexadecimal digits of the hash of the concatenated `chunks`."""
    return compute_digest(*chunks).hex()[:length]


def compute_digest(*chunks: str | Buffer) -> bytes:
    """Return the 32-byte hash of the concatenated `chunks`. Strings are encoded as UTF-8."""
    hasher = hashlib.sha256()
    for chunk in chunks:
        # A file name that is not valid UTF-8 contains surrogates, which the strict encoder rejects.
        hasher.update(chunk.encode(errors="backslashreplace") if isinstance(chunk, str) else chunk)
    return hasher.digest()


def compute_file_digest(path: Path) -> bytes:
    """Return the 32-byte hash of the content of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
