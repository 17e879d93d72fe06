"""The model that predicts a task which a run inherits from an ancestor of another family.

Such a run lacks the task's head or decoder. Its encoder is combined with the ancestor's other weights.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

from safetensors.torch import load_file

from t2t_mtl.commands.parent_run import (
    describe_ancestor_model,
    open_temporary_model_directory,
    read_inherited_tasks,
    resolve_model,
)
from t2t_mtl.data.task import Task
from t2t_mtl.errors import UserError
from t2t_mtl.models.weights import WEIGHTS_FILE, save_weights
from t2t_mtl.pretrained.model_source import ModelSource, resolve_model_source
from t2t_mtl.runs.directory import Run, find_run
from t2t_mtl.runs.schema import AncestorModel


def combine_with_ancestor(run: Run, source: ModelSource, tasks: Sequence[Task]) -> ModelSource:
    """Return the model that predicts `tasks`, given the model `source` of `run`."""
    ancestors_by_task = {name: task.ancestor for name, task in read_inherited_tasks(run).items()}
    names_by_ancestor: dict[AncestorModel | None, list[str]] = {}
    for task in tasks:
        ancestor = ancestors_by_task.get(task.name) or ancestors_by_task.get(task.trained_as)
        names_by_ancestor.setdefault(ancestor, []).append(task.name)
    if len(names_by_ancestor) > 1:
        task_lists = "; ".join(" ".join(task_names) for task_names in names_by_ancestor.values())
        raise UserError(
            f"{run.path} predicts these tasks with the heads or decoders of different runs. Pass one of "
            f"these lists at a time as --tasks: {task_lists}."
        )
    [(ancestor, task_names)] = names_by_ancestor.items()
    if ancestor is None:
        return source
    if not _is_unchanged(ancestor):
        raise UserError(
            f"{run.path} predicts {', '.join(task_names)} with the heads or decoder of {ancestor.path}, "
            "a run of another family, which is missing or has changed. Restore it."
        )
    with open_temporary_model_directory() as (model_directory, staging_directory):
        _write_combined_model(
            source.directory, resolve_model(ancestor.path, None).directory, staging_directory
        )
    return resolve_model_source(str(model_directory))


def _is_unchanged(ancestor: AncestorModel) -> bool:
    run = find_run(ancestor.path)
    if run is None or not (run.has_only_checkpoint or run.model_directory.is_dir()):
        return False
    return describe_ancestor_model(run) == ancestor


def _write_combined_model(model_directory: Path, ancestor_directory: Path, output_directory: Path) -> None:
    """Copy the ancestor's model, and replace each weight of its main file that `model_directory` has too."""
    output_directory.mkdir(exist_ok=True)
    for path in ancestor_directory.iterdir():
        if path.is_file() and path.name != WEIGHTS_FILE:
            shutil.copyfile(path, output_directory / path.name)
    weights = load_file(ancestor_directory / WEIGHTS_FILE)
    for name, new_weight in load_file(model_directory / WEIGHTS_FILE).items():
        if name in weights:
            # The ancestor's tokenizer is kept, so the rows of tokens that were added since are dropped.
            weights[name] = new_weight[tuple(map(slice, weights[name].shape))].contiguous()
    save_weights(weights, output_directory / WEIGHTS_FILE)
