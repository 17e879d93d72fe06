"""Address the values of a nested record by dotted paths, and expand a record by the elements of a list."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from t2t_mtl.data.tables.strings import normalize_column_name

PATH_SEPARATOR = "."
ABSENT: Any = object()
"""The result for a path that a record does not have."""

_INDEX_PATTERN = re.compile(r"-?[0-9]{1,9}")
_MAX_LISTED_DEPTH = 6
_CACHE_SIZE = 4096

_normalize_key = lru_cache(_CACHE_SIZE)(normalize_column_name)


def is_index(segment: str) -> bool:
    return bool(_INDEX_PATTERN.fullmatch(segment))


def to_builtin(value: Any) -> Any:
    """Convert a tuple or a NumPy array to a list, and a NumPy scalar to a Python one."""
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def to_json_value(value: Any) -> Any:
    """Convert a value that `json.dumps` cannot serialize, such as a NumPy array or a date."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    # Only NaT differs from itself.
    return None if value != value else str(value)


def find_key(keys: Mapping[Any, Any], path: str) -> tuple[Any, str]:
    """Return the longest of `keys` that starts `path`, or `ABSENT`, and the rest of `path`.

    A key may itself contain dots. An exact match takes precedence over a match of normalized names.
    """
    prefix = path
    while prefix:
        remainder = path[len(prefix) + 1 :]
        if prefix in keys:
            return prefix, remainder
        normalized_prefix = _normalize_key(prefix)
        for key in keys:
            if _normalize_key(str(key)) == normalized_prefix:
                return key, remainder
        prefix, _, _ = prefix.rpartition(PATH_SEPARATOR)
    return ABSENT, path


def get_path_value(value: Any, path: str) -> Any:
    """Return the value at `path`, or `ABSENT`.

    An integer indexes a list. A key applies to each element of a list, and gives the list of the results.
    """
    value = to_builtin(value)
    if not path:
        return value
    if isinstance(value, Mapping):
        key, remainder = find_key(value, path)
        return ABSENT if key is ABSENT else get_path_value(value[key], remainder)
    if not isinstance(value, list):
        return ABSENT
    segment, _, remainder = path.partition(PATH_SEPARATOR)
    if is_index(segment):
        index = int(segment)
        return get_path_value(value[index], remainder) if -len(value) <= index < len(value) else ABSENT
    results = [get_path_value(element, path) for element in value]
    if all(result is ABSENT for result in results):
        return ABSENT
    # The null keeps the other results at the indices of their elements.
    return [None if result is ABSENT else result for result in results]


def expand_elements(value: Any, path: str) -> Iterator[Any]:
    """Yield a copy of `value` for each element of the list at `path`, with that element in the list's stead.

    Every list on the way to it is expanded too.
    """
    value = to_builtin(value)
    if not path:
        yield from _list_elements(value)
    elif isinstance(value, list):
        for element in value:
            yield from expand_elements(element, path)
    elif isinstance(value, Mapping):
        key, remainder = find_key(value, path)
        if key is not ABSENT:
            for element in expand_elements(value[key], remainder):
                yield {**value, key: element}


def _list_elements(value: Any) -> list[Any]:
    """Return the elements of a list, or of parallel lists, which is how the Hub stores a list of records."""
    if isinstance(value, list):
        return value
    if not isinstance(value, Mapping):
        return []
    columns = list(map(to_builtin, value.values()))
    if not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return []
    return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]


def list_leaf_paths(value: Any, prefix: str = "") -> list[str]:
    """Return the paths of the scalars in `value`, for a message. Only a list's first element counts."""
    value = to_builtin(value)
    if isinstance(value, list) and value:
        value = value[0]
    if not isinstance(value, Mapping) or prefix.count(PATH_SEPARATOR) >= _MAX_LISTED_DEPTH:
        return [prefix]
    parent = prefix + PATH_SEPARATOR if prefix else ""
    return [path for key, item in value.items() for path in list_leaf_paths(item, f"{parent}{key}")]
