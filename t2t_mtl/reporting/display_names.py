"""The names under which tables and plots show tasks."""

import re
from collections import Counter
from collections.abc import Collection
from functools import cache
from pathlib import PurePosixPath

from t2t_mtl.config.base import load_yaml
from t2t_mtl.data.registry import list_builtin_files


def build_display_names(task_names: Collection[str]) -> dict[str, str]:
    """Return a unique display name for each of `task_names`.

    A built-in task has its published name. Any other keeps its own, without the suite if all have the same.
    """
    has_common_suite = len({PurePosixPath(task_name).parent for task_name in task_names}) == 1
    display_names = {}
    for task_name in task_names:
        default_name = PurePosixPath(task_name).name if has_common_suite else task_name
        display_names[task_name] = _find_published_name(task_name) or default_name
    name_counts = Counter(display_names.values())
    return {
        task_name: display_name if name_counts[display_name] == 1 else task_name
        for task_name, display_name in display_names.items()
    }


@cache
def _find_published_name(task_name: str) -> str | None:
    """Return the title of a built-in task's description, such as `SST-2`, if it spells the task's name."""
    path = list_builtin_files().get(task_name) if "/" in task_name else None
    if path is None:
        return None
    title, separator, _ = load_yaml(path).get("description", "").partition(": ")
    short_name = PurePosixPath(task_name).name
    stem, hyphen, suffix = short_name.partition("-")
    if not separator or _normalize_name(stem) not in _normalize_name(title):
        return None
    return title if _normalize_name(short_name) in _normalize_name(title) else title + hyphen + suffix


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
