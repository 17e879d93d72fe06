"""Convert nested records to flat ones: a record for each example, with a key for each requested path."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from t2t_mtl.config.task_shorthand import CHAT_HISTORY_COLUMN, CHAT_REPLY_COLUMN
from t2t_mtl.data.tables.base import PositionUnit, ReadContext
from t2t_mtl.data.tables.chat import MAX_TURN_COUNT, format_open_history, iterate_exchanges, parse_turns
from t2t_mtl.data.tables.record_paths import (
    ABSENT,
    PATH_SEPARATOR,
    expand_elements,
    find_key,
    get_path_value,
    list_leaf_paths,
)
from t2t_mtl.data.tables.strings import format_names
from t2t_mtl.errors import UserError

type Record = Mapping[Any, Any]


def flatten_records(
    numbered_records: Iterable[tuple[int, Record]], context: ReadContext, position_unit: PositionUnit
) -> Iterator[tuple[int, Record]]:
    """Yield the examples of each pair of a position and a record, with the record's position."""
    paths = [name for name in context.column_names if PATH_SEPARATOR in name]
    record_count = 0
    empty_record_count = 0
    for row_number, record in numbered_records:
        if not record_count:
            context.leaf_paths = list_leaf_paths(record)
        record_count += 1
        examples = [_add_path_values(example, paths, context) for example in _expand_record(record, context)]
        empty_record_count += not examples
        for example in examples:
            if context.chat:
                position = f"{position_unit} {row_number}"
                for exchange in _iterate_chat_examples(
                    example, position, context, is_first=record_count == 1
                ):
                    yield row_number, {**example, **exchange}
            else:
                yield row_number, example

    if record_count and empty_record_count == record_count:
        raise UserError(
            f"{context.source_name} has no list with elements at '{context.for_each}', which `for_each` "
            f"names. Its first record has {format_names(context.leaf_paths)}. Correct the path."
        )
    if empty_record_count:
        context.notes.append(
            f"{empty_record_count:,} record(s) of {context.source_name} have no element in "
            f"'{context.for_each}', and so no example"
        )


def _expand_record(record: Record, context: ReadContext) -> Iterable[Record]:
    if context.for_each is None:
        return [record]
    # A row to predict may be one example already, with its paths as its keys.
    is_flat = find_key(record, context.for_each)[0] is ABSENT and context.column_names[0] in record
    return [record] if is_flat and not context.has_task_file else expand_elements(record, context.for_each)


def _add_path_values(record: Record, paths: list[str], context: ReadContext) -> Record:
    path_values = {}
    for path in paths:
        key, remainder = find_key(record, path)
        # Without a remainder, the record has a key with that literal name.
        if (
            key is not ABSENT
            and remainder
            and (value := get_path_value(record[key], remainder)) is not ABSENT
        ):
            path_values[path] = value
    if not path_values:
        return record
    context.has_nested_paths = True
    return {**record, **path_values}


def _iterate_chat_examples(
    record: Record, position: str, context: ReadContext, *, is_first: bool
) -> Iterator[Record]:
    """Yield the history and the reply of each example. A conversation to predict is one example."""
    assert context.chat is not None
    messages = get_path_value(record, context.chat)
    if messages is ABSENT and isinstance(record.get(CHAT_HISTORY_COLUMN), str) and not context.has_task_file:
        # `TrainedModel.predict` passes a plain string as the only input.
        messages = [{"role": "user", "content": record[CHAT_HISTORY_COLUMN]}]
    if messages is ABSENT and is_first:
        raise context.build_missing_column_error(context.chat, list(map(str, record)))
    turns = parse_turns(messages)
    if turns is None:
        context.reject_row(position, f"'{context.chat}' is not a list of messages with a role and content")
        return
    if len(turns) > MAX_TURN_COUNT:
        context.reject_row(position, f"'{context.chat}' has more than the limit of {MAX_TURN_COUNT:,} turns")
        return
    has_reply = False
    if CHAT_REPLY_COLUMN in context.column_names:
        for history, reply in iterate_exchanges(turns):
            has_reply = True
            yield {CHAT_HISTORY_COLUMN: history, CHAT_REPLY_COLUMN: reply}
    if not has_reply:
        yield {CHAT_HISTORY_COLUMN: format_open_history(turns), CHAT_REPLY_COLUMN: None}
