"""Expand the grid, the variants and the stages of a study into named configurations."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from pathlib import Path

from t2t_mtl.config.base import load_yaml, validate_config
from t2t_mtl.config.settings import RunSettings, TrainConfig
from t2t_mtl.config.studies import MAX_RUN_COUNT, Study, SweepConfig
from t2t_mtl.data.registry import resolve_tasks
from t2t_mtl.errors import UserError
from t2t_mtl.pretrained.model_source import make_model_name_portable
from t2t_mtl.runs.grouping import GROUP_PREFIX
from t2t_mtl.runs.schema import JsonObject
from t2t_mtl.studies.sweep.directory_names import make_directory_name
from t2t_mtl.studies.sweep.stage_settings import (
    RESERVED_SETTINGS,
    TRAINING_SETTINGS,
    build_candidates,
    is_untrained,
    merge_settings,
)

_DEFAULT_STUDY_NAME = "study"
_MODEL_SETTINGS = {"model", "model_revision"}

type Candidates = list[RunSettings]
"""One config for each combination of the values of `tune`. They have the same tasks."""


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The settings of one model, for any seed."""

    directory: Path
    """The parent of the seeds' run directories, relative to the sweep directory."""
    index: int
    """The position in the study. The task groups of one method have the same."""
    stages: list[Candidates]
    """The `model` of every stage is the one that the first stage starts from."""
    is_task_group: bool = False
    """Whether the model trains on one of several `groups` of tasks."""

    @property
    def config(self) -> RunSettings:
        """The first candidate of the last stage."""
        return self.stages[-1][0]


@dataclass(frozen=True, kw_only=True)
class ExpandedStudy:
    variants: list[Variant]
    seeds: list[int]
    has_baselines: bool


def get_study_name(config: SweepConfig) -> str:
    return config.study.stem if isinstance(config.study, Path) else _DEFAULT_STUDY_NAME


def expand_study(config: SweepConfig) -> ExpandedStudy:
    """Load and validate `config.study`, and return a variant for each grid point and task group."""
    if isinstance(config.study, Study):
        study = config.study
        source_name = "The study"
        base_directory = Path()
    else:
        source_name = str(config.study)
        study = validate_config(Study, load_yaml(config.study), source_name)
        base_directory = config.study.parent
    base_settings = {"tune": study.tune, "stages": study.stages} | study.base
    seeds = study.seeds or _validate_seed(base_settings.pop("seed", 0), source_name)
    value_counts = [len(values) for values in chain(study.grid.values(), study.tune.values())]
    if math.prod(value_counts) * max(1, len(study.variants)) * len(seeds) > MAX_RUN_COUNT:
        raise UserError(f"{source_name} has more than {MAX_RUN_COUNT:,} runs. Split it into several studies.")
    overrides = _get_overrides(config)
    variants: dict[Path, Variant] = {}
    for index, (label, point_settings) in enumerate(_iterate_grid_points(study, set(overrides))):
        builder = _VariantBuilder(
            name=label or get_study_name(config),
            index=index,
            base_directory=base_directory,
            error_context=f"{source_name}, for {label}" if label else source_name,
        )
        for variant in builder.build_variants(merge_settings(base_settings, point_settings), overrides):
            if variant.directory in variants:
                raise UserError(f"{source_name} has two variants named {label}. Remove or rename one.")
            variants[variant.directory] = variant
    return ExpandedStudy(
        variants=_exclude_staged_overlap(list(variants.values())), seeds=seeds, has_baselines=study.baselines
    )


def _validate_seed(seed: object, source_name: str) -> list[int]:
    """Return the seed list of a study that has only the `seed` of its base settings."""
    return validate_config(Study, {"seeds": [seed]}, source_name).seeds or []


def _get_overrides(config: SweepConfig) -> JsonObject:
    """Return the training settings that were passed to the sweep, which override those of the study."""
    shared_names = SweepConfig.model_fields.keys() & TrainConfig.model_fields.keys()
    overrides = config.model_dump(include=shared_names - RESERVED_SETTINGS.keys(), exclude_none=True)
    if "model" in overrides:
        overrides["model"] = make_model_name_portable(overrides["model"])
    return overrides


def _iterate_grid_points(study: Study, overridden_names: set[str]) -> Iterator[tuple[str, JsonObject]]:
    """Yield the label and the settings of each variant at each grid point.

    A grid setting that the variant sets, or that is in `overridden_names`, is not varied. Nor is a training
    setting for an untrained model.
    """
    for variant_name, variant_settings in (study.variants or {"": {}}).items():
        fixed_names = overridden_names | variant_settings.keys()
        if is_untrained(variant_settings):
            fixed_names |= TRAINING_SETTINGS
        grid = {name: values for name, values in study.grid.items() if name not in fixed_names}
        for values in product(*grid.values()):
            grid_settings = dict(zip(grid, values, strict=True))
            label_parts = [variant_name] if variant_name else []
            label_parts += [f"{name}={_format_grid_value(value)}" for name, value in grid_settings.items()]
            yield ", ".join(label_parts), grid_settings | variant_settings


def _format_grid_value(value: object) -> str:
    return "+".join(map(str, value)) if isinstance(value, list) else str(value)


@dataclass(frozen=True, kw_only=True)
class _VariantBuilder:
    """Builds the variants of one named method."""

    name: str
    index: int
    base_directory: Path
    error_context: str

    def build_variants(self, settings: JsonObject, overrides: JsonObject) -> list[Variant]:
        """Return the variant of `settings` or, with the key `groups`, one variant for each task group."""
        *earlier_settings, last_settings = self._list_stage_settings(settings, overrides)
        earlier_stages = [_select_loss_weights(self._build_candidates(stage)) for stage in earlier_settings]
        directory = Path(make_directory_name(self.name))
        task_groups = last_settings.pop("groups", None)
        if task_groups is None:
            candidates = self._build_candidates(last_settings)
            stages = [*earlier_stages, _select_loss_weights(candidates) if earlier_stages else candidates]
            return [Variant(directory=directory, index=self.index, stages=stages)]
        return [
            Variant(
                directory=directory / f"{GROUP_PREFIX}{group_number}",
                index=self.index,
                stages=[*earlier_stages, candidates],
                is_task_group=True,
            )
            for group_number, candidates in enumerate(self._build_groups(last_settings, task_groups), start=1)
        ]

    def _build_candidates(self, settings: JsonObject) -> Candidates:
        return build_candidates(
            settings, name=self.name, base_directory=self.base_directory, error_context=self.error_context
        )

    def _list_stage_settings(self, settings: JsonObject, overrides: JsonObject) -> list[JsonObject]:
        """Return the complete settings of each stage. A variant without `stages` has one."""
        shared_settings = dict(settings)
        stages = validate_config(Study, {"stages": shared_settings.pop("stages")}, self.error_context).stages
        if is_untrained(shared_settings):
            overrides = {name: value for name, value in overrides.items() if name != "steps"}
            # It is scored like the last stage.
            last_stage = stages[-1] if stages else {}
            return [merge_settings(shared_settings | last_stage | {"steps": 0}, overrides)]
        stages = stages or [{}]
        stage_settings: list[JsonObject] = []
        for stage_number, stage in enumerate(stages, start=1):
            inherited = dict(shared_settings)
            if stage_number < len(stages):
                inherited.pop("eval_tasks", None)
                inherited.pop("groups", None)
            if stage_settings:
                inherited.pop("reset_decoder", None)
                first_stage = stage_settings[0]
                initial_model = {name: first_stage[name] for name in _MODEL_SETTINGS if name in first_stage}
                inherited = merge_settings(inherited, initial_model)
            if "tasks" in stage:
                inherited.pop("groups", None)
            stage_settings.append(merge_settings(merge_settings(inherited, stage), overrides))
            if len(stages) > 1:
                self._validate_stage(stage, stage_settings[-1], stage_number, len(stages))
        return stage_settings

    def _validate_stage(
        self, stage: JsonObject, settings: JsonObject, stage_number: int, stage_count: int
    ) -> None:
        """`stage` has the keys that the stage itself sets, and `settings` also the inherited ones."""
        context = f"{self.error_context}, stage {stage_number}"
        if stage_number > 1 and stage.keys() & _MODEL_SETTINGS:
            raise UserError(f"{context}: it starts from the model of the stage before. Leave out model.")
        if isinstance(tune := settings.get("tune"), dict) and "model" in tune:
            raise UserError(f"{context}: the model of stages cannot be tuned. Set it under grid or variants.")
        if stage_number < stage_count and "groups" in stage:
            raise UserError(f"{context}: only the last stage can have groups. List its tasks under tasks.")
        if is_untrained(stage):
            raise UserError(f"{context}: a stage needs at least one step. Remove it, or raise steps.")

    def _build_groups(self, settings: JsonObject, task_groups: object) -> list[Candidates]:
        if not isinstance(task_groups, list) or not task_groups:
            raise UserError(
                f"{self.error_context}: groups must list the tasks of each model, as in "
                "[[glue/rte, glue/qnli], [glue/cola]]."
            )
        groups = [self._build_candidates(settings | {"tasks": tasks}) for tasks in task_groups]
        if groups[0][0].eval_tasks:
            raise UserError(
                f"{self.error_context}: each model of groups would score eval_tasks. Set eval_tasks to [] "
                "in this variant."
            )
        # Every grouping of these tasks trains on the same examples.
        all_tasks = [task for candidates in groups for task in candidates[0].tasks]
        assigned_names: set[str] = set()
        for candidates in groups:
            task_names = _resolve_task_names(candidates[0].tasks)
            if duplicate_names := task_names & assigned_names:
                raise UserError(
                    f"{self.error_context}: {min(duplicate_names)} is in two groups. Remove it from one."
                )
            assigned_names |= task_names
        return [_exclude_overlap(_select_loss_weights(candidates), all_tasks) for candidates in groups]


def _resolve_task_names(names: Sequence[str]) -> set[str]:
    return {task.name for task in resolve_tasks(names)}


def _select_loss_weights(candidates: Candidates) -> Candidates:
    """Remove the `loss_weights` of tasks that `candidates` do not train on."""
    task_names = _resolve_task_names(candidates[0].tasks)
    return [
        config.model_copy(
            update={"loss_weights": {name: value for name, value in weights.items() if name in task_names}}
        )
        if (weights := getattr(config, "loss_weights", None))
        else config
        for config in candidates
    ]


def _exclude_overlap(candidates: Candidates, task_names: Sequence[str]) -> Candidates:
    return [
        config.model_copy(
            update={"exclude_overlap_with": list(dict.fromkeys([*task_names, *config.exclude_overlap_with]))}
        )
        if isinstance(config, TrainConfig)
        else config
        for config in candidates
    ]


def _exclude_staged_overlap(variants: list[Variant]) -> list[Variant]:
    """Leave the dev and test examples of every task that has a stage out of the training of all such tasks.

    One list serves the whole study, so that variants can share a first stage, and so that a task has the
    same training examples with and without stages.
    """
    staged_tasks = [
        name
        for variant in variants
        for candidates in variant.stages
        for name in (*candidates[0].tasks, *candidates[0].eval_tasks)
        if len(variant.stages) > 1
    ]
    if not staged_tasks:
        return variants
    staged_names = _resolve_task_names(staged_tasks)
    return [
        replace(variant, stages=[_exclude_overlap(candidates, staged_tasks) for candidates in variant.stages])
        if _resolve_task_names(variant.config.tasks) & staged_names
        else variant
        for variant in variants
    ]
