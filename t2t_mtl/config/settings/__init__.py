"""The settings of train, evaluate, predict, submit and tasks.

A field's description is its text in `--help` and in `docs/settings.md`.
"""

from t2t_mtl.config.settings.data import (
    MAX_STEP_COUNT,
    MULTIPROMPT,
    NONLINEAR_DEFAULTS,
    TASKS_HELP,
    DataSettings,
    FileOptions,
    OverlapSettings,
    SamplingSettings,
    TasksConfig,
)
from t2t_mtl.config.settings.evaluation import ConflictSettings, EvaluateConfig, RunSettings
from t2t_mtl.config.settings.prediction import ModelSettings, PredictConfig, PredictionSettings, SubmitConfig
from t2t_mtl.config.settings.training import LoraSettings, NumericSettings, TrainConfig
from t2t_mtl.config.settings.value_types import (
    AbsolutePath,
    BackboneName,
    BalancerName,
    EngineName,
    EvaluationSplit,
    FamilyName,
    Mixing,
    NameOrPath,
    OptimizerName,
    Precision,
    ScheduleName,
    Split,
    TaskValues,
)

__all__ = [
    "MAX_STEP_COUNT",
    "MULTIPROMPT",
    "NONLINEAR_DEFAULTS",
    "TASKS_HELP",
    "AbsolutePath",
    "BackboneName",
    "BalancerName",
    "ConflictSettings",
    "DataSettings",
    "EngineName",
    "EvaluateConfig",
    "EvaluationSplit",
    "FamilyName",
    "FileOptions",
    "LoraSettings",
    "Mixing",
    "ModelSettings",
    "NameOrPath",
    "NumericSettings",
    "OptimizerName",
    "OverlapSettings",
    "Precision",
    "PredictConfig",
    "PredictionSettings",
    "RunSettings",
    "SamplingSettings",
    "ScheduleName",
    "Split",
    "SubmitConfig",
    "TaskValues",
    "TasksConfig",
    "TrainConfig",
]
