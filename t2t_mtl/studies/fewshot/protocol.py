"""Leave-one-group-out evaluation on a table. Hyperparameters are selected on the training groups only."""

from dataclasses import dataclass

import numpy as np

from t2t_mtl.config.transfer import FewshotConfig
from t2t_mtl.metrics.confidence_intervals import estimate_mean
from t2t_mtl.studies.fewshot.grouped_dataset import GroupedDataset
from t2t_mtl.studies.fewshot.learner import HeldOutGroup, Learner
from t2t_mtl.studies.fewshot.trial import TrialRecord, get_support_size, sample_row_order

FOLD_COUNT = 3
MAX_VALIDATION_GROUP_COUNT = 30
MAX_VALIDATION_ROW_COUNT = 200
MIN_TEST_ROW_COUNT = 3
DEFAULT_SETTING_INDEX = 0
# Predictions count as constant if their standard deviation is at most this fraction of the targets'.
_CONSTANT_TOLERANCE = 1e-6
# Replaces a non-finite error. It is finite, so that means and confidence intervals remain defined.
_DIVERGED_ERROR = 1e100


@dataclass(frozen=True)
class HeldOutPredictions:
    values: np.ndarray
    """`[len(shot_counts), repeat_count, test_row_count]`, in the units of the target."""
    test_indices: np.ndarray
    """`[repeat_count, test_row_count]` row indices within the held-out group."""
    setting_names: list[str]
    """The selected setting for each k."""


class _Standardizer:
    """Standardizes by the statistics of the training rows. A missing feature takes its column's mean."""

    def __init__(self, training_data: GroupedDataset):
        features = np.ma.masked_invalid(training_data.features)
        non_constant_mask = np.ptp(features, axis=0).filled(0) > 0
        self.feature_means = features.mean(axis=0).filled(0)
        self.feature_scales = np.where(non_constant_mask, features.std(axis=0).filled(0), 1)
        self.target_mean = training_data.targets.mean()
        self.target_scale = training_data.targets.std() or 1.0

    def standardize_dataset(self, dataset: GroupedDataset) -> GroupedDataset:
        return GroupedDataset(
            features=np.nan_to_num((dataset.features - self.feature_means) / self.feature_scales),
            targets=(dataset.targets - self.target_mean) / self.target_scale,
            groups=dataset.groups,
        )


def get_min_group_size(config: FewshotConfig) -> int:
    return get_support_size(config) + MIN_TEST_ROW_COUNT


def predict_held_out_group(
    learner: Learner, dataset: GroupedDataset, group_name: str, config: FewshotConfig
) -> HeldOutPredictions:
    """Train `learner` on all other groups of `dataset`, and predict the test rows of `group_name`."""
    held_out_mask = dataset.groups == group_name
    training_data = dataset.select_rows(~held_out_mask)
    standardizer = _Standardizer(training_data)
    setting_indices = _select_settings(learner, training_data, config)
    held_out_data = standardizer.standardize_dataset(dataset.select_rows(held_out_mask))
    group, test_indices = _split_group(held_out_data, config)
    predictions = learner.predict_with_selected_settings(
        standardizer.standardize_dataset(training_data), group, setting_indices
    )
    test_predictions = _select_test_rows(predictions, test_indices)
    return HeldOutPredictions(
        values=test_predictions * standardizer.target_scale + standardizer.target_mean,
        test_indices=test_indices,
        setting_names=[learner.setting_names[index] for index in setting_indices],
    )


def score_predictions(
    predictions: HeldOutPredictions, group_targets: np.ndarray, config: FewshotConfig
) -> list[TrialRecord]:
    """Return a record for each k and repeat. If either variable is constant, the correlation is 0."""
    predicted = predictions.values
    references = group_targets[predictions.test_indices]
    predicted_deviations = predicted.std(axis=-1)
    constant_predictions_mask = predicted_deviations <= _CONSTANT_TOLERANCE * group_targets.std()
    constant_mask = constant_predictions_mask | (np.ptp(references, axis=-1) == 0)
    centered_predicted = predicted - predicted.mean(axis=-1, keepdims=True)
    centered_references = references - references.mean(axis=-1, keepdims=True)
    correlations = np.divide(
        (centered_predicted * centered_references).mean(axis=-1),
        predicted_deviations * references.std(axis=-1),
        out=np.zeros(constant_mask.shape),
        where=~constant_mask,
    )
    rmse = np.sqrt(np.square(predicted - references).mean(axis=-1))
    return [
        {
            "k": k,
            "repeat": repeat,
            "pearson": float(correlations[shot_index, repeat]),
            "rmse": float(rmse[shot_index, repeat]),
            "constant": bool(constant_mask[shot_index, repeat]),
            "setting": predictions.setting_names[shot_index],
        }
        for shot_index, k in enumerate(config.shots)
        for repeat in range(config.repeats)
    ]


def _split_group(group_data: GroupedDataset, config: FewshotConfig) -> tuple[HeldOutGroup, np.ndarray]:
    """Return the learner's view of a group, and each repeat's test row indices, equal for all k."""
    row_orders = np.array(
        [sample_row_order(len(group_data), repeat, config) for repeat in range(config.repeats)]
    )
    support_indices, test_indices = np.split(row_orders, [get_support_size(config)], axis=1)
    group = HeldOutGroup(
        features=group_data.features,
        support_indices=support_indices,
        support_targets=group_data.targets[support_indices],
        shot_counts=config.shots,
    )
    return group, test_indices


def _select_test_rows(predictions: np.ndarray, test_indices: np.ndarray) -> np.ndarray:
    """Reduce `[..., repeat_count, row_count]` predictions to each repeat's `test_indices`."""
    repeat_indices = np.arange(len(test_indices))[:, None]
    return predictions[..., repeat_indices, test_indices]


def _select_settings(learner: Learner, training_data: GroupedDataset, config: FewshotConfig) -> list[int]:
    """Return a setting index for each k, by cross-validation over the training groups.

    With few groups the selection is noisy. The best setting therefore replaces the default only if the
    confidence interval of its improvement is above 0.
    """
    group_errors = _cross_validate_settings(learner, training_data, config)
    if not group_errors:
        return [DEFAULT_SETTING_INDEX] * len(config.shots)
    errors = np.nan_to_num(np.array(group_errors), nan=_DIVERGED_ERROR, posinf=_DIVERGED_ERROR)
    setting_indices = []
    for shot_index in range(len(config.shots)):
        shot_errors = errors[..., shot_index]  # [group_count, setting_count]
        best_index = int(shot_errors.mean(axis=0).argmin())
        improvement = estimate_mean(shot_errors[:, DEFAULT_SETTING_INDEX] - shot_errors[:, best_index])
        is_significant = improvement.low is not None and improvement.low > 0
        setting_indices.append(best_index if is_significant else DEFAULT_SETTING_INDEX)
    return setting_indices


def _cross_validate_settings(
    learner: Learner, training_data: GroupedDataset, config: FewshotConfig
) -> list[np.ndarray]:
    """Return `[setting_count, len(shot_counts)]` mean squared errors for each validation group.

    The list is empty if there is only one setting, or too few groups to hold one out.
    """
    group_sizes = training_data.count_rows_by_group()
    setting_indices = range(len(learner.setting_names))
    if len(setting_indices) < 2 or len(group_sizes) < 2:
        return []
    group_names = sorted(name for name, size in group_sizes.items() if size >= get_min_group_size(config))
    stride = len(group_names) // (MAX_VALIDATION_GROUP_COUNT + 1) + 1
    group_names = group_names[::stride]

    group_errors = []
    for fold_index in range(min(FOLD_COUNT, len(group_names))):
        fold_group_names = group_names[fold_index::FOLD_COUNT]
        fold_training_data = training_data.select_rows(~np.isin(training_data.groups, fold_group_names))
        standardizer = _Standardizer(fold_training_data)
        groups = []
        test_sets = []
        for name in fold_group_names:
            row_indices = np.flatnonzero(training_data.groups == name)[:MAX_VALIDATION_ROW_COUNT]
            group_data = standardizer.standardize_dataset(training_data.select_rows(row_indices))
            group, test_indices = _split_group(group_data, config)
            groups.append(group)
            test_sets.append((test_indices, group_data.targets[test_indices]))
        fold_predictions = learner.predict_groups(
            standardizer.standardize_dataset(fold_training_data), groups, setting_indices
        )
        for predictions, (test_indices, test_targets) in zip(fold_predictions, test_sets, strict=True):
            residuals = (
                _select_test_rows(predictions, test_indices) - test_targets
            ) * standardizer.target_scale
            group_errors.append(np.square(residuals).mean(axis=(-2, -1)))
    return group_errors
