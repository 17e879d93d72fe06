"""Recognize dates that a spreadsheet saved without their format, as a count of days."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2t_mtl.data.tables.strings import normalize_column_name

# A name such as "sales to date" denotes a quantity.
_DATE_NAME_PATTERN = re.compile(r"(?<!\w to )\b(date|datum|fecha|datetime|timestamp)\b")
# The days since 1900 of the years 1954 to 2091.
_DATE_SERIAL_PATTERN = r"^[2-6]\d{4}([.,]\d+)?$"


def compute_date_serial_mask(column: pa.ChunkedArray, column_name: str) -> np.ndarray:
    """Return the mask of the cells that are serial numbers. Only `column_name` tells them from quantities."""
    if not _DATE_NAME_PATTERN.search(normalize_column_name(column_name)):
        return np.zeros(len(column), dtype=bool)
    return pc.match_substring_regex(column, _DATE_SERIAL_PATTERN).fill_null(fill_value=False).to_numpy()
