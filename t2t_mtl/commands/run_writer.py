"""The steps that `train` and `evaluate` share: resolve and lock the run directory, and write the results."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, cast

# Metrics import this on first use, which would add about a second to the stored evaluation time.
import sklearn.metrics  # noqa: F401

from t2t_mtl.atomic_write import open_atomic_path, remove_path
from t2t_mtl.commands.model_export import write_export_files
from t2t_mtl.commands.parent_run import collect_inherited_tasks
from t2t_mtl.commands.runtime import PreparedTasks, Runtime
from t2t_mtl.config.settings import RunSettings, TrainConfig
from t2t_mtl.config.task import TaskState
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.task import get_training_tasks
from t2t_mtl.errors import UserError
from t2t_mtl.evaluation.error_examples import collect_error_examples
from t2t_mtl.evaluation.results import (
    TaskResult,
    collect_scores,
    collect_template_scores,
    compute_aggregate_scores,
    iterate_input_records,
    tabulate_results,
)
from t2t_mtl.evaluation.row_scores import collect_row_scores
from t2t_mtl.metrics.task_scores import ScoreTable
from t2t_mtl.runs.directory import Run
from t2t_mtl.runs.evaluation_rules import validate_evaluation_settings
from t2t_mtl.runs.identity import compute_default_directory
from t2t_mtl.runs.provenance import compute_provenance, get_library_versions
from t2t_mtl.runs.resumption import report_legacy_run
from t2t_mtl.runs.schema import EngineRecord, EvaluationRecord, ModelRecord, TrainingSummary
from t2t_mtl.runs.training_history import write_training_history
from t2t_mtl.training.gradient_conflict import compute_default_interval

logger = logging.getLogger(__name__)

type SetEvaluator = Callable[[Sequence[EvaluationSet]], list[TaskResult]]


@dataclass(frozen=True)
class ReportedSets:
    """The evaluation sets whose scores a run stores."""

    default_template: list[EvaluationSet]
    """One set for each task and each of `eval_splits`."""
    other_templates: list[EvaluationSet]
    """With `eval_templates: all`, the same rows in each task's remaining templates."""


@dataclass(frozen=True, kw_only=True)
class TrainingDetails:
    """The part of `evaluation.json` that only `train` writes."""

    step: int
    """The training step of the reported model."""
    task_summaries: Mapping[str, Mapping[str, Any]]
    """`TrainLoader.summary`."""
    added_characters: str
    task_states: Mapping[str, TaskState]
    task_steps: Mapping[str, int] = field(default_factory=dict)
    """With `select: best-per-task`: the step of the model that is reported for each task."""
    single_task_scores: ScoreTable = field(default_factory=dict)
    untrained_scores: ScoreTable = field(default_factory=dict)

    def to_record_fields(self) -> dict[str, Any]:
        """Return keyword arguments for `EvaluationRecord`. An empty optional table is omitted."""
        record_fields: dict[str, Any] = {
            "step": self.step,
            "training_summaries": {
                name: TrainingSummary.model_validate(summary) for name, summary in self.task_summaries.items()
            },
            "added_characters": self.added_characters,
            "task_states": {
                name: state.model_dump(exclude={"definition"}, exclude_defaults=True)
                for name, state in self.task_states.items()
            },
        }
        if self.task_steps:
            record_fields["task_steps"] = dict(self.task_steps)
        if self.single_task_scores:
            record_fields["single_task_scores"] = self.single_task_scores
        if self.untrained_scores:
            record_fields["untrained_scores"] = self.untrained_scores
        return record_fields


class RunWriter[ConfigT: RunSettings]:
    """Owns the run directory of one `train` or `evaluate` command.

    The constructor resolves and validates the directory, without loading a model or writing a file. Every
    rank must call each method, and only the main rank writes.
    """

    def __init__(self, prepared: PreparedTasks[ConfigT]) -> None:
        validate_evaluation_settings(prepared.config, prepared.tasks)
        self._context = prepared.context
        self.provenance = compute_provenance(prepared.tasks, prepared.source, prepared.config)
        self.run = Run(prepared.config.log_dir or compute_default_directory(prepared.config, self.provenance))
        resolved_settings: dict[str, object] = {"log_dir": self.run.path}
        self._inherited_tasks = {}
        if isinstance(prepared.config, TrainConfig):
            task_names = [task.name for task in prepared.tasks]
            self._inherited_tasks = collect_inherited_tasks(prepared.config, task_names)
            if prepared.config.conflict_every is None:
                interval = self._resolve_conflict_interval(prepared, prepared.config)
                resolved_settings["conflict_every"] = interval
        self.prepared = prepared.update_config(**resolved_settings)
        self.config = self.prepared.config
        self.run.validate_reusable(self.config, self.provenance)
        if self.config.is_legacy_run:
            report_legacy_run(self.run, self.config, prepared.tasks)

    def _resolve_conflict_interval(self, prepared: PreparedTasks[ConfigT], config: TrainConfig) -> int | None:
        if self.run.is_started:
            # The default depends on the hardware, and a resumed run must keep its interval.
            return getattr(self.run.config, "conflict_every", None)
        if config.conflict_steps or prepared.source is None or not config.family_spec.has_backbone:
            return 0
        training_tasks = get_training_tasks(prepared.tasks)
        return compute_default_interval(training_tasks, config, prepared.source, prepared.context)

    def is_finished(self) -> bool:
        """Return whether the main rank sees a finished run. If so, log that and delete a stale checkpoint."""
        is_finished_on_main_rank, *_ = self._context.gather_objects([self.run.is_finished])
        if not is_finished_on_main_rank:
            return False
        logger.info("%s is done already.", self.run.path)
        # A process that is killed just after it writes `evaluation.json` leaves its checkpoint.
        remove_path(self.run.checkpoint_path)
        return True

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Lock the run directory on the main rank, and validate that all ranks see the same files."""
        with ExitStack() as stack:
            self._context.wait_at_barrier()
            self._context.run_on_main_rank(
                lambda: stack.enter_context(self.run.lock_directory(self.config, self.provenance))
            )
            if isinstance(config := self.config, TrainConfig):
                self._context.run_on_main_rank(
                    lambda: write_training_history(self.run, config, self.prepared.tasks)
                )
            local_state = (self.run.checkpoint_path.exists(), self.provenance.data_hashes)
            main_state, *other_states = self._context.gather_objects([local_state])
            if any(state != main_state for state in other_states):
                raise UserError(
                    "The processes do not all see the same data, and the same checkpoint in "
                    f"{self.run.path}. Put both on a file system that every machine shares."
                )
            yield

    def save_model(self, runtime: Runtime[ConfigT], step: int | None = None) -> None:
        """Save the current weights as the reported model, or as that of the tasks whose best is `step`."""
        model = runtime.engine.strategy.gather_export_model()
        model_directory = (
            self.run.model_directory if step is None else self.run.get_step_model_directory(step)
        )

        def write_model() -> None:
            with open_atomic_path(model_directory) as temporary_directory:
                model.save_pretrained(temporary_directory)

        self._context.run_on_main_rank(write_model)

    def build_reported_sets(self, runtime: Runtime[ConfigT]) -> ReportedSets:
        splits = self.config.eval_splits
        limit = self.config.eval_limit
        default_template = runtime.build_evaluation_sets(splits, limit)
        other_templates = []
        if self.config.eval_templates == "all":
            other_templates = runtime.build_evaluation_sets(splits, limit, format_slice=slice(1, None))
        return ReportedSets(default_template, other_templates)

    def write_results(
        self,
        runtime: Runtime[ConfigT],
        reported_sets: ReportedSets,
        *,
        durations: Mapping[str, float],
        training: TrainingDetails | None = None,
        cached_results: Sequence[TaskResult] = (),
        evaluate_sets: SetEvaluator | None = None,
    ) -> None:
        """Evaluate the model on `reported_sets`, and write the files that complete the run.

        `durations` holds the seconds of the earlier phases, by name. `cached_results` are predictions of the
        current weights in the default template, which are reused for the same task and split.
        `evaluate_sets` replaces `runtime.evaluate_sets`.
        """
        evaluate_sets = evaluate_sets or runtime.evaluate_sets
        start_time = time.perf_counter()
        results = _evaluate_with_cache(evaluate_sets, reported_sets.default_template, cached_results)
        template_results = evaluate_sets(reported_sets.other_templates)
        all_results = results + template_results
        error_examples = collect_error_examples(results, evaluate_sets)

        def write_files() -> None:
            scores = collect_scores(results)
            aggregate_scores = compute_aggregate_scores(results)
            template_scores = collect_template_scores(all_results, self.config) if template_results else {}
            optional_fields = training.to_record_fields() if training else {}
            if self._inherited_tasks:
                optional_fields["inherited_tasks"] = self._inherited_tasks
            if eval_task_names := [task.name for task in runtime.tasks if task.is_evaluation_only]:
                optional_fields["eval_task_names"] = eval_task_names
            evaluation = EvaluationRecord(
                scores=scores,
                aggregate_scores=aggregate_scores,
                template_scores=template_scores,
                durations={**durations, "evaluation": time.perf_counter() - start_time},
                truncation_counts=tabulate_results(results, lambda result: result.truncation_counts),
                data_warnings={task.name: task.data_warning for task in runtime.tasks if task.data_warning},
                model=self._build_model_record(),
                data_hashes=self.provenance.data_hashes,
                versions=get_library_versions(),
                hardware=self._context.describe_hardware(),
                engine=EngineRecord(name=runtime.engine.name, fallback_reason=runtime.engine.fallback_reason),
                **optional_fields,
            )
            if training:
                write_export_files(
                    cast("Runtime[TrainConfig]", runtime), self.run, evaluation, training.task_states
                )
            self.run.write_results(
                evaluation,
                predictions=chain.from_iterable(
                    result.iterate_prediction_records() for result in all_results
                ),
                inputs=iterate_input_records(all_results),
                row_scores=collect_row_scores(results, template_results),
                error_examples=error_examples,
            )

        self._context.run_on_main_rank(write_files)

    def _build_model_record(self) -> ModelRecord:
        # A model that starts from no checkpoint is named after its family.
        name = self.config.model if self.prepared.source else self.config.family
        model = self.provenance.model
        return ModelRecord(name=name, revision=model.revision, seen_benchmarks=model.seen_benchmarks)


def _evaluate_with_cache(
    evaluate_sets: SetEvaluator,
    evaluation_sets: Sequence[EvaluationSet],
    cached_results: Sequence[TaskResult],
) -> list[TaskResult]:
    """Return a result for each of `evaluation_sets`, predicting only those that `cached_results` lacks."""

    def get_key(evaluation_set: EvaluationSet) -> tuple[str, str]:
        return evaluation_set.task.name, evaluation_set.split

    results_by_key = {get_key(result.evaluation_set): result for result in cached_results}
    pending_sets = [
        evaluation_set for evaluation_set in evaluation_sets if get_key(evaluation_set) not in results_by_key
    ]
    for result in evaluate_sets(pending_sets):
        results_by_key[get_key(result.evaluation_set)] = result
    return [results_by_key[get_key(evaluation_set)] for evaluation_set in evaluation_sets]
