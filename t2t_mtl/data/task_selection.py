"""The task definitions that a command's settings select, and the checks that need no data."""

from collections.abc import Sequence

from t2t_mtl.config.settings import DataSettings, SamplingSettings
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.registry import resolve_tasks
from t2t_mtl.errors import UserError


def resolve_run_tasks(settings: DataSettings) -> list[TaskDefinition]:
    """Return the definitions of `settings.tasks`, followed by those of `settings.eval_tasks`."""
    definitions = resolve_tasks(settings.tasks)
    evaluated_definitions = resolve_tasks(settings.eval_tasks)
    task_names = {definition.name for definition in definitions}
    if isinstance(settings, SamplingSettings):
        for definition in evaluated_definitions:
            _validate_evaluated_task(definition, task_names, settings)
    return [*definitions, *(task for task in evaluated_definitions if task.name not in task_names)]


def _validate_evaluated_task(
    definition: TaskDefinition, task_names: set[str], settings: DataSettings
) -> None:
    if definition.name in task_names:
        raise UserError(
            f"{definition.name} is in both --tasks and --eval-tasks, which are never trained on. Remove it "
            "from one of them."
        )
    if not settings.family_spec.has_shared_decoder and definition.trained_as not in task_names:
        raise UserError(
            f"The {settings.family} family has no trained head for {definition.name}, which is in "
            "--eval-tasks. Use --family text-to-text, or move the task to --tasks."
        )


def validate_family_support(definitions: Sequence[TaskDefinition], settings: DataSettings) -> None:
    """Raise `UserError` if `settings.family` cannot represent one of the tasks, or the shots."""
    family_spec = settings.family_spec
    if settings.shots and not family_spec.has_verbalizers:
        raise UserError(
            f"shots={settings.shots} writes each example's target as text, which the {settings.family} "
            "family does not use. Omit --shots, or use --family text-to-text."
        )
    for definition in definitions:
        kind_spec = definition.kind_spec
        if not family_spec.has_backbone and (kind_spec.has_choices or kind_spec.has_list_target):
            raise UserError(
                f"{definition.name} is a {definition.kind} task, and the {settings.family} family predicts "
                "only one class or one number for each row. Choose another --family."
            )
