"""The `submit` command: write a zip archive for the GLUE or the SuperGLUE leaderboard."""

import logging
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa

from t2t_mtl.atomic_write import open_atomic_path
from t2t_mtl.commands.runtime import build_runtime, inherit_run_settings, prepare_tasks
from t2t_mtl.commands.submission_files import RowId, SubmittedLabel, format_file, format_labels, is_nested
from t2t_mtl.config.settings import SubmitConfig
from t2t_mtl.config.task import Submission, TaskDefinition
from t2t_mtl.data.registry import list_builtin_files, resolve_tasks
from t2t_mtl.data.sources.base import format_split_source
from t2t_mtl.data.sources.builder import build_data_source
from t2t_mtl.data.split_table import validate_required_columns
from t2t_mtl.distributed.context import translate_runtime_errors
from t2t_mtl.errors import UserError
from t2t_mtl.evaluation.results import TaskResult
from t2t_mtl.kernels.device import retain_heap_memory
from t2t_mtl.metrics.predictions import NumericPredictions

logger = logging.getLogger(__name__)


@translate_runtime_errors()
@retain_heap_memory()
def submit(config: SubmitConfig) -> Path:
    """Write the prediction files of the benchmark of `config.tasks` to `config.output`, and return that path.

    A task of the benchmark that is not among them gets a constant prediction.
    """
    has_explicit_tasks = bool(config.tasks)
    explicit_names = [*config.tasks, *config.eval_tasks]
    config = inherit_run_settings(config)
    if config.output.exists():
        raise UserError(f"{config.output} exists already. Pass a different --output.")
    selected_tasks = resolve_tasks(
        explicit_names if has_explicit_tasks else [*config.tasks, *config.eval_tasks]
    )
    benchmark_tasks = _load_benchmark_tasks(selected_tasks)
    parent_names = {_get_parent_name(task) for task in selected_tasks if task in benchmark_tasks}
    task_names = []
    for task in benchmark_tasks:
        if _get_parent_name(task) not in parent_names:
            _warn_about_constant(task, f"{_get_parent_name(task)} is not among the tasks.")
        elif task in selected_tasks or not _is_unavailable_diagnostic(task, config.data_dir):
            task_names.append(task.name)

    config = config.model_copy(update={"tasks": task_names, "eval_tasks": []})
    runtime = build_runtime(prepare_tasks(config, ["submission"]))
    results = runtime.evaluate_sets(runtime.build_evaluation_sets(["submission"], limit=None))
    if runtime.context.is_main_rank:
        _write_archive(config, benchmark_tasks, results)
    return config.output


def _load_benchmark_tasks(selected_tasks: list[TaskDefinition]) -> list[TaskDefinition]:
    """Return every task with a submission file of the one benchmark that `selected_tasks` are from."""
    builtin_names = list_builtin_files()
    suite_names = {
        _get_suite_name(task)
        for task in selected_tasks
        if task.submission and task.name in builtin_names and [task] == resolve_tasks([task.name])
    }
    if not suite_names:
        raise UserError("None of the tasks is a GLUE task or a SuperGLUE task. Name some with --tasks.")
    if len(suite_names) > 1:
        raise UserError(
            f"The tasks are from {' and '.join(sorted(suite_names))}, but a submission is for one "
            "leaderboard. Name the tasks of one with --tasks."
        )
    prefix = f"{suite_names.pop()}/"
    tasks = resolve_tasks([name for name in builtin_names if name.startswith(prefix)])
    return [task for task in tasks if task.submission]


def _get_suite_name(task: TaskDefinition) -> str:
    return task.name.partition("/")[0]


def _get_parent_name(task: TaskDefinition) -> str:
    return task.trained_as or task.name


def _get_submission(task: TaskDefinition) -> Submission:
    assert task.submission is not None
    return task.submission


def _warn_about_constant(task: TaskDefinition, reason: str) -> None:
    logger.warning("%s: a constant prediction, because %s", _get_submission(task).file, reason)


def _is_unavailable_diagnostic(task: TaskDefinition, data_directory: Path | None) -> bool:
    """Return whether `task` is no part of the benchmark's score, and its data cannot be read."""
    if not task.trained_as or task in resolve_tasks([_get_suite_name(task)]):
        return False
    try:
        _read_row_ids(task, data_directory)
    except UserError as error:
        _warn_about_constant(task, f"its data cannot be read. {error}")
        return True
    return False


def _read_row_ids(task: TaskDefinition, data_directory: Path | None) -> list[RowId]:
    """Return the id of each row of the submission split. Without `submission.ids` it is the row's index."""
    data_source = build_data_source(task, data_directory)
    split_name = data_source.split_names["submission"]
    table = data_source.read_split(split_name)
    assert isinstance(table, pa.Table)
    id_names = _get_submission(task).ids
    if not id_names:
        return _number_rows(len(table))
    validate_required_columns(table, id_names, format_split_source(task.name, split_name, data_source))
    return list(zip(*(table[name].to_pylist() for name in id_names), strict=True))


def _number_rows(row_count: int) -> list[RowId]:
    return [(index,) for index in range(row_count)]


def _write_archive(config: SubmitConfig, tasks: list[TaskDefinition], results: list[TaskResult]) -> None:
    results_by_task = {result.evaluation_set.task.name: result for result in results}
    with (
        open_atomic_path(config.output) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for task in tasks:
            submission = _get_submission(task)
            if task.name in results_by_task:
                labels = _get_predicted_labels(task, results_by_task[task.name])
                row_ids = _read_row_ids(task, config.data_dir)
                archive.writestr(submission.file, format_file(submission, row_ids, labels))
            elif content := _format_constant_file(task, config.data_dir):
                archive.writestr(submission.file, content)


def _format_constant_file(task: TaskDefinition, data_directory: Path | None) -> str | None:
    """Return the file of a task that is not predicted, or `None` if it needs ids that cannot be read."""
    submission = _get_submission(task)
    try:
        row_ids = (
            _read_row_ids(task, data_directory) if is_nested(submission) else _number_rows(submission.rows)
        )
    except UserError as error:
        logger.warning(
            "%s is left out, because the ids of its rows cannot be read. %s", submission.file, error
        )
        return None
    constant = [""] if task.has_text_target else format_labels(task, [0.0])
    return format_file(submission, row_ids, constant * len(row_ids))


def _get_predicted_labels(task: TaskDefinition, result: TaskResult) -> list[SubmittedLabel]:
    """Return the label of each row, with a constant for each invalid output."""
    submission = _get_submission(task)
    if len(result.predictions) != submission.rows:
        logger.warning(
            "%s: the data has %d rows, and the leaderboard expects %d.",
            submission.file,
            len(result.predictions),
            submission.rows,
        )
    if task.has_text_target:
        return [str(prediction.value) for prediction in result.predictions]
    predictions = result.metric_inputs
    assert isinstance(predictions, NumericPredictions)
    if invalid_count := predictions.count_invalid():
        logger.warning(
            "%s: %d invalid outputs were replaced by a constant. --scoring rank produces none.",
            submission.file,
            invalid_count,
        )
    # Not `imputed_values`, which depends on the references: MRPC's test labels are public.
    values = np.where(predictions.invalid_mask, predictions.fallback_value, predictions.values)
    return format_labels(task, values.tolist())
