"""The `predict` command and `TrainedModel`: predictions for new rows, computed one chunk at a time."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from t2t_mtl.commands.parent_run import load_task_states
from t2t_mtl.commands.prediction_files import PredictionFile
from t2t_mtl.commands.prediction_inputs import build_input_reader, convert_to_table, is_file_path
from t2t_mtl.commands.runtime import build_runtime, inherit_run_settings, prepare_tasks
from t2t_mtl.config.base import validate_config
from t2t_mtl.config.data_source import DataFile
from t2t_mtl.config.settings import FileOptions, ModelSettings, PredictConfig
from t2t_mtl.config.task import TaskDefinition, TaskState
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.registry import is_task_file, resolve_tasks
from t2t_mtl.data.schema.task_routing import RoutedRows
from t2t_mtl.data.task import build_task_state, load_task, restore_task
from t2t_mtl.distributed.context import translate_runtime_errors
from t2t_mtl.errors import UserError, suggest_choices
from t2t_mtl.evaluation.converters import build_converter
from t2t_mtl.evaluation.evaluator import predict_sets
from t2t_mtl.evaluation.results import describe_template
from t2t_mtl.kernels.device import retain_heap_memory
from t2t_mtl.progress import ProgressBar, track_progress
from t2t_mtl.runs.directory import Run, find_run
from t2t_mtl.runs.schema import JsonObject

logger = logging.getLogger(__name__)


@translate_runtime_errors()
@retain_heap_memory()
def predict(config: PredictConfig) -> Path:
    """Write one record for each row of `config.input`, in order, and return `config.output`."""
    if config.output == config.input:
        raise UserError(f"{config.output} exists already, as the input. Pass a different --output.")
    output_file = PredictionFile(config.output)
    explicit_settings = config.model_dump(include=config.model_fields_set & set(ModelSettings.model_fields))
    model = TrainedModel(task=config.task, **explicit_settings)
    for definition in model.definitions:
        output_file.validate_task(definition)
    data_file = _build_data_file(config.input, config.model_dump(include=set(FileOptions.model_fields)))
    row_count = model.validate_file(data_file, config.allow_empty)
    output_file.validate_row_count(row_count)
    records = model.iterate_records(data_file, config.allow_empty, row_count)
    if model.is_main_rank:
        output_file.write_records(_warn_about_invalid_outputs(records))
    else:
        deque(records, maxlen=0)  # Consuming the iterator makes this rank predict its part of each chunk.
    return config.output


def _warn_about_invalid_outputs(records: Iterable[JsonObject]) -> Iterator[JsonObject]:
    """Yield `records`, and then log how many have no prediction."""
    invalid_count = 0
    for record in records:
        invalid_count += record["prediction"] is None
        yield record
    if invalid_count:
        logger.warning(
            "%s outputs were invalid, and their prediction is null. --scoring rank produces none.",
            f"{invalid_count:,}",
        )


def _build_data_file(path: str | Path, options: dict[str, Any]) -> DataFile:
    return validate_config(DataFile, {"file": str(path), **options}, "Options")


def _validate_options(options: dict[str, Any], *, is_file: bool) -> None:
    """Raise `UserError` for a keyword of `TrainedModel.predict` that would have no effect."""
    for name, value in options.items():
        if name == "task" or name in ModelSettings.model_fields:
            raise UserError(
                f"{name} is fixed when the model is loaded. Pass {name}={value!r} to TrainedModel instead."
            )
        if name not in FileOptions.model_fields:
            choices = [*FileOptions.model_fields, "allow_empty"]
            raise UserError(f"There is no option '{name}'. {suggest_choices(name, choices)}")
        if not is_file:
            raise UserError(f"The option {name} applies only to a file, not to rows in memory. Leave it out.")


class TrainedModel:
    """A model that is loaded once, and predicts one task.

    `model` is a run directory, a model directory or a Hub id. `task` may be omitted if the run has only one,
    or if its tasks come from one `task_column`, which then selects the task of each row.
    `settings` are those of the `predict` command, such as `scoring`.
    """

    def __init__(self, model: str | Path, task: str | Path | None = None, **settings: Any) -> None:
        values = {"model": model, **settings}
        if task and values.get("tasks"):
            raise UserError("Both task and tasks name the task to predict. Leave out tasks.")
        if task:
            values["tasks"] = [task]
        config = inherit_run_settings(validate_config(ModelSettings, values, "Settings"))
        self._task_states = _load_task_states(config, has_explicit_tasks=bool(values.get("tasks")))
        tasks = [restore_task(task_state, config) for task_state in self._task_states]
        self._tasks_by_name = {task.name: task for task in tasks}
        self._runtime = build_runtime(prepare_tasks(config, splits=[], tasks=tasks))

    @property
    def definitions(self) -> list[TaskDefinition]:
        """The one task that is predicted, or the tasks of one `task_column`."""
        return [task_state.definition for task_state in self._task_states]

    @property
    def is_main_rank(self) -> bool:
        return self._runtime.context.is_main_rank

    def predict(self, rows: Any, *, allow_empty: Sequence[str] = (), **options: Any) -> list[JsonObject]:
        """Return a record for each example of `rows`.

        `rows` is a file, a DataFrame, a `datasets.Dataset`, a dict of columns, a list of examples, or one
        example. An example is a dict, a string for a task with one input, or a list of words to tag.

        `allow_empty` names the inputs that may be empty in every row. `options` are those of a file, such as
        `encoding`.
        """
        return list(self.stream(rows, allow_empty=allow_empty, **options))

    def stream(self, rows: Any, *, allow_empty: Sequence[str] = (), **options: Any) -> Iterator[JsonObject]:
        """Yield the records that `predict` returns, holding one chunk of `rows` in memory at a time."""
        is_file = is_file_path(rows)
        _validate_options(options, is_file=is_file)
        if not is_file:
            return self.iterate_records(convert_to_table(rows, self.definitions[0]), allow_empty)
        data_file = _build_data_file(rows, options)
        return self.iterate_records(data_file, allow_empty, self.validate_file(data_file, allow_empty))

    def iterate_records(
        self, source: object, allow_empty: Sequence[str], row_count: int | None = None
    ) -> Iterator[JsonObject]:
        """Yield the records of a `DataFile` or of rows in memory. `row_count` is for the progress bar."""
        reader = build_input_reader(self._task_states, source, allow_empty)
        unvalidated_tasks = dict(self._tasks_by_name)
        with track_progress("Predicting", row_count) as progress_bar:
            for parts in reader.read_chunks():
                records: list[JsonObject] = []
                for part in parts:
                    if task := unvalidated_tasks.pop(part.task_state.definition.name, None):
                        self._runtime.featurizer.validate_inputs(part.split_table, task.formats[0].prompt)
                    records += self._predict_rows(part, progress_bar)
                yield from sorted(records, key=itemgetter("index"))
            for note in reader.notes:
                logger.info("Note: %s.", note)

    def _predict_rows(self, part: RoutedRows, progress_bar: ProgressBar) -> Iterator[JsonObject]:
        runtime = self._runtime
        task = self._tasks_by_name[part.task_state.definition.name]
        max_text_length = part.task_state.output_limit or runtime.config.max_target_tokens
        evaluation_set = EvaluationSet.from_unlabeled_rows(
            task, part.split_table, max_text_length, runtime.featurizer, runtime.config
        )
        [predictions] = predict_sets(runtime.engine, [evaluation_set], progress_bar)
        converter = build_converter(evaluation_set)
        common_keys = {"task": task.name} if len(self._task_states) > 1 else {}
        common_keys |= describe_template(evaluation_set)
        indices = part.indices.tolist()
        row_numbers = part.string_table.row_numbers.tolist()
        truncated_flags = evaluation_set.features.truncated_mask.tolist()
        for row_index, prediction in enumerate(predictions):
            record: JsonObject = {"index": indices[row_index]}
            record[part.string_table.position_unit] = row_numbers[row_index]
            record |= common_keys
            record |= converter.build_record(prediction, row_index)
            record |= converter.describe_example(prediction, row_index)
            if truncated_flags[row_index] or prediction.reached_max_length:
                record |= {"truncated": truncated_flags[row_index], "cut_off": prediction.reached_max_length}
            yield record

    def validate_file(self, data_file: DataFile, allow_empty: Sequence[str]) -> int:
        """Parse `data_file` and return its row count, so that a bad row fails before any prediction."""
        row_count = 0
        with track_progress("Checking the input") as progress_bar:
            for parts in build_input_reader(self._task_states, data_file, allow_empty).read_chunks():
                chunk_row_count = sum(len(part.indices) for part in parts)
                row_count += chunk_row_count
                progress_bar.advance(chunk_row_count)
        if not row_count:
            raise UserError(f"{data_file.file} has no rows. Pass a table with a header and at least one row.")
        return row_count


def _load_task_states(config: ModelSettings, *, has_explicit_tasks: bool) -> list[TaskState]:
    """Return the state of each task to predict: the stored one, or else one derived from its data."""
    run = find_run(config.model)
    if run is None:
        definitions = resolve_tasks(config.tasks)
        _validate_task_selection(definitions)
        return [_derive_task_state(definition, config) for definition in definitions]
    task_states = _find_stored_states(run, config.tasks if has_explicit_tasks else None)
    _validate_task_selection([task_state.definition for task_state in task_states])
    # A run stores no column types for a task of which it loaded no split, such as glue/ax.
    return [state if state.types else _derive_task_state(state.definition, config) for state in task_states]


def _find_stored_states(run: Run, requested_tasks: list[str] | None) -> list[TaskState]:
    task_states = load_task_states(run)
    task_names = list(run.read_provenance().task_definitions) if requested_tasks is None else requested_tasks
    if any(map(is_task_file, task_names)):
        task_names = [definition.name for definition in resolve_tasks(task_names)]
    selected_states = []
    for task_name in task_names:
        task_state = task_states.get(task_name) or task_states.get(task_name.lower())
        if task_state is None:
            raise UserError(
                f"{run.path} has no task '{task_name}'. {suggest_choices(task_name, task_states)}"
            )
        selected_states.append(task_state)
    return selected_states


def _validate_task_selection(definitions: Sequence[TaskDefinition]) -> None:
    """Raise `UserError` unless there is one task, or a column of the input names each row's task."""
    task_columns = {definition.task_column for definition in definitions}
    if len(definitions) > 1 and (None in task_columns or len(task_columns) > 1):
        task_names = [definition.name for definition in definitions]
        raise UserError(f"Select the task to predict with --task. {suggest_choices('', task_names)}")


def _derive_task_state(definition: TaskDefinition, config: ModelSettings) -> TaskState:
    """Infer the column types from the last split of the task's data source."""
    *_, last_split = definition.source.splits
    return build_task_state(load_task(definition, config, [last_split]), config)
