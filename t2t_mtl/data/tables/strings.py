"""Normalize strings for comparison, and quote them for messages."""

import math
import unicodedata
from collections.abc import Iterable

import yaml

MAX_QUOTED_LENGTH = 60
MAX_LISTED_NAME_COUNT = 40
_ELLIPSIS = "..."


def normalize_text(text: str) -> str:
    """Remove differences in letter case, whitespace and Unicode normalization form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def normalize_column_name(name: str) -> str:
    """Normalize `name` as text, also ignoring underscores, braces and a byte order mark."""
    spaced_name = name.replace("_", " ")
    return normalize_text(spaced_name.replace("{", "").replace("}", "").replace("\ufeff", ""))


def quote_text(text: str) -> str:
    """Quote `text` for a message, truncated to `MAX_QUOTED_LENGTH` characters."""
    if len(text) > MAX_QUOTED_LENGTH:
        text = text[: MAX_QUOTED_LENGTH - len(_ELLIPSIS)] + _ELLIPSIS
    return repr(text)


def format_yaml_value(value: object) -> str:
    """Format strings, lists and mappings for a hint, quoted where a task file requires it."""
    flow_list = yaml.safe_dump(
        [value], default_flow_style=True, allow_unicode=True, sort_keys=False, width=math.inf
    )
    return flow_list.strip()[1:-1]


def format_names(names: Iterable[str]) -> str:
    """Quote and join the non-blank `names` for a message, listing at most `MAX_LISTED_NAME_COUNT`."""
    quoted_names = [quote_text(name) for name in names if name.strip()]
    if not quoted_names:
        return "none"
    text = ", ".join(quoted_names[:MAX_LISTED_NAME_COUNT])
    omitted_count = len(quoted_names) - MAX_LISTED_NAME_COUNT
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
