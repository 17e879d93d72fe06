"""The construction path of every command that uses a model: first its tasks, then its model and engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from t2t_mtl.commands.inherited_model import combine_with_ancestor
from t2t_mtl.commands.parent_run import (
    load_task_states,
    load_tasks_as_trained,
    resolve_initial_model,
    resolve_model,
    select_task_model,
    select_task_styles,
)
from t2t_mtl.config.base import SettingRole, validate_config
from t2t_mtl.config.settings import EvaluateConfig, EvaluationSplit, PredictionSettings, Split, TrainConfig
from t2t_mtl.data.evaluation_set import EvaluationSet
from t2t_mtl.data.features.base import Featurizer
from t2t_mtl.data.features.builder import build_training_featurizer, load_featurizer
from t2t_mtl.data.registry import make_task_name_portable
from t2t_mtl.data.sampling import resolve_step_count
from t2t_mtl.data.task import Task, get_training_tasks
from t2t_mtl.distributed.context import DistributedContext
from t2t_mtl.distributed.parallelize import parallelize_model
from t2t_mtl.engines.base import ExecutionEngine
from t2t_mtl.engines.builder import build_engine, compute_default_token_budget
from t2t_mtl.errors import UserError
from t2t_mtl.evaluation.evaluator import evaluate_sets
from t2t_mtl.evaluation.results import TaskResult, validate_external_metrics
from t2t_mtl.models.builder import build_training_model, load_model
from t2t_mtl.models.families.base import MultiTaskModel
from t2t_mtl.pretrained.model_settings import resolve_model_settings, validate_task_kinds
from t2t_mtl.pretrained.model_source import ModelSource, make_model_name_portable, resolve_model_source
from t2t_mtl.runs.directory import CHECKPOINT_FILE, Run, find_run
from t2t_mtl.runs.evaluation_rules import validate_trained_family
from t2t_mtl.runs.training_history import load_tasks_for_model

DEFAULT_FORMAT = slice(1)


@dataclass(frozen=True)
class PreparedTasks[Config: PredictionSettings]:
    """Validated tasks and resolved settings. No weights have been loaded."""

    config: Config
    tasks: list[Task]
    source: ModelSource | None
    """None when a family without a backbone is trained from scratch."""
    context: DistributedContext

    def update_config(self, **settings: object) -> Self:
        """Return a copy in which `settings` replace those of `config`, without validation."""
        return replace(self, config=self.config.model_copy(update=settings))


@dataclass(frozen=True)
class Runtime[Config: PredictionSettings](PreparedTasks[Config]):
    featurizer: Featurizer
    engine: ExecutionEngine

    @property
    def model(self) -> MultiTaskModel:
        return self.engine.model

    def build_evaluation_sets(
        self, splits: Sequence[EvaluationSplit], limit: int | None, format_slice: slice = DEFAULT_FORMAT
    ) -> list[EvaluationSet]:
        """Return a set of at most `limit` rows for each split, task and selected format that exists."""
        evaluation_sets = [
            EvaluationSet.from_split(task, split, task_format, limit, self.featurizer, self.config)
            for split in dict.fromkeys(splits)
            for task in self.tasks
            if split in task.splits
            for task_format in task.formats[format_slice]
        ]
        for evaluation_set in evaluation_sets:
            validate_external_metrics(evaluation_set)
        return evaluation_sets

    def evaluate_sets(self, evaluation_sets: Sequence[EvaluationSet]) -> list[TaskResult]:
        return evaluate_sets(self.engine, evaluation_sets)


def inherit_run_settings[Config: PredictionSettings](config: Config) -> Config:
    """Take the defaults from the run that `config.model` names: a model needs the styles that it learned."""
    if run := find_run(config.model):
        explicit_settings = _get_explicit_settings(config)
        inherited_names = set(PredictionSettings.model_fields) - PredictionSettings.find_settings(
            SettingRole.HARDWARE
        )
        inherited = run.config.model_dump(include=inherited_names - {"model_revision"})
        if config.tasks:
            del inherited["eval_tasks"]
        if isinstance(config, EvaluateConfig) and run.config.shots and "seed" in explicit_settings:
            # Otherwise the in-context examples that the run stores would be used.
            inherited["shot_seed"] = config.seed
        task_styles = select_task_styles(run, config.tasks)
        if len(task_styles) > 1 and "prompt_style" not in explicit_settings:
            raise UserError(
                f"{run.path} and the run that it continues learned these tasks with different prompt or "
                "label styles or families. Name the tasks of one run at a time or, within one family, pass "
                "--prompt-style."
            )
        if len(task_styles) == 1:
            inherited |= task_styles[0]
        prompt_style = explicit_settings.get("prompt_style", inherited["prompt_style"])
        if inherited["prompt_style"] == "multiprompt" and prompt_style != "multiprompt":
            del inherited["label_style"], inherited["hold_out_templates"]
        config = _merge_run_settings(config, run, inherited)
    if not config.tasks and not config.eval_tasks:
        resolve_model_source(config.model)  # A mistyped run directory is the more likely cause.
        raise UserError("Name the tasks, as in --tasks glue.")
    return config


def resolve_names[Config: PredictionSettings](config: Config) -> Config:
    """Make the names of the tasks and the model portable. A run as the model supplies the default family."""
    model_name = config.model
    if run := find_run(model_name):
        config = _merge_run_settings(config, run, {"family": run.config.family})
        if Path(model_name).name == CHECKPOINT_FILE:
            model_name = str(run.path)
    portable_names: dict[str, object] = {"model": make_model_name_portable(model_name)}
    for name in ("tasks", "eval_tasks"):
        if task_names := getattr(config, name):
            portable_names[name] = [make_task_name_portable(task_name) for task_name in task_names]
    return config.model_copy(update=portable_names)


def prepare_tasks[Config: PredictionSettings](
    config: Config, splits: Sequence[Split], tasks: list[Task] | None = None
) -> PreparedTasks[Config]:
    """Load `splits` of the tasks that `config` names, unless `tasks` is given, and locate the model."""
    config = resolve_names(config)
    has_backbone = config.family_spec.has_backbone
    context = DistributedContext(config.precision if has_backbone else "fp32")
    if isinstance(config, TrainConfig):
        source = resolve_initial_model(config, config.model_revision)
        config = resolve_model_settings(config, source)
        tasks = tasks or load_tasks_for_model(config, splits)
        if source is not None:
            validate_task_kinds([task.definition for task in tasks], config, source)
        config = resolve_step_count(config, get_training_tasks(tasks))
    else:
        run = find_run(config.model)
        tasks = tasks or load_tasks_as_trained(config, splits, load_task_states(run) if run else {})
        source = resolve_model(select_task_model(config.model, tasks), config.model_revision)
        if run:
            source = combine_with_ancestor(run, source, tasks)
        config = resolve_model_settings(config, source)
        validate_trained_family(source, config)
    default_token_budget = compute_default_token_budget(source if has_backbone else None, context)
    return PreparedTasks(config, tasks, source, context).update_config(
        precision=context.precision, micro_batch_tokens=config.micro_batch_tokens or default_token_budget
    )


def build_runtime[Config: PredictionSettings](prepared: PreparedTasks[Config]) -> Runtime[Config]:
    """Build the initial model for a `TrainConfig`, and load the trained model for any other settings."""
    config = prepared.config
    tasks = prepared.tasks
    source = prepared.source
    if isinstance(config, TrainConfig):
        featurizer = build_training_featurizer(tasks, config, source)
        strategy = parallelize_model(
            build_training_model(tasks, config, featurizer, source),
            prepared.context,
            activation_checkpointing=config.activation_checkpointing,
            shard=config.shard,
        )
        needs_gradients = True
    else:
        assert source is not None
        featurizer = load_featurizer(tasks, config, source)
        strategy = parallelize_model(load_model(tasks, config, featurizer, source), prepared.context)
        needs_gradients = getattr(config, "conflict", False)
    engine = build_engine(strategy, config, needs_gradients=needs_gradients)
    return Runtime(config, tasks, source, prepared.context, featurizer, engine)


def _get_explicit_settings(config: PredictionSettings) -> dict[str, Any]:
    return {name: getattr(config, name) for name in config.model_fields_set}


def _merge_run_settings[Config: PredictionSettings](
    config: Config, run: Run, run_settings: Mapping[str, Any]
) -> Config:
    """Return `config` with `run_settings` as its defaults, and with the protocol of the weights of `run`."""
    values = {**run_settings, **_get_explicit_settings(config)}
    merged_config = config
    if not config.model_fields_set.issuperset(run_settings):
        merged_config = validate_config(type(config), values, f"Settings (with those of {run.path})")
    return merged_config.copy_with_protocols(
        protocol=config.protocol, model_protocol=run.config.model_protocol
    )
