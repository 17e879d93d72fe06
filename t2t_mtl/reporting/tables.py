"""The tables of a comparison group's scores: means, differences, transfer, templates and ablations."""

from collections.abc import Iterator
from statistics import fmean

from t2t_mtl.metrics.template_spread import TemplateSpread
from t2t_mtl.reporting.ablation import Ablation, Styles, find_ablations, list_levels
from t2t_mtl.reporting.captions import (
    describe_metrics,
    describe_split,
    format_method_label,
    list_marker_notes,
    list_score_notes,
)
from t2t_mtl.reporting.cells import (
    UNDEFINED_TEXT,
    DisplayTable,
    NumberCell,
    TableCell,
    TableRow,
    build_count_cell,
    highlight_best_cells,
)
from t2t_mtl.reporting.contrasts import Difference
from t2t_mtl.reporting.entry import AVERAGE_LABEL, TIMED_PHASES, LeaderboardEntry
from t2t_mtl.reporting.ranking import ComparisonGroup
from t2t_mtl.reporting.table_context import BEST_NOTE, SIGNIFICANCE_NOTE, TableContext
from t2t_mtl.reporting.template_scores import compute_template_spreads

_P_VALUE_COLUMNS = ("p", "Holm-adjusted p")
_MIN_DISPLAYED_P_VALUE = 0.001


def _build_p_value_cell(p_value: float | None) -> TableCell:
    if p_value is None:
        return UNDEFINED_TEXT
    if p_value < _MIN_DISPLAYED_P_VALUE:
        return f"below {_MIN_DISPLAYED_P_VALUE}"
    return NumberCell(p_value, decimal_count=3)


def _build_p_value_cells(difference: Difference) -> TableRow:
    return [_build_p_value_cell(difference.p_value), _build_p_value_cell(difference.adjusted_p_value)]


def _describe_examples(group: ComparisonGroup) -> str:
    is_held_out = any(entry.is_held_out for entry in group.entries)
    return f"of held-out tasks on {describe_split(group)}" if is_held_out else f"on {describe_split(group)}"


def _highlight_scores(
    group: ComparisonGroup, entries: list[LeaderboardEntry], rows: list[TableRow], overall_column_count: int
) -> None:
    """Make the best of the last columns bold: `overall_column_count` overall scores, and then the tasks."""
    # A score that lost on dev must not be chosen on test.
    eligible_rows = [
        row for entry, row in zip(entries, rows, strict=True) if entry.tuning_outcome != "rejected"
    ]
    directions = [group.best_entry.metrics[task_name].higher_is_better for task_name in group.task_names]
    overall_direction = directions[0] if len(set(directions)) == 1 else None
    directions = [overall_direction] * overall_column_count + directions
    for column_index, higher_is_better in enumerate(directions, start=-len(directions)):
        highlight_best_cells(eligible_rows, column_index, higher_is_better=higher_is_better)


def build_score_tables(context: TableContext) -> Iterator[DisplayTable]:
    group = context.group
    best_entry = group.best_entry
    suite_labels = [suite.label for suite in best_entry.suite_scores if suite is not best_entry.average_suite]
    average_labels = [best_entry.average_label] if group.shows_average else []
    rows: list[TableRow] = []
    for entry in group.displayed_entries:
        overall_scores = {suite.label: suite.score for suite in entry.suite_scores}
        row: TableRow = [format_method_label(entry), build_count_cell(entry.method.seed_count)]
        if average_labels:
            row.append(context.build_score_cell(entry.average, context.get_decimal_count()))
        row += [context.build_score_cell(overall_scores.get(label), 1) for label in suite_labels]
        for task_name in group.task_names:
            row.append(
                context.build_score_cell(entry.scores.get(task_name), context.get_decimal_count(task_name))
            )
        rows.append(row)
    _highlight_scores(group, group.displayed_entries, rows, len(average_labels) + len(suite_labels))
    cell_note = f"Means {context.spread_description}."
    yield context.build_table(
        "scores",
        f"Scores {_describe_examples(group)}",
        columns=["method", "seeds", *average_labels, *suite_labels, *group.display_names.values()],
        rows=rows,
        notes=[
            f"{cell_note} {BEST_NOTE}" if len(rows) > 1 else cell_note,
            *list_score_notes(group, context.cell_format),
        ],
    )


def build_difference_tables(context: TableContext) -> Iterator[DisplayTable]:
    group = context.group
    rows: list[TableRow] = []
    for entry in group.displayed_entries:
        row: TableRow = [format_method_label(entry)]
        if difference := entry.difference_from_best:
            row.append(context.build_difference_cell(difference, context.get_decimal_count()))
            row += _build_p_value_cells(difference)
        else:
            row += ["best" if entry is group.best_entry and group.is_ranked else UNDEFINED_TEXT, "", ""]
        rows.append(row + [build_count_cell(entry.compute_duration(phase)) for phase in TIMED_PHASES])
    yield context.build_table(
        "differences",
        "Differences and time",
        columns=[
            "method",
            "difference from the best",
            *_P_VALUE_COLUMNS,
            *(f"{phase} (s)" for phase in TIMED_PHASES),
        ],
        rows=rows,
        notes=[
            f"Differences in the {group.best_entry.average_label} {context.spread_description}. "
            f"{SIGNIFICANCE_NOTE}.",
            "Methods are paired by example, and by seed where both have the same seeds. p is unadjusted, "
            "like a confidence interval. Holm's adjustment is over all pairs of methods.",
            "Times are per seed, summed over the models of a method, without tuning trials or earlier "
            "stages.",
            *list_marker_notes(group.entries),
        ],
    )


def build_transfer_tables(context: TableContext) -> Iterator[DisplayTable]:
    group = context.group
    entries = [entry for entry in group.displayed_entries if entry.transfer]
    rows: list[TableRow] = []
    for entry in entries:
        row: TableRow = [format_method_label(entry)]
        if group.shows_average:
            row.append(context.build_difference_cell(entry.average_transfer, context.get_decimal_count()))
        for task_name in group.task_names:
            difference = entry.transfer.get(task_name)
            row.append(context.build_difference_cell(difference, context.get_decimal_count(task_name)))
        rows.append(row)
    average_labels = [group.best_entry.average_label] if group.shows_average else []
    has_stages = any(entry.method.first_result.study.stages for entry in entries)
    yield context.build_table(
        "transfer",
        f"Transfer: {'method' if has_stages else 'joint'} minus single-task",
        columns=["method", *average_labels, *group.display_names.values()],
        rows=rows,
        notes=[
            f"Paired differences {context.spread_description}. {SIGNIFICANCE_NOTE}, over the method's tasks.",
            *list_marker_notes(entries),
        ],
    )


def build_template_tables(context: TableContext) -> Iterator[DisplayTable]:
    group = context.group
    spreads_by_entry = {
        entry: spreads for entry in group.displayed_entries if (spreads := compute_template_spreads(entry))
    }
    rows: list[TableRow] = []
    for entry, spreads in spreads_by_entry.items():
        cells = [_build_template_cell(context, entry, name, spreads.get(name)) for name in group.task_names]
        row: TableRow = [format_method_label(entry)]
        if group.shows_average:
            medians = [cell.value for cell in cells if isinstance(cell, NumberCell)]
            decimal_count = context.get_decimal_count()
            is_defined = len(medians) == len(cells)
            row.append(
                NumberCell(fmean(medians), decimal_count=decimal_count) if is_defined else UNDEFINED_TEXT
            )
        rows.append(row + cells)
    average_labels = [AVERAGE_LABEL] if group.shows_average else []
    _highlight_scores(group, list(spreads_by_entry), rows, len(average_labels))
    count_texts = []
    for task_name, display_name in group.display_names.items():
        counts = {entry.get_primary_score(task_name).template_count for entry in spreads_by_entry}
        count_texts.append(f"{' or '.join(map(str, sorted(counts)))} for {display_name}")
    yield context.build_table(
        "templates",
        f"Median over templates {_describe_examples(group)}",
        columns=["method", *average_labels, *group.display_names.values()],
        rows=rows,
        notes=[
            "The median and the interquartile range (IQR) over prompt templates, of each template's mean "
            f"over seeds. {BEST_NOTE}",
            *(["The average is the mean of the medians."] if average_labels else []),
            f"Templates: {', '.join(count_texts)}.",
            describe_metrics(group),
            *list_marker_notes(list(spreads_by_entry)),
        ],
    )


def _build_template_cell(
    context: TableContext, entry: LeaderboardEntry, task_name: str, spread: TemplateSpread | None
) -> TableCell:
    decimal_count = context.get_decimal_count(task_name)
    if spread is None:
        score = entry.scores.get(task_name)
        return NumberCell(score.estimate.mean, decimal_count=decimal_count) if score else UNDEFINED_TEXT
    return NumberCell(
        spread.median,
        decimal_count=decimal_count,
        spread_text=f"(IQR {spread.interquartile_range:.{decimal_count}f})",
        statistics=spread.to_dict(),
    )


def build_invalid_output_tables(context: TableContext) -> Iterator[DisplayTable]:
    group = context.group
    entries = group.displayed_entries
    task_names = [
        name for name in group.task_names if any(entry.compute_invalid_percent(name) for entry in entries)
    ]
    if not task_names:
        return
    yield context.build_table(
        "invalid",
        "Invalid outputs, in percent",
        columns=["method", *map(group.get_display_name, task_names)],
        rows=[
            [
                format_method_label(entry),
                *(NumberCell(entry.compute_invalid_percent(name)) for name in task_names),
            ]
            for entry in entries
        ],
        notes=[
            "Invalid outputs count as errors. Tasks without invalid outputs are omitted.",
            *list_marker_notes(entries),
        ],
    )


def build_ablation_tables(context: TableContext) -> Iterator[DisplayTable]:
    for ablation_index, ablation in enumerate(find_ablations(context.group)):
        label_suffix = f"-set{ablation_index + 1}" if ablation_index else ""
        yield _build_style_table(context, ablation, label_suffix)
        yield _build_effect_table(context, ablation, label_suffix)


def _build_style_table(context: TableContext, ablation: Ablation, label_suffix: str) -> DisplayTable:
    group = context.group
    label_styles = list_levels(ablation.cells, "label_style")
    rows: list[TableRow] = []
    entries = []
    for prompt_style in list_levels(ablation.cells, "prompt_style"):
        row: TableRow = [prompt_style]
        for label_style in label_styles:
            entry = ablation.cells.get(Styles(prompt_style, label_style))
            if entry is None:
                row.append("")
            else:
                row.append(context.build_score_cell(entry.average, context.get_decimal_count()))
                entries.append(entry)
        rows.append(row)
    seed_counts = sorted({entry.method.seed_count for entry in entries})
    return context.build_table(
        f"ablation{label_suffix}",
        "Prompt style by label style",
        columns=["prompt, by label style", *label_styles],
        rows=rows,
        notes=[
            f"The {group.best_entry.average_label} of {', '.join(group.display_names.values())} on "
            f"{describe_split(group)}, {context.spread_description}. "
            f"Seeds: {' or '.join(map(str, seed_counts))}.",
            f"The first cell is the method {format_method_label(entries[0])}.",
            *list_marker_notes(entries),
        ],
    )


def _build_effect_table(context: TableContext, ablation: Ablation, label_suffix: str) -> DisplayTable:
    rows: list[TableRow] = [
        [
            effect.comparison.factor.replace("_", " "),
            effect.comparison.level,
            effect.comparison.reference_level,
            build_count_cell(len(effect.comparison.cell_pairs)),
            context.build_difference_cell(effect.difference, context.get_decimal_count()),
            *_build_p_value_cells(effect.difference),
        ]
        for effect in ablation.effects
    ]
    note = (
        "An effect is the mean difference over the pairs of cells that differ only in that factor, "
        f"{context.spread_description}. {SIGNIFICANCE_NOTE}."
    )
    return context.build_table(
        f"effects{label_suffix}",
        "Effects of the styles",
        columns=["factor", "level", "reference level", "pairs", "effect", *_P_VALUE_COLUMNS],
        rows=rows,
        notes=[note],
    )
