"""Plan the runs of a study: its stages, trials and baselines, validated against the data."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from t2t_mtl.config.base import SettingRole
from t2t_mtl.config.settings import RunSettings, TrainConfig
from t2t_mtl.config.studies import MAX_RUN_COUNT, SweepConfig
from t2t_mtl.data.load_cache import cache_loaded_tasks
from t2t_mtl.data.registry import build_task_selectors
from t2t_mtl.errors import UserError
from t2t_mtl.progress import track_progress
from t2t_mtl.reporting.tuning import TUNED_SETTINGS
from t2t_mtl.runs.baselines import BASELINE_NAME
from t2t_mtl.runs.directory import Run
from t2t_mtl.runs.grouping import group_by
from t2t_mtl.runs.study_record import RunRole
from t2t_mtl.studies.sweep.candidates import CandidateLoader, compute_candidate_hash
from t2t_mtl.studies.sweep.directory_names import (
    FORGETTING_DIRECTORY_NAME,
    STAGE_DIRECTORY_NAME,
    TRIAL_DIRECTORY_NAME,
    compute_short_hash,
    make_directory_name,
)
from t2t_mtl.studies.sweep.experiment import Candidate, Experiment, SweepRun, find_tuned_names
from t2t_mtl.studies.sweep.run_resolution import resolve_run
from t2t_mtl.studies.sweep.stages import build_forgetting_config, find_abandoned_tasks, validate_stages
from t2t_mtl.studies.sweep.started_runs import (
    avoid_legacy_directory,
    find_legacy_seeds,
    find_started_runs,
    list_legacy_baselines,
)
from t2t_mtl.studies.sweep.tuning import build_trial_config, validate_tunable
from t2t_mtl.studies.sweep.variants import ExpandedStudy, Variant, expand_study


@cache_loaded_tasks()
def plan_runs(config: SweepConfig, sweep_directory: Path) -> list[SweepRun]:
    """Return every run of `config.study`, each after its dependencies, and resolved if these are complete.

    Runs are ordered by seed, so that an interrupted sweep has complete comparisons. Within a seed, joint runs
    precede baselines. Raise `UserError` if a variant is invalid, or if its directory holds a different run.
    """
    study = expand_study(config)
    planner = _Planner(study, sweep_directory)
    # Shorter chains come first, because a whole variant can be the first stage of another.
    variants = sorted(_add_dev_to_grids(study.variants, sweep_directory), key=lambda item: len(item.stages))
    with track_progress("Validating the study", len(variants)) as progress_bar:
        for variant in variants:
            try:
                planner.add_variant(variant)
            except UserError as error:
                raise UserError(f"{variant.config.name}: {error}") from error
            progress_bar.advance()
    sweep_runs = list(planner.runs.values())
    if len(sweep_runs) > MAX_RUN_COUNT:
        raise UserError(f"The study has more than {MAX_RUN_COUNT:,} runs. Split it into several studies.")
    for sweep_run in sweep_runs:
        if all(dependency.is_complete for dependency in sweep_run.dependencies):
            resolve_run(sweep_run)
    if study.has_baselines:
        sweep_runs += list_legacy_baselines(sweep_directory, study.seeds)
    return sorted(sweep_runs, key=lambda run: (study.seeds.index(run.seed), _is_baseline(run)))


def _is_baseline(sweep_run: SweepRun) -> bool:
    experiment = sweep_run.experiment
    return experiment is None or experiment.directory.parts[0] == BASELINE_NAME


class _Planner:
    """Collects the runs of variants. A stage, baseline or trial that several need is planned once."""

    def __init__(self, study: ExpandedStudy, sweep_directory: Path):
        self.runs: dict[Path, SweepRun] = {}
        self._study = study
        self._sweep_directory = sweep_directory
        self._loader = CandidateLoader()
        self._entries: dict[str, Experiment] = {}
        """By `method_id`."""
        self._shared_experiments: dict[Path, Experiment] = {}
        """The stages and baselines, by directory."""

    def add_variant(self, variant: Variant) -> None:
        stages = [self._loader.load_candidates(configs) for configs in variant.stages]
        validate_stages(stages)
        parent = None
        for candidates in stages[:-1]:
            parent = self._add_stage(candidates, parent)
        entry = Experiment(
            role="entry",
            directory=variant.directory,
            method_id=_compute_method_id(stages[-1], parent),
            candidates=stages[-1],
            parent=parent,
            variant_index=variant.index,
        )
        self._entries.setdefault(entry.method_id, entry)
        config = variant.config
        is_trained = isinstance(config, TrainConfig)
        depends_on_seed = is_trained or (config.shots and config.shot_seed is None)
        self._add_runs(entry, self._study.seeds if depends_on_seed else self._study.seeds[:1])
        self._add_forgetting_runs(entry)
        if self._study.has_baselines and is_trained:
            self._add_baselines(entry, is_task_group=variant.is_task_group)

    def _add_stage(self, candidates: list[Candidate], parent: Experiment | None) -> Experiment:
        stem = Path(STAGE_DIRECTORY_NAME, _make_directory_stem(candidates[0].tasks[0].name))
        stage = self._get_shared_experiment("stage", stem, candidates, parent)
        # An equal entry replaces the stage, unless it was added to the study after the stage had started.
        if stage.method_id in self._entries and not (self._sweep_directory / stage.directory).exists():
            return self._entries[stage.method_id]
        self._add_runs(stage, self._study.seeds)
        return stage

    def _add_baselines(self, entry: Experiment, *, is_task_group: bool) -> None:
        first_stage, *_ = *entry.earlier_stages, entry
        baselines = self._loader.build_baselines(entry.candidates, first_stage.candidates[0].config)
        if len(baselines) == 1 and not is_task_group and entry.parent is None:
            return
        # A new baseline cannot match a joint run of an earlier protocol.
        legacy_seeds = find_legacy_seeds(self._sweep_directory / entry.directory)
        for task_name, candidates in baselines.items():
            stem = Path(BASELINE_NAME, _make_directory_stem(task_name))
            baseline = self._get_shared_experiment("entry", stem, candidates, parent=None)
            self._add_runs(baseline, [seed for seed in self._study.seeds if seed not in legacy_seeds])
            # Any other baseline is matched by its settings.
            if entry.trials or entry.parent:
                entry.baseline_ids[task_name] = baseline.method_id

    def _get_shared_experiment(
        self, role: RunRole, stem: Path, candidates: list[Candidate], parent: Experiment | None
    ) -> Experiment:
        """Return the experiment of `candidates`, whose directory is `stem` followed by a hash.

        The hash omits the values of the tuned settings, so that adding a value renames no directory.
        """
        method_id = _compute_method_id(candidates, parent)
        tuned_names = find_tuned_names(candidates)
        directory_hash = compute_candidate_hash(candidates[0], omitted_names=tuned_names)
        if tuned_names or parent:
            parent_directory = parent.directory.as_posix() if parent else None
            directory_hash = compute_short_hash(json.dumps([directory_hash, tuned_names, parent_directory]))
        directory = avoid_legacy_directory(Path(f"{stem}-{directory_hash}"), self._sweep_directory)
        if (other := self._shared_experiments.get(directory)) and other.method_id != method_id:
            directory = Path(f"{directory}-{method_id}")
        experiment = Experiment(
            role=role, directory=directory, method_id=method_id, candidates=candidates, parent=parent
        )
        return self._shared_experiments.setdefault(directory, experiment)

    def _add_runs(self, experiment: Experiment, seeds: list[int]) -> None:
        if seeds and len(experiment.candidates) > 1 and not experiment.trials:
            self._add_trials(experiment, seeds[0])
        for seed in seeds:
            experiment.runs[seed] = self._add_run(
                experiment.directory, experiment.candidates[0].config, experiment.role, seed, experiment
            )

    def _add_trials(self, experiment: Experiment, seed: int) -> None:
        for candidate, settings in zip(experiment.candidates, experiment.tuned_settings, strict=True):
            validate_tunable(candidate)
            label = ", ".join(f"{name}={value}" for name, value in settings.items())
            directory = Path(TRIAL_DIRECTORY_NAME, experiment.directory, make_directory_name(label))
            config = build_trial_config(candidate.config)
            experiment.trials.append(self._add_run(directory, config, "trial", seed, experiment))

    def _add_forgetting_runs(self, entry: Experiment) -> None:
        for stage_number, stage in enumerate(entry.earlier_stages, start=1):
            stage_config = stage.candidates[0].config
            selectors = build_task_selectors(stage_config.tasks)
            task_selectors = [selectors[task_name] for task_name in find_abandoned_tasks(stage, entry)]
            if not task_selectors:
                continue
            config = build_forgetting_config(stage_config, task_selectors, entry.candidates[0].config.name)
            directory = Path(FORGETTING_DIRECTORY_NAME, entry.directory, f"stage-{stage_number}")
            for seed, entry_run in entry.runs.items():
                forgetting_run = self._add_run(directory, config, "forgetting", seed, stage)
                forgetting_run.parent = entry_run
                entry_run.forgetting_runs[stage] = forgetting_run

    def _add_run(
        self, directory: Path, config: RunSettings, role: RunRole, seed: int, experiment: Experiment
    ) -> SweepRun:
        path = self._sweep_directory / directory / f"seed-{seed}"
        sweep_run = SweepRun(
            config=config.model_copy(update={"seed": seed, "log_dir": path}),
            run=Run(path),
            role=role,
            seed=seed,
            experiment=experiment,
            parent=experiment.parent.runs[seed] if experiment.parent else None,
        )
        return self.runs.setdefault(path, sweep_run)


def _make_directory_stem(task_name: str) -> str:
    return make_directory_name(task_name.replace("/", "-"))


def _compute_method_id(candidates: list[Candidate], parent: Experiment | None) -> str:
    hashes = [compute_candidate_hash(candidate) for candidate in candidates]
    return compute_short_hash(json.dumps([hashes, parent.method_id if parent else None]))


def _add_dev_to_grids(variants: list[Variant], sweep_directory: Path) -> Iterator[Variant]:
    """Yield `variants`. Those that differ from another only in hyperparameters are also scored on dev."""
    ignored_names = TUNED_SETTINGS | TrainConfig.find_settings(SettingRole.EXECUTION)
    grids = group_by(variants, lambda variant: variant.config.model_dump_json(exclude=ignored_names))
    grid_directories = {variant.directory for grid in grids if len(grid) > 1 for variant in grid}
    for variant in variants:
        splits = variant.config.eval_splits
        if variant.directory not in grid_directories or "dev" in splits:
            yield variant
            continue
        started_runs = find_started_runs(sweep_directory / variant.directory)
        if any("dev" not in run.config.eval_splits for run in started_runs):
            yield variant
            continue
        *earlier_stages, configs = variant.stages
        configs = [config.model_copy(update={"eval_splits": ["dev", *splits]}) for config in configs]
        yield replace(variant, stages=[*earlier_stages, configs])
