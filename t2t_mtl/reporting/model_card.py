"""The README.md of an exported model. Users' text appears only in escaped tables, never in code."""

from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import yaml

from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.pretrained.model_source import has_seen_tasks
from t2t_mtl.reporting.cells import DisplayTable, TableRow
from t2t_mtl.reporting.table_formats import format_markdown
from t2t_mtl.runs.identity import dump_identity_settings
from t2t_mtl.runs.schema import EvaluationRecord, JsonObject, Provenance
from t2t_mtl.runs.split_names import is_official_validation_set

_EXAMPLE_FILE = "model_card_example.txt"
_ALWAYS_LISTED_SETTINGS = ("family", "steps", "batch_size", "lr", "seed", "precision")
_USAGE_TEXT = """\
## Usage

`prompts.json` has each task's prompt, verbalizer and decoding settings. This code needs only transformers.
Call it as `predict(DIRECTORY, TASK, {COLUMN: VALUE})`. It does not truncate inputs to `max_input_tokens`, it
reads text that spells a special token as that token, and it accepts only the exact text of a label.
"""


def format_model_card(
    config: TrainConfig, provenance: Provenance, evaluation: EvaluationRecord, prompts: JsonObject | None
) -> str:
    """Return the card in Markdown. `prompts` is the content of prompts.json, or None for a numeric model."""
    sections = [
        _format_metadata(config, evaluation),
        f"# A {config.family} model trained with t2t-mtl\n",
        format_markdown(_build_score_table(config, provenance, evaluation)),
        format_markdown(_build_training_table(config, evaluation)),
    ]
    if prompts is not None:
        sections.append(format_markdown(_build_task_table(prompts)))
    if prompts is not None and any(task["decoding"] for task in prompts["tasks"].values()):
        example_code = resources.files(__package__).joinpath(_EXAMPLE_FILE).read_text("utf-8")
        sections += [_USAGE_TEXT, f"```python\n{example_code}```\n"]
    return "\n".join(sections)


def _format_metadata(config: TrainConfig, evaluation: EvaluationRecord) -> str:
    metadata: JsonObject = {"tags": ["t2t-mtl"]}
    if config.family_spec.has_backbone:
        metadata["library_name"] = "transformers"
        if not Path(evaluation.model.name).is_absolute():
            metadata["base_model"] = evaluation.model.name
    return f"---\n{yaml.safe_dump(metadata)}---\n"


def _build_score_table(
    config: TrainConfig, provenance: Provenance, evaluation: EvaluationRecord
) -> DisplayTable:
    rows: list[TableRow] = [
        [task_name, split, f"{scores.row_count:,}", metric, "undefined" if value is None else f"{value:z.4g}"]
        for split, scores_by_task in evaluation.scores.items()
        for task_name, scores in scores_by_task.items()
        for metric, value in scores.values.items()
    ]
    notes = list(_iterate_score_notes(config, provenance, evaluation))
    return DisplayTable(
        title="Scores", columns=["task", "split", "examples", "metric", "score"], rows=rows, notes=notes
    )


def _iterate_score_notes(
    config: TrainConfig, provenance: Provenance, evaluation: EvaluationRecord
) -> Iterator[str]:
    if config.is_legacy_run:
        yield f"The run followed the earlier protocol {config.protocol}, whose splits may overlap."
    if config.eval_limit:
        yield f"Each split was limited to {config.eval_limit:,} examples."
    if config.select != "last":
        yield "The checkpoint was selected on dev, so the dev scores are optimistic."
    for task_name, step in evaluation.task_steps.items():
        if step != evaluation.step:
            yield f"{task_name}: scored with the model in the run's models/step-{step}."
    if has_seen_tasks(provenance.task_definitions, seen_benchmarks=evaluation.model.seen_benchmarks):
        yield "The initial model had been trained on these benchmarks."
    definitions = provenance.task_definitions
    if task_names := [name for name in definitions if is_official_validation_set(definitions[name])]:
        yield f"The test split is the benchmark's validation set for {', '.join(task_names)}."
    for task_name, warning in evaluation.data_warnings.items():
        yield f"{task_name}: {warning}."


def _build_training_table(config: TrainConfig, evaluation: EvaluationRecord) -> DisplayTable:
    settings = dump_identity_settings(config)
    # A card is published, so it omits local paths.
    del settings["tasks"], settings["model"]
    model_name = Path(config.model).name if Path(config.model).is_absolute() else config.model
    rows: list[TableRow] = []
    if config.family_spec.has_backbone:
        rows.append(["initial model", f"{model_name} ({evaluation.model.revision})"])
    listed_names = dict.fromkeys([*_ALWAYS_LISTED_SETTINGS, *config.find_non_default_fields(*settings)])
    rows += [[name, str(settings[name])] for name in listed_names]
    rows.append(["reported step", str(evaluation.step)])
    return DisplayTable(title="Training", columns=["setting", "value"], rows=rows)


def _build_task_table(prompts: JsonObject) -> DisplayTable:
    rows: list[TableRow] = []
    for task_name, task in prompts["tasks"].items():
        template = task.get("template") or task["jinja_template"]
        labels = task["verbalizer"] or task["classes"]
        is_number = task["kind"] == "regression"
        label_text = f"{labels[0]} to {labels[-1]}" if is_number and labels else ", ".join(labels)
        rows.append([task_name, task["kind"], template, label_text, task["decoding"] or "needs t2t-mtl"])
    return DisplayTable(title="Tasks", columns=["task", "kind", "prompt", "labels", "decoding"], rows=rows)
