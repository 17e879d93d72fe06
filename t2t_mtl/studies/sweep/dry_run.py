"""Estimate the duration of each run of a sweep, from one measurement for each set of similar runs."""

from collections.abc import Hashable
from functools import cache
from statistics import fmean

from t2t_mtl.config.base import SettingRole
from t2t_mtl.config.settings import RunSettings, TrainConfig
from t2t_mtl.data.registry import resolve_tasks
from t2t_mtl.distributed.context import translate_runtime_errors
from t2t_mtl.kernels.device import retain_heap_memory
from t2t_mtl.progress import track_progress
from t2t_mtl.runs.baselines import BASELINE_NAME
from t2t_mtl.runs.grouping import group_by
from t2t_mtl.studies.sweep.experiment import SweepRun
from t2t_mtl.studies.sweep.time_estimator import Duration, RunTimeEstimator, TaskNames
from t2t_mtl.studies.sweep.tuning import build_trial_config


@translate_runtime_errors()
@retain_heap_memory()
def estimate_runs(sweep_runs: list[SweepRun]) -> None:
    """Set each run's `estimated_seconds`. Before its trials have finished, that is a mean over candidates."""
    configs_by_run = {sweep_run: _list_timed_configs(sweep_run) for sweep_run in sweep_runs}
    durations = iter(
        _estimate_durations([config for configs in configs_by_run.values() for config in configs])
    )
    for sweep_run, configs in configs_by_run.items():
        sweep_run.estimated_seconds = fmean([_sum_seconds(sweep_run, next(durations)) for _ in configs])


def _list_timed_configs(sweep_run: SweepRun) -> list[RunSettings]:
    configs = sweep_run.candidate_configs
    return list(map(build_trial_config, configs)) if sweep_run.role == "trial" else configs


def _sum_seconds(sweep_run: SweepRun, duration: Duration) -> float:
    """Return the part of `duration`, that of a whole run with its settings, which `sweep_run` executes."""
    scoring_seconds = duration.scoring_seconds
    if sweep_run.role in ("trial", "forgetting"):
        scored_names = {task.name for task in resolve_tasks(sweep_run.config.tasks)}
        scoring_seconds = {name: value for name, value in scoring_seconds.items() if name in scored_names}
    reuses_trial = any(trial.seed == sweep_run.seed for trial in sweep_run.trials)
    is_trained = sweep_run.role != "forgetting" and not reuses_trial
    return (duration.training_seconds if is_trained else 0.0) + sum(scoring_seconds.values())


def _estimate_durations(configs: list[RunSettings]) -> list[Duration]:
    """Configs that agree in the `SettingRole.THROUGHPUT` settings share a measurement of their tasks."""
    durations = {}

    @cache
    def resolve_names(*names: str) -> list[str]:
        return [task.name for task in resolve_tasks(names)]

    # Baselines come last, because the measurement of their joint run covers their tasks.
    ordered_indices = sorted(
        range(len(configs)), key=lambda index: (configs[index].name == BASELINE_NAME, configs[index].name)
    )
    with track_progress("Timing", len(configs)) as progress_bar:
        for indices in group_by(ordered_indices, lambda index: _get_throughput_key(configs[index])):
            estimator = None
            for index in indices:
                config = configs[index]
                task_names = TaskNames(resolve_names(*config.tasks), resolve_names(*config.eval_tasks))
                if estimator is None or not estimator.supports_tasks(task_names):
                    estimator = _build_estimator(config, [configs[other_index] for other_index in indices])
                durations[index] = estimator.estimate_duration(config, task_names)
                progress_bar.advance()
    return [durations[index] for index in range(len(configs))]


def _get_throughput_key(config: RunSettings) -> Hashable:
    # The number of templates is read from the measured tasks.
    names = TrainConfig.find_settings(SettingRole.THROUGHPUT)
    template_style = config.prompt_style if config.eval_templates == "all" else None
    return config.model_dump_json(include=names), template_style


def _build_estimator(config: RunSettings, similar_configs: list[RunSettings]) -> RunTimeEstimator:
    """Measure `config` on the tasks of all `similar_configs` with its name: its task groups and stages."""
    related_configs = [other for other in similar_configs if other.name == config.name]
    settings: dict[str, object] = {
        "tasks": list(dict.fromkeys(task for other in related_configs for task in other.tasks)),
        "eval_tasks": list(dict.fromkeys(task for other in related_configs for task in other.eval_tasks)),
        "eval_splits": list(dict.fromkeys(split for other in similar_configs for split in other.eval_splits)),
    }
    return RunTimeEstimator(config.model_copy(update=settings))
