"""The names of the directories of a sweep."""

import re

from t2t_mtl.fingerprint import compute_sha256
from t2t_mtl.runs.baselines import BASELINE_NAME

LOG_DIRECTORY_NAME = "logs"
TRIAL_DIRECTORY_NAME = "trials"
STAGE_DIRECTORY_NAME = "stages"
FORGETTING_DIRECTORY_NAME = "forgetting"
_MAX_DIRECTORY_NAME_LENGTH = 80
_SHORT_HASH_LENGTH = 8


def compute_short_hash(text: str) -> str:
    return compute_sha256(text, length=_SHORT_HASH_LENGTH)


def make_directory_name(name: str) -> str:
    """Return a name that is valid on every file system.

    If `name` is reserved or has to be altered, its hash is appended, so that distinct names never collide.
    """
    compact_name = name.replace(", ", ",")
    sanitized_name = re.sub(r"[^a-z0-9_=+,.-]+", "-", compact_name.lower())
    sanitized_name = sanitized_name[:_MAX_DIRECTORY_NAME_LENGTH].strip(".-")
    if sanitized_name == compact_name and sanitized_name not in (LOG_DIRECTORY_NAME, BASELINE_NAME):
        return sanitized_name
    return f"{sanitized_name}-{compute_short_hash(name)}".lstrip("-")
