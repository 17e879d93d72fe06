"""The plan of a sweep: its models, and the runs that train, tune and score them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from t2t_mtl.config.base import SettingRole
from t2t_mtl.config.settings import RunSettings
from t2t_mtl.data.task import Task
from t2t_mtl.pretrained.model_source import ModelSource
from t2t_mtl.runs.directory import Run
from t2t_mtl.runs.schema import JsonObject
from t2t_mtl.runs.study_record import RunRole, read_study_record

type RunStatus = Literal["done", "diverged", "failed", "started", "pending"]


@dataclass(frozen=True)
class Candidate:
    """One combination of the values of `tune`, with its inputs as if training began at the initial model."""

    config: RunSettings
    tasks: list[Task]
    source: ModelSource | None


def find_tuned_names(candidates: list[Candidate]) -> list[str]:
    """Return the settings in which `candidates` differ."""
    excluded_names = candidates[0].config.find_settings(SettingRole.EXECUTION)
    first_values, *other_values = (
        candidate.config.model_dump(exclude=excluded_names) for candidate in candidates
    )
    return [
        name for name, value in first_values.items() if any(values[name] != value for values in other_values)
    ]


@dataclass(eq=False, kw_only=True)
class Experiment:
    """One model, which is trained with each seed."""

    role: RunRole
    directory: Path
    """The parent of the seeds' run directories, relative to the sweep directory."""
    method_id: str
    candidates: list[Candidate]
    parent: "Experiment | None" = None
    """The previous stage."""
    variant_index: int | None = None
    baseline_ids: dict[str, str] = field(default_factory=dict)
    runs: "dict[int, SweepRun]" = field(default_factory=dict)
    """By seed."""
    trials: "list[SweepRun]" = field(default_factory=list)
    """One for each of `candidates`, if there are several."""

    @cached_property
    def tuned_settings(self) -> list[JsonObject]:
        """For each of `candidates`, the values that distinguish it."""
        names = set(find_tuned_names(self.candidates))
        return [candidate.config.model_dump(mode="json", include=names) for candidate in self.candidates]

    @property
    def earlier_stages(self) -> "list[Experiment]":
        return [*self.parent.earlier_stages, self.parent] if self.parent else []


@dataclass(eq=False, kw_only=True)
class SweepRun:
    config: RunSettings
    """Until `is_resolved`, it has the first value of each tuned setting, and the initial model."""
    run: Run
    role: RunRole = "entry"
    seed: int = 0
    error: str | None = None
    estimated_seconds: float | None = None
    """The duration of the run from its first step. Set by a dry run, for unfinished runs."""
    is_resolved: bool = False
    experiment: Experiment | None = field(default=None, repr=False)
    """For a forgetting run, the earlier stage whose tasks it scores. None for a legacy baseline."""
    parent: "SweepRun | None" = field(default=None, repr=False)
    """The run whose model this one starts from, or evaluates."""
    forgetting_runs: "dict[Experiment, SweepRun]" = field(default_factory=dict, repr=False)
    """By earlier stage."""
    selected_trial: "SweepRun | None" = field(default=None, repr=False)

    @property
    def status(self) -> RunStatus:
        if self.error:
            return "failed"
        if self.run.is_finished:
            return "done"
        if self.role == "trial" and read_study_record(self.run).has_diverged:
            return "diverged"
        return "started" if self.run.is_started else "pending"

    @property
    def is_complete(self) -> bool:
        """Whether nothing remains to be run or validated."""
        return self.is_resolved and self.status in ("done", "diverged")

    @property
    def trials(self) -> "list[SweepRun]":
        """The trials that select the settings of this run."""
        return self.experiment.trials if self.experiment and self.role != "trial" else []

    @property
    def dependencies(self) -> "list[SweepRun]":
        return [self.parent, *self.trials] if self.parent else self.trials

    @property
    def candidate_configs(self) -> list[RunSettings]:
        """The settings that the run can still get, each with the initial model, which exists already."""
        if self.experiment is None:
            return [self.config]
        configs = [candidate.config for candidate in self.experiment.candidates]
        trial = self if self.role == "trial" else self.selected_trial
        return [configs[self.experiment.trials.index(trial)]] if trial else configs

    def iterate_ancestors(self) -> "Iterator[SweepRun]":
        if self.parent:
            yield self.parent
            yield from self.parent.iterate_ancestors()
