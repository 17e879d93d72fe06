"""The schema of study files, and the settings of sweep, leaderboard and report."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from t2t_mtl.config.base import ArgumentKind, SettingGroup, StrictModel
from t2t_mtl.config.settings import AbsolutePath, BackboneName, EngineName, NameOrPath

MAX_RUN_COUNT = 10_000
MAX_STAGE_COUNT = 100


def _normalize_setting_names(settings: Any) -> Any:
    """Replace hyphens by underscores in the keys of `settings`. An empty YAML value is an empty mapping."""
    if settings is None:
        return {}
    if not isinstance(settings, dict):
        return settings
    return {str(name).replace("-", "_"): value for name, value in settings.items()}


type TableFormat = Literal["markdown", "csv", "latex", "json"]
type CellFormat = Literal["interval", "mean-std"]
# fmt: off
type TableName = Literal[
    "scores", "differences", "transfer", "templates", "forgetting", "tuning", "conflict", "invalid",
    "ablation", "classes", "confusion",
]
# fmt: on
type SettingValues = Annotated[dict[str, Any], BeforeValidator(_normalize_setting_names)]
type SettingGrid = Annotated[
    dict[str, Annotated[list[Any], Field(min_length=1)]], BeforeValidator(_normalize_setting_names)
]


class Study(StrictModel):
    """A study file. Every variant is run at every point of the grid, with every seed."""

    description: str = ""
    base: SettingValues = {}
    grid: SettingGrid = {}
    tune: SettingGrid = {}
    """The values among which dev scores choose, for each method."""
    stages: Annotated[list[SettingValues], Field(max_length=MAX_STAGE_COUNT)] = []
    """The settings of consecutive runs, each of which starts from the model of the one before."""
    variants: dict[str, SettingValues] = {}
    seeds: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] | None = None
    baselines: bool = False

    @field_validator("seeds", mode="before")
    @classmethod
    def _expand_seed_count(cls, seeds: Any) -> Any:
        if not isinstance(seeds, int | str):
            return seeds
        if not str(seeds).isdecimal() or not 0 < int(seeds) <= MAX_RUN_COUNT:
            raise ValueError(f"expected a list such as [0, 1, 2], or a count from 1 to {MAX_RUN_COUNT:,}.")
        return list(range(int(seeds)))

    @field_validator("seeds")
    @classmethod
    def _validate_unique_seeds(cls, seeds: list[int] | None) -> list[int] | None:
        if seeds and len(set(seeds)) < len(seeds):
            raise ValueError("a seed occurs twice.")
        return seeds

    @model_validator(mode="after")
    def _validate_tuned_settings(self) -> Self:
        if names := self.grid.keys() & self.tune.keys():
            raise ValueError(f"{min(names)} is in both grid and tune. Remove it from one.")
        return self


class SweepConfig(StrictModel):
    """Train the unfinished runs of a study file, and print their leaderboard."""

    study: Annotated[AbsolutePath | Study, ArgumentKind.POSITIONAL] = Field(description="study file")
    log_dir: AbsolutePath | None = Field(
        None, description="parent directory of the runs (default: runs/ and the study file's name)"
    )
    dry_run: bool = Field(
        default=False, description="list the runs, and estimate their duration from a few steps"
    )
    jobs: int | None = Field(
        None,
        ge=1,
        le=256,
        description="number of concurrent runs (default: 1 to 4 per GPU, by memory and cores; "
        "1 without a GPU)",
    )
    part: str = Field("1/1", description="shard of the runs to train, such as 3/8 for one job of an array")
    keep_models: bool = Field(default=True, description="keep the weights of finished runs")
    data_dir: Annotated[AbsolutePath | None, SettingGroup.STUDY_OVERRIDES] = Field(
        None, description="directory with local copies of tasks"
    )
    model: Annotated[NameOrPath | None, SettingGroup.STUDY_OVERRIDES] = Field(
        None, description="Hub id, model directory or run directory"
    )
    steps: Annotated[int | None, SettingGroup.STUDY_OVERRIDES] = Field(
        None, ge=1, description="number of optimizer steps, for a short test"
    )
    eval_limit: Annotated[int | None, SettingGroup.STUDY_OVERRIDES] = Field(
        None, ge=1, description="evaluate a fixed random sample of N examples of each split"
    )
    backbone: Annotated[BackboneName | None, SettingGroup.STUDY_OVERRIDES] = Field(
        None, description="implementation of the network, as in train"
    )
    engine: Annotated[EngineName | None, SettingGroup.STUDY_OVERRIDES] = Field(
        None, description="execution engine, as in train"
    )

    @field_validator("part")
    @classmethod
    def _validate_part(cls, part: str) -> str:
        match = re.fullmatch(r"(?P<index>[0-9]{1,6})/(?P<count>[0-9]{1,6})", part)
        if not match or not 1 <= int(match["index"]) <= int(match["count"]):
            raise ValueError("expected a part and the number of parts, from 1/8 to 8/8.")
        return part


class ComparisonSettings(StrictModel):
    """The settings that select the runs and the split to compare."""

    folders: Annotated[list[AbsolutePath], ArgumentKind.POSITIONAL] = Field(
        min_length=1, description="run directories, or directories that contain runs"
    )
    split: Literal["dev", "test"] = Field("test", description="split whose scores are compared")
    metric: str | None = Field(
        None, description="metric to compare, in the tasks that have it (default: each task's first)"
    )
    cell: CellFormat = Field(
        "interval",
        description="what follows a mean: its 95% confidence interval, or the standard deviation over seeds",
    )


class LeaderboardConfig(ComparisonSettings):
    """Rank runs, with 95% confidence intervals, paired tests and transfer."""

    format: TableFormat = Field("markdown", description="output format of the tables")
    table: TableName | None = Field(
        None, description="show only this table (default: all except classes and confusion)"
    )
    ablation: bool = Field(
        default=False, description="show only the table of prompt style by label style, and their effects"
    )


class ReportConfig(ComparisonSettings):
    """Write one offline HTML page with the tables, curves, gradient conflict, audit and errors of runs."""

    output: AbsolutePath = Field(description="HTML file to write")
    figures: AbsolutePath | None = Field(None, description="directory to export the plots to, as PNG and PDF")
