"""Characters that a tokenizer lacks: added if training text has them, rejected if they are frequent."""

import math
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2t_mtl.config.settings import DataSettings, TrainConfig
from t2t_mtl.data.task import Task
from t2t_mtl.errors import UserError
from t2t_mtl.pretrained.tokenizer import T5_MISSING_ASCII_CHARACTERS, Tokenizer

MAX_UNKNOWN_FRACTION = 0.25
MIN_LORA_ROW_FRACTION = 0.01
COVERAGE_SAMPLE_SIZE = 4096
_SAMPLED_CELL_LENGTH = 512
_SCAN_ROW_COUNT = 1024
_LAYOUT_CHARACTERS = frozenset("\n\t ")


@dataclass(frozen=True)
class TrainingCharacters:
    """The distinct characters of a task's training text. A space stands for repeated spaces."""

    inputs: set[str]
    targets: set[str]


def extend_vocabulary(tokenizer: Tokenizer, tasks: list[Task], config: TrainConfig) -> str:
    """Add to `tokenizer` the characters that training on `tasks` needs, and return them in token id order.

    Targets must be generated exactly. Inputs keep their newlines, tabs and indentation, and are otherwise
    normalized as in pretraining. The result, as `add_characters`, gives other tasks the same tokenizer.
    """
    training_tasks = [task for task in tasks if "train" in task.splits]
    # Validate before adding anything. Otherwise an entirely unknown script would count as covered.
    for task in training_tasks:
        if task.definition.has_text_target:
            targets = task.splits["train"].table.select([task.definition.target])
            validate_coverage(tokenizer, targets, f"targets of {task.name}")
    added_ascii_characters = tokenizer.add_characters(T5_MISSING_ASCII_CHARACTERS)
    if config.is_legacy_run:
        return added_ascii_characters + _add_legacy_characters(tokenizer, tasks, config.add_characters)

    task_characters = {task.name: collect_training_characters(task, config) for task in tasks}
    exact_characters = set(config.add_characters).union(
        *(entry.targets for entry in task_characters.values())
    )
    characters = set(exact_characters)
    for task in training_tasks:
        inputs = task.splits["train"].table.select(task.definition.prompt_columns)
        validate_coverage(tokenizer, inputs, f"inputs of {task.name}", exact_characters)
        input_characters = task_characters[task.name].inputs
        new_characters = tokenizer.find_missing_characters(input_characters)
        new_characters |= input_characters & _LAYOUT_CHARACTERS
        # An adapter with a larger embedding does not load on its base model, which a few rows do not justify.
        if not config.lora_rank or _compute_row_fraction(inputs, new_characters) >= MIN_LORA_ROW_FRACTION:
            characters |= new_characters
    return added_ascii_characters + tokenizer.add_characters(characters)


def _compute_row_fraction(table: pa.Table, characters: set[str]) -> float:
    """Estimate the fraction of the rows of `table` that contain one of `characters` other than a space."""
    rows = _sample_rows(table).to_pylist()
    texts = (unicodedata.normalize("NFC", "".join(map(str, row.values()))) for row in rows)
    searched_characters = characters - {" "}
    return sum(not searched_characters.isdisjoint(text) for text in texts) / len(rows)


def _sample_rows(table: pa.Table) -> pa.Table:
    return table.take(np.arange(0, len(table), math.ceil(len(table) / COVERAGE_SAMPLE_SIZE)))


def _add_legacy_characters(tokenizer: Tokenizer, tasks: list[Task], extra_characters: str) -> str:
    """Add only the characters of the normalized targets, as the stopped run did."""
    texts = [text for task in tasks for text in _list_target_texts(task)]
    missing_characters = tokenizer.find_missing_characters([*texts, *extra_characters])
    return tokenizer.add_characters(missing_characters, is_exact=False)


def _list_target_texts(task: Task) -> list[str]:
    if task.definition.has_text_target:
        return task.splits["train"].targets.tolist() if "train" in task.splits else []
    verbalizers = [task_format.verbalizer for task_format in task.formats if task_format.verbalizer]
    return [text for verbalizer in verbalizers for text in verbalizer.texts]


def _iterate_composed_targets(task: Task) -> Iterator[str]:
    """Yield the texts of which a decoder's targets for options, label sets and tags are composed."""
    train_table = task.splits.get("train")
    for task_format in task.formats:
        if task_format.serializer:
            yield from task_format.serializer.literal_texts
        if task_format.prompt.has_options and train_table:
            # The options of one row contain the literal text of a template's answer choices.
            yield from chain.from_iterable(
                task_format.prompt.render_options(train_table.select_first_rows(1))
            )
    column_names = {name for task_format in task.formats for name in task_format.prompt.option_columns}
    if task.definition.kind_spec.has_word_input:
        column_names.update(task.definition.inputs)
    if train_table:
        yield from _iterate_joined_texts(train_table.table.select(list(column_names)))


def collect_training_characters(task: Task, settings: DataSettings) -> TrainingCharacters:
    """Collect the characters of the train split, the prompt templates and the labels of `task`."""
    target_texts = _iterate_joined_texts(
        pa.table({"text": pa.array(_list_target_texts(task), pa.large_string())})
    )
    if settings.family_spec.has_verbalizers:
        target_texts = chain(target_texts, _iterate_composed_targets(task))
    targets = _collect_characters(target_texts, repeated_space_patterns=("  ", "\n ", "\t "))
    if "train" not in task.splits:
        return TrainingCharacters(set(), targets)
    input_texts = _iterate_joined_texts(task.splits["train"].table.select(task.definition.prompt_columns))
    composed_texts = (unicodedata.normalize("NFC", text) for text in input_texts)
    inputs = _collect_characters(composed_texts, repeated_space_patterns=("\n ",))
    for task_format in task.formats:
        # A template's whitespace is the same in every row, so collapsing it loses no information.
        inputs |= set(task_format.prompt.literal_text) - _LAYOUT_CHARACTERS
    return TrainingCharacters(inputs, targets)


def _iterate_joined_texts(table: pa.Table) -> Iterator[str]:
    """Yield the text cells of `table`, many at a time, joined by periods."""
    separator = pa.scalar(".", pa.large_string())
    for batch in table.to_batches(_SCAN_ROW_COUNT):
        for column in batch.columns:
            cells = (column.flatten() if pa.types.is_large_list(column.type) else column).drop_null()
            if pa.types.is_large_string(cells.type):
                cell_list = pa.LargeListArray.from_arrays([0, len(cells)], cells)
                yield pc.binary_join(cell_list, separator)[0].as_py()


def _collect_characters(texts: Iterable[str], repeated_space_patterns: Collection[str]) -> set[str]:
    """Return the characters of `texts`, with the space only if one of `repeated_space_patterns` occurs."""
    characters = {" "}
    has_repeated_spaces = False
    for text in texts:
        # Deleting the known ASCII bytes first is many times faster than a set of all the characters.
        known_bytes = bytes(code_point for code_point in range(128) if chr(code_point) in characters)
        characters.update(text.encode().translate(None, known_bytes).decode())
        has_repeated_spaces = has_repeated_spaces or any(map(text.__contains__, repeated_space_patterns))
    return characters if has_repeated_spaces else characters - {" "}


def validate_coverage(
    tokenizer: Tokenizer, table: pa.Table, description: str, covered_characters: Collection[str] = ()
) -> None:
    """Raise `UserError` if over `MAX_UNKNOWN_FRACTION` of the characters in a sample of `table` are unknown.

    Characters are counted instead of tokens, because a sequence of unknown characters is a single token.
    `description` names the table in the error message. `covered_characters` count as known.
    """
    text = "".join(
        str(cell)[:_SAMPLED_CELL_LENGTH]
        for column in _sample_rows(table).columns
        for cell in column.drop_null().to_pylist()
    )
    if text.isascii() or tokenizer.unknown_token_id is None:
        return
    counts = Counter(text)
    character_tokens = tokenizer.encode_inputs(list(counts)).tolist()
    unknown_count = sum(
        count
        for (character, count), token_ids in zip(counts.items(), character_tokens, strict=True)
        if tokenizer.unknown_token_id in token_ids and character not in covered_characters
    )
    unknown_fraction = unknown_count / len(text)
    if unknown_fraction > MAX_UNKNOWN_FRACTION:
        raise UserError(
            f"This model's vocabulary lacks {unknown_fraction:.0%} of the characters in the {description}. "
            "Use a multilingual model, such as mT5 (google/mt5-small) or ByT5 (google/byt5-small)."
        )
