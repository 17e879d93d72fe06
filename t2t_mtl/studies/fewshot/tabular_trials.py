"""The trials of a few-shot study on a table."""

import logging
from functools import partial

from t2t_mtl.config.base import get_literal_values
from t2t_mtl.config.transfer import FewshotConfig, TableMethod
from t2t_mtl.data.tables.strings import format_names
from t2t_mtl.errors import UserError
from t2t_mtl.fingerprint import compute_digest, compute_sha256
from t2t_mtl.studies.fewshot.baselines import NearestNeighborsLearner, RandomForestLearner, RidgeLearner
from t2t_mtl.studies.fewshot.grouped_dataset import GroupedTable, read_grouped_table
from t2t_mtl.studies.fewshot.learner import Learner
from t2t_mtl.studies.fewshot.protocol import get_min_group_size, predict_held_out_group, score_predictions
from t2t_mtl.studies.fewshot.trial import Trial, TrialRecord, resolve_choices

logger = logging.getLogger(__name__)

MAX_ROW_COUNT = 200_000
MAX_GROUP_ROW_COUNT = 20_000


def build_learner(method: str, config: FewshotConfig) -> Learner:
    match method:
        case "maml" | "pretrained":
            from t2t_mtl.studies.fewshot.maml import MlpLearner  # Imports torch.

            return MlpLearner(config.seed, use_maml=method == "maml")
        case "ridge":
            return RidgeLearner(config.ridge_penalties)
        case "neighbours":
            return NearestNeighborsLearner()
        case "forest":
            return RandomForestLearner(config.seed, refit=config.refit_forest)
    raise ValueError(f"Unknown tabular method: {method!r}.")


def build_tabular_trials(config: FewshotConfig) -> list[Trial]:
    """Read and validate the table, and return a trial for each target, held-out group and method."""
    methods = resolve_choices("--methods", config.methods, get_literal_values(TableMethod))
    table = read_grouped_table(config)
    requested_groups = resolve_choices("--hold-out", config.hold_out, sorted(set(table.groups.tolist())))
    table_digest = compute_digest(table.features.tobytes(), repr(table.groups.tolist()))
    min_group_size = max(config.min_rows, get_min_group_size(config))
    trials = []
    skipped_groups: set[str] = set()
    for target_name, targets in table.target_columns.items():
        test_groups = _select_test_groups(
            table.build_dataset(target_name).count_rows_by_group(),
            requested_groups,
            target_name=target_name,
            min_group_size=min_group_size,
            require_all=bool(config.hold_out),
        )
        skipped_groups |= set(requested_groups) - set(test_groups)
        data_fingerprint = compute_sha256(table_digest, targets.tobytes())
        trials += [
            Trial(
                method=method,
                group=group,
                data_fingerprint=data_fingerprint,
                compute_records=partial(_run_trial, table, target_name, method, group, config),
                extra_columns={"target": target_name},
            )
            for group in test_groups
            for method in methods
        ]
    if skipped_groups:
        logger.info(
            "Note: these groups have fewer than %d rows of a target, so are used only for training: %s.",
            min_group_size,
            format_names(sorted(skipped_groups)),
        )
    return trials


def _select_test_groups(
    group_sizes: dict[str, int],
    requested_groups: list[str],
    *,
    target_name: str,
    min_group_size: int,
    require_all: bool,
) -> list[str]:
    """Return the `requested_groups` that have at least `min_group_size` rows, and validate the size limits.

    If `require_all` is true, a smaller group is an error. Otherwise it is skipped.
    """
    test_groups = [group for group in requested_groups if group_sizes.get(group, 0) >= min_group_size]
    undersized_groups = set(requested_groups) - set(test_groups)
    if not test_groups or (require_all and undersized_groups):
        row_count, group = max((group_sizes.get(group, 0), group) for group in undersized_groups)
        suffix = "" if require_all else ", and no other group has more"
        raise UserError(
            f"The group '{group}' has {row_count} rows with a value of '{target_name}'{suffix}. A held-out "
            f"group needs at least {min_group_size}. Decrease --min-rows and --shots, or merge groups."
        )
    total_row_count = sum(group_sizes.values())
    largest_group = max(test_groups, key=lambda group: group_sizes[group])
    if total_row_count > MAX_ROW_COUNT or group_sizes[largest_group] > MAX_GROUP_ROW_COUNT:
        raise UserError(
            f"'{target_name}' has {total_row_count:,} rows, {group_sizes[largest_group]:,} of them in the "
            f"group '{largest_group}'. The limits are {MAX_ROW_COUNT:,} in total and "
            f"{MAX_GROUP_ROW_COUNT:,} in a held-out group. Subsample the rows."
        )
    if len(group_sizes) < 2:
        raise UserError(
            f"Only the group '{largest_group}' has values of '{target_name}', so there is no training group."
        )
    return test_groups


def _run_trial(
    table: GroupedTable, target_name: str, method: str, group: str, config: FewshotConfig
) -> list[TrialRecord]:
    dataset = table.build_dataset(target_name)
    predictions = predict_held_out_group(build_learner(method, config), dataset, group, config)
    return score_predictions(predictions, dataset.targets[dataset.groups == group], config)
