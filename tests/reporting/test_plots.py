"""The labels, scales, styles and sizes of the report's plots."""

import pytest

import t2t_mtl
from t2t_mtl import LeaderboardConfig
from t2t_mtl.reporting.plot_context import PlotContext, assign_series_indices
from t2t_mtl.reporting.plot_style import COLUMN_WIDTH_INCHES, PAGE_WIDTH_INCHES
from t2t_mtl.reporting.run_plots import iterate_run_plots
from t2t_mtl.reporting.score_plots import iterate_score_plots
from tests.support.run_factory import create_finished_run, update_file


def create_run_with_logs(directory, scores, cosine, **settings):
    run = create_finished_run(directory, scores, **settings)
    matrix = [[1, cosine], [cosine, 1]]
    record = {"step": 1, "tasks": ["a", "b"]}
    record |= dict.fromkeys(["cosine", "cosine_corrected", "cosine_low", "cosine_high"], matrix)
    run.write_log([{"step": 1, "a/loss": cosine, "b/loss": 5, "conflict/cosine": cosine}], [record])
    return run


def build_figures(**settings):
    leaderboard = t2t_mtl.leaderboard(LeaderboardConfig(folders=["."], **settings))
    [group] = leaderboard.groups
    context = PlotContext(
        group=group,
        series_indices=assign_series_indices([group]),
        cell_format=leaderboard.config.cell,
        reader=leaderboard.reader,
    )
    return {
        plot.file_stem: plot.figure for plot in [*iterate_score_plots(context), *iterate_run_plots(context)]
    }


def test_plots_have_labels_common_scales_and_stable_styles(tmp_path):
    create_run_with_logs(tmp_path / "x", {"a": 10, "b": 10}, 0.2, family="heads")
    create_run_with_logs(tmp_path / "y", {"a": 30, "b": 30}, 0.6)
    figures = build_figures()
    assert list(figures) == ["scores", "loss", "conflict", "cosines"]
    for figure in figures.values():
        assert figure.get_figwidth() in (COLUMN_WIDTH_INCHES, PAGE_WIDTH_INCHES)
        panels = [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]
        assert all(axes.get_xlabel() and axes.get_ylabel() for axes in panels)
    assert "Error bars: 95% confidence intervals" in figures["scores"].legends[0].get_title().get_text()
    assert len({axes.get_ylim() for axes in figures["loss"].axes}) == 1
    assert [image.get_clim() for axes in figures["cosines"].axes for image in axes.images] == [
        (-0.6, 0.6)
    ] * 2
    styles = {
        (line.get_label().strip(), line.get_color(), line.get_marker())
        for name in ("loss", "conflict")
        for axes in figures[name].axes
        for line in axes.lines
    }
    # The styles follow the names, although y ranks first.
    assert styles == {("x", "#004488", "o"), ("y", "#DDAA33", "s")}


@pytest.mark.parametrize(
    ("metric", "expected_label"),
    [("accuracy", "accuracy (%)"), ("matthews", "matthews (\N{MULTIPLICATION SIGN} 100)")],
)
def test_score_axis_labels_only_percentages_as_percent(metric, expected_label, tmp_path):
    create_finished_run(tmp_path / "x", {"a": 10, "b": 20}, metric=metric)
    assert build_figures()["scores"].axes[0].get_ylabel() == expected_label


def test_curve_includes_seeds_that_stop_at_different_steps(tmp_path):
    for seed, losses in enumerate([[4.0, 2.0], [6.0, 4.0, 1.0]]):
        run = create_finished_run(tmp_path / f"x/{seed}", {"a": 10}, seed=seed)
        run.write_log([{"step": step, "a/loss": loss} for step, loss in enumerate(losses, start=1)], [])
    [line] = build_figures()["loss"].axes[0].lines
    assert line.get_xydata().tolist() == [[1, 5], [2, 3], [3, 1]]


@pytest.mark.parametrize(
    ("cosines", "expected_cell"),
    [
        ([-0.3], ("-0.30", "bold")),
        ([-0.3, 0.2, 0.4], ("0.10", "normal")),
        ([0.3, 0.31, 0.32], ("0.31", "bold")),
    ],
)
def test_heat_map_averages_and_tests_over_seeds(cosines, expected_cell, tmp_path):
    for seed, cosine in enumerate(cosines):
        create_run_with_logs(tmp_path / f"x/{seed}", {"a": 10, "b": 10}, cosine, seed=seed)
    uncorrected_text, corrected_text = build_figures()["cosines"].axes[0].texts
    assert uncorrected_text.get_text() == expected_cell[0]
    assert (corrected_text.get_text(), corrected_text.get_weight()) == expected_cell


def test_conflict_plot_separates_adapter_gradients(tmp_path):
    for lora_rank, cosine in [(0, 0.1), (4, 0.7)]:
        create_run_with_logs(tmp_path / f"rank-{lora_rank}", {"a": 30, "b": 30}, cosine, lora_rank=lora_rank)
    cosines_by_panel = {
        "LoRA" in axes.get_ylabel(): [line.get_ydata()[0] for line in axes.lines]
        for axes in build_figures()["conflict"].axes
    }
    assert cosines_by_panel == {False: [0.1], True: [0.7]}


def test_strip_plot_has_median_and_point_for_each_template(tmp_path):
    run = create_finished_run(tmp_path / "run", {"a": 20}, prompt_style="multiprompt")
    templates = {f"template {score}": {"accuracy": score, "n": 40} for score in (50, 60, 85)}
    update_file(run, "evaluation.json", templates={"test": {"a": templates}})
    [axes] = build_figures()["templates"].axes
    median_line, points = axes.lines
    assert list(median_line.get_ydata()) == [60, 60]
    assert list(points.get_ydata()) == pytest.approx([50, 60, 85])
