"""Logical form exact match for WikiSQL, as decaNLP defines it. Predictions must be lowercase."""

import json
import re
from collections.abc import Sequence
from itertools import batched
from typing import TypedDict

from t2t_mtl.metrics.predictions import RowScoresByMetric, TextPredictions
from t2t_mtl.metrics.text import to_percentages

AGGREGATES = ["", "MAX", "MIN", "COUNT", "SUM", "AVG"]
OPERATORS = ["=", ">", "<", "OP"]
_LOWERCASE_AGGREGATES = [aggregate.lower() for aggregate in AGGREGATES]
_LOWERCASE_OPERATORS = [operator.lower() for operator in OPERATORS]

# The column index, the operator index and the value.
type Condition = list[int | str]


class LogicalForm(TypedDict):
    """A query, with WikiSQL's keys: the selected column's index, the aggregate's index and the conditions."""

    sel: int
    agg: int
    conds: list[Condition]


def parse_query(text: str, header: Sequence[str]) -> LogicalForm | None:
    """Parse `text`, or return `None` if it is not a query on a table with the columns `header`."""
    column_indices = {name.lower(): index for index, name in enumerate(header)}
    select_clause, _, where_clause = text.partition("where")
    words = select_clause.split()[1:-2]  # Between "select" and "from table".
    aggregate_index = 0
    if " ".join(words) not in column_indices and words and words[0] in _LOWERCASE_AGGREGATES:
        aggregate_index = _LOWERCASE_AGGREGATES.index(words.pop(0))
    column_name = " ".join(words)
    if column_name not in column_indices:
        return None
    conditions = _parse_conditions(where_clause, column_indices)
    if conditions is None:
        return None
    return LogicalForm(sel=column_indices[column_name], agg=aggregate_index, conds=conditions)


def _parse_conditions(where_clause: str, column_indices: dict[str, int]) -> list[Condition] | None:
    # Longest first, because one column name can be a prefix of another.
    column_pattern = "|".join(map(re.escape, sorted(column_indices, key=len, reverse=True)))
    operator_pattern = "|".join(_LOWERCASE_OPERATORS)
    leading_text, *tokens = re.split(
        rf"(?<= )({column_pattern}) +({operator_pattern})(?= )", f" {where_clause} "
    )
    if leading_text.strip():
        return None
    triples = list(batched(tokens, 3))
    conditions: list[Condition] = []
    for index, (column_name, operator, raw_value) in enumerate(triples):
        value = " ".join(raw_value.split())
        if index < len(triples) - 1:
            value = value.removesuffix(" and")
        conditions.append([column_indices[column_name], _LOWERCASE_OPERATORS.index(operator), value])
    return conditions


def count_invalid_queries(predictions: TextPredictions) -> int:
    rows = zip(predictions.lowercased.values, predictions.details, strict=True)
    return sum(parse_query(value, json.loads(details)["header"]) is None for value, details in rows)


def score_logical_form(predictions: TextPredictions) -> RowScoresByMetric:
    """Compute `lfem`. Each of `predictions.details` is JSON with the table's `header` and reference `sql`."""
    matches = []
    for value, details in zip(predictions.values, map(json.loads, predictions.details), strict=True):
        conditions = [
            [column_index, operator_index, str(operand).lower()]
            for column_index, operator_index, operand in details["sql"]["conds"]
        ]
        reference_query = details["sql"] | {"conds": conditions}
        matches.append(parse_query(value, details["header"]) == reference_query)
    return {"lfem": to_percentages(matches)}
