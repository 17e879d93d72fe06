"""Infer class names from a target column, and encode its cells as class ids."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2t_mtl.config.task import MAX_CLASS_COUNT, MAX_LABEL_LENGTH, TaskDefinition
from t2t_mtl.data.tables.base import STRING_TYPE, ReadContext, StringTable, find_first_true
from t2t_mtl.data.tables.number_parsing import compute_number_mask, parse_numbers
from t2t_mtl.data.tables.strings import format_names, format_yaml_value, quote_text
from t2t_mtl.errors import UserError

# Bounds the work on a column that is not categorical.
_MAX_SCANNED_VALUE_COUNT = 100 * MAX_CLASS_COUNT
_MAX_REPORTED_MERGE_COUNT = 5
_MAX_SUGGESTED_MAPPING_SIZE = 10
# Three zeros may be a group of thousands.
_FLOAT_INTEGER_PATTERN = re.compile(r"(?P<integer>[-+]?\d+)[.,](?!000$)0+")
_INSIGNIFICANT_AFFIX_PATTERN = re.compile(r"^\+(?=\d+$)|(?<=\w)\.$")
_FULLWIDTH_PATTERN = re.compile("[\uff00-\uffef]+")
# In a code, letter case may carry meaning: the genotypes Aa and aa, or the units mW and MW.
_MAX_CODE_LETTER_COUNT = 2
_SHORT_WORDS = {"no", "ok", "y", "n"}
_NEGATION_PATTERN = re.compile(r"(no|not|non)[ _-]")


def normalize_label(cell: str) -> str:
    """Return the key under which all spellings of one label are equal."""
    # NFKC for all characters would equate labels such as 10² and 102.
    text = _FULLWIDTH_PATTERN.sub(lambda match: unicodedata.normalize("NFKC", match[0]), cell)
    text = unicodedata.normalize("NFC", _clean_label(text).lower())
    return _INSIGNIFICANT_AFFIX_PATTERN.sub("", text)


def infer_class_names(string_table: StringTable, column_name: str, context: ReadContext) -> list[str]:
    """Return the classes of a column by class id, each in its most frequent spelling.

    Numbers are sorted by value, and words with negations first. A `ClassLabel` column keeps its order.
    """
    if column_name in string_table.class_names:
        return string_table.class_names[column_name]

    column = string_table.table[column_name]
    long_label_index = find_first_true(pc.greater(pc.utf8_length(column), MAX_LABEL_LENGTH))
    if long_label_index is not None:
        raise UserError(
            f"{context.source_name}, {string_table.format_position(long_label_index)}: the label in "
            f"'{column_name}' is longer than the limit of {MAX_LABEL_LENGTH:,} characters. Check the target, "
            "or set kind to generation."
        )
    value_counts = pc.value_counts(column)
    spellings_by_key: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for entry in value_counts[:_MAX_SCANNED_VALUE_COUNT].to_pylist():
        cell = entry["values"]
        spellings_by_key[normalize_label(cell)][_clean_label(cell)] += entry["counts"]
    if len(spellings_by_key) > MAX_CLASS_COUNT:
        raise UserError(
            f"{context.source_name}: '{column_name}' has {len(value_counts):,} distinct labels, and the "
            f"limit is {MAX_CLASS_COUNT:,}. Check the target, or set kind to regression or generation."
        )

    _validate_case_variants(spellings_by_key, column_name, context)
    merges = [
        " = ".join(map(quote_text, spellings))
        for spellings in spellings_by_key.values()
        if len(spellings) > 1
    ]
    if merges:
        context.notes.append(
            "labels that differ only in letter case, a plus sign or a final period are one class, unless "
            "`labels` lists both: " + "; ".join(merges[:_MAX_REPORTED_MERGE_COUNT])
        )
    return [_select_most_frequent(spellings_by_key[key]) for key in _sort_labels(list(spellings_by_key))]


def encode_class_ids(
    string_table: StringTable, task: TaskDefinition, context: ReadContext, *, has_explicit_labels: bool
) -> np.ndarray:
    """Return the `[row_count]` class ids of the target column.

    `has_explicit_labels` means that the classes come from the task file. Cells may then be class ids too,
    unless a class name is itself a number. An unknown label raises `UserError` even under `skip_bad_rows`,
    because dropping rows that a model cannot predict would raise its score.
    """
    ids_by_name = {name: class_id for class_id, name in enumerate(task.label_names)}
    ids_by_name |= {cell: ids_by_name[name] for cell, name in task.label_map.items()}
    # A class 0.5 also matches the cell 0,5 of a file with decimal commas, unless 0,5 is a class too.
    ids_by_key = {
        normalize_label(name).replace(".", ","): class_id
        for name, class_id in ids_by_name.items()
        if re.fullmatch(r"-?\d+\.\d+", name)
    }
    ids_by_key |= {normalize_label(name): class_id for name, class_id in ids_by_name.items()}

    def find_class_id(cell: str) -> int | None:
        return ids_by_name.get(cell, ids_by_key.get(normalize_label(cell)))

    if task.target in string_table.class_names:
        feature_ids = [find_class_id(name) for name in string_table.class_names[task.target]]
        ids_by_number = _map_feature_ids(feature_ids, task, has_explicit_labels=has_explicit_labels)
    elif (
        has_explicit_labels and not task.label_map and not _compute_label_number_mask(task.label_names).any()
    ):
        ids_by_number = {str(class_id): class_id for class_id in range(len(task.label_names))}
    else:
        ids_by_number = {}

    column = string_table.table[task.target]
    distinct_cells = pc.unique(column)
    distinct_ids = []
    for cell in distinct_cells:
        class_id = ids_by_number.get(normalize_label(cell.as_py()), find_class_id(cell.as_py()))
        if class_id is None:
            row_index = pc.index(column, cell).as_py()
            raise _build_unknown_label_error(
                string_table, row_index, task, context, has_explicit_labels=has_explicit_labels
            )
        distinct_ids.append(class_id)
    return np.array(distinct_ids, np.int64)[pc.index_in(column, distinct_cells).to_numpy()]


def _validate_case_variants(
    spellings_by_key: Mapping[str, Counter[str]], column_name: str, context: ReadContext
) -> None:
    """Raise `UserError` if two codes differ only in letter case, as they may be one class or two."""
    for key, spellings in spellings_by_key.items():
        is_code = sum(map(str.isalpha, key)) <= _MAX_CODE_LETTER_COUNT and key not in _SHORT_WORDS
        if not is_code or len(spellings) == len({spelling.lower() for spelling in spellings}):
            continue
        all_spellings = sorted(spelling for counts in spellings_by_key.values() for spelling in counts)
        merged_names = sorted(map(_select_most_frequent, spellings_by_key.values()))
        raise UserError(
            f"{context.source_name}: the labels {format_names(sorted(spellings))} in '{column_name}' differ "
            f"only in letter case. If they are different classes, add "
            f"`labels: {format_yaml_value(all_spellings)}`. If they are one, add "
            f"`labels: {format_yaml_value(merged_names)}`."
        )


def _map_feature_ids(
    ids_by_name: list[int | None], task: TaskDefinition, *, has_explicit_labels: bool
) -> Mapping[str, int | None]:
    """Map the cells of a `ClassLabel` column to class ids: by name if the names match, or else by position.

    `ids_by_name` has, for each name of the feature, the id of the class with that name, if there is one.
    """
    match_flags = [class_id is not None for class_id in ids_by_name]
    if all(match_flags) or (any(match_flags) and not has_explicit_labels):
        return {str(feature_id): class_id for feature_id, class_id in enumerate(ids_by_name)}
    return {} if task.label_map else {str(class_id): class_id for class_id in range(len(task.label_names))}


def _build_unknown_label_error(
    string_table: StringTable,
    row_index: int,
    task: TaskDefinition,
    context: ReadContext,
    *,
    has_explicit_labels: bool,
) -> UserError:
    scope = "among the task's labels" if has_explicit_labels else "in the training rows, whose labels are"
    hint = "list every class under `labels`"
    cells = pc.unique(string_table.table[task.target])
    has_one_cell_per_class = len(cells) == len(task.label_names) <= _MAX_SUGGESTED_MAPPING_SIZE
    if has_explicit_labels and has_one_cell_per_class and _compute_label_number_mask(cells.to_pylist()).all():
        mapping = dict(zip(_sort_labels(cells.to_pylist()), task.label_names, strict=True))
        hint = f"give the label of each cell value, as in `labels: {format_yaml_value(mapping)}`"
    if not task.kind_spec.has_list_target:
        hint += ". If it means that the row has no label, list it under `no_label`"
    return UserError(
        f"{context.source_name}, {string_table.format_position(row_index)}: the label "
        f"{string_table.quote_cell(task.target, row_index)} is not {scope} "
        f"{format_names(task.label_map or task.label_names)}. Correct it, or {hint}."
    )


def _compute_label_number_mask(labels: list[str]) -> np.ndarray:
    return compute_number_mask(pa.chunked_array([labels], STRING_TYPE))


def _sort_labels(labels: list[str]) -> list[str]:
    values = parse_numbers(pa.chunked_array([labels], STRING_TYPE))
    if np.isfinite(values).all():
        return [label for _, label in sorted(zip(values, labels, strict=True))]
    return sorted(labels, key=lambda label: (not _NEGATION_PATTERN.match(label), label))


def _clean_label(cell: str) -> str:
    """Collapse whitespace, and convert a spreadsheet's 1.0 or 1,0 to 1."""
    match = _FLOAT_INTEGER_PATTERN.fullmatch(cell)
    return match["integer"] if match else " ".join(cell.split())


def _select_most_frequent(spelling_counts: Counter[str]) -> str:
    """Return the most frequent spelling. Ties go to the last in sort order, whatever the row order."""
    return max(spelling_counts, key=lambda spelling: (spelling_counts[spelling], spelling))
