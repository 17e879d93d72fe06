"""A text-to-text multi-task benchmark suite. Each command is one function that takes one typed config.

Messages go to the `t2t_mtl` logger, which prints them to standard error from level INFO by default.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from t2t_mtl.progress import install_console_handler

if TYPE_CHECKING:
    from t2t_mtl.commands.evaluate import evaluate
    from t2t_mtl.commands.predict import TrainedModel, predict
    from t2t_mtl.commands.submit import submit
    from t2t_mtl.commands.tasks import inspect_tasks as tasks
    from t2t_mtl.commands.train import train
    from t2t_mtl.config.settings import EvaluateConfig, PredictConfig, SubmitConfig, TasksConfig, TrainConfig
    from t2t_mtl.config.studies import LeaderboardConfig, ReportConfig, Study, SweepConfig
    from t2t_mtl.config.transfer import FewshotConfig, GroupConfig, TaskonomyConfig
    from t2t_mtl.data.sources.in_memory import make_task
    from t2t_mtl.errors import UserError
    from t2t_mtl.reporting.conflict_plots import plot_conflict
    from t2t_mtl.reporting.html_report import write_report as report
    from t2t_mtl.reporting.leaderboard import build_leaderboard as leaderboard
    from t2t_mtl.runs.directory import Run
    from t2t_mtl.studies.fewshot.command import run_fewshot as fewshot
    from t2t_mtl.studies.sweep.command import sweep
    from t2t_mtl.studies.task_grouping import propose_groups as group
    from t2t_mtl.studies.taskonomy.command import run_taskonomy as taskonomy

__version__ = "0.4.0"

__all__ = [
    "EvaluateConfig",
    "FewshotConfig",
    "GroupConfig",
    "LeaderboardConfig",
    "PredictConfig",
    "ReportConfig",
    "Run",
    "Study",
    "SubmitConfig",
    "SweepConfig",
    "TaskonomyConfig",
    "TasksConfig",
    "TrainConfig",
    "TrainedModel",
    "UserError",
    "evaluate",
    "fewshot",
    "group",
    "leaderboard",
    "make_task",
    "plot_conflict",
    "predict",
    "report",
    "submit",
    "sweep",
    "taskonomy",
    "tasks",
    "train",
]

# Imported on first use, so that help and task listings start without torch.
_OBJECT_PATHS = {
    "EvaluateConfig": "config.settings:EvaluateConfig",
    "FewshotConfig": "config.transfer:FewshotConfig",
    "GroupConfig": "config.transfer:GroupConfig",
    "LeaderboardConfig": "config.studies:LeaderboardConfig",
    "PredictConfig": "config.settings:PredictConfig",
    "ReportConfig": "config.studies:ReportConfig",
    "Run": "runs.directory:Run",
    "Study": "config.studies:Study",
    "SubmitConfig": "config.settings:SubmitConfig",
    "SweepConfig": "config.studies:SweepConfig",
    "TaskonomyConfig": "config.transfer:TaskonomyConfig",
    "TasksConfig": "config.settings:TasksConfig",
    "TrainConfig": "config.settings:TrainConfig",
    "TrainedModel": "commands.predict:TrainedModel",
    "UserError": "errors:UserError",
    "evaluate": "commands.evaluate:evaluate",
    "fewshot": "studies.fewshot.command:run_fewshot",
    "group": "studies.task_grouping:propose_groups",
    "leaderboard": "reporting.leaderboard:build_leaderboard",
    "make_task": "data.sources.in_memory:make_task",
    "plot_conflict": "reporting.conflict_plots:plot_conflict",
    "predict": "commands.predict:predict",
    "report": "reporting.html_report:write_report",
    "submit": "commands.submit:submit",
    "sweep": "studies.sweep.command:sweep",
    "taskonomy": "studies.taskonomy.command:run_taskonomy",
    "tasks": "commands.tasks:inspect_tasks",
    "train": "commands.train:train",
}

install_console_handler()


def __getattr__(name: str) -> Any:
    if name not in _OBJECT_PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module_name, attribute_name = _OBJECT_PATHS[name].split(":")
    return getattr(import_module(f"{__name__}.{module_name}"), attribute_name)


def __dir__() -> list[str]:
    return __all__
