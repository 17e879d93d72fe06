"""Escaping of users' text, so that a terminal or a spreadsheet shows it and does not interpret it."""

import re

# C0 and C1 control characters, line and paragraph separators, and bidirectional overrides and isolates.
_CONTROL_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FORMULA_PATTERN = re.compile(r"[\t\r]|\s*[=+\-@]")
_SIGNED_NUMBER_PATTERN = re.compile(r"[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def escape_control_characters(text: str) -> str:
    """Replace each control character of `text`, including a newline, by its Python escape sequence."""
    return _CONTROL_PATTERN.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def escape_spreadsheet_cell(text: str) -> str:
    """Prepend an apostrophe if a spreadsheet would evaluate the CSV cell `text` as a formula."""
    is_formula = _FORMULA_PATTERN.match(text) and not _SIGNED_NUMBER_PATTERN.fullmatch(text)
    return f"'{text}" if is_formula else text
