"""Read a task's tables, and infer the keys and splits that its task file omits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow.compute as pc

from t2t_mtl.config.settings import Split
from t2t_mtl.config.task import MAX_TASK_COLUMN_VALUE_COUNT, ColumnType, TaskDefinition
from t2t_mtl.data.schema.column_types import infer_column_type, is_mostly_quantities
from t2t_mtl.data.schema.default_metrics import inherit_metric_keys
from t2t_mtl.data.schema.defaults import apply_defaults
from t2t_mtl.data.schema.empty_inputs import validate_split_inputs
from t2t_mtl.data.schema.string_split import ConvertedSplit, StringSplit, convert_split, read_string_split
from t2t_mtl.data.schema.target_readers import get_target_reader
from t2t_mtl.data.schema.task_rows import RECORD_COLUMN
from t2t_mtl.data.sources.base import DataSource
from t2t_mtl.data.split_table import SplitTable, build_split_table
from t2t_mtl.data.splitting import (
    SplitIndices,
    Splitter,
    divide_rows,
    select_held_out_rows,
    validate_disjoint_splits,
)
from t2t_mtl.data.tables.base import ReadContext, StringTable
from t2t_mtl.data.tables.number_parsing import compute_missing_mask
from t2t_mtl.errors import UserError

_TASK_COLUMN_NAMES = ("prefix", "task")


@dataclass(frozen=True)
class ResolvedTask:
    definition: TaskDefinition
    """With no key left to infer."""
    splits: dict[Split, SplitTable]
    skipped_row_counts: dict[Split, int]
    """Only for the splits in which `skip_bad_rows` dropped a row."""
    notes: list[str]
    """The decisions made while reading, for the audit."""


def resolve_task_definition(
    task: TaskDefinition,
    requested_splits: Sequence[Split],
    data_source: DataSource,
    trained_definition: TaskDefinition | None = None,
    trained_missing_rates: Mapping[str, float] | None = None,
    splitter: Splitter = select_held_out_rows,
) -> ResolvedTask:
    """Complete the definition of `task`, and load those of `requested_splits` that exist or can be derived.

    Omitted keys are copied from `trained_definition`, the definition that a model was trained with, if there
    is one. Otherwise they are inferred from the first split of `data_source`, which is train if it has one.
    `trained_missing_rates` are the `TaskState.missing_rates` of that model.
    """
    if (task.for_each or task.chat) and not task.disjoint:
        task = task.model_copy(update={"disjoint": RECORD_COLUMN})
    inference_split = next(iter(data_source.split_names))
    splits_to_read = set(requested_splits)
    if trained_definition is None or not splits_to_read.issubset(data_source.split_names):
        splits_to_read.add(inference_split)
    resolved_task = _inherit_trained_keys(task, trained_definition) if trained_definition else None
    # Runs of protocol 1, which have another splitter, stored hashes of fully trimmed targets.
    keeps_indentation = splitter is select_held_out_rows
    string_splits = {}
    notes = []
    for split in data_source.split_names:
        if split in splits_to_read:
            string_split = read_string_split(
                task, split, data_source, resolved_task, keeps_indentation=keeps_indentation
            )
            if string_split is None:
                notes.append(f"the {split} split has no row with this task's '{task.task_column}'")
                continue
            resolved_task = resolved_task or _infer_types_and_classes(task, string_split)
            # The dev or test file of a multi-target table need not have rows for every target.
            if len(string_split.string_table) or split == inference_split:
                string_splits[split] = string_split

    has_explicit_labels = bool(task.label_names)
    task = resolved_task or task
    converted_splits = {
        split: convert_split(task, string_split, has_explicit_labels=has_explicit_labels)
        for split, string_split in string_splits.items()
    }
    validate_split_inputs(task, converted_splits, trained_missing_rates, is_trained=bool(trained_definition))
    contexts = {split: string_split.context for split, string_split in string_splits.items()}
    split_indices = _divide_training_rows(converted_splits.get("train"), splitter)
    if trained_definition is None:
        inference_table = converted_splits[inference_split].table
        cells = converted_splits[inference_split].string_split.string_table.table
        if inference_split == "train":
            _validate_target_varies(task, converted_splits["train"])
            inference_table = inference_table.take(split_indices["train"])
        elif inference_split == "test" and task.kind == "regression" and "default" not in task.labels:
            raise UserError(
                f"{task.name} has only a test split, from which its number grid must not be inferred. Add a "
                "train split, or the grid, as in `labels: {low: 0, high: 5, step: 0.5}`."
            )
        source_name = contexts[inference_split].source_name
        task = apply_defaults(task, inference_table, cells, source_name)

    tables = {
        split: build_split_table(
            task.model_copy(update={"references": converted_split.task.references}),
            split,
            converted_split.table,
            contexts[split].source_name,
            converted_split.string_table.row_numbers,
        )
        for split, converted_split in converted_splits.items()
    }
    notes += [note for context in contexts.values() for note in context.notes]
    if derived_splits := sorted(split_indices.keys() - {"train"}):
        tables |= {split: tables["train"].select_split(indices) for split, indices in split_indices.items()}
        for split in derived_splits:
            notes.append(f"created a {split} split of {len(tables[split]):,} examples from the training data")
        if copy_count := len(converted_splits["train"].table) - sum(map(len, split_indices.values())):
            notes.append(f"left out {copy_count:,} held-out examples whose inputs are in another split too")
    validate_disjoint_splits(task, tables)

    return ResolvedTask(
        definition=task,
        splits={split: tables[split] for split in requested_splits if split in tables},
        skipped_row_counts={
            split: context.skipped_row_count
            for split, context in contexts.items()
            if context.skipped_row_count
        },
        notes=notes,
    )


def _infer_types_and_classes(task: TaskDefinition, string_split: StringSplit) -> TaskDefinition:
    string_table = string_split.string_table
    context = string_split.context
    input_names = _select_inputs(task, string_table)
    if not any(string_table.get_valid_mask(name).any() for name in input_names):
        raise UserError(
            f"{context.source_name}: the inputs of {task.name} are all empty. Check `inputs`, and that "
            "formulas have stored values."
        )

    needs_labels = (task.kind_spec.has_label_names and not task.label_names) or (
        task.kind == "span" and not task.span
    )
    if needs_labels and not string_split.is_labeled:
        key = "span" if task.kind == "span" else "labels"
        raise UserError(
            f"{context.source_name} has no value in '{task.target}' to infer `{key}` from. Add a train "
            "split, or that key."
        )

    column_types: dict[str, ColumnType] = {}
    for name in input_names:
        if name in task.choices or name in task.list_columns:
            column_types[name] = "text"
            continue
        column = string_table.table[name]
        column_types[name] = task.types.get(name) or infer_column_type(column, name)
        if name not in task.types and column_types[name] == "text" and is_mostly_quantities(column):
            context.notes.append(
                f"'{name}' is read as text, because not all of its cells are plain numbers (`types` sets "
                "the type)"
            )
    if task.span:
        column_types[task.span.context] = "text"
    _report_task_prefixes(task, string_table, context)

    updates: dict[str, object] = {"inputs": input_names, "types": column_types}
    infer_keys = get_target_reader(task).infer_keys
    if infer_keys and string_split.is_labeled:
        updates |= infer_keys(task, string_table, context)
    return task.model_copy(update=updates)


def _report_task_prefixes(task: TaskDefinition, string_table: StringTable, context: ReadContext) -> None:
    """Add a note if an input is named like a column of task names, as in simpletransformers' files."""
    for name in _TASK_COLUMN_NAMES:
        value_count = len(pc.unique(string_table.table[name])) if name in task.inputs else 0
        if 1 < value_count <= min(MAX_TASK_COLUMN_VALUE_COUNT, len(string_table) // 2):
            context.notes.append(
                f"the {value_count} values of '{name}' share one score; if they are tasks, add "
                f"`task_column: {name}`"
            )


def _select_inputs(task: TaskDefinition, string_table: StringTable) -> list[str]:
    """Return the task's inputs, without those of a multi-target table that only its other tasks use.

    Such an input is empty in all of this task's rows, and no other key of the task file refers to it.
    """
    if not task.stacked:
        return list(task.inputs)
    referenced_names = {*task.types, *task.never_truncate}
    for style in task.prompts.values():
        referenced_names.update(style.columns)
    return [
        name
        for name in task.inputs
        if name in referenced_names or not compute_missing_mask(string_table.table[name]).all()
    ]


def _inherit_trained_keys(task: TaskDefinition, trained_definition: TaskDefinition) -> TaskDefinition:
    """Fill in the keys that `task` omits from `trained_definition`."""
    prompts = trained_definition.prompts | task.prompts
    for style_name, style in task.prompts.items():
        # Numbers keep the precision that was inferred for training.
        trained_style = trained_definition.prompts.get(style_name, trained_definition.prompts["default"])
        if "digits" not in style.model_fields_set:
            significant_digits = style.significant_digits or trained_style.significant_digits
            prompts[style_name] = style.model_copy(
                update={"digits": trained_style.digits, "significant_digits": significant_digits}
            )
    return task.model_copy(
        update={
            "inputs": trained_definition.inputs,
            "types": trained_definition.types | task.types,
            "prompts": prompts,
            "labels": trained_definition.labels | task.labels,
            "label_map": task.label_map if task.label_names else trained_definition.label_map,
            "answer_format": None
            if task.choice_keys
            else task.answer_format or trained_definition.answer_format,
            "span": task.span or trained_definition.span,
            **inherit_metric_keys(task, trained_definition),
            "multiprompt": task.multiprompt or trained_definition.multiprompt,
        }
    )


def _validate_target_varies(task: TaskDefinition, converted_split: ConvertedSplit) -> None:
    is_single_value = task.kind_spec.target_type in ("class", "number")
    if not is_single_value or len(pc.unique(converted_split.table[task.target])) > 1:
        return
    string_split = converted_split.string_split
    noun = "class" if task.classes else "value"
    raise UserError(
        f"{string_split.context.source_name}: '{task.target}' has the single {noun} "
        f"{string_split.string_table.quote_cell(task.target, 0)}, so there is nothing to learn. Check the "
        "target, or add other rows."
    )


def _divide_training_rows(converted_split: ConvertedSplit | None, splitter: Splitter) -> SplitIndices:
    if converted_split is None:
        return {}
    string_split = converted_split.string_split
    return divide_rows(string_split.source, converted_split.table, converted_split.source_indices, splitter)
