"""Copy the records of studies to results/studies/, without weights, data or local paths, and write tables."""

import argparse
import csv
import gzip
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

import t2t_mtl
from t2t_mtl.metrics.confidence_intervals import Estimate
from t2t_mtl.reporting.cells import DisplayTable, NumberCell, TableRow
from t2t_mtl.reporting.table_formats import format_markdown
from t2t_mtl.runs.directory import (
    AUDIT_FILE,
    CONFIG_FILE,
    CONFLICT_FILE,
    EVALUATION_FILE,
    PROVENANCE_FILE,
    ROW_SCORES_FILE,
    TRAIN_LOG_FILE,
    Run,
)
from t2t_mtl.runs.discovery import find_runs
from t2t_mtl.runs.grouping import group_by
from t2t_mtl.runs.schema import JsonObject
from t2t_mtl.runs.study_record import STUDY_FILE, read_study_record
from t2t_mtl.studies.fewshot.summary import summarize_records

ARCHIVE_ROOT = Path(__file__).parents[1] / "results" / "studies"
RUN_RECORD_FILES = [
    PROVENANCE_FILE,
    EVALUATION_FILE,
    AUDIT_FILE,
    TRAIN_LOG_FILE,
    CONFLICT_FILE,
    ROW_SCORES_FILE,
    STUDY_FILE,
]
PATH_SETTINGS = {"log_dir", "data_dir", "templates_dir", "exclude_overlap_with"}
SWEEP_PLOT_FILES = ["scores.png", "transfer-by-task.png", "cosines.png"]
FEWSHOT_FILE = "fewshot.csv"
COMPRESSED_FEWSHOT_FILE = "fewshot.csv.gz"
FEWSHOT_PATTERNS = ["*.png", "summary.csv"]
DISPLAYED_SHOT_COUNTS = (0, 1, 2, 5, 10)


def archive_study(study_directory: Path) -> None:
    """Replace the archive of the sweep or few-shot study in `study_directory`."""
    archive_directory = ARCHIVE_ROOT / study_directory.name
    shutil.rmtree(archive_directory, ignore_errors=True)
    archive_directory.mkdir(parents=True)
    if (study_directory / FEWSHOT_FILE).exists():
        archive_fewshot_study(study_directory, archive_directory)
        return
    # The entries' study records hold the dev scores of the trials.
    runs = [
        run
        for run in find_runs([study_directory])
        if run.is_finished and read_study_record(run).role != "trial"
    ]
    for run in runs:
        archive_run(run, archive_directory / "runs" / run.path.relative_to(study_directory))
    if runs:
        write_sweep_plots(archive_directory)


def archive_fewshot_study(study_directory: Path, archive_directory: Path) -> None:
    for pattern in FEWSHOT_PATTERNS:
        for path in study_directory.glob(pattern):
            shutil.copy(path, archive_directory)
    compressed_content = gzip.compress((study_directory / FEWSHOT_FILE).read_bytes(), mtime=0)
    (archive_directory / COMPRESSED_FEWSHOT_FILE).write_bytes(compressed_content)


def archive_run(run: Run, output_directory: Path) -> None:
    output_directory.mkdir(parents=True)
    for file_name in RUN_RECORD_FILES:
        if (run.path / file_name).exists():
            shutil.copy(run.path / file_name, output_directory)
    settings = run.config.model_dump(mode="json", exclude=PATH_SETTINGS)
    (output_directory / CONFIG_FILE).write_text(yaml.safe_dump(settings, sort_keys=False))


def write_sweep_plots(archive_directory: Path) -> None:
    with TemporaryDirectory() as temporary_directory:
        figure_directory = Path(temporary_directory)
        config = t2t_mtl.ReportConfig(
            folders=[archive_directory], output=figure_directory / "report.html", figures=figure_directory
        )
        t2t_mtl.report(config)
        for file_name in SWEEP_PLOT_FILES:
            if (figure_directory / file_name).exists():
                shutil.copy(figure_directory / file_name, archive_directory)


def iterate_fewshot_tables(path: Path) -> Iterator[DisplayTable]:
    """Yield a table for each metric of the compressed few-shot records at `path`."""
    csv_rows = list(csv.DictReader(gzip.decompress(path.read_bytes()).decode().splitlines()))
    metric_names = ["score"] if "score" in csv_rows[0] else ["pearson", "rmse"]
    records = [
        row | {"k": int(row["k"])} | {metric: float(row[metric]) for metric in metric_names}
        for row in csv_rows
        if int(row["k"]) in DISPLAYED_SHOT_COUNTS
    ]
    shot_counts = sorted({record["k"] for record in records})
    summaries = summarize_records(records, metric_names)
    for metric_summaries in group_by(summaries, lambda summary: summary["metric"]):
        yield build_fewshot_table(metric_summaries, shot_counts)


def build_fewshot_table(summaries: list[JsonObject], shot_counts: list[int]) -> DisplayTable:
    """Build the table of one metric. The first method of `summaries` is the reference for differences."""
    reference = summaries[0]
    decimal_count = 1 if reference["metric"] == "score" else 3
    rows: list[TableRow] = []
    for method_summaries in group_by(summaries, lambda summary: summary["method"]):
        estimates = [
            Estimate(summary["mean"], summary["low"], summary["high"]) for summary in method_summaries
        ]
        score_cells = [
            NumberCell(estimate.mean, decimal_count=decimal_count).append_interval(estimate)
            for estimate in estimates
        ]
        last_summary = method_summaries[-1]
        difference = Estimate(last_summary["gap"], last_summary["gap_low"], last_summary["gap_high"])
        difference_cell = NumberCell(difference.mean, decimal_count=decimal_count, is_signed=True)
        rows.append([last_summary["method"], *score_cells, difference_cell.append_interval(difference)])
    return DisplayTable(
        title=reference["metric"],
        columns=[
            "method",
            *(f"k = {shot_count}" for shot_count in shot_counts),
            f"difference from {reference['method']}, k = {shot_counts[-1]}",
        ],
        rows=rows,
        notes=[f"95% confidence intervals over {reference['groups']} held-out groups."],
    )


def render_tables(archive_directory: Path) -> dict[str, str]:
    """Return the content of each table file by file name, computed from the archived records only."""
    fewshot_path = archive_directory / COMPRESSED_FEWSHOT_FILE
    if fewshot_path.exists():
        return {"tables.md": "\n".join(map(format_markdown, iterate_fewshot_tables(fewshot_path)))}
    leaderboard = t2t_mtl.leaderboard(t2t_mtl.LeaderboardConfig(folders=[archive_directory / "runs"]))
    return {"tables.md": leaderboard.render_text("markdown"), "tables.tex": leaderboard.render_text("latex")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "study_directories",
        type=Path,
        nargs="*",
        help="output directories of the studies to archive (default: only rewrite the tables)",
    )
    for study_directory in parser.parse_args().study_directories:
        archive_study(study_directory)
    for archive_directory in sorted(ARCHIVE_ROOT.iterdir()):
        for file_name, content in render_tables(archive_directory).items():
            (archive_directory / file_name).write_text(content, "utf-8")


if __name__ == "__main__":
    main()
