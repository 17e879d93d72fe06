"""The `fewshot` command."""

import json
from dataclasses import dataclass
from pathlib import Path

from t2t_mtl.atomic_write import write_text
from t2t_mtl.config.transfer import FewshotConfig
from t2t_mtl.environment import require_single_process
from t2t_mtl.progress import track_progress
from t2t_mtl.reporting.plot_style import export_figure, use_plot_style
from t2t_mtl.reporting.table_formats import format_csv
from t2t_mtl.studies.fewshot.plots import plot_shot_curves
from t2t_mtl.studies.fewshot.summary import SummaryRecord, summarize_records
from t2t_mtl.studies.fewshot.trial import Trial, TrialRecord
from t2t_mtl.studies.fewshot.trial_cache import load_or_run_trial

DEFAULT_OUTPUT_DIRECTORY = Path("runs/fewshot")


@dataclass(frozen=True)
class FewshotResult:
    output_directory: Path
    records: list[TrialRecord]
    """The rows of `fewshot.csv`."""
    summary: list[SummaryRecord]
    """The rows of `summary.csv`."""
    seen_benchmarks: bool


def run_fewshot(config: FewshotConfig) -> FewshotResult:
    """Run every method on every held-out group. Trials that are cached in the output directory are reused."""
    require_single_process("fewshot")
    config = config.model_copy(update={"shots": sorted(set(config.shots))})
    output_directory = config.log_dir or DEFAULT_OUTPUT_DIRECTORY.resolve()
    if config.table:
        from t2t_mtl.studies.fewshot.tabular_trials import build_tabular_trials  # Imports scikit-learn.

        trials = build_tabular_trials(config)
        metric_names = ["pearson", "rmse"]
        seen_benchmarks = False
    else:
        from t2t_mtl.studies.fewshot.text_trials import TextStudy  # Imports torch.

        study = TextStudy(config)
        trials = study.build_trials()
        metric_names = ["score"]
        seen_benchmarks = study.seen_benchmarks
    records = _run_trials(trials, config, output_directory / "trials")
    result = FewshotResult(
        output_directory, records, summarize_records(records, metric_names), seen_benchmarks
    )
    _write_result(result, config)
    return result


def _run_trials(trials: list[Trial], config: FewshotConfig, cache_directory: Path) -> list[TrialRecord]:
    records = []
    with track_progress("Trials", len(trials)) as progress_bar:
        for trial in trials:
            progress_bar.advance(0, f"{trial.method} on {trial.group}")
            for record in load_or_run_trial(trial, config, cache_directory):
                records.append({"method": trial.method, "group": trial.group} | record | trial.extra_columns)
            progress_bar.advance()
    return records


def _write_result(result: FewshotResult, config: FewshotConfig) -> None:
    metadata = {
        "settings": config.model_dump(mode="json", exclude={"log_dir"}, exclude_defaults=True),
        "seen_benchmarks": result.seen_benchmarks,
    }
    write_text(result.output_directory / "fewshot.json", json.dumps(metadata, indent=1) + "\n")
    write_text(result.output_directory / "fewshot.csv", format_csv(result.records))
    write_text(result.output_directory / "summary.csv", format_csv(result.summary))
    if result.summary:
        with use_plot_style():
            export_figure(plot_shot_curves(result.summary), result.output_directory, "curves")
