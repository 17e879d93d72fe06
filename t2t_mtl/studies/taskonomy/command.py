"""The `taskonomy` command."""

import json
import logging
import math
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from t2t_mtl.atomic_write import write_text
from t2t_mtl.config.transfer import TaskonomyConfig
from t2t_mtl.data.task import Task, log_data_warnings
from t2t_mtl.environment import require_single_process
from t2t_mtl.errors import UserError, suggest_choices
from t2t_mtl.pretrained.model_source import has_seen_tasks
from t2t_mtl.progress import track_progress
from t2t_mtl.runs.directory import FORMAT_VERSION
from t2t_mtl.runs.training_history import load_tasks_for_model
from t2t_mtl.studies.taskonomy.affinity_file import read_affinities, write_affinities
from t2t_mtl.studies.taskonomy.integer_program import (
    WIN_RATE_NAMES,
    BudgetProgram,
    Solution,
    Transfer,
    collect_task_names,
)
from t2t_mtl.studies.taskonomy.plots import export_plots

logger = logging.getLogger(__name__)

DEFAULT_OUTPUT_DIRECTORY = Path("runs/taskonomy")
DEFAULT_MEASURED_ORDER = 5
MAX_CURVE_POINT_COUNT = 26
_AFFINITY_EXPONENTS = {"affinity": 1.0, "sqrt": 0.5}


@dataclass(frozen=True)
class Taxonomy:
    output_directory: Path
    solution: Solution
    candidates: list[Transfer]
    seen_benchmarks: bool


def run_taskonomy(config: TaskonomyConfig) -> Taxonomy:
    """Measure or read affinities, and select the best sources and transfers within `config.budget`.

    Models and losses in the output directory are reused, so another budget, cost or weight trains nothing.
    """
    require_single_process("taskonomy")
    output_directory = config.log_dir or DEFAULT_OUTPUT_DIRECTORY.resolve()
    if config.affinities:
        candidates = read_affinities(config.affinities, config)
        seen_benchmarks = False
    else:
        candidates, seen_benchmarks = _measure_candidates(config, output_directory)
        write_affinities(output_directory / "affinities.csv", candidates)
    program = _build_program(candidates, config)
    budget_curve = _compute_budget_curve(program, config.budget)
    solution = budget_curve[config.budget]
    record = {
        "format": FORMAT_VERSION,
        "budget": config.budget,
        **_summarize_solution(solution),
        "transfers": [asdict(transfer) for transfer in solution.transfers],
        "budgets": [
            {"budget": budget, **_summarize_solution(budget_curve[budget])} for budget in budget_curve
        ],
        "seen_benchmarks": seen_benchmarks,
        "settings": config.model_dump(mode="json", exclude={"log_dir", "data_dir"}, exclude_defaults=True),
    }
    write_text(output_directory / "taxonomy.json", json.dumps(record, indent=1, allow_nan=False) + "\n")
    export_plots(output_directory, program.transfers, budget_curve, config.budget)
    return Taxonomy(output_directory, solution, candidates, seen_benchmarks)


def _summarize_solution(solution: Solution) -> dict[str, object]:
    win_rates = {name: solution.compute_mean_win_rate(name) for name in WIN_RATE_NAMES}
    return (
        {"objective": solution.objective, "cost": solution.cost} | win_rates | {"sources": solution.sources}
    )


def _validate_task_names(config: TaskonomyConfig, task_names: Collection[str]) -> None:
    names_by_flag: dict[str, Collection[str]] = {
        "--target-only": config.target_only,
        "--source-only": config.source_only,
        "--costs": config.costs,
        "--weights": config.weights,
    }
    for flag, names in names_by_flag.items():
        for name in names:
            if name not in task_names:
                raise UserError(
                    f"{flag} names '{name}', which is not among the tasks. "
                    f"{suggest_choices(name, task_names)}"
                )
    if conflicting_names := set(config.target_only) & set(config.source_only):
        raise UserError(
            f"{min(conflicting_names)} is in both --target-only and --source-only. Remove it from one."
        )


def _is_transfer_allowed(transfer: Transfer, config: TaskonomyConfig) -> bool:
    if config.max_order is not None and len(transfer.sources) > config.max_order:
        return False
    if transfer.target in transfer.sources and not transfer.is_fully_supervised:
        return False
    return set(transfer.sources).isdisjoint(config.target_only)


def _build_program(candidates: list[Transfer], config: TaskonomyConfig) -> BudgetProgram:
    """Return the program over the `candidates` that the task roles and `config.max_order` allow."""
    task_names = set(collect_task_names(candidates))
    if config.tasks:
        # These were validated against the loaded tasks, and may occur in no candidate.
        task_names |= set(config.source_only)
    _validate_task_names(config, task_names)
    targets = {transfer.target for transfer in candidates} - set(config.source_only)
    if not targets:
        raise UserError("Every task is source-only, so there is no target. Remove some from --source-only.")
    transfers = [
        transfer
        for transfer in candidates
        if transfer.target in targets and _is_transfer_allowed(transfer, config)
    ]
    if unsolvable_targets := targets - {transfer.target for transfer in transfers}:
        raise UserError(
            f"No allowed transfer solves {min(unsolvable_targets)}. Increase --max-order, or allow more "
            "sources."
        )
    return BudgetProgram(
        transfers,
        source_costs=config.costs,
        target_weights=config.weights,
        transfer_cost=config.transfer_cost,
        affinity_exponent=_AFFINITY_EXPONENTS[config.score],
    )


def _measure_candidates(config: TaskonomyConfig, output_directory: Path) -> tuple[list[Transfer], bool]:
    """Return every measured transfer, and whether the checkpoint was pre-trained on any of the tasks."""
    tasks = _load_trainable_tasks(config)
    log_data_warnings(tasks.values())
    _validate_task_names(config, tasks)
    source_names = [name for name in tasks if name not in config.target_only]
    target_names = [name for name in tasks if name not in config.source_only]
    for name in target_names:
        _validate_target_splits(tasks[name])
    # Feasibility depends on the costs alone, so an infeasible budget is reported before any training.
    placeholder_transfers = [
        Transfer(target, (source,), affinity=0.0)
        for target in target_names
        for source in dict.fromkeys([*source_names, target])
    ]
    _build_program(placeholder_transfers, config).solve(config.budget)

    # These import torch.
    from t2t_mtl.studies.taskonomy.source_models import SourceModels
    from t2t_mtl.studies.taskonomy.transfer_losses import measure_transfers

    models = SourceModels(config, output_directory, list(tasks.values()), target_names)
    candidates = measure_transfers(models, source_names, config.max_order or DEFAULT_MEASURED_ORDER)
    return candidates, has_seen_tasks(tasks, seen_benchmarks=models.model_source.seen_benchmarks)


def _load_trainable_tasks(config: TaskonomyConfig) -> dict[str, Task]:
    tasks = {}
    for task in load_tasks_for_model(config.build_train_config(family="heads"), ["train", "dev", "test"]):
        if "train" in task.splits:
            tasks[task.name] = task
        else:
            logger.info("Skipping %s, which has no training split.", task.name)
    if len(tasks) < 2:
        raise UserError("A taxonomy needs at least two tasks with a training split. Add tasks to --tasks.")
    return tasks


def _validate_target_splits(task: Task) -> None:
    for split in ("dev", "test"):
        if split not in task.splits or not task.splits[split].is_labeled:
            raise UserError(
                f"{task.name} has no labeled {split} split to evaluate transfers on. Add one (hold_out in "
                "its task file), or add the task to --source-only."
            )


def _compute_budget_curve(program: BudgetProgram, requested_budget: float) -> dict[float, Solution]:
    """Return solutions by ascending budget, from the minimum feasible one to the saturation point.

    The result always includes `requested_budget`.
    """
    solutions = {requested_budget: program.solve(requested_budget)}
    min_budget = program.min_budget
    max_budget = program.solve(math.inf).cost
    if max_budget - min_budget < MAX_CURVE_POINT_COUNT:
        budget_grid = np.arange(min_budget, max_budget, 1.0)
    else:
        budget_grid = np.linspace(min_budget, max_budget, MAX_CURVE_POINT_COUNT)
    budgets = [*budget_grid.tolist(), max_budget]
    with track_progress("Solving other budgets", len(budgets)) as progress_bar:
        for budget in budgets:
            if budget not in solutions:
                solutions[budget] = program.solve(budget)
            progress_bar.advance()
    return dict(sorted(solutions.items()))
