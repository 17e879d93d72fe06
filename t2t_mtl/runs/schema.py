"""Typed records of `provenance.json` and `evaluation.json`. Each alias is a key of format 1."""

from dataclasses import dataclass
from statistics import fmean
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema
from pydantic_core import core_schema

from t2t_mtl.config.protocol import LEGACY_PROTOCOL
from t2t_mtl.metrics.task_scores import TaskScores

type JsonObject = dict[str, Any]

_HELD_OUT_KEY = "held_out"


class StoredRecord(BaseModel):
    """A record that is constructed by field name, and read or written by alias.

    Unknown keys are ignored, so that a later release can add keys without changing the format version.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True, validate_by_name=True)

    def to_dict(self) -> JsonObject:
        """Return the stored JSON object. An optional field that was never set is omitted."""
        return self.model_dump(by_alias=True, exclude_unset=True)


@dataclass(frozen=True, kw_only=True)
class TemplateScores:
    """A task's scores with one prompt template, and whether that template was held out of training."""

    scores: TaskScores
    is_held_out: bool

    @classmethod
    def from_dict(cls, stored_scores: dict[str, float | None]) -> "TemplateScores":
        scores = {name: value for name, value in stored_scores.items() if name != _HELD_OUT_KEY}
        return cls(scores=TaskScores.from_dict(scores), is_held_out=bool(stored_scores.get(_HELD_OUT_KEY)))

    def to_dict(self) -> dict[str, float | None]:
        return self.scores.to_dict() | {_HELD_OUT_KEY: self.is_held_out}


def _store_as_flat_dict(score_class: type[TaskScores] | type[TemplateScores]) -> GetPydanticSchema:
    """Return the annotation that reads `score_class` with `from_dict`, and writes it with `to_dict`."""
    stored_schema = core_schema.dict_schema(
        core_schema.str_schema(), core_schema.nullable_schema(core_schema.float_schema(allow_inf_nan=False))
    )

    def parse_value(value: Any, validate_stored: core_schema.ValidatorFunctionWrapHandler) -> Any:
        return value if isinstance(value, score_class) else score_class.from_dict(validate_stored(value))

    schema = core_schema.no_info_wrap_validator_function(
        parse_value,
        stored_schema,
        serialization=core_schema.plain_serializer_function_ser_schema(lambda scores: scores.to_dict()),
    )
    return GetPydanticSchema(lambda _source_type, _handler: schema)


type _BySplitAndTask[ValueT] = dict[str, dict[str, ValueT]]
type _ScoreTable = _BySplitAndTask[Annotated[TaskScores, _store_as_flat_dict(TaskScores)]]
type _ScoresByTemplate = dict[str, Annotated[TemplateScores, _store_as_flat_dict(TemplateScores)]]


class ModelProvenance(StoredRecord):
    revision: str | None
    """A Hub commit, or a hash of the initial weights. `None` if there are no initial weights."""
    seen_benchmarks: bool
    """Whether the checkpoint was trained on the built-in benchmarks before this run."""
    base_revision: str | None = None
    """Set only for an adapter: the `revision` of its base model."""
    protocol: int | None = None
    """The protocol under which the initial weights were trained. Set only if it precedes the run's."""


class Provenance(StoredRecord):
    """The inputs that determine a run's results, other than its settings.

    The field order is part of the format, because the default directory name hashes `to_dict()`.
    """

    task_definitions: dict[str, JsonObject] = Field(alias="tasks")
    prompt_hashes: dict[str, str] = Field(alias="prompts")
    data_hashes: dict[str, dict[str, str]] = Field(alias="data")
    """By task, then by split."""
    model: ModelProvenance
    protocol: int = LEGACY_PROTOCOL


class ModelRecord(StoredRecord):
    """`ModelProvenance`, with the name by which the model was requested."""

    name: str = ""
    revision: str | None
    seen_benchmarks: bool


class TrainingSummary(StoredRecord):
    """How one task was sampled. The last three fields count samples, and apply to some tasks only."""

    row_count: int = Field(alias="rows")
    sample_count: int = Field(default=0, alias="drawn")
    epoch_count: float = Field(default=0.0, alias="epochs")
    truncated_input_count: int = Field(default=0, alias="truncated")
    truncated_target_count: int = Field(default=0, alias="truncated_targets")
    unaligned_span_count: int = Field(default=0, alias="unaligned")


class AncestorModel(StoredRecord):
    """A run whose heads or decoder a descendant of another family needs."""

    path: str
    weights_digest: str


class InheritedTask(StoredRecord):
    """A task on which an ancestor of the run was trained, and the run itself was not."""

    state: JsonObject
    """Its `TaskState`, with the definition."""
    styles: JsonObject
    """The settings that selected its prompts and verbalizers. With `ancestor`, also its family."""
    ancestor: AncestorModel | None = None
    """The run that has the task's head or decoder, unless the run's own model has it."""


class TruncationCounts(StoredRecord):
    """The scored rows whose input was truncated, and those whose output reached the maximum length."""

    truncated_input_count: int = Field(alias="truncated_inputs")
    truncated_output_count: int = Field(alias="cut_off_outputs")
    mean_shot_count: float | None = Field(default=None, alias="shots")
    """The mean number of in-context examples that fit in an input."""


class EngineRecord(StoredRecord):
    name: str
    fallback_reason: str | None
    """Why the preferred engine could not be used, or `None` if it was."""


class EvaluationRecord(StoredRecord):
    """The content of `evaluation.json`. An `evaluate` run has none of the fields that describe training."""

    scores: _ScoreTable
    aggregate_scores: dict[str, dict[str, float]] = Field(default={}, alias="totals")
    """By split, then by name, such as `decascore`."""
    template_scores: _BySplitAndTask[_ScoresByTemplate] = Field(default={}, alias="templates")
    step: int | None = None
    """The training step of the reported model."""
    task_steps: dict[str, int] = {}
    """With `select: best-per-task`: the step of the model that is reported for each task."""
    durations: dict[str, float] = Field(alias="seconds")
    """Seconds spent in `training`, `conflict` and `evaluation`."""
    training_summaries: dict[str, TrainingSummary] = Field(default={}, alias="training")
    added_characters: str = ""
    task_states: dict[str, JsonObject] = Field(default={}, alias="shown")
    """By task: its `TaskState` without the definition, which is in `provenance.json`."""
    inherited_tasks: dict[str, InheritedTask] = {}
    single_task_scores: _ScoreTable = Field(default={}, alias="alone_scores")
    untrained_scores: _ScoreTable = {}
    truncation_counts: _BySplitAndTask[TruncationCounts] = Field(default={}, alias="lost_text")
    data_warnings: dict[str, str] = Field(alias="notes")
    model: ModelRecord
    data_hashes: dict[str, dict[str, str]] = Field(alias="data")
    """By task, then by split."""
    versions: dict[str, str] = {}
    hardware: JsonObject = {}
    engine: EngineRecord | None = None
    eval_task_names: list[str] = Field(default=[], alias="eval_tasks")
    """The tasks of `eval_tasks`, whose scores must not select anything."""

    def compute_mean_score(self, split: str, task_name: str) -> float | None:
        """Return the primary score, as the mean over templates if several were evaluated."""
        templates = self.template_scores.get(split, {}).get(task_name, {})
        task_scores = [template.scores for template in templates.values()]
        if not task_scores and task_name in self.scores.get(split, {}):
            task_scores = [self.scores[split][task_name]]
        values = [scores.primary_score for scores in task_scores if scores.primary_score is not None]
        return fmean(values) if values else None
