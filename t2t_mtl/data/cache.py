"""The location of the on-disk cache."""

import os
from pathlib import Path


def get_cache_directory(subdirectory_name: str) -> Path:
    """Return a subdirectory of `$T2T_MTL_CACHE`, which defaults to `t2t-mtl` in the user's cache."""
    user_cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    root_directory = Path(os.environ.get("T2T_MTL_CACHE") or user_cache_directory / "t2t-mtl")
    return root_directory.expanduser() / subdirectory_name
