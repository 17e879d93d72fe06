"""A loaded task: its resolved definition, its splits and the formats in which it is presented."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from t2t_mtl.config.settings import DataSettings, SamplingSettings, Split
from t2t_mtl.config.task import MULTIPROMPT, ColumnType, PromptStyle, TaskDefinition, TaskState
from t2t_mtl.data.overlap import HELD_OUT_SPLITS, HeldOutExamples, collect_held_out_examples, find_overlap
from t2t_mtl.data.prompting.formats import (
    LETTERS_STYLE,
    NO_OVERLAP_STYLE,
    OVERLAP_STYLE,
    TaskFormat,
    build_task_formats,
    validate_template,
)
from t2t_mtl.data.prompting.templates import BinEdges, compute_bin_edges
from t2t_mtl.data.registry import resolve_tasks
from t2t_mtl.data.schema.empty_inputs import compute_missing_rates
from t2t_mtl.data.shots import StoredShots, add_shots
from t2t_mtl.data.sources.base import DataSource
from t2t_mtl.data.sources.builder import build_data_source
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.data.splitting import Splitter
from t2t_mtl.data.task_resolution import (
    load_held_out_examples,
    match_task_state,
    resolve_task,
    select_splitter,
    sort_parents_first,
)
from t2t_mtl.data.task_selection import resolve_run_tasks as resolve_run_tasks
from t2t_mtl.data.task_selection import validate_family_support
from t2t_mtl.data.training_rows import select_training_rows
from t2t_mtl.errors import UserError

logger = logging.getLogger(__name__)

_BUILTIN_LABEL_STYLES = ("default", MULTIPROMPT, OVERLAP_STYLE, NO_OVERLAP_STYLE)
# The longest target in tokens is searched among this many of the longest in characters.
_LONGEST_TARGET_COUNT = 100


@dataclass(frozen=True)
class Task:
    """A task as one run uses it."""

    definition: TaskDefinition
    """Fully resolved: no key remains to be inferred from the data."""
    formats: list[TaskFormat]
    """Dev and test use the first."""
    splits: dict[Split, SplitTable]
    data_warning: str | None = None
    """A limitation of the data that must be reported with the scores."""
    is_substitute: bool = False
    """Whether the data is a substitute for the benchmark's original data."""
    skipped_row_counts: dict[Split, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """The decisions that were made while reading the data."""
    overlap_counts: dict[str, int] = field(default_factory=dict)
    """By other task, the number of training rows that it scores, which are left out unless `keep_overlap`."""
    longest_targets: SplitTable | None = None
    """The rows with the longest text targets in the whole train split, if that was loaded."""
    trained_output_limit: int | None = None
    """The generation limit that the model's training run derived from its training targets."""
    is_evaluation_only: bool = False
    """Whether the task is one of `eval_tasks`. Its train split is then never loaded into `splits`."""
    shots: StoredShots = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def trained_as(self) -> str:
        """The name of the task whose head or decoder predicts this task."""
        return self.definition.trained_as or self.name


def get_training_tasks(tasks: list[Task]) -> list[Task]:
    """Return the tasks that have a train split. The others are only evaluated.

    Raise `UserError` if there is none, or if the task named by a `trained_as` key is not among them.
    """
    training_tasks = [task for task in tasks if "train" in task.splits]
    training_names = {task.name for task in training_tasks}
    for task in tasks:
        parent_name = task.definition.trained_as
        if parent_name and parent_name not in training_names and not task.is_evaluation_only:
            raise UserError(
                f"{task.name} is an additional test set of {parent_name}. Add {parent_name} to --tasks."
            )
    if not training_tasks:
        raise UserError("None of the tasks has a train split. Add a task that has one, or use evaluate.")
    return training_tasks


def log_data_warnings(tasks: Iterable[Task]) -> None:
    """Report the limitations of the data, for a command that writes no run directory to hold them."""
    for task in tasks:
        if task.data_warning:
            logger.warning("%s: %s.", task.name, task.data_warning)


def load_tasks(
    settings: DataSettings,
    splits: Sequence[Split],
    task_states: Mapping[str, TaskState] | None = None,
    definitions: Sequence[TaskDefinition] | None = None,
    *,
    legacy_task_names: Collection[str] = (),
) -> list[Task]:
    """Load the tasks of `settings.tasks` and `settings.eval_tasks`, each with those of `splits` that it has.

    For training, each train split lacks the examples that another task scores.

    Args:
        settings: The settings of the command.
        splits: The splits to load.
        task_states: By task name, what a trained model derived from its training data: column types, classes
            and bins. These are reused instead of being derived again.
        definitions: Replaces the definitions that `settings` names.
        legacy_task_names: The tasks to divide into splits as protocol 1 did.
    """
    definitions = resolve_run_tasks(settings) if definitions is None else definitions
    validate_family_support(definitions, settings)
    evaluated_names = {definition.name for definition in resolve_tasks(settings.eval_tasks)}
    other_definitions = []
    checks_overlap = False
    if isinstance(settings, SamplingSettings) and "train" in splits:
        task_names = {definition.name for definition in definitions}
        other_definitions = [
            definition
            for definition in resolve_tasks(settings.exclude_overlap_with)
            if definition.name not in task_names
        ]
        checks_overlap = len(definitions) + len(other_definitions) > 1
    loaded_splits = [*splits, *HELD_OUT_SPLITS] if checks_overlap else splits

    states = dict(task_states or {})
    tasks_by_name: dict[str, Task] = {}
    for definition in sort_parents_first(definitions):
        task_state = states.get(definition.trained_as or definition.name)
        splitter = select_splitter(definition, settings, legacy_task_names)
        is_evaluation_only = definition.name in evaluated_names
        task_splits = [split for split in loaded_splits if split != "train" or not is_evaluation_only]
        task = _load_whole_task(definition, settings, task_splits, task_state, splitter)
        task = replace(task, is_evaluation_only=is_evaluation_only)
        if parent_task := tasks_by_name.get(task.trained_as):
            task = replace(task, longest_targets=parent_task.longest_targets)
        tasks_by_name[task.name] = task
        states.setdefault(task.name, build_task_state(task, settings))
    tasks = [tasks_by_name[definition.name] for definition in definitions]
    if checks_overlap:
        assert isinstance(settings, SamplingSettings)
        held_out = [collect_held_out_examples(task.definition, task.splits) for task in tasks]
        held_out += load_held_out_examples(other_definitions, settings, states, legacy_task_names)
        tasks = [_remove_overlap(task, held_out, settings) for task in tasks]
    tasks = [_select_examples(task, splits, settings) for task in tasks]
    _validate_label_style(tasks, settings.label_style)
    return [_add_task_shots(task, settings, states, tasks, legacy_task_names) for task in tasks]


def _validate_label_style(tasks: list[Task], label_style: str) -> None:
    has_styles = any(
        task.definition.kind_spec.label_form or (task.definition.choices and label_style == LETTERS_STYLE)
        for task in tasks
    )
    if label_style not in _BUILTIN_LABEL_STYLES and not has_styles:
        raise UserError(f"None of the tasks has a label style '{label_style}'. Omit --label-style.")
    if label_style == NO_OVERLAP_STYLE:
        _validate_disjoint_labels(tasks)


def load_task(
    definition: TaskDefinition,
    settings: DataSettings,
    splits: Sequence[Split],
    task_state: TaskState | None = None,
) -> Task:
    """Load those of `splits` that the task has. `task_state` is ignored if it describes a different task."""
    validate_family_support([definition], settings)
    splitter = select_splitter(definition, settings, legacy_task_names=())
    task = _load_whole_task(definition, settings, splits, task_state, splitter)
    states = {task.name: task_state} if task_state else {}
    return _add_task_shots(_select_examples(task, splits, settings), settings, states)


def restore_task(task_state: TaskState, settings: DataSettings) -> Task:
    """Return the task of a trained model without splits. Data is read only for shots that the state lacks."""

    def get_bin_edges(style_name: str, _style: PromptStyle) -> BinEdges:
        if style_name not in task_state.bins:
            raise UserError(
                f"The model was not trained with the bins of the prompt style '{style_name}'. "
                "Omit --prompt-style."
            )
        return task_state.bins[style_name]

    definition = task_state.definition
    validate_family_support([definition], settings)
    task = Task(definition, build_task_formats(definition, settings, get_bin_edges), splits={})
    return _add_task_shots(task, settings, {task.name: task_state})


def _add_task_shots(
    task: Task,
    settings: DataSettings,
    task_states: Mapping[str, TaskState],
    loaded_tasks: Sequence[Task] = (),
    legacy_task_names: Collection[str] = (),
) -> Task:
    """Return `task` with in-context examples from the train split of `task.trained_as`."""
    if not settings.shots:
        return task

    @cache
    def load_train_table() -> SplitTable:
        parent = next((other for other in (task, *loaded_tasks) if other.name == task.trained_as), None)
        if parent and "train" in parent.splits:
            return parent.splits["train"]
        definition = parent.definition if parent else resolve_tasks([task.trained_as])[0]
        if "train" not in definition.source.splits:
            raise UserError(
                f"{task.name} has no train split to draw examples from. Add one, or omit --shots."
            )
        splitter = select_splitter(definition, settings, legacy_task_names)
        task_state = task_states.get(definition.name)
        return _load_whole_task(definition, settings, ["train"], task_state, splitter).splits["train"]

    stored_shots = task_states[task.name].shots if task.name in task_states else {}
    formats, shots = add_shots(task.name, task.formats, settings, stored_shots, load_train_table)
    return replace(task, formats=formats, shots=shots)


def _remove_overlap(task: Task, held_out: list[HeldOutExamples], settings: SamplingSettings) -> Task:
    """Count the training rows of `task` that another task scores, and by default leave them out."""
    train_table = task.splits.get("train")
    overlap = find_overlap(train_table, held_out) if train_table else {}
    if train_table is None or not overlap:
        return task
    overlap_counts = {name: len(row_indices) for name, row_indices in overlap.items()}
    remaining_indices = np.delete(np.arange(len(train_table)), np.concatenate(list(overlap.values())))
    counts = ", ".join(f"{count:,} in {name}" for name, count in overlap_counts.items())
    description = (
        f"{len(train_table) - len(remaining_indices):,} of {len(train_table):,} training examples that are "
        f"dev or test examples of another task ({counts})"
    )
    if settings.keep_overlap or settings.is_legacy_run:
        return replace(task, overlap_counts=overlap_counts, notes=[*task.notes, f"kept {description}"])
    if not len(remaining_indices):
        raise UserError(
            f"{task.name} has nothing to train on without the {description}. Give the tasks separate data, "
            "or pass --keep-overlap."
        )
    return replace(
        task,
        splits=task.splits | {"train": train_table.select_rows(remaining_indices)},
        overlap_counts=overlap_counts,
        notes=[*task.notes, f"left out {description}"],
    )


def _select_examples(task: Task, splits: Sequence[Split], settings: DataSettings) -> Task:
    """Return `task` with only `splits`, and with `train_limit` applied."""
    split_tables = {split: table for split, table in task.splits.items() if split in splits}
    if isinstance(settings, SamplingSettings) and "train" in split_tables:
        split_tables["train"] = split_tables["train"].sample_rows(settings.train_limit)
    return replace(task, splits=split_tables)


def _load_whole_task(
    definition: TaskDefinition,
    settings: DataSettings,
    splits: Sequence[Split],
    task_state: TaskState | None,
    splitter: Splitter,
) -> Task:
    data_source = build_data_source(definition, settings.data_dir)
    task_state = match_task_state(definition, task_state)
    resolved = resolve_task(definition, splits, data_source, settings.data_dir, task_state, splitter)
    split_tables = dict(resolved.splits)
    if "train" in split_tables:
        split_tables["train"] = select_training_rows(split_tables["train"])

    def get_bin_edges(style_name: str, style: PromptStyle) -> BinEdges:
        if (
            task_state
            and style_name in task_state.bins
            and task_state.definition.prompts.get(style_name, style) == style
        ):
            return task_state.bins[style_name]
        if "train" not in data_source.split_names:
            raise UserError(
                f"{definition.name} has no train split to compute quantile bins from. Use digits instead."
            )
        train_table = resolved.splits.get("train")
        if train_table is None:
            training_task = resolve_task(
                definition, ["train"], data_source, settings.data_dir, task_state, splitter
            )
            train_table = training_task.splits["train"]
        return compute_bin_edges(style, train_table.table)

    formats = build_task_formats(resolved.definition, settings, get_bin_edges)
    for task_format in formats:
        for split_table in resolved.splits.values():
            validate_template(task_format, split_table)
    return Task(
        resolved.definition,
        formats,
        split_tables,
        data_warning=_format_data_warning(data_source, resolved.skipped_row_counts),
        is_substitute=data_source.is_substitute,
        skipped_row_counts=resolved.skipped_row_counts,
        notes=resolved.notes,
        longest_targets=_select_longest_targets(split_tables.get("train")),
        # Protocol 1 derived its limit from the test references too.
        trained_output_limit=task_state.output_limit
        if task_state and not settings.has_legacy_weights
        else None,
    )


def _select_longest_targets(train_table: SplitTable | None) -> SplitTable | None:
    if train_table is None or not train_table.task.has_text_target:
        return None
    lengths = pc.utf8_length(train_table.table[train_table.task.target]).to_numpy()
    return train_table.select_rows(np.argsort(lengths, kind="stable")[-_LONGEST_TARGET_COUNT:])


def _format_data_warning(data_source: DataSource, skipped_row_counts: Mapping[Split, int]) -> str | None:
    warnings = [data_source.data_warning] if data_source.data_warning else []
    if skipped_row_counts:
        counts = ", ".join(f"{count} of {split}" for split, count in skipped_row_counts.items())
        warnings.append(f"bad rows were skipped: {counts}")
    return "; ".join(warnings) or None


def build_task_state(task: Task, settings: DataSettings, max_output_length: int | None = None) -> TaskState:
    """Return what is needed to present new rows to a model in the same way as the rows of `task`."""
    bin_edges = {
        task_format.name: task_format.prompt.bin_edges
        for task_format in task.formats
        if task_format.prompt.bin_edges
    }
    # A prompt shows an integer as it was written. Only quantile bins and numeric features need its value.
    value_column_names: Collection[str] = task.definition.inputs
    if settings.family_spec.has_backbone:
        value_column_names = task.formats[0].prompt.bin_edges
    column_types: dict[str, ColumnType] = {}
    for split_table in task.splits.values():
        for column in split_table.table.select(task.definition.inputs).schema:
            is_integer_value = pa.types.is_integer(column.type) and column.name in value_column_names
            is_number = pa.types.is_floating(column.type) or is_integer_value
            column_types[column.name] = "number" if is_number else "text"
    return TaskState(
        definition=task.definition,
        types=column_types,
        bins=bin_edges,
        output_limit=task.definition.max_output_tokens or max_output_length,
        missing_rates=compute_missing_rates(task.splits["train"]) if "train" in task.splits else {},
        shots=task.shots,
    )


def _validate_disjoint_labels(tasks: list[Task]) -> None:
    task_names_by_label: dict[str, str] = {}
    for task in tasks:
        verbalizer = task.formats[0].verbalizer
        if verbalizer is None or not task.definition.classes:
            continue
        for label in verbalizer.texts:
            first_task_name = task_names_by_label.setdefault(label, task.trained_as)
            if first_task_name != task.trained_as:
                raise UserError(
                    f"{first_task_name} and {task.name} would share the label '{label}'. Define different "
                    f"labels for one of them under labels: {NO_OVERLAP_STYLE}."
                )
