"""The interface of a few-shot method on tabular data."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from t2t_mtl.studies.fewshot.grouped_dataset import GroupedDataset


@dataclass(frozen=True)
class HeldOutGroup:
    """The part of a held-out group that a learner may see. It holds targets only for support rows."""

    features: np.ndarray
    """`[row_count, feature_count]`, for all rows of the group."""
    support_indices: np.ndarray
    """`[repeat_count, max_shot_count]` row indices. The first k of a repeat are its k-shot support set."""
    support_targets: np.ndarray
    """`[repeat_count, max_shot_count]`"""
    shot_counts: Sequence[int]
    """The values of k."""


class Learner(ABC):
    """A few-shot regressor with a grid of hyperparameters. All features and targets are standardized."""

    setting_names: list[str]
    """One name per hyperparameter setting, stored in the `setting` column. The first is the default."""

    @abstractmethod
    def predict_groups(
        self, training_data: GroupedDataset, groups: Sequence[HeldOutGroup], setting_indices: Sequence[int]
    ) -> list[np.ndarray]:
        """Fit on `training_data`, adapt to each support set, and predict all rows of each of `groups`.

        Returns one `[len(setting_indices), len(shot_counts), repeat_count, row_count]` array per group.
        """

    def predict_with_selected_settings(
        self, training_data: GroupedDataset, group: HeldOutGroup, setting_indices: Sequence[int]
    ) -> np.ndarray:
        """Return the final `[len(shot_counts), repeat_count, row_count]` predictions for `group`.

        `setting_indices` holds the selected setting for each of `group.shot_counts`.
        """
        unique_indices = sorted(set(setting_indices))
        [predictions] = self.predict_groups(training_data, [group], unique_indices)
        positions = [unique_indices.index(setting_index) for setting_index in setting_indices]
        return predictions[positions, np.arange(len(setting_indices))]
