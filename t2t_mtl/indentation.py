"""The indentation of a multi-line text's first line, which trimming must keep, as in a function's body."""

import re

# Valid for both `re` and Arrow's RE2. A single leading space is padding.
INDENTATION_PATTERN = r"^(?:[ \t]*\r?\n)*(?P<indentation>(?:\t|  )[ \t]*)\S[^\n]*\n\s*\S"


def trim_keeping_indentation(text: str) -> str:
    """Remove the whitespace around `text`, except the first line's indentation if there are several lines."""
    match = re.match(INDENTATION_PATTERN, text)
    return (match["indentation"] if match else "") + text.strip()
