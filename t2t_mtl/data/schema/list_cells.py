"""Parse the cells that hold lists: as JSON, or as Python, NumPy and pandas write a list into a CSV file."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from t2t_mtl.data.tables.base import STRING_TYPE

STRING_LIST_TYPE = pa.large_list(STRING_TYPE)

_MAX_FLATTENED_DEPTH = 10
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda _: None)
_ELEMENT = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|-?\d++(?:\.\d*+)?+"""
_ELEMENT_PATTERN = re.compile(_ELEMENT)
# NumPy separates the elements by whitespace only, so `ast.literal_eval` would concatenate them.
_PRINTED_LIST_PATTERN = re.compile(rf"\[\s*+(?:(?:{_ELEMENT})[\s,]*+)*+\]")


def parse_list_cell(cell: str) -> list[Any] | None:
    """Return the elements of `cell`, with numbers as strings, or None if it does not hold a list."""
    if not cell.startswith("["):
        return None
    try:
        return _DECODER.decode(cell)
    except (ValueError, RecursionError):
        return _parse_printed_list(cell)


def _parse_printed_list(cell: str) -> list[Any] | None:
    if not _PRINTED_LIST_PATTERN.fullmatch(cell):
        return None
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            return [
                ast.literal_eval(element) if element.startswith(("'", '"')) else element
                for element in _ELEMENT_PATTERN.findall(cell)
            ]
    except (SyntaxError, ValueError):  # A malformed escape sequence.
        return None


def format_elements(elements: Sequence[Any]) -> list[str] | None:
    """Return the text of each element, which is empty for null, or None if an element is nested."""
    if any(isinstance(element, list | dict) for element in elements):
        return None
    return ["" if element is None else str(element) for element in elements]


def flatten_elements(elements: Sequence[Any], max_depth: int = _MAX_FLATTENED_DEPTH) -> list[Any]:
    """Replace each element that is a list by its own elements, down to `max_depth` levels."""
    flat_elements = []
    for element in elements:
        is_flattened = isinstance(element, list) and max_depth > 0
        flat_elements += flatten_elements(element, max_depth - 1) if is_flattened else [element]
    return flat_elements
