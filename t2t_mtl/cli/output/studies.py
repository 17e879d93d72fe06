"""The output of leaderboard, sweep, taskonomy, group and fewshot."""

import shlex
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import t2t_mtl
from t2t_mtl.cli.output.tables import TableRow, format_number, print_table
from t2t_mtl.config.base import StrictModel
from t2t_mtl.config.studies import LeaderboardConfig, SweepConfig
from t2t_mtl.errors import UserError

if TYPE_CHECKING:
    from t2t_mtl.reporting.leaderboard import Leaderboard
    from t2t_mtl.studies.fewshot.command import FewshotResult
    from t2t_mtl.studies.sweep.command import SweepResult
    from t2t_mtl.studies.sweep.experiment import SweepRun
    from t2t_mtl.studies.task_grouping import Grouping
    from t2t_mtl.studies.taskonomy.command import Taxonomy


def print_leaderboard(leaderboard: "Leaderboard", _config: StrictModel) -> None:
    print(leaderboard, end="")


def print_sweep(result: "SweepResult", config: SweepConfig) -> None:
    """Print the plan of a dry run, or else the leaderboard. Raise `UserError` if any run failed."""
    if config.dry_run:
        _print_sweep_plan(result)
        return
    finished_runs = [sweep_run for sweep_run in result.runs if sweep_run.status in ("done", "diverged")]
    entry_runs = [sweep_run for sweep_run in finished_runs if sweep_run.role == "entry"]
    if entry_runs and config.part == "1/1":
        _print_sweep_leaderboard(entry_runs)
    print(f"{len(finished_runs)} of {len(result.runs)} runs are done, in {result.directory}")
    if result.failed:
        lines = [f"{len(result.failed)} of the runs failed. The same command retries them."]
        for sweep_run in result.failed:
            relative_path = sweep_run.run.path.relative_to(result.directory)
            lines.append(f"  {relative_path}: {sweep_run.error} See {result.get_log_path(sweep_run.run)}")
        raise UserError("\n".join(lines))


def _print_sweep_plan(result: "SweepResult") -> None:
    rows: list[TableRow] = []
    estimates = []
    for sweep_run in result.runs:
        seconds = sweep_run.estimated_seconds
        if seconds is not None:
            estimates.append(seconds)
        rows.append(
            {
                "run": sweep_run.run.path.relative_to(result.directory),
                "name": sweep_run.config.name,
                "status": sweep_run.status,
                "estimate": "" if seconds is None else _format_duration(seconds),
            }
        )
    print_table(rows)
    print(
        f"{len(result.runs)} runs, {len(estimates)} to do: about {_format_duration(sum(estimates))}, one at "
        "a time on this machine."
    )


def _print_sweep_leaderboard(finished_runs: list["SweepRun"]) -> None:
    """Print the tables on test. A grid of hyperparameters is ranked on dev, and only its best is tested."""
    config = LeaderboardConfig(
        folders=[sweep_run.run.path for sweep_run in finished_runs],
        split="test" if "test" in finished_runs[0].config.eval_splits else "dev",
    )
    try:
        leaderboard = t2t_mtl.leaderboard(config)
        if leaderboard.has_tuning and config.split == "test":
            print(t2t_mtl.leaderboard(config.model_copy(update={"split": "dev"})))
            print("The hyperparameters that are best on dev:\n")
            leaderboard = leaderboard.drop_rejected_methods()
        print(leaderboard)
    except UserError as error:  # A task that is too small to be scored can still be trained.
        print(error)


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def print_taxonomy(taxonomy: "Taxonomy", _config: StrictModel) -> None:
    from t2t_mtl.studies.taskonomy.integer_program import WIN_RATE_NAMES

    solution = taxonomy.solution
    win_rate_names = [name for name in WIN_RATE_NAMES if solution.compute_mean_win_rate(name) is not None]
    rows = []
    for transfer in solution.transfers:
        row: TableRow = {
            "target": transfer.target,
            "from": "fully supervised" if transfer.is_fully_supervised else list(transfer.sources),
        }
        for name in ("affinity", *win_rate_names):
            row[name] = format_number(getattr(transfer, name))
        rows.append(row)
    print_table(rows)
    totals = [f"Cost {solution.cost:g}", f"objective {solution.objective:.6f}"]
    totals += [
        f"mean {name} {format_number(solution.compute_mean_win_rate(name))}" for name in win_rate_names
    ]
    print(f"Label in full: {', '.join(solution.sources)}. {', '.join(totals)}.")
    _print_study_footer(taxonomy.output_directory, seen_benchmarks=taxonomy.seen_benchmarks)


def print_grouping(grouping: "Grouping", _config: StrictModel) -> None:
    for model_number, task_names in enumerate(grouping.groups, start=1):
        print(f"Model {model_number}: {', '.join(task_names)}")
    print(f"To check this proposal: t2t-mtl sweep {shlex.quote(str(grouping.study_path))}")


def print_fewshot(result: "FewshotResult", _config: StrictModel) -> None:
    print_table(_build_fewshot_rows(result))
    group_count = len({record["group"] for record in result.records})
    print(f"Means over the held-out groups ({group_count}), with 95% confidence intervals.")
    constant_counts = Counter(record["method"] for record in result.records if record.get("constant"))
    for method, count in constant_counts.items():
        print(f"{method}: {count} correlations count as 0, because the predictions or targets were constant.")
    _print_study_footer(result.output_directory, seen_benchmarks=result.seen_benchmarks)


def _build_fewshot_rows(result: "FewshotResult") -> list[TableRow]:
    """Return a row per metric and method, with columns for the two smallest, the median and the largest k."""
    shot_counts = sorted({record["k"] for record in result.summary})
    if not shot_counts:
        return []
    displayed_shot_counts = {*shot_counts[:2], shot_counts[len(shot_counts) // 2], shot_counts[-1]}
    rows: dict[tuple[str, str], TableRow] = {}
    for record in result.summary:
        if record["k"] not in displayed_shot_counts:
            continue
        decimal_count = 1 if record["metric"] == "score" else 3
        cell = format_number(record["mean"], decimal_count)
        if record["low"] is not None:
            lower_bound = format_number(record["low"], decimal_count)
            upper_bound = format_number(record["high"], decimal_count)
            cell += f" ({lower_bound}, {upper_bound})"
        row_key = (record["metric"], record["method"])
        row = rows.setdefault(row_key, {"metric": record["metric"], "method": record["method"]})
        row[f"k = {record['k']}"] = cell
    return list(rows.values())


def _print_study_footer(output_directory: Path, *, seen_benchmarks: bool) -> None:
    if seen_benchmarks:
        print("Note: the checkpoint was trained on GLUE, SQuAD and more before this study.")
    print(f"Results and plots: {output_directory}")
