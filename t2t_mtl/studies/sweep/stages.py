"""How a stage continues the one before, and how its forgetting is measured."""

from t2t_mtl.config.settings import ConflictSettings, EvaluateConfig, RunSettings, TrainConfig
from t2t_mtl.errors import UserError
from t2t_mtl.runs.schema import JsonObject
from t2t_mtl.studies.sweep.experiment import Candidate, Experiment, SweepRun


def validate_stages(stages: list[list[Candidate]]) -> None:
    """Raise `UserError` if one of `stages` trains on a task that it or another stage only evaluates."""
    tasks = [task for candidates in stages for task in candidates[0].tasks]
    trained_names = {task.name for task in tasks if "train" in task.splits}
    for task in tasks:
        if task.is_evaluation_only and task.name in trained_names:
            raise UserError(
                f"{task.name} is in eval_tasks, but another stage trains on it. Remove it from eval_tasks: "
                "the tasks of earlier stages are scored anyway, to measure forgetting."
            )


def continue_from_run(config: RunSettings, parent: SweepRun) -> RunSettings:
    """Return `config` with the model of `parent` as its initial model."""
    settings: JsonObject = {"model": str(parent.run.path), "model_revision": None}
    if isinstance(config, TrainConfig) and config.lora_rank and getattr(parent.config, "lora_rank", 0):
        # The adapter that is trained further determines these.
        settings |= {"lora_alpha": None, "lora_modules": []}
    return config.model_copy(update=settings)


def find_abandoned_tasks(stage: Experiment, entry: Experiment) -> list[str]:
    """Return the scored tasks that `stage` trains on, and no later stage up to `entry` does.

    The result is empty if a later stage has another family, whose model cannot predict these tasks.
    """
    chain = [*entry.earlier_stages, entry]
    own_stages = chain[chain.index(stage) :]
    candidates = [candidate for experiment in own_stages for candidate in experiment.candidates]
    if len({candidate.config.family for candidate in candidates}) > 1:
        return []
    first, *later = (experiment.candidates[0] for experiment in own_stages)
    later_names = {task.name for candidate in later for task in candidate.tasks}
    return [
        task.name
        for task in first.tasks
        if not task.is_evaluation_only
        and task.trained_as not in later_names
        and task.splits.keys() & set(first.config.eval_splits)
    ]


def build_forgetting_config(stage_config: RunSettings, tasks: list[str], name: str | None) -> EvaluateConfig:
    """Return the settings that score `tasks` exactly as the run `stage_config` scored them."""
    shared_names = EvaluateConfig.model_fields.keys() & TrainConfig.model_fields.keys()
    settings = stage_config.model_dump(include=shared_names - ConflictSettings.model_fields.keys())
    return EvaluateConfig.model_validate(settings | {"tasks": tasks, "eval_tasks": [], "name": name})
