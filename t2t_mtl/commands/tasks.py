"""The `tasks` command, which inspects tasks without training. It does not import torch.

The data pipeline is imported inside the functions, so that `tasks list` needs neither Arrow nor transformers.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from t2t_mtl.config.settings import SamplingSettings, Split, TasksConfig, TrainConfig
from t2t_mtl.config.task import MULTIPROMPT, TaskDefinition
from t2t_mtl.data.registry import list_builtin_files, load_builtin_suites, resolve_tasks
from t2t_mtl.errors import UserError

if TYPE_CHECKING:
    from t2t_mtl.data.features.base import Featurizer
    from t2t_mtl.data.task import Task
    from t2t_mtl.pretrained.model_source import ModelSource

type Record = dict[str, Any]

_INSPECTED_SPLITS: Sequence[Split] = ("train", "dev", "test")
# The prompt styles that are generated for a task whose definition is inferred from its data.
_INFERRED_PROMPT_STYLES = ["sentence", "integers", "bins", MULTIPROMPT]


def inspect_tasks(config: TasksConfig) -> list[Record]:
    """Run `config.action` and return JSON-compatible records.

    There is one record per task for `list` and `audit`, one per example for `show`, and one per split and
    prompt for `prepare`.
    """
    actions: dict[str, Callable[[TasksConfig], list[Record]]] = {
        "list": _list_tasks,
        "show": _show_examples,
        "audit": _audit_tasks,
        "prepare": _prepare_training,
    }
    return actions[config.action](config)


def _list_tasks(config: TasksConfig) -> list[Record]:
    names = config.tasks or [name for name in list_builtin_files() if "/" in name]
    definitions = resolve_tasks(names)
    suites = load_builtin_suites()
    return [
        {
            "task": definition.name,
            "suite": next((suite.name for suite in suites if definition.name in suite.tasks), ""),
            "kind": definition.kind,
            "metrics": definition.metric_names,
            "prompt_styles": _list_prompt_styles(definition),
            "description": definition.description,
        }
        for definition in definitions
    ]


def _list_prompt_styles(definition: TaskDefinition) -> list[str]:
    names = ["default", *definition.prompts, "canonical"]
    if not definition.is_fully_specified:
        names += _INFERRED_PROMPT_STYLES
    elif definition.multiprompt:
        names.append(MULTIPROMPT)
    return list(dict.fromkeys(names))


def _show_examples(config: TasksConfig) -> list[Record]:
    from t2t_mtl.data.task import load_task

    records = []
    for definition in resolve_tasks(config.tasks):
        split = config.split or next(iter(definition.source.splits))
        task = load_task(definition, config, [split])
        if split not in task.splits:
            raise UserError(f"{task.name} has no {split} split. Choose another with --split.")
        records += _render_examples(task, split, config.rows)
    return records


def _render_examples(task: "Task", split: Split, row_count: int) -> list[Record]:
    from t2t_mtl.data.prompting.formats import render_targets

    full_table = task.splits[split]
    first_rows = full_table.select_first_rows(row_count)
    records = []
    for task_format in task.formats:
        prompt = task_format.prompt
        table = task_format.select_applicable_rows(first_rows)
        targets = render_targets(task_format, table) if full_table.is_labeled else None
        row_options = prompt.render_options(table) if prompt.has_options else None
        for index, input_text in enumerate(prompt.render_inputs(table.table)):
            record = {
                "task": task.name,
                "split": split,
                "index": int(table.row_indices[index]),
                "prompt": task_format.name,
                "input": input_text,
                "target": None if targets is None else targets[index],
            }
            if row_options is not None:
                record["options"] = row_options[index]
            if prompt.shot_count:
                shots = prompt.select_shots(int(table.input_keys[index]))
                record["shots"] = [{"input": shot.input_text, "target": shot.target_text} for shot in shots]
            records.append(record)
    return records


def _resolve_source(config: TasksConfig) -> "ModelSource":
    from t2t_mtl.pretrained.model_source import resolve_model_source

    return resolve_model_source(config.model, config.model_revision)


def _build_featurizer(tasks: list["Task"], config: TasksConfig, source: "ModelSource") -> "Featurizer":
    """Return the featurizer that training on `tasks` would use."""
    from t2t_mtl.data.features.builder import build_training_featurizer
    from t2t_mtl.pretrained.model_settings import resolve_model_settings

    explicit_names = config.model_fields_set & set(SamplingSettings.model_fields)
    train_config = resolve_model_settings(TrainConfig(**config.model_dump(include=explicit_names)), source)
    return build_training_featurizer(tasks, train_config, source)


def _audit_tasks(config: TasksConfig) -> list[Record]:
    from t2t_mtl.data.audit import audit_tasks
    from t2t_mtl.data.task import load_tasks

    tasks = load_tasks(config, _INSPECTED_SPLITS)
    featurizer = None
    # A numeric schema is not fitted, so that the audit also describes tables which that family would reject.
    if config.family_spec.has_backbone:
        featurizer = _build_featurizer(tasks, config, _resolve_source(config))
    return [dict(record) for record in audit_tasks(tasks, config, featurizer)]


def _prepare_training(config: TasksConfig) -> list[Record]:
    """Download the data and the weights, and fill the token cache, so that training needs no network."""
    from t2t_mtl.data.features import token_cache
    from t2t_mtl.data.task import load_tasks

    if not config.family_spec.has_backbone:
        raise UserError(f"The {config.family} family has no tokens to prepare. Run train directly.")
    token_cache.validate_writable()
    tasks = load_tasks(config, _INSPECTED_SPLITS)
    source = _resolve_source(config)
    featurizer = _build_featurizer(tasks, config, source)
    for weights_source in filter(None, (source, source.adapter_base)):
        weights_source.fetch_weights()
    records = []
    for task in tasks:
        for split, table in task.splits.items():
            formats = task.formats if split == "train" else task.formats[:1]
            for task_format in formats:
                features = featurizer.encode_split(table, task_format.prompt)
                records.append(
                    {
                        "task": task.name,
                        "split": split,
                        "prompt": task_format.name,
                        "rows": len(table),
                        "tokens": len(features.inputs.values),
                        "truncated": int(features.truncated_mask.sum()),
                    }
                )
    return records
