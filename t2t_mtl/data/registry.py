"""Resolve the names of tasks, suites and task files to task definitions."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

from t2t_mtl.config.base import load_yaml, validate_config
from t2t_mtl.config.data_source import FileSource
from t2t_mtl.config.metric import CALLABLE_PREFIX, get_metric_name, rename_metric
from t2t_mtl.config.task import SuiteDefinition, TaskDefinition
from t2t_mtl.data.load_cache import load_cached
from t2t_mtl.data.schema.default_metrics import infer_metric_keys
from t2t_mtl.errors import UserError, suggest_choices
from t2t_mtl.fingerprint import compute_sha256
from t2t_mtl.metrics.registry import EXTERNAL_PREFIX, validate_metrics

TASK_FILE_SUFFIXES = (".yaml", ".yml")
SELECTOR_SEPARATOR = "::"
"""`lab.yaml::lab/passed` selects one task of a file or suite that defines several."""

_MAX_VALUE_NAME_LENGTH = 60
_VALUE_HASH_LENGTH = 6
# A built-in metric, or a module that the `evaluate` project itself publishes.
_TRUSTED_METRIC_PATTERN = re.compile(r"(evaluate-metric/)?[\w-]+")


def resolve_tasks(names: Sequence[str]) -> list[TaskDefinition]:
    """Expand the `names` of tasks, suites and files into definitions, in order and without duplicates."""
    tasks: dict[str, TaskDefinition] = {}
    for name in names:
        for task in _expand_name(name, Path(), enclosing_suites=()):
            if tasks.setdefault(task.name, task) != task:
                raise UserError(f"Two different tasks are called {task.name}. Rename the one in {name}.")
    return list(tasks.values())


def list_builtin_files() -> dict[str, Path]:
    """Return the file of each built-in suite and task, keyed and sorted by name."""
    root = _get_builtin_directory()
    paths = {path.relative_to(root).with_suffix("").as_posix(): path for path in root.rglob("*.yaml")}
    return dict(sorted(paths.items()))


def load_builtin_suites() -> list[SuiteDefinition]:
    definitions = [load_definitions(path) for name, path in list_builtin_files().items() if "/" not in name]
    return [definition for definition in definitions if isinstance(definition, SuiteDefinition)]


def load_definitions(path: Path) -> list[TaskDefinition] | SuiteDefinition:
    """Load the suite at `path`, or its tasks: one for each of `targets` or value of `task_column`, or one.

    Relative paths in a task file are resolved against its directory.
    """
    content = load_yaml(path)
    if "tasks" in content:
        return validate_config(SuiteDefinition, content, str(path))
    return _build_tasks(_expand_task_column(content, path), path)


def build_undivided_tasks(content: dict[str, Any], path: Path) -> list[TaskDefinition]:
    """Return the tasks in the `content` of the task file `path`, not yet divided by `task_column`."""
    kinds = content.get("kind")
    if isinstance(kinds, dict) and kinds and content.get("task_column"):
        return _build_tasks([content | {"kind": kind} for kind in kinds.values()], path)
    return _build_tasks([content], path)


def _build_tasks(contents: list[dict[str, Any]], path: Path) -> list[TaskDefinition]:
    tasks = [
        validate_config(TaskDefinition, keys, str(path))
        for content in contents
        for keys in _expand_targets(content, path)
    ]
    for task in tasks:
        validate_metrics(task)
        _validate_prompts_use_inputs(task, path)
    if not path.resolve().is_relative_to(_get_builtin_directory().resolve()):
        # The resolver, which infers these keys for other tasks, never receives a fully specified one.
        tasks = [_apply_user_defaults(task) if task.is_fully_specified else task for task in tasks]
    return [_resolve_task_paths(task, path.parent) for task in tasks]


def is_task_file(name: str) -> bool:
    base_name, _, _ = name.partition(SELECTOR_SEPARATOR)
    return base_name.lower().endswith(TASK_FILE_SUFFIXES)


def make_task_name_portable(name: str, base_directory: Path = Path()) -> str:
    """Return a form of `name` that is valid in any working directory.

    A relative path in `name` is resolved against `base_directory`.
    """
    base_name, separator, task_name = name.partition(SELECTOR_SEPARATOR)
    if is_task_file(base_name):
        return f"{_resolve_definition_path(base_name, base_directory)}{separator}{task_name}"
    return f"{base_name.lower()}{separator}{task_name}"


def build_task_selectors(names: Sequence[str]) -> dict[str, str]:
    """Return, by task name, a portable name that selects only that task, for each task in `names`."""
    selectors = {}
    for name in names:
        portable_name = make_task_name_portable(name)
        base_name, _, _ = portable_name.partition(SELECTOR_SEPARATOR)
        tasks = resolve_tasks([name])
        for task in tasks:
            if not is_task_file(base_name):
                selectors[task.name] = task.name
            elif len(tasks) == 1:
                selectors[task.name] = portable_name
            else:
                selectors[task.name] = f"{base_name}{SELECTOR_SEPARATOR}{task.name}"
    return selectors


def _get_builtin_directory() -> Path:
    return Path(str(resources.files("t2t_mtl.builtin_tasks")))


def _expand_name(
    name: str, base_directory: Path, enclosing_suites: tuple[Path, ...]
) -> Iterator[TaskDefinition]:
    base_name, _, task_name = name.partition(SELECTOR_SEPARATOR)
    if task_name:
        tasks = {task.name: task for task in _expand_name(base_name, base_directory, enclosing_suites)}
        if task_name not in tasks:
            raise UserError(f"{base_name} has no task '{task_name}'. {suggest_choices(task_name, tasks)}")
        yield tasks[task_name]
        return

    path = _resolve_definition_path(name, base_directory)
    if path in enclosing_suites:
        raise UserError(f"The suite {path} includes itself. Remove it from its `tasks`.")
    definitions = load_cached(("definitions", path), partial(load_definitions, path))
    if isinstance(definitions, SuiteDefinition):
        # Without duplicates, which would multiply with each level of nested suites.
        for member_name in dict.fromkeys(definitions.tasks):
            yield from _expand_name(member_name, path.parent, (*enclosing_suites, path))
    else:
        yield from definitions


def _resolve_definition_path(name: str, base_directory: Path) -> Path:
    if is_task_file(name):
        return (base_directory / Path(name).expanduser()).resolve()
    builtin_files = list_builtin_files()
    if name.lower() in builtin_files:
        return builtin_files[name.lower()]
    if (base_directory / name).is_file():
        raise UserError(f"{name} is not a task file. Write a .yaml file that names it as its source.")
    raise UserError(f"There is no task or suite called '{name}'. {suggest_choices(name, builtin_files)}")


def _expand_task_column(content: dict[str, Any], path: Path) -> list[dict[str, Any]]:
    """Expand the `task_column` key in the `content` of a task file into the keys of one task for each value.

    The values are the keys of `kind` if that is a mapping, and are read from the data otherwise.
    """
    if content.get("task_column") is None:
        return [content]
    task = build_undivided_tasks(content, path)[0]
    if task.task_column == task.target:
        raise UserError(f"{path}: task_column is also the target, so each task would have only one answer.")
    if isinstance(content.get("kind"), dict):
        keys_by_value = {value: {"kind": kind} for value, kind in content["kind"].items()}
    else:
        from t2t_mtl.data.schema.task_column import find_task_values  # Imports Arrow, which is slow.

        keys_by_value = {value: {} for value in find_task_values(task)}
    values = [value or "" for value in keys_by_value]
    return [
        content
        | keys
        | {"name": f"{content['name']}/{name}", "where": task.where | {task.task_column: [value]}}
        for value, name, keys in zip(values, _build_value_names(values), keys_by_value.values(), strict=True)
    ]


def _build_value_names(values: list[str]) -> list[str]:
    """Return a distinct name for each value that is valid in a task name, and as a file name anywhere.

    A name that several values would share gets a hash of the value, so it does not depend on their order.
    """
    names = [re.sub(r"\W+", "_", value.lower())[:_MAX_VALUE_NAME_LENGTH].strip("_") for value in values]
    name_counts = Counter(names)
    return [
        name
        if name and name_counts[name] == 1
        else f"{name}_{compute_sha256(value, length=_VALUE_HASH_LENGTH)}"
        for name, value in zip(names, values, strict=True)
    ]


def _expand_targets(content: dict[str, Any], path: Path) -> list[dict[str, Any]]:
    """Expand the `targets` key in the unvalidated `content` of a task file into the keys of one task each."""
    target_kinds = content.get("targets")
    if target_kinds is None:
        return [content]
    if not isinstance(target_kinds, dict) or not target_kinds or "kind" in content or "target" in content:
        raise UserError(
            f"{path}: targets replaces the keys kind and target, as in "
            "`targets: {y1: classification, y2: regression}`."
        )
    shared_keys = {key: value for key, value in content.items() if key != "targets"}
    expanded_tasks = []
    for target, kind in target_kinds.items():
        task_keys = shared_keys | {"stacked": target_kinds, "kind": kind, "target": target}
        # A missing or invalid name is left for validation to report.
        if isinstance(content.get("name"), str):
            task_keys["name"] = content["name"] + "/" + re.sub(r"\W+", "_", target)
        expanded_tasks.append(task_keys)
    return expanded_tasks


def _validate_prompts_use_inputs(task: TaskDefinition, path: Path) -> None:
    """Reject a constant prompt. `TaskDefinition` accepts one, so that a run that stored one still opens."""
    for style_name, style in task.prompts.items():
        if not style.columns:
            raise UserError(
                f"{path}: prompts.{style_name} uses no input, so every example would have the same text. Put "
                f"a column name in single braces, as in {{{task.inputs[0]}}}. Doubled braces are literal."
            )


def _apply_user_defaults(task: TaskDefinition) -> TaskDefinition:
    prompts = {name: style.copy_with_significant_digits() for name, style in task.prompts.items()}
    return task.model_copy(update=infer_metric_keys(task) | {"prompts": prompts})


def _resolve_task_paths(task: TaskDefinition, base_directory: Path) -> TaskDefinition:
    source = task.source
    if isinstance(source, FileSource):
        source = source.resolve_paths(base_directory)
    metrics = [
        rename_metric(entry, _resolve_metric_path(task.name, get_metric_name(entry), base_directory))
        for entry in task.metrics
    ]
    return task.model_copy(update={"source": source, "metrics": metrics})


def _resolve_metric_path(task_name: str, metric_name: str, base_directory: Path) -> str:
    """Make the path of a local `evaluate` module absolute, and reject third-party modules on the Hub."""
    if metric_name.startswith(CALLABLE_PREFIX):
        return metric_name
    module_name = metric_name.removeprefix(EXTERNAL_PREFIX)
    module_path = base_directory / module_name
    if metric_name.startswith(EXTERNAL_PREFIX) and module_path.exists():
        return f"{EXTERNAL_PREFIX}{module_path.resolve()}"
    if not _TRUSTED_METRIC_PATTERN.fullmatch(module_name):
        raise UserError(
            f"{task_name}: there is no metric module {module_path}. A task file may not download third-party "
            "code from the Hub: download the module, review it, and specify its path."
        )
    return metric_name
