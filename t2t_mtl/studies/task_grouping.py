"""The `group` command: partition tasks by the noise-corrected gradient cosines of a joint run."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
import yaml
from scipy import stats
from scipy.cluster import hierarchy
from scipy.optimize import Bounds, LinearConstraint, milp

from t2t_mtl.atomic_write import write_text
from t2t_mtl.config.base import SettingRole
from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.config.transfer import GroupConfig
from t2t_mtl.data.registry import build_task_selectors
from t2t_mtl.errors import UserError
from t2t_mtl.metrics.confidence_intervals import CONFIDENCE_LEVEL
from t2t_mtl.pretrained.model_settings import FULL_FINE_TUNING_DEFAULTS, LORA_DEFAULTS
from t2t_mtl.runs.directory import Run
from t2t_mtl.runs.discovery import find_runs
from t2t_mtl.runs.schema import JsonObject

logger = logging.getLogger(__name__)

MAX_EXHAUSTIVE_TASK_COUNT = 12
STUDY_SEEDS = [0, 1, 2]
# The solver stops within an absolute gap of 1e-6, so the group scores are scaled up.
_OBJECTIVE_SCALE = 1e4
# Among partitions with equal scores, this penalty selects the one with the fewest groups.
_GROUP_PENALTY = 1e-3
# The generated study sets these itself, or resolves them again on the machine that runs it.
_NON_INHERITED_SETTINGS = TrainConfig.find_settings(SettingRole.HARDWARE) | {
    "seed",
    "name",
    "log_dir",
    "shard",
    "conflict_every",
    "conflict_steps",
}


@dataclass(frozen=True)
class Grouping:
    groups: list[list[str]]
    task_names: list[str]
    cosines: np.ndarray
    """`[task_count, task_count]`, pooled over the measurements. NaN if a gradient is dominated by noise."""
    study_path: Path


def propose_groups(config: GroupConfig) -> Grouping:
    """Partition the tasks into at most `config.models` groups, and write a study that tests the partition."""
    runs = _find_joint_runs(config.folders)
    records = [record for run in runs for record in run.conflict]
    task_names = records[0]["tasks"]
    cosines = compute_pooled_cosines(records)
    _validate_signal(task_names, cosines)
    partition = find_best_partition(np.nan_to_num(cosines), config.models)
    groups = [[task_names[index] for index in task_indices] for task_indices in partition]
    study_text = yaml.safe_dump(
        _build_study(runs[0], groups), sort_keys=False, allow_unicode=True, default_flow_style=None
    )
    output = config.output
    if output.exists() and (output.is_dir() or output.read_bytes() != study_text.encode()):
        raise UserError(f"{output} already exists. Remove it, or pass another --output.")
    write_text(output, study_text)
    return Grouping(groups=groups, task_names=task_names, cosines=cosines, study_path=output)


def _find_joint_runs(directories: list[Path]) -> list[Run]:
    """Return the multi-task runs with conflict measurements, which must differ only in their seeds."""
    runs = [
        run
        for run in find_runs(directories)
        if run.is_started and any(len(record["tasks"]) > 1 for record in run.conflict)
    ]
    if not runs:
        raise UserError(
            "None of these directories holds a joint run that measured gradient conflict. Train one with "
            "--conflict-every or --conflict-steps."
        )
    ignored_settings = TrainConfig.find_settings(SettingRole.EXECUTION) | {"seed"}
    first_run, *other_runs = runs
    expected_settings = first_run.config.model_dump(exclude=ignored_settings)
    for run in other_runs:
        if run.config.model_dump(exclude=ignored_settings) != expected_settings:
            raise UserError(
                f"{first_run.path} and {run.path} differ in more than their seeds. Pass only one."
            )
    return runs


def _validate_signal(task_names: list[str], cosines: np.ndarray) -> None:
    """Warn about tasks whose cosines are undefined, and raise if no pair of tasks remains."""
    noisy_task_names = [task_names[index] for index in np.flatnonzero(np.isnan(np.diag(cosines)))]
    problem = f"Noise dominates the gradients of {', '.join(noisy_task_names)}"
    hint = "Measure more often, increase --conflict-large-batch, or pass runs with more seeds."
    if len(task_names) - len(noisy_task_names) < 2:
        raise UserError(f"{problem}, so no cosine similarity can be estimated. {hint}")
    if noisy_task_names:
        logger.warning("%s, so their cosine similarities are set to 0. %s", problem, hint)


def compute_pooled_cosines(records: Sequence[JsonObject]) -> np.ndarray:
    """Return `[task_count, task_count]` noise-corrected cosines from the lines of `conflict.jsonl`.

    Inner products and noise-corrected squared norms are averaged over the measurements before they are
    divided. That gives an estimate even if every single measurement is too noisy. A task whose squared norm
    is not significantly positive gets NaN.
    """

    def stack_values(key: str) -> np.ndarray:
        return np.array([record[key] for record in records], float)

    gram_matrices = stack_values("gram")
    noise_variances = stack_values("covariance_trace") / stack_values("large_batch")
    squared_norms = np.diagonal(gram_matrices, axis1=1, axis2=2) - noise_variances
    mean_squared_norms = squared_norms.mean(axis=0)
    # A norm is significant if it was so in most measurements, or by a one-sided t-test over all of them.
    significant_mask = np.isfinite(stack_values("norm_corrected")).mean(axis=0) > 0.5
    if len(records) > 1:
        critical_value = stats.t.ppf(CONFIDENCE_LEVEL, len(records) - 1)
        significant_mask |= mean_squared_norms > critical_value * stats.sem(squared_norms)
    norms = np.sqrt(np.where(significant_mask & (mean_squared_norms > 0), mean_squared_norms, np.nan))
    return (gram_matrices.mean(axis=0) / np.outer(norms, norms)).clip(-1, 1)


def find_best_partition(affinities: np.ndarray, max_group_count: int) -> list[tuple[int, ...]]:
    """Return at most `max_group_count` groups of task indices, given `[task_count, task_count]` affinities.

    The partition maximizes the sum, over tasks, of the mean affinity to the other tasks in the group. A
    task in a singleton group contributes 0.
    """
    groups = _list_candidate_groups(affinities)
    off_diagonal_affinities = affinities - np.diag(np.diag(affinities))
    group_scores = np.array(
        [off_diagonal_affinities[np.ix_(group, group)].sum() / max(1, len(group) - 1) for group in groups]
    )
    membership_matrix = np.array([[index in group for group in groups] for index in range(len(affinities))])
    result = milp(
        _GROUP_PENALTY - _OBJECTIVE_SCALE * group_scores,
        constraints=[
            LinearConstraint(membership_matrix, lb=1, ub=1),
            LinearConstraint(np.ones((1, len(groups))), ub=max_group_count),
        ],
        integrality=np.ones(len(groups)),
        bounds=Bounds(0, 1),
        options={"mip_rel_gap": 0},
    )
    return [groups[index] for index in np.flatnonzero(result.x > 0.5)]


def _list_candidate_groups(affinities: np.ndarray) -> list[tuple[int, ...]]:
    """Return all subsets or, for many tasks, the singletons, the pairs and the average-linkage clusters."""
    task_count = len(affinities)
    max_subset_size = task_count if task_count <= MAX_EXHAUSTIVE_TASK_COUNT else 2
    groups = {
        group for size in range(1, max_subset_size + 1) for group in combinations(range(task_count), size)
    }
    linkage = hierarchy.linkage(1 - affinities[np.triu_indices(task_count, k=1)], method="average")
    _, clusters = hierarchy.to_tree(linkage, rd=True)
    groups |= {tuple(sorted(cluster.pre_order())) for cluster in clusters}
    return sorted(groups)


def _build_study(run: Run, groups: list[list[str]]) -> JsonObject:
    """Return a sweep study that compares `groups` with one joint model, under the settings of `run`."""
    config = run.config
    base_settings = config.model_dump(
        mode="json",
        include=set(TrainConfig.model_fields) - _NON_INHERITED_SETTINGS,
        exclude_defaults=True,
        exclude_none=True,
    )
    # An omitted setting would take the default of the family or model, which can differ from the field's.
    dependent_names = {*config.family_spec.default_settings, *FULL_FINE_TUNING_DEFAULTS}
    if getattr(config, "lora_rank", 0):
        dependent_names |= set(LORA_DEFAULTS)
    base_settings |= config.model_dump(mode="json", include=dependent_names - _NON_INHERITED_SETTINGS)
    if "epochs" in base_settings:
        # The run stores the steps that its epochs came to, which differ for each group of tasks.
        base_settings.pop("steps", None)
    selectors = build_task_selectors(config.tasks)
    task_definitions = run.read_provenance().task_definitions
    parent_tasks = {name: definition.get("trained_as", name) for name, definition in task_definitions.items()}
    variants: dict[str, JsonObject] = {"together": {}}
    if len(groups) > 1:
        variants["proposed"] = {
            "groups": [
                [selectors[name] for name, parent_task in parent_tasks.items() if parent_task in group]
                for group in groups
            ]
        }
    return {
        "description": "Does the proposed grouping beat one model for all the tasks?",
        "base": base_settings | {"conflict_every": 0},
        "variants": variants,
        "seeds": STUDY_SEEDS,
        "baselines": True,
    }
