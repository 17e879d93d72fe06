"""Read the splits of one task, and complete its definition from the data or from a trained model."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path

from t2t_mtl.config.settings import DataSettings, Split
from t2t_mtl.config.task import TaskDefinition, TaskState
from t2t_mtl.data.legacy_splitting import select_legacy_held_out_rows
from t2t_mtl.data.load_cache import load_cached
from t2t_mtl.data.overlap import HELD_OUT_SPLITS, HeldOutExamples, collect_held_out_examples
from t2t_mtl.data.schema.conversion_check import needs_conversion
from t2t_mtl.data.schema.resolver import ResolvedTask, resolve_task_definition
from t2t_mtl.data.sources.base import DataSource
from t2t_mtl.data.sources.builder import build_data_source
from t2t_mtl.data.split_loader import load_splits
from t2t_mtl.data.splitting import Splitter, select_held_out_rows


def select_splitter(
    definition: TaskDefinition, settings: DataSettings, legacy_task_names: Collection[str]
) -> Splitter:
    is_legacy = settings.is_legacy_run or definition.name in legacy_task_names
    return select_legacy_held_out_rows if is_legacy else select_held_out_rows


def match_task_state(definition: TaskDefinition, task_state: TaskState | None) -> TaskState | None:
    """Return `task_state`, or None if it describes a task of another kind or with other inputs."""
    if task_state is None:
        return None
    trained_definition = task_state.definition
    input_names = set(definition.inputs)
    if definition.stacked:
        # A task of a stacked table is trained only on the inputs that have values in its rows.
        input_names &= set(trained_definition.inputs)
    is_same_task = definition.kind == trained_definition.kind and input_names == set(
        trained_definition.inputs
    )
    return task_state if is_same_task else None


def resolve_task(
    definition: TaskDefinition,
    splits: Sequence[Split],
    data_source: DataSource,
    data_directory: Path | None,
    task_state: TaskState | None,
    splitter: Splitter,
) -> ResolvedTask:
    """Read `splits` and complete `definition`. The result may be shared, so callers must not modify it."""
    state_key = task_state and task_state.model_dump_json()
    key = (definition.model_dump_json(), tuple(dict.fromkeys(splits)), data_directory, state_key, splitter)
    return load_cached(key, partial(_read_task, definition, splits, data_source, task_state, splitter))


def _read_task(
    definition: TaskDefinition,
    splits: Sequence[Split],
    data_source: DataSource,
    task_state: TaskState | None,
    splitter: Splitter,
) -> ResolvedTask:
    if definition.is_fully_specified and not needs_conversion(definition, splits, data_source):
        return ResolvedTask(definition, load_splits(definition, splits, data_source, splitter), {}, [])
    trained_definition = task_state.definition if task_state and task_state.definition.types else None
    return resolve_task_definition(
        definition,
        splits,
        data_source,
        trained_definition,
        trained_missing_rates=task_state.missing_rates if task_state else {},
        splitter=splitter,
    )


def sort_parents_first(definitions: Sequence[TaskDefinition]) -> list[TaskDefinition]:
    """Move each additional test set after its parent task, whose state it reuses."""
    return sorted(definitions, key=lambda definition: bool(definition.trained_as))


def load_held_out_examples(
    definitions: Sequence[TaskDefinition],
    settings: DataSettings,
    task_states: Mapping[str, TaskState],
    legacy_task_names: Collection[str],
) -> list[HeldOutExamples]:
    """Return the dev and test examples of tasks that the run does not use, whose styles need not apply."""
    states = dict(task_states)
    held_out = []
    for definition in sort_parents_first(definitions):
        resolved = resolve_task(
            definition,
            ["train", *HELD_OUT_SPLITS],
            build_data_source(definition, settings.data_dir),
            settings.data_dir,
            match_task_state(definition, states.get(definition.trained_as or definition.name)),
            select_splitter(definition, settings, legacy_task_names),
        )
        states.setdefault(definition.name, TaskState(definition=resolved.definition))
        held_out.append(collect_held_out_examples(resolved.definition, resolved.splits))
    return held_out
