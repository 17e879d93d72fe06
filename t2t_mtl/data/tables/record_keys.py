"""Match the requested columns with the keys of records, which may differ from one record to the next."""

from dataclasses import dataclass
from typing import Any

from t2t_mtl.data.tables.base import ReadContext
from t2t_mtl.data.tables.strings import normalize_column_name

_MISSING_KEY = object()
_MAX_CACHE_SIZE = 1024


@dataclass
class _KeyOccurrences:
    spelling: str
    first_index: int
    last_index: int = 0
    record_count: int = 0

    def complements(self, other: "_KeyOccurrences", total_record_count: int) -> bool:
        """Return whether one key is in every record up to some index, and the other in every later one."""
        are_disjoint = self.last_index < other.first_index or other.last_index < self.first_index
        return are_disjoint and self.record_count + other.record_count == total_record_count


class RecordKeyResolver:
    """Resolves the keys of the records of one source, in order."""

    def __init__(self, context: ReadContext) -> None:
        self._context = context
        self._record_count = 0
        self._occurrences_by_name: dict[str, _KeyOccurrences] = {}
        self._cache: dict[tuple[Any, ...], tuple[list[Any], list[_KeyOccurrences]]] = {}

    def resolve_keys(self, record_keys: tuple[Any, ...]) -> list[Any]:
        """Return the element of `record_keys` for each requested column, or a key that no record has."""
        if record_keys not in self._cache:
            if len(self._cache) >= _MAX_CACHE_SIZE:
                self._cache.clear()
            self._cache[record_keys] = self._match_columns(record_keys), self._register_keys(record_keys)
        column_keys, key_occurrences = self._cache[record_keys]
        for occurrences in key_occurrences:
            occurrences.last_index = self._record_count
            occurrences.record_count += 1
        self._record_count += 1
        return column_keys

    def validate_columns(self) -> None:
        """Raise `UserError` for a required column that no record had. Set `context.renamed_columns`."""
        if not self._record_count:
            return
        context = self._context
        unused_keys = dict(self._occurrences_by_name)
        used_keys = {}
        for name in context.column_names:
            normalized_name = normalize_column_name(name)
            if normalized_name in self._occurrences_by_name:
                used_keys[name] = self._occurrences_by_name[normalized_name]
                unused_keys.pop(normalized_name, None)
            elif name not in context.optional_column_names:
                raise context.build_missing_column_error(name, list(context.header_names))

        for name, occurrences in used_keys.items():
            for other in unused_keys.values():
                if occurrences.complements(other, self._record_count):
                    context.renamed_columns.setdefault(name, other.spelling)

    def _match_columns(self, record_keys: tuple[Any, ...]) -> list[Any]:
        indices = self._context.resolve_column_indices(list(map(str, record_keys)), allow_missing=True)
        return [
            record_keys[indices[name]] if name in indices else _MISSING_KEY
            for name in self._context.column_names
        ]

    def _register_keys(self, record_keys: tuple[Any, ...]) -> list[_KeyOccurrences]:
        spellings = {normalize_column_name(key): key for key in map(str, record_keys)}
        return [
            self._occurrences_by_name.setdefault(name, _KeyOccurrences(spelling, self._record_count))
            for name, spelling in spellings.items()
        ]
