"""The tables of a study's `stages` and `tune`."""

from collections.abc import Iterator

from t2t_mtl.reporting.captions import describe_model, format_settings, list_marker_notes
from t2t_mtl.reporting.cells import UNDEFINED_TEXT, DisplayTable, NumberCell, TableCell, TableRow
from t2t_mtl.reporting.table_context import SIGNIFICANCE_NOTE, TableContext, get_decimal_count
from t2t_mtl.runs.discovery import RunResult
from t2t_mtl.runs.study_record import TrialRecord


def build_forgetting_tables(context: TableContext) -> Iterator[DisplayTable]:
    group = context.group
    entries = [entry for entry in group.displayed_entries if entry.forgetting]
    rows: list[TableRow] = []
    for entry in entries:
        for change in entry.forgetting:
            decimal_count = get_decimal_count(change.metric.name)
            rows.append(
                [
                    describe_model(group, entry, change.seed_group),
                    group.get_display_name(change.task_name),
                    change.metric.label,
                    context.build_score_cell(change.before, decimal_count),
                    context.build_score_cell(change.after, decimal_count),
                    context.build_difference_cell(change.difference, decimal_count),
                ]
            )
    yield context.build_table(
        "forgetting",
        "Forgetting of the tasks of earlier stages",
        columns=["method", "task", "metric", "after its stage", "after the last stage", "change"],
        rows=rows,
        notes=[
            f"Means and paired differences {context.spread_description}. {SIGNIFICANCE_NOTE}, over the "
            "method's tasks.",
            *list_marker_notes(entries),
        ],
    )


def build_tuning_tables(context: TableContext) -> Iterator[DisplayTable]:
    group = context.group
    rows: list[TableRow] = []
    seeds = set()
    for entry in group.displayed_entries:
        for seed_group in entry.method.seed_groups:
            result = seed_group.first_result
            if result.study.tuning is None or result.is_held_out:
                continue
            seeds.add(result.study.tuning.seed)
            for trial in result.study.tuning.trials:
                outcome = "rejected" if trial.dev_scores else "diverged"
                rows.append(
                    [
                        describe_model(group, entry, seed_group),
                        format_settings(trial.settings),
                        "selected" if trial.settings == result.study.tuning.selected else outcome,
                        *(_build_dev_cell(result, trial, task_name) for task_name in group.task_names),
                    ]
                )
    yield context.build_table(
        "tuning",
        "Tuning on dev",
        columns=["method", "settings", "outcome", *group.display_names.values()],
        rows=rows,
        notes=[f"Each task's first metric on dev, with seed {' or '.join(map(str, sorted(seeds)))}."],
    )


def _build_dev_cell(result: RunResult, trial: TrialRecord, task_name: str) -> TableCell:
    if task_name not in trial.dev_scores or task_name not in result.primary_scores:
        return ""
    score = trial.dev_scores[task_name]
    metric_name = result.evaluation.scores[result.split][task_name].primary_metric
    return (
        UNDEFINED_TEXT if score is None else NumberCell(score, decimal_count=get_decimal_count(metric_name))
    )
