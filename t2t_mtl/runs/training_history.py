"""The examples that the weights of a run have been trained on, which are never scored as dev or test."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import pyarrow.compute as pc

from t2t_mtl.atomic_write import open_atomic_path
from t2t_mtl.config.base import validate_config
from t2t_mtl.config.settings import DataSettings, OverlapSettings, Split, TrainConfig
from t2t_mtl.config.task import TaskDefinition, TaskState
from t2t_mtl.data.example_keys import compute_membership_mask, compute_scoped_keys, hash_cells
from t2t_mtl.data.overlap import HELD_OUT_SPLITS, compute_content_keys
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.data.task import Task, load_tasks
from t2t_mtl.data.task_selection import resolve_run_tasks
from t2t_mtl.errors import UserError
from t2t_mtl.runs.directory import Run, find_run

HISTORY_FILE = "training_history.npz"
_ALL_SPLITS: tuple[Split, ...] = ("train", *HELD_OUT_SPLITS)


@dataclass(frozen=True)
class TrainingHistory:
    """What a run and its ancestors have trained on."""

    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    """Hashes of the inputs and of the clusters of the training examples."""
    legacy_task_names: list[str] = field(default_factory=list)
    """The tasks that were divided into splits under protocol 1."""
    unverified_tasks: dict[str, str] = field(default_factory=dict)
    """The tasks whose training examples are unknown, each with the path of the run that trained on it."""


def load_tasks_for_model(
    settings: DataSettings,
    splits: Sequence[Split],
    task_states: Mapping[str, TaskState] | None = None,
    definitions: Sequence[TaskDefinition] | None = None,
) -> list[Task]:
    """Call `load_tasks`, and drop the dev and test examples that `settings.model` was trained on."""
    if settings.is_legacy_run or not set(splits) & set(_ALL_SPLITS):
        return load_tasks(settings, splits, task_states, definitions)
    definitions = resolve_run_tasks(settings) if definitions is None else definitions
    history = read_training_history(settings, definitions)
    tasks = load_tasks(
        settings, splits, task_states, definitions, legacy_task_names=history.legacy_task_names
    )
    if isinstance(settings, OverlapSettings) and settings.keep_overlap:
        return tasks
    return [_remove_trained_examples(task, history, settings.model) for task in tasks]


def read_training_history(settings: DataSettings, definitions: Sequence[TaskDefinition]) -> TrainingHistory:
    """Return the history of the run that `settings.model` names. It is empty for any other model.

    `definitions` are the current tasks. They locate the data of a run that has no history file.
    """
    run = _find_producing_run(settings.model)
    if run is None or not isinstance(run.config, TrainConfig):
        return TrainingHistory()
    path = run.path / HISTORY_FILE
    if not path.is_file():
        return _reconstruct_history(run, settings, definitions)
    try:
        with np.load(path) as arrays:
            return TrainingHistory(keys=arrays["keys"], **json.loads(arrays["tasks"].item()))
    except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile) as error:
        raise UserError(
            f"{path} is damaged. Restore it, or delete it to rebuild it from the data."
        ) from error


def write_training_history(run: Run, config: TrainConfig, tasks: list[Task]) -> None:
    """Store the history of `config.model` and the training examples of `tasks` in the new `run`.

    A legacy run stores none, so that its overlap with its own test splits is found from the data.
    """
    path = run.path / HISTORY_FILE
    if config.is_legacy_run or path.exists():
        return
    definitions = [task.definition for task in tasks]
    history = read_training_history(config, definitions)
    if "test" not in config.eval_splits:
        states = {definition.name: TaskState(definition=definition) for definition in definitions}
        tasks = load_tasks_for_model(config, _ALL_SPLITS, states, definitions)
    # What remains of the run's own dev and test examples was accepted by its task files or by `keep_overlap`.
    keys = np.concatenate([history.keys, _collect_keys(tasks, ["train"])])
    keys = _subtract_keys(keys, _collect_keys(tasks, HELD_OUT_SPLITS))
    task_fields = {
        "legacy_task_names": history.legacy_task_names,
        "unverified_tasks": history.unverified_tasks,
    }
    with open_atomic_path(path) as temporary_path:
        np.savez(temporary_path, keys=keys, tasks=json.dumps(task_fields))


def _find_producing_run(model: str) -> Run | None:
    """Return the run that `model` names, or in whose model directory it is, like an exported adapter."""
    if run := find_run(model):
        return run
    path = Path(model).expanduser().resolve()
    for parent_directory in path.parents if path.is_dir() else ():
        run = find_run(str(parent_directory))
        if run and parent_directory != run.path:
            return run
    return None


def _compute_cluster_keys(table: SplitTable) -> np.ndarray:
    """Return the `[row_count]` keys of the values of `table.cluster_column`, or none if there is no such."""
    if table.cluster_column is None:
        return np.zeros(0, np.uint64)
    return compute_scoped_keys([table.task.name], hash_cells(table.table[table.cluster_column]))


def _collect_keys(tasks: Sequence[Task], splits: Sequence[Split]) -> np.ndarray:
    keys = [np.zeros(0, np.uint64)]
    for table in (task.splits[split] for task in tasks for split in splits if split in task.splits):
        _, content_keys = compute_content_keys(table)
        keys += [content_keys, _compute_cluster_keys(table)]
    return np.concatenate(keys)


def _subtract_keys(keys: np.ndarray, other_keys: np.ndarray) -> np.ndarray:
    """Return the distinct `keys` that are not among `other_keys`."""
    return pc.unique(keys[~compute_membership_mask(keys, other_keys)]).to_numpy()


def _remove_trained_examples(task: Task, history: TrainingHistory, model: str) -> Task:
    """Drop the dev and test rows of `task` that are in `history`, and report their counts with the scores."""
    splits = dict(task.splits)
    removed_counts = []
    for split in HELD_OUT_SPLITS:
        table = splits.get(split)
        if table is None:
            continue
        if task.name in history.unverified_tasks:
            _validate_scored_before(task, split, history.unverified_tasks[task.name])
        trained_keys = history.keys
        if task.name in history.legacy_task_names and split not in task.definition.source.splits:
            # The splits of protocol 1 also leak the rows that this run is about to train on.
            trained_keys = np.concatenate([trained_keys, _collect_keys([task], ["train"])])
        trained_mask = _find_trained_rows(table, split, trained_keys)
        if not trained_mask.any():
            continue
        removed_counts.append(f"{trained_mask.sum():,} of {len(table):,} in {split}")
        if not trained_mask.all():
            splits[split] = table.select_rows(np.flatnonzero(~trained_mask))
        elif split == "dev":
            del splits[split]
        else:
            raise UserError(
                f"{task.name}: {model} was trained on all {len(table):,} test examples. Name another test "
                "file, or pass --keep-overlap to score the model on its training data."
            )
    if not removed_counts:
        return task
    warning = f"examples that the model was trained on are not scored: {', '.join(removed_counts)}"
    return replace(task, splits=splits, data_warning="; ".join(filter(None, [task.data_warning, warning])))


def _find_trained_rows(table: SplitTable, split: Split, trained_keys: np.ndarray) -> np.ndarray:
    trained_mask = np.zeros(len(table), dtype=bool)
    if not len(trained_keys):
        return trained_mask
    row_indices, content_keys = compute_content_keys(table)
    trained_mask[row_indices] = compute_membership_mask(content_keys, trained_keys)
    task = table.task
    # The `group` values of separate files, such as dialogue numbers, may recur without being related.
    if table.cluster_column and (task.disjoint or split not in task.source.splits):
        trained_mask |= compute_membership_mask(_compute_cluster_keys(table), trained_keys)
    if task.group:
        group_hashes = hash_cells(table.table[task.group])
        trained_mask = compute_membership_mask(group_hashes, group_hashes[trained_mask])
    return trained_mask


def _reconstruct_history(
    run: Run, settings: DataSettings, current_definitions: Sequence[TaskDefinition]
) -> TrainingHistory:
    """Find the training examples of a run without a history file, by dividing its data again."""
    config = run.config.model_copy(update={"data_dir": settings.data_dir or run.config.data_dir})
    provenance = run.read_provenance()
    parent_history = TrainingHistory()
    if find_run(config.model) != run:
        parent_history = read_training_history(config, current_definitions)
    keys = [parent_history.keys]
    legacy_task_names = list(parent_history.legacy_task_names)
    unverified_tasks = dict(parent_history.unverified_tasks)
    for name, stored_definition in provenance.task_definitions.items():
        if "train" not in provenance.data_hashes[name]:
            continue
        if config.is_legacy_run:
            legacy_task_names.append(name)
        definition = validate_config(TaskDefinition, stored_definition, str(run.path))
        # The files may have moved, together with the task file.
        sources = [definition.source, *(task.source for task in current_definitions if task.name == name)]
        candidates = (definition.model_copy(update={"source": source}) for source in sources)
        tasks = (_reload_task(run, config, candidate, legacy_task_names) for candidate in candidates)
        task = next(filter(None, tasks), None)
        if task is None:
            unverified_tasks[name] = str(run.path)
            continue
        # Examples that the task file itself puts in both train and an unchanged split stay scored.
        provided_splits = [
            split
            for split in HELD_OUT_SPLITS
            if split in definition.source.splits and _is_stored_split(run, task, split)
        ]
        keys.append(_subtract_keys(_collect_keys([task], ["train"]), _collect_keys([task], provided_splits)))
    return TrainingHistory(np.concatenate(keys), legacy_task_names, unverified_tasks)


def _reload_task(
    run: Run, config: DataSettings, definition: TaskDefinition, legacy_task_names: Sequence[str]
) -> Task | None:
    """Load the task with its whole train split, or return None unless `run` was trained on that split."""
    settings = config.model_copy(
        update={"train_limit": None, "exclude_overlap_with": [], "eval_tasks": [], "shots": 0}
    )
    states = {definition.name: TaskState(definition=definition)}
    try:
        [task] = load_tasks(settings, _ALL_SPLITS, states, [definition], legacy_task_names=legacy_task_names)
    except UserError:
        return None
    return task if _is_stored_split(run, task, "train") else None


def _is_stored_split(run: Run, task: Task, split: Split) -> bool:
    """Return whether `split` of `task` has the rows that `run` trained on or scored."""
    config = run.config
    assert isinstance(config, TrainConfig)
    if split not in task.splits:
        return False
    table = task.splits[split].sample_for_evaluation(config.eval_limit, is_legacy_run=config.is_legacy_run)
    if split == "train":
        table = task.splits[split].sample_rows(config.train_limit)
    return table.fingerprint == run.read_provenance().data_hashes[task.name].get(split)


def _validate_scored_before(task: Task, split: Split, run_path: str) -> None:
    """Raise `UserError` if `split` may hold unknown training examples of the run at `run_path`."""
    run = find_run(run_path)
    if "train" in task.definition.source.splits and not (run and _is_stored_split(run, task, split)):
        raise UserError(
            f"{task.name}: the training data has changed since {run_path} was trained, and that run does not "
            f"list its examples, so the {split} split may contain them. Restore the data, or pass "
            "--keep-overlap if the split has only new examples."
        )
