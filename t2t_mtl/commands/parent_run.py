"""A run as `--model`: the tasks that its weights have learned, and the weights of its checkpoint."""

import atexit
import logging
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from t2t_mtl.atomic_write import open_atomic_path
from t2t_mtl.config.base import validate_config
from t2t_mtl.config.settings import DataSettings, Split, TrainConfig
from t2t_mtl.config.task import TaskDefinition, TaskState
from t2t_mtl.data.features.builder import build_training_featurizer
from t2t_mtl.data.registry import is_task_file, list_builtin_files, resolve_tasks
from t2t_mtl.data.task import Task, build_task_state
from t2t_mtl.data.task_selection import resolve_run_tasks
from t2t_mtl.errors import UserError
from t2t_mtl.fingerprint import compute_file_digest
from t2t_mtl.models.builder import build_training_model
from t2t_mtl.models.weights import WEIGHTS_FILE
from t2t_mtl.pretrained.model_source import MODEL_DIRECTORY_NAME, ModelSource, resolve_model_source
from t2t_mtl.runs.directory import Run, find_run
from t2t_mtl.runs.identity import find_provenance_difference
from t2t_mtl.runs.provenance import compute_provenance
from t2t_mtl.runs.resumption import read_hub_revision
from t2t_mtl.runs.schema import AncestorModel, InheritedTask, JsonObject
from t2t_mtl.runs.training_history import load_tasks_for_model
from t2t_mtl.training.checkpoint import read_checkpoint

logger = logging.getLogger(__name__)

STYLE_SETTINGS = {"prompt_style", "label_style", "hold_out_templates"}
_FAMILY_SETTINGS = {"family", "scoring", "beams", "shots", "rank_tokens"}


def load_task_states(run: Run) -> dict[str, TaskState]:
    """Return the state of each task of `run` and of its ancestors. `run` may be stopped."""
    inherited_states = {
        name: validate_config(TaskState, task.state, str(run.path))
        for name, task in read_inherited_tasks(run).items()
    }
    return inherited_states | _load_own_task_states(run)


def read_inherited_tasks(run: Run) -> dict[str, InheritedTask]:
    if run.is_finished:
        return run.read_evaluation().inherited_tasks
    return collect_inherited_tasks(run.config, list(run.read_provenance().task_definitions))


def collect_inherited_tasks(config: DataSettings, own_task_names: Sequence[str]) -> dict[str, InheritedTask]:
    """Return the tasks of the run that `config` starts from, and of its ancestors, except `own_task_names`.

    A model of another family lacks the parent's heads or decoder, so its tasks name the parent as their
    `ancestor`. A legacy run inherits no task, and nor does a run that shares no backbone with its parent.
    """
    parent_run = find_run(config.model)
    if parent_run is None or config.is_legacy_run:
        return {}
    is_same_family = parent_run.config.family == config.family
    if not is_same_family and not (
        config.family_spec.has_backbone and parent_run.config.family_spec.has_backbone
    ):
        return {}
    styles = parent_run.config.model_dump(include=STYLE_SETTINGS)
    tasks = read_inherited_tasks(parent_run) | {
        name: InheritedTask(state=state.model_dump(mode="json", exclude_defaults=True), styles=styles)
        for name, state in _load_own_task_states(parent_run).items()
    }
    tasks = {name: task for name, task in tasks.items() if name not in own_task_names}
    if is_same_family:
        return tasks
    ancestor = describe_ancestor_model(parent_run)
    family_settings = parent_run.config.model_dump(include=_FAMILY_SETTINGS)
    for name, task in tasks.items():
        if task.ancestor is None:
            tasks[name] = task.model_copy(
                update={"ancestor": ancestor, "styles": task.styles | family_settings}
            )
    return tasks


def describe_ancestor_model(run: Run) -> AncestorModel:
    weights_path = resolve_model(str(run.path), None).directory / WEIGHTS_FILE
    return AncestorModel(path=str(run.path.resolve()), weights_digest=compute_file_digest(weights_path).hex())


@contextmanager
def open_temporary_model_directory() -> Iterator[tuple[Path, Path]]:
    """Yield a model directory that lasts until the process exits, and the path to write its files to."""
    temporary_directory = Path(tempfile.mkdtemp(prefix="t2t-mtl-"))
    atexit.register(shutil.rmtree, temporary_directory, ignore_errors=True)
    model_directory = temporary_directory / MODEL_DIRECTORY_NAME
    with open_atomic_path(model_directory, "Set TMPDIR to a directory with space for the model.") as path:
        yield model_directory, path


def load_tasks_as_trained(
    settings: DataSettings, splits: Sequence[Split], task_states: Mapping[str, TaskState]
) -> list[Task]:
    """Load the tasks of `settings`, and take from `task_states` what a stored run derived for them."""
    definitions = resolve_run_tasks(settings)
    if settings.has_legacy_weights:
        # The built-in task files have changed since, and the weights have learned the stored labels.
        definitions = [
            task_states[task.name].definition if task.name in task_states and _is_builtin(task) else task
            for task in definitions
        ]
    return load_tasks_for_model(settings, splits, task_states, definitions)


def load_started_tasks(run: Run, settings: DataSettings, splits: Sequence[Split]) -> list[Task]:
    """Load the tasks of `settings` as the started `run` loads them."""
    if not settings.is_legacy_run:
        return load_tasks_for_model(settings, splits)
    task_states = {
        name: validate_config(TaskState, {"definition": definition}, str(run.path))
        for name, definition in run.read_provenance().task_definitions.items()
    }
    return load_tasks_as_trained(settings, splits, task_states)


def resolve_model(name: str, revision: str | None) -> ModelSource:
    """Locate the model `name` like `resolve_model_source`. A stopped run supplies its checkpoint."""
    run = find_run(name)
    if run is None or not run.has_only_checkpoint:
        return resolve_model_source(name, revision)
    model_directory = _convert_checkpoint(run, run.checkpoint_path.stat().st_mtime_ns)
    return resolve_model_source(str(model_directory), revision)


def resolve_initial_model(config: TrainConfig, revision: str | None) -> ModelSource | None:
    """Locate the model that training starts from. A family without a backbone continues only its own kind."""
    if config.family_spec.has_backbone:
        return resolve_model(config.model, revision)
    if config.is_legacy_run or not Path(config.model).is_dir():
        return None
    source = resolve_model(config.model, revision)
    return source if source.family == config.family else None


def select_task_model(name: str, tasks: Sequence[Task]) -> str:
    """Return the directory of the weights with which the run `name` scored `tasks`, or else `name`."""
    run = find_run(name)
    if run is None or not run.is_finished or Path(name) != run.path:
        return name
    evaluation = run.read_evaluation()
    steps = {evaluation.task_steps.get(task.trained_as, evaluation.step) for task in tasks}
    if len(steps) > 1:
        logger.warning(
            "%s reports these tasks at different steps. All are predicted with the model of step %s, which "
            "is best overall. Name one task to use its own best model.",
            run.path,
            evaluation.step,
        )
        return name
    [step] = steps
    return name if step is None or step == evaluation.step else str(run.get_step_model_directory(step))


def select_task_styles(run: Run, task_names: Sequence[str]) -> list[JsonObject]:
    """Return the distinct `STYLE_SETTINGS` with which `run` or its ancestors learned `task_names`."""
    styles_by_task = {name: task.styles for name, task in read_inherited_tasks(run).items()}
    if not styles_by_task:
        return []
    own_styles = run.config.model_dump(include=STYLE_SETTINGS)
    styles_by_task |= dict.fromkeys(run.read_provenance().task_definitions, own_styles)
    stored_names = [name for name in task_names if name in styles_by_task]
    other_names = [name for name in task_names if is_task_file(name) or name.lower() in list_builtin_files()]
    distinct_styles = []
    for name in (*stored_names, *(task.name for task in resolve_tasks(other_names))):
        if name in styles_by_task and styles_by_task[name] not in distinct_styles:
            distinct_styles.append(styles_by_task[name])
    return distinct_styles


def _is_builtin(task: TaskDefinition) -> bool:
    return task.name in list_builtin_files() and [task] == resolve_tasks([task.name])


def _load_own_task_states(run: Run) -> dict[str, TaskState]:
    if run.is_finished:
        return run.read_task_states()
    if not run.has_progress:
        raise UserError(f"{run.path} has neither a model nor a checkpoint. Run its `train` command first.")
    config, tasks = _load_stopped_run(run)
    return {task.name: build_task_state(task, config) for task in tasks}


def _load_stopped_run(run: Run) -> tuple[TrainConfig, list[Task]]:
    config = run.config
    assert isinstance(config, TrainConfig)
    return config, load_started_tasks(run, config, ["train", "dev", *config.eval_splits])


@cache
def _convert_checkpoint(run: Run, _modification_time: int) -> Path:
    """Write the last weights of the stopped `run` as a model directory, which lasts until the process exits.

    The checkpoint holds neither the tokenizer nor frozen weights, so the run's model is built first. The run
    directory is not written to: it may be read-only, or in use.
    """
    config, tasks = _load_stopped_run(run)
    source = resolve_initial_model(config, read_hub_revision(run))
    provenance = compute_provenance(tasks, source, config)
    if difference := find_provenance_difference(run.read_provenance(), provenance):
        raise UserError(
            f"The checkpoint of {run.path} opens only with the inputs that it was trained on, but the run's "
            f"{difference}. Restore them."
        )
    model = build_training_model(tasks, config, build_training_featurizer(tasks, config, source), source)
    checkpoint = read_checkpoint(run.checkpoint_path, model)
    model.load_state_dict(checkpoint.weights, strict=False)
    logger.info("%s has not finished. Using its checkpoint after step %d.", run.path, checkpoint.state.step)
    with open_temporary_model_directory() as (model_directory, staging_directory):
        model.save_pretrained(staging_directory)
    return model_directory
