"""The output of the commands that write a run directory or a file."""

import math
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING

import t2t_mtl
from t2t_mtl.cli.output.tables import MAX_DISPLAYED_VALUE_COUNT, TableRow, format_number, print_table
from t2t_mtl.config.base import StrictModel
from t2t_mtl.config.settings import MULTIPROMPT
from t2t_mtl.pretrained.model_source import has_seen_tasks
from t2t_mtl.text_escaping import escape_control_characters

if TYPE_CHECKING:
    from t2t_mtl.runs.directory import Run
    from t2t_mtl.runs.schema import EvaluationRecord, JsonObject, TemplateScores

_DISPLAYED_COEFFICIENT_NAMES = ("B1", "b4", "b3")


def print_output_path(output_path: Path, _config: StrictModel) -> None:
    print(f"Wrote {output_path}")


def print_run_result(run: "Run", _config: StrictModel) -> None:
    """Print the run's scores, its last gradient conflict measurement, and the paths of its files."""
    print_run(run)
    if conflict_records := run.conflict:
        _print_conflict(conflict_records[-1])
        plot_path = run.conflict_plot_path if run.conflict_plot_path.exists() else t2t_mtl.plot_conflict(run)
        print(f"Plot: {plot_path}")
    print(f"Run directory: {run.path}")


def print_run(run: "Run") -> None:
    """Print the scores of a finished run, with its warnings and the coefficients of a numeric model."""
    evaluation = run.read_evaluation()
    print_table(list(_iterate_score_rows(evaluation)))
    for split, aggregate_scores in evaluation.aggregate_scores.items():
        print("\n".join(f"{split} {name}: {score:.1f}" for name, score in aggregate_scores.items()))
    if evaluation.template_scores:
        print("\nOver templates:")
        print_table(list(_iterate_template_rows(evaluation)))
    _print_definitions(run, evaluation)
    _print_notes(evaluation)
    if coefficients := run.coefficients:
        _print_coefficients(coefficients)


def _print_definitions(run: "Run", evaluation: "EvaluationRecord") -> None:
    """Say which variant of a metric, which examples and which template the scores are of."""
    from t2t_mtl.metrics.primary_metric import describe_metric
    from t2t_mtl.runs.lineage import is_selected_on_dev
    from t2t_mtl.runs.split_names import is_official_validation_set

    definitions = run.read_provenance().task_definitions
    scores_by_task = {name: scores for table in evaluation.scores.values() for name, scores in table.items()}
    for task_name, scores in scores_by_task.items():
        if "f1" in scores.values and (label := describe_metric("f1", definitions[task_name])) != "f1":
            print(f"{task_name}: f1 is the {escape_control_characters(label)}.")
    test_task_names = evaluation.scores.get("test", {})
    if names := [name for name in test_task_names if is_official_validation_set(definitions[name])]:
        print(f"test is the official validation set for {', '.join(names)}.")
    config = run.config
    if config.prompt_style == MULTIPROMPT and scores_by_task:
        print("The scores by metric are of one template per task, the evaluation template.")
    if evaluation.eval_task_names:
        print(f"Held-out tasks, which this run did not train on: {', '.join(evaluation.eval_task_names)}.")
    if "dev" in evaluation.scores and is_selected_on_dev(config):
        print("The dev scores selected the checkpoint, so they are biased.")


def _print_notes(evaluation: "EvaluationRecord") -> None:
    if not evaluation.scores:
        print("No task has labeled dev or test examples, so nothing was scored.")
    if evaluation.single_task_scores:
        print("single-task: an L2-regularized linear model that is trained on that task's examples only.")
    for task_name, data_warning in evaluation.data_warnings.items():
        print(f"{task_name}: {data_warning}.")
    for split, counts_by_task in evaluation.truncation_counts.items():
        for task_name, counts in counts_by_task.items():
            if input_count := counts.truncated_input_count:
                print(f"{task_name} {split}: {input_count} inputs were truncated to --max-input-tokens.")
            if output_count := counts.truncated_output_count:
                print(f"{task_name} {split}: {output_count} outputs reached the length limit.")
            if counts.mean_shot_count is not None:
                print(f"{task_name} {split}: a mean of {counts.mean_shot_count:.3g} in-context examples.")
    if has_seen_tasks(evaluation.data_hashes, seen_benchmarks=evaluation.model.seen_benchmarks):
        print(f"Note: {evaluation.model.name} was trained on GLUE, SQuAD and more before this run.")


def _print_coefficients(coefficients: "JsonObject") -> None:
    """Print the coefficients that are a number or a short vector. Larger ones are only in the file."""
    for name in _DISPLAYED_COEFFICIENT_NAMES:
        coefficient = coefficients.get(name)
        values = coefficient if isinstance(coefficient, list) else [coefficient]
        is_vector = all(isinstance(value, float) for value in values)
        if is_vector and 0 < len(values) <= MAX_DISPLAYED_VALUE_COUNT:
            print(f"{name} = {', '.join(f'{value:.4g}' for value in values)}")
    print("All coefficients are in model/coefficients.json.")


def _print_conflict(record: "JsonObject") -> None:
    pair_count = math.comb(len(record["tasks"]), 2)
    statistics_by_group = {"encoder": record, "decoder": record.get("decoder")}
    for group_name, statistics in statistics_by_group.items():
        if not statistics or not pair_count or statistics["summary"]["cosine"] is None:
            continue
        summary = statistics["summary"]
        subject = f"{group_name} adapter" if record.get("parameters") == "adapters" else group_name
        if summary["defined_pairs"]:
            corrected_text = (
                f"noise-corrected {summary['cosine_corrected']:.3f} ({summary['cosine_low']:.3f} to "
                f"{summary['cosine_high']:.3f}) over {summary['defined_pairs']} of {pair_count} pairs"
            )
        else:
            corrected_text = "gradient noise dominates every pair (increase --conflict-large-batch)"
        print(
            f"Mean cosine similarity of the tasks' {subject} gradients: {summary['cosine']:z.3f}; "
            f"{corrected_text}."
        )


def _iterate_score_rows(evaluation: "EvaluationRecord") -> Iterator[TableRow]:
    """Yield a row for each split, task and metric. Only a task's first row has its name and counts."""
    score_column = "after" if evaluation.untrained_scores else "score"
    tables_by_column = {
        "before": evaluation.untrained_scores,
        score_column: evaluation.scores,
        "single-task": evaluation.single_task_scores,
    }
    for split, scores_by_task in evaluation.scores.items():
        for task_name, scores in scores_by_task.items():
            task_cells: TableRow = {
                "split": split,
                "task": task_name,
                "examples": scores.row_count,
                "invalid": scores.invalid_count,
            }
            for metric_name in scores.values:
                row = task_cells | {"metric": metric_name}
                for column_name, score_table in tables_by_column.items():
                    if score_table:
                        column_scores = score_table.get(split, {}).get(task_name)
                        score = column_scores.values[metric_name] if column_scores else None
                        row[column_name] = _format_score(metric_name, score)
                yield row
                task_cells = dict.fromkeys(task_cells, "")


def _iterate_template_rows(evaluation: "EvaluationRecord") -> Iterator[TableRow]:
    """Yield statistics of each task's primary metric over the training and over the held-out templates."""
    for split, templates_by_task in evaluation.template_scores.items():
        for task_name, scores_by_template in templates_by_task.items():
            for is_held_out in (False, True):
                templates = [
                    template
                    for template in scores_by_template.values()
                    if template.is_held_out == is_held_out
                ]
                if row := _summarize_templates(templates):
                    yield {"split": split, "task": task_name, **row}


def _summarize_templates(templates: list["TemplateScores"]) -> TableRow | None:
    """Return the cells that describe the defined primary scores of `templates`, or None if there is none."""
    from t2t_mtl.metrics.template_spread import TemplateSpread  # Imports numpy.

    primary_scores = [template.scores.primary_score for template in templates]
    scores = [score for score in primary_scores if score is not None]
    if not scores:
        return None
    metric_name = templates[0].scores.primary_metric
    spread = TemplateSpread(scores)
    return {
        "metric": metric_name,
        "held_out": "yes" if templates[0].is_held_out else "no",
        "templates": len(scores),
        "mean": _format_score(metric_name, fmean(scores)),
        "sd": _format_score(metric_name, stdev(scores) if len(scores) > 1 else None),
        "median": _format_score(metric_name, spread.median),
        "IQR": _format_score(metric_name, spread.interquartile_range),
        "min": _format_score(metric_name, min(scores)),
        "max": _format_score(metric_name, max(scores)),
    }


def _format_score(metric_name: str, score: float | None) -> str:
    # Imported here, so that `--help` does not load the metrics.
    from t2t_mtl.metrics.registry import is_percentage

    return format_number(score, 1 if is_percentage(metric_name) else 3)
