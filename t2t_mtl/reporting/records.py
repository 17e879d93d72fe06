"""The machine-readable records of a leaderboard. Their keys are the documented JSON keys and CSV columns."""

from collections.abc import Iterator

from t2t_mtl.reporting.ablation import Ablation
from t2t_mtl.reporting.contrasts import Difference, Score
from t2t_mtl.reporting.entry import TIMED_PHASES, LeaderboardEntry
from t2t_mtl.reporting.ranking import ComparisonGroup
from t2t_mtl.reporting.template_scores import compute_template_spreads
from t2t_mtl.runs.schema import JsonObject


def iterate_method_records(groups: list[ComparisonGroup]) -> Iterator[JsonObject]:
    """Yield one record for each method, in rank order within each group."""
    for table_number, group in enumerate(groups, start=1):
        for rank, entry in enumerate(group.entries, start=1):
            position = {
                "table": table_number,
                "rank": rank if group.is_ranked else None,
                "apart": group.separation_reason,
            }
            yield _serialize_entry(entry) | position


def iterate_ablation_records(ablations: list[Ablation]) -> Iterator[JsonObject]:
    """Yield one record for each cell and for each effect of each ablation."""
    for ablation_number, ablation in enumerate(ablations, start=1):
        for styles, entry in sorted(ablation.cells.items()):
            yield {
                "ablation": ablation_number,
                "kind": "cell",
                "name": entry.method.name,
                "seeds": entry.method.seed_count,
                **styles._asdict(),
                **serialize_score(entry.average),
            }
        for effect in ablation.effects:
            yield {
                "ablation": ablation_number,
                "kind": "effect",
                "factor": effect.comparison.factor,
                "level": effect.comparison.level,
                "against": effect.comparison.reference_level,
                "pairs": len(effect.comparison.cell_pairs),
                **serialize_difference(effect.difference),
            }


def flatten_record(record: JsonObject, key_prefix: str = "") -> JsonObject:
    """Replace nested objects by keys that are joined with colons, such as `scores:glue/rte:mean`."""
    flat_record: JsonObject = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat_record |= flatten_record(value, f"{key_prefix}{key}:")
        else:
            flat_record[key_prefix + key] = value
    return flat_record


def _serialize_entry(entry: LeaderboardEntry) -> JsonObject:
    task_names = entry.task_names
    return {
        "name": entry.method.name,
        "seeds": entry.method.seed_count,
        "average": serialize_score(entry.average),
        "scores": {task_name: serialize_score(entry.scores.get(task_name)) for task_name in task_names},
        "totals": {suite.name: serialize_score(suite.score) for suite in entry.suite_scores},
        "gap": serialize_difference(entry.difference_from_best),
        "average_transfer": serialize_difference(entry.average_transfer),
        "transfer": {
            task_name: serialize_difference(difference) for task_name, difference in entry.transfer.items()
        },
        "metrics": {task_name: entry.get_metric(task_name) for task_name in task_names},
        "rows": {task_name: entry.get_primary_score(task_name).row_count for task_name in task_names},
        "templates": {name: entry.get_primary_score(name).template_count for name in task_names},
        "over_templates": {
            name: spread.to_dict() for name, spread in compute_template_spreads(entry).items()
        },
        "forgetting": {
            change.format_label(): serialize_difference(change.difference) for change in entry.forgetting
        },
        "invalid_percent": {task_name: entry.compute_invalid_percent(task_name) for task_name in task_names},
        "seconds": {phase: entry.compute_duration(phase) for phase in TIMED_PHASES},
        "model": entry.model_name,
        "lora": entry.uses_adapters,
        "seen_benchmarks": entry.seen_benchmarks,
        "baseline": entry.method.is_baseline,
        "tuning": "selected" if entry.is_tuned else entry.tuning_outcome,
        "held_out": entry.is_held_out,
        "shots": entry.shot_count,
        "biased": entry.method.is_biased,
        "protocol": entry.protocol,
    }


def serialize_score(score: Score | None) -> JsonObject:
    if score is None:
        return {"mean": None, "low": None, "high": None, "std": None, "seed": {}}
    scores_by_seed = {str(seed): value for seed, value in score.scores_by_seed.items()}
    return score.estimate.to_dict() | {"std": score.standard_deviation, "seed": scores_by_seed}


def serialize_difference(difference: Difference | None) -> JsonObject:
    p_values = (difference.p_value, difference.adjusted_p_value) if difference else (None, None)
    return serialize_score(difference) | dict(zip(("p", "p_holm"), p_values, strict=True))
