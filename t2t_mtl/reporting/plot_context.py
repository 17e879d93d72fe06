"""What all plots of a comparison group have in common: their methods, and each method's style."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from t2t_mtl.config.studies import CellFormat
from t2t_mtl.reporting.captions import format_method_label
from t2t_mtl.reporting.entry import LeaderboardEntry
from t2t_mtl.reporting.plot_style import add_footer, format_legend_label, get_series_style
from t2t_mtl.reporting.ranking import ComparisonGroup
from t2t_mtl.reporting.run_files import RunFileReader

MAX_PLOTTED_METHOD_COUNT = 10


class Plot(NamedTuple):
    file_stem: str
    title: str
    figure: Figure


def finish_plot(file_stem: str, title: str, figure: Figure, note: str) -> Plot:
    add_footer(figure, note)
    return Plot(file_stem, title, figure)


def assign_series_indices(groups: list[ComparisonGroup]) -> dict[str, int]:
    """Return an index for each method name, which depends on no score and holds in all `groups`.

    The methods of one study have their indices in it, so they keep their styles in a report on some of them.
    """
    entries = [entry for group in groups for entry in group.entries if not entry.method.is_baseline]
    study_indices = {entry.method.name: entry.variant_index for entry in entries}
    indices = {name: index for name, index in study_indices.items() if index is not None}
    if len(set(indices.values())) == len(study_indices):
        return indices
    return {name: index for index, name in enumerate(sorted(study_indices))}


@dataclass(frozen=True, kw_only=True)
class PlotContext:
    group: ComparisonGroup
    series_indices: dict[str, int]
    """The result of `assign_series_indices`."""
    cell_format: CellFormat
    reader: RunFileReader

    @property
    def entries(self) -> list[LeaderboardEntry]:
        """The `MAX_PLOTTED_METHOD_COUNT` best methods, in the order of the tables."""
        best_entries = self.group.entries[:MAX_PLOTTED_METHOD_COUNT]
        return [entry for entry in self.group.displayed_entries if entry in best_entries]

    def get_style(self, entry: LeaderboardEntry) -> dict[str, Any]:
        """Return the keyword arguments of `Axes.plot`. A baseline has the color of its first method."""
        joint_methods = [
            other.method for other in self.group.entries if other.method.has_baseline(entry.method)
        ]
        series_index = min(
            (self.series_indices[method.name] for method in joint_methods),
            default=self.series_indices.get(entry.method.name, len(self.series_indices)),
        )
        style = get_series_style(series_index, is_baseline=entry.method.is_baseline)
        return style | {"label": format_legend_label(format_method_label(entry))}
