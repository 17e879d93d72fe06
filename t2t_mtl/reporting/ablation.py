"""The ablation of prompt style by label style, and the effect of each factor."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from t2t_mtl.reporting.contrasts import (
    Contrast,
    Difference,
    average_contrasts,
    estimate_differences,
    subtract_contrasts,
)
from t2t_mtl.reporting.entry import LeaderboardEntry
from t2t_mtl.reporting.ranking import ComparisonGroup
from t2t_mtl.runs.grouping import group_by


class Styles(NamedTuple):
    """The coordinates of an ablation cell. The fields are the factors, and are named as the settings are."""

    prompt_style: str
    label_style: str

    def get_level(self, factor: str) -> str:
        return str(getattr(self, factor))

    def replace_level(self, factor: str, level: str) -> "Styles":
        return self._replace(**{factor: level})


FACTORS = Styles._fields
# The characters added to the tokenizer depend on the label style.
_STYLE_HYPERPARAMETERS = (*FACTORS, "added_characters")

type AblationCells = dict[Styles, LeaderboardEntry]


@dataclass(frozen=True)
class StyleComparison:
    """One level of a factor against the reference level."""

    factor: str
    level: str
    reference_level: str
    cell_pairs: list[tuple[Styles, Styles]]
    """The `(cell, reference cell)` pairs that are averaged, one for each level of the other factor."""


@dataclass(frozen=True)
class Effect:
    comparison: StyleComparison
    difference: Difference


@dataclass(frozen=True)
class Ablation:
    """Methods of one comparison group that differ only in their styles."""

    cells: AblationCells
    effects: list[Effect]


def find_ablations(group: ComparisonGroup) -> list[Ablation]:
    """Return an ablation for each set of methods in `group` that differ only in their styles."""
    comparable_entries = [entry for entry in group.entries if entry.has_average]
    ablations = []
    for entries in group_by(
        comparable_entries, lambda entry: entry.method.compute_key(_STYLE_HYPERPARAMETERS)
    ):
        # If two methods have the same styles, the last one is retained. Select by seed count, never by score.
        entries.sort(key=lambda entry: (entry.method.seed_count, entry.method.name))
        cells = {_get_styles(entry): entry for entry in entries}
        if len(cells) > 1:
            ablations.append(Ablation(cells, _estimate_effects(cells)))
    return ablations


def list_levels(cells: Iterable[Styles], factor: str) -> list[str]:
    """Return the levels of `factor` in `cells`, starting with the reference level."""
    levels = {styles.get_level(factor) for styles in cells}
    return sorted(levels, key=lambda level: (level != "default", level == "multiprompt", level))


def _get_styles(entry: LeaderboardEntry) -> Styles:
    return Styles(*(entry.method.hyperparameters[factor] for factor in FACTORS))


def _estimate_effects(cells: AblationCells) -> list[Effect]:
    comparisons = _list_comparisons(cells)
    contrasts = [_build_contrast(comparison, cells) for comparison in comparisons]
    return list(map(Effect, comparisons, estimate_differences(contrasts)))


def _build_contrast(comparison: StyleComparison, cells: AblationCells) -> Contrast:
    pair_contrasts = [
        subtract_contrasts(cells[styles].average_contrast, cells[reference_styles].average_contrast)
        for styles, reference_styles in comparison.cell_pairs
    ]
    return average_contrasts(pair_contrasts)


def _list_comparisons(cells: AblationCells) -> list[StyleComparison]:
    comparisons = [comparison for factor in FACTORS for comparison in _list_factor_comparisons(cells, factor)]
    reference_styles = Styles(*(list_levels(cells, factor)[0] for factor in FACTORS))
    if reference_styles not in cells:
        return comparisons
    # Multiprompt templates define their own labels, which confounds the two factors in such a cell.
    compared_styles = {styles for comparison in comparisons for styles, _ in comparison.cell_pairs}
    for styles in sorted(cells.keys() - compared_styles - {reference_styles}):
        comparisons.append(
            StyleComparison(
                factor="both",
                level=", ".join(styles),
                reference_level=", ".join(reference_styles),
                cell_pairs=[(styles, reference_styles)],
            )
        )
    return comparisons


def _list_factor_comparisons(cells: AblationCells, factor: str) -> list[StyleComparison]:
    """Compare each level of `factor` with the reference level, at equal levels of the other factor."""
    reference_level, *other_levels = list_levels(cells, factor)
    comparisons = []
    for level in other_levels:
        cell_pairs = []
        for styles in sorted(cells):
            reference_styles = styles.replace_level(factor, reference_level)
            if styles.get_level(factor) == level and reference_styles in cells:
                cell_pairs.append((styles, reference_styles))
        if cell_pairs:
            comparisons.append(StyleComparison(factor, level, reference_level, cell_pairs))
    return comparisons
