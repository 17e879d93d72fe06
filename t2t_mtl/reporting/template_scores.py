"""The distribution of a method's scores over prompt templates, as in the T0 protocol."""

from statistics import fmean

from t2t_mtl.metrics.template_spread import TemplateSpread
from t2t_mtl.reporting.entry import LeaderboardEntry


def compute_template_spreads(entry: LeaderboardEntry) -> dict[str, TemplateSpread]:
    """Return the spread of each task of `entry` that was scored with several templates.

    A template's score is its mean over seeds.
    """
    spreads = {}
    for task_name, seed_group in entry.method.seed_groups_by_task.items():
        seed_scores = [result.primary_scores[task_name].template_scores for result in seed_group.results]
        template_names = [name for name in seed_scores[0] if all(name in scores for scores in seed_scores)]
        if template_names:
            means = [fmean(scores[name] for scores in seed_scores) for name in template_names]
            spreads[task_name] = TemplateSpread(means)
    return spreads
