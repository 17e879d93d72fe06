"""The labels, titles and notes that say what the numbers of a comparison group are."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from t2t_mtl.config.settings import MULTIPROMPT
from t2t_mtl.config.studies import CellFormat
from t2t_mtl.metrics.confidence_intervals import CONFIDENCE_LEVEL
from t2t_mtl.reporting.entry import LeaderboardEntry
from t2t_mtl.reporting.ranking import ComparisonGroup
from t2t_mtl.reporting.tuning import find_grids
from t2t_mtl.runs.discovery import RunResult
from t2t_mtl.runs.grouping import SeedGroup, group_by
from t2t_mtl.runs.schema import JsonObject
from t2t_mtl.runs.split_names import is_official_validation_set

INTERVAL_TEXT = f"{CONFIDENCE_LEVEL:.0%} confidence intervals over seeds and examples"


class _Marker(NamedTuple):
    """A symbol after a method's name, and its footnote."""

    symbol: str
    applies_to: Callable[[LeaderboardEntry], bool]
    note: str


_MARKERS = (
    _Marker(
        "†",
        lambda entry: entry.seen_benchmarks,
        "The initial checkpoint was already trained on GLUE, SQuAD and other benchmarks.",
    ),
    _Marker(
        "‡",
        lambda entry: entry.tuning_outcome == "rejected",
        "Other hyperparameters of this method were better on dev. Such rows are last, in their order on dev.",
    ),
)


def format_method_label(entry: LeaderboardEntry) -> str:
    parts = [entry.method.name]
    if entry.shot_count and "shot" not in entry.method.name.lower():
        parts.append(f"({entry.shot_count}-shot)")
    parts += [marker.symbol for marker in _MARKERS if marker.applies_to(entry)]
    return " ".join(parts)


def format_settings(settings: JsonObject) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def list_marker_notes(entries: list[LeaderboardEntry]) -> list[str]:
    return [f"{marker.symbol} {marker.note}" for marker in _MARKERS if any(map(marker.applies_to, entries))]


def describe_split(group: ComparisonGroup) -> str:
    """Name the scored examples as a reader of the benchmark knows them."""
    results = {task_name: _get_result(group.best_entry, task_name) for task_name in group.task_names}
    split = results[group.task_names[0]].split
    validation_names = []
    for task_name, display_name in group.display_names.items():
        definition = results[task_name].provenance.task_definitions[task_name]
        if split == "test" and is_official_validation_set(definition):
            validation_names.append(display_name)
    if len(validation_names) == len(group.task_names):
        return "the official validation set"
    if validation_names:
        return f"{split} (the official validation set for {', '.join(validation_names)})"
    return split


def _get_result(entry: LeaderboardEntry, task_name: str) -> RunResult:
    return entry.method.seed_groups_by_task[task_name].first_result


def list_score_notes(group: ComparisonGroup, cell_format: CellFormat) -> list[str]:
    """Return the notes under the table of scores, after the one that describes its cells."""
    return [
        *([group.separation_reason] if group.separation_reason else []),
        *_iterate_average_notes(group),
        describe_metrics(group),
        *_iterate_model_notes(group),
        *_iterate_study_notes(group),
        *_iterate_shot_notes(group),
        *_iterate_selection_notes(group),
        *_iterate_template_notes(group),
        *(_iterate_interval_notes(group) if cell_format == "interval" else []),
        *_iterate_direction_notes(group),
        *_iterate_protocol_notes(group),
        *list_marker_notes(group.entries),
        *_iterate_data_warnings(group),
    ]


def _iterate_average_notes(group: ComparisonGroup) -> Iterator[str]:
    entry = group.best_entry
    for suite in entry.suite_scores:
        formula = (
            "mean over tasks of the mean of each task's metrics" if suite.is_average else "sum over tasks"
        )
        yield f"{suite.label}: the {formula}."
    if entry.average_suite or len(group.task_names) == 1:
        return
    if entry.has_common_scale:
        yield "The average is the mean of the task scores."
    else:
        yield (
            "There is no average, because the metrics have different scales. In the ranking, a change of 1% "
            "in a score that is no percentage counts as one point."
        )


def describe_metrics(group: ComparisonGroup) -> str:
    entry = group.best_entry
    descriptions = []
    for task_name, display_name in group.display_names.items():
        score = entry.get_primary_score(task_name)
        description = f"{display_name}: {entry.metrics[task_name].label}, {score.row_count:,} examples"
        if score.row_scores is not None and len(score.row_scores) < score.row_count:
            description += f" in {len(score.row_scores):,} clusters"
        descriptions.append(description)
    return "; ".join(descriptions) + "."


def _iterate_model_notes(group: ComparisonGroup) -> Iterator[str]:
    partitions = group_by(group.displayed_entries, lambda entry: (entry.model_name, entry.uses_adapters))
    if len(partitions) == 1:
        return
    for entries in partitions:
        adapter_text = " with LoRA" if entries[0].uses_adapters else ""
        method_names = "; ".join(entry.method.name for entry in entries)
        yield f"Model {entries[0].model_name}{adapter_text}: {method_names}."


def _iterate_study_notes(group: ComparisonGroup) -> Iterator[str]:
    for entry in group.displayed_entries:
        if entry.method.first_result.study.stages:
            result = entry.method.first_result
            task_lists = [stage.task_names for stage in result.study.stages]
            task_lists.append(list(result.evaluation.training_summaries))
            stage_texts = [", ".join(group.get_display_name(name) for name in names) for names in task_lists]
            yield f"Stages of {entry.method.name}: {' → '.join(stage_texts)}."
    choices = []
    for entry in group.displayed_entries:
        for seed_group in entry.method.seed_groups:
            if tuning := seed_group.first_result.study.tuning:
                model_label = describe_model(group, entry, seed_group)
                choices.append(f"{model_label}: {format_settings(tuning.selected)}")
    if choices:
        yield f"Chosen on dev for {'; '.join(choices)}."


def describe_model(group: ComparisonGroup, entry: LeaderboardEntry, seed_group: SeedGroup) -> str:
    """Return the name of the method, with the tasks of `seed_group` if the method has several models."""
    if len(entry.method.seed_groups) == 1:
        return format_method_label(entry)
    task_text = ", ".join(map(group.get_display_name, seed_group.trained_task_names))
    return f"{format_method_label(entry)} ({task_text})"


def _iterate_shot_notes(group: ComparisonGroup) -> Iterator[str]:
    for entry in group.displayed_entries:
        count_texts = []
        for task_name, display_name in group.display_names.items():
            result = _get_result(entry, task_name)
            counts = result.evaluation.truncation_counts.get(result.split, {}).get(task_name)
            if counts and counts.mean_shot_count is not None and counts.mean_shot_count < entry.shot_count:
                count_texts.append(f"{counts.mean_shot_count:.3g} for {display_name}")
        if count_texts:
            yield (
                f"{entry.method.name}: not all {entry.shot_count} in-context examples fit in an input. "
                f"Their mean number is {', '.join(count_texts)}."
            )


def _iterate_selection_notes(group: ComparisonGroup) -> Iterator[str]:
    if group.best_entry.method.is_biased:
        yield "These examples chose the checkpoints or settings, so their scores are biased. Use test scores."
    if _get_result(group.best_entry, group.task_names[0]).split == "dev":
        return
    if any(grid[0].tuning_outcome is None for grid in find_grids(group.entries)):
        yield (
            "Some methods differ only in hyperparameters, and have no common dev scores. Choosing "
            "among them here would bias the test score."
        )


def _iterate_template_notes(group: ComparisonGroup) -> Iterator[str]:
    display_names = group.display_names
    names_by_description: dict[str, list[str]] = {}
    for entry in group.displayed_entries:
        if entry.method.hyperparameters["prompt_style"] != MULTIPROMPT:
            continue
        counts = {name: entry.get_primary_score(name).template_count for name in group.task_names}
        description = "one template per task, the evaluation template. --eval-templates all gives the mean"
        if max(counts.values()) > 1:
            count_texts = [f"{count} for {display_names[name]}" for name, count in counts.items()]
            description = f"the mean over all templates ({', '.join(count_texts)})"
        names_by_description.setdefault(description, []).append(entry.method.name)
    for description, method_names in names_by_description.items():
        yield f"{'; '.join(method_names)}: {description}."


def _iterate_interval_notes(group: ComparisonGroup) -> Iterator[str]:
    if any(entry.method.seed_count == 1 for entry in group.entries):
        yield (
            "With one seed, a confidence interval covers only the sampling of examples, and the method is "
            "not tested."
        )
    task_names = [label for name, label in group.display_names.items() if _lacks_row_variance(group, name)]
    if task_names:
        yield f"The confidence intervals do not cover the sampling of examples for {', '.join(task_names)}."


def _lacks_row_variance(group: ComparisonGroup, task_name: str) -> bool:
    samples = [entry.samples[task_name] for entry in group.entries if task_name in entry.samples]
    return any(sample.row_scores is None or sample.row_scores.shape[1] == 1 for sample in samples)


def _iterate_direction_notes(group: ComparisonGroup) -> Iterator[str]:
    display_names = group.display_names
    metrics = group.best_entry.metrics
    if names := [display_names[name] for name in display_names if metrics[name].higher_is_better is False]:
        yield f"Lower is better for {', '.join(names)}."
    if names := [display_names[name] for name in display_names if metrics[name].higher_is_better is None]:
        yield f"The metric of {', '.join(names)} has no higher_is_better, so it does not affect the ranking."


def _iterate_protocol_notes(group: ComparisonGroup) -> Iterator[str]:
    legacy_names = [entry.method.name for entry in group.entries if entry.is_legacy]
    if legacy_names:
        subject = "All rows" if len(legacy_names) == len(group.entries) else "; ".join(legacy_names)
        yield (
            f"{subject}: protocol 1, in which derived splits and tasks could share examples, --eval-limit "
            "took the first examples, and per-example scores had no clusters but dialogues."
        )


def _iterate_data_warnings(group: ComparisonGroup) -> Iterator[str]:
    data_warnings: dict[str, str] = {}
    for entry in group.entries:
        for seed_group in entry.method.seed_groups:
            data_warnings |= seed_group.first_result.evaluation.data_warnings
    for task_name, data_warning in data_warnings.items():
        yield f"{task_name}: {data_warning}."
