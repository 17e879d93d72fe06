"""Detect cells that join several labels, each combination of which would otherwise be a class of its own."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from t2t_mtl.data.schema.list_cells import parse_list_cell

_DECIMAL_COMMA_PATTERN = re.compile(r"[-+]?\d+(,\d+)?")


class LabelCombination(NamedTuple):
    cell: str
    separator: str


def find_label_combination(cells: Collection[str], separators: str) -> LabelCombination | None:
    """Return one of the distinct `cells` that is a list of labels, or joins them by one of `separators`.

    Every part must recur in another cell, and one of them at another index. So `late,damaged` beside `late`
    and `damaged` is a combination, and `Arts, Culture` or `yes, often` beside `no, often` is not.
    """
    if all(parse_list_cell(cell) is not None for cell in cells):
        return LabelCombination(max(cells, key=len), ",") if cells else None
    for separator in separators:
        parts_by_cell = {cell: [part.strip().lower() for part in cell.split(separator)] for cell in cells}
        indices_by_part = defaultdict(list)
        for parts in parts_by_cell.values():
            for index, part in enumerate(dict.fromkeys(parts)):
                indices_by_part[part].append(index)
        for cell, parts in parts_by_cell.items():
            index_lists = [indices_by_part[part] for part in dict.fromkeys(parts) if part]
            is_recurring = len(index_lists) > 1 and all(len(indices) > 1 for indices in index_lists)
            if is_recurring and any(len(set(indices)) > 1 for indices in index_lists):
                return LabelCombination(cell, separator)
    return None


def could_be_decimals(cells: Collection[str]) -> bool:
    return all(map(_DECIMAL_COMMA_PATTERN.fullmatch, cells))
