"""Few-shot baselines that pool the support rows with the training rows."""

from collections.abc import Sequence

import numpy as np
from sklearn.ensemble import RandomForestRegressor
from sklearn.metrics import pairwise_distances, pairwise_distances_chunked

from t2t_mtl.studies.fewshot.grouped_dataset import GroupedDataset
from t2t_mtl.studies.fewshot.learner import HeldOutGroup, Learner

NEIGHBOR_COUNTS = (5, 1, 15, 50)
DISTANCE_CHUNK_MEGABYTES = 64
TREE_COUNT = 100
MIN_LEAF_SIZES = (5, 1, 20)
MIN_FEATURES_PER_SPLIT = 10


class RidgeLearner(Learner):
    """Ridge regression with an unpenalized intercept.

    The result equals a refit on the training and support rows, but takes one SVD for all support sets.
    """

    def __init__(self, penalties: list[float]):
        self.penalties = penalties
        self.setting_names = [f"penalty {penalty:g}" for penalty in penalties]

    def predict_groups(
        self, training_data: GroupedDataset, groups: Sequence[HeldOutGroup], setting_indices: Sequence[int]
    ) -> list[np.ndarray]:
        feature_means = training_data.features.mean(axis=0)
        target_mean = training_data.targets.mean()
        left_vectors, singular_values, right_vectors = np.linalg.svd(
            training_data.features - feature_means, full_matrices=False
        )
        target_moments = singular_values * (left_vectors.T @ (training_data.targets - target_mean))

        def predict_group(group: HeldOutGroup, penalty: float) -> np.ndarray:
            centered_features = group.features - feature_means
            row_space_coordinates = centered_features @ right_vectors.T
            null_space_components = centered_features - row_space_coordinates @ right_vectors
            shrunk_coordinates = row_space_coordinates / (singular_values**2 + penalty)
            zero_shot_predictions = target_mean + shrunk_coordinates @ target_moments
            # By the Woodbury identity, adding the support rows is a kernel regression on their residuals.
            kernel_matrix = (  # [repeat_count, row_count, max_shot_count]
                shrunk_coordinates @ row_space_coordinates[group.support_indices].mT
                + null_space_components @ null_space_components[group.support_indices].mT / penalty
                + 1 / len(training_data)
            )
            support_kernel = np.take_along_axis(kernel_matrix, group.support_indices[..., None], axis=1)
            residuals = (group.support_targets - zero_shot_predictions[group.support_indices])[..., None]
            corrections = []
            for k in group.shot_counts:
                dual_coefficients = np.linalg.solve(support_kernel[:, :k, :k] + np.eye(k), residuals[:, :k])
                corrections.append((kernel_matrix[..., :k] @ dual_coefficients).squeeze(-1))
            return zero_shot_predictions + np.array(corrections)

        return [
            np.array([predict_group(group, self.penalties[index]) for index in setting_indices])
            for group in groups
        ]


class NearestNeighborsLearner(Learner):
    """The mean target of the nearest rows among the training and support rows."""

    def __init__(self) -> None:
        self.setting_names = [f"{neighbor_count} neighbours" for neighbor_count in NEIGHBOR_COUNTS]

    def predict_groups(
        self, training_data: GroupedDataset, groups: Sequence[HeldOutGroup], setting_indices: Sequence[int]
    ) -> list[np.ndarray]:
        neighbor_counts = [NEIGHBOR_COUNTS[index] for index in setting_indices]
        return [self._predict_group(training_data, group, neighbor_counts) for group in groups]

    @staticmethod
    def _predict_group(
        training_data: GroupedDataset, group: HeldOutGroup, neighbor_counts: list[int]
    ) -> np.ndarray:
        max_neighbor_count = max(neighbor_counts)
        chunks = pairwise_distances_chunked(
            group.features,
            training_data.features,
            reduce_func=lambda distances, _: _select_nearest_neighbors(
                distances, training_data.targets, max_neighbor_count
            ),
            working_memory=DISTANCE_CHUNK_MEGABYTES,
        )
        distance_chunks, target_chunks = zip(*chunks, strict=True)
        training_distances = np.concatenate(distance_chunks)
        training_targets = np.concatenate(target_chunks)

        predictions = np.zeros(
            (len(neighbor_counts), len(group.shot_counts), len(group.support_indices), len(group.features))
        )
        for repeat, support_indices in enumerate(group.support_indices):
            support_distances = pairwise_distances(group.features, group.features[support_indices])
            support_targets = np.broadcast_to(group.support_targets[repeat], support_distances.shape)
            distances = np.hstack([training_distances, support_distances])
            targets = np.hstack([training_targets, support_targets])
            for shot_index, k in enumerate(group.shot_counts):
                candidate_count = training_distances.shape[1] + k
                _, nearest_targets = _select_nearest_neighbors(
                    distances[:, :candidate_count], targets[:, :candidate_count], max_neighbor_count
                )
                predictions[:, shot_index, repeat] = [
                    nearest_targets[:, :neighbor_count].mean(axis=1) for neighbor_count in neighbor_counts
                ]
        return predictions


def _select_nearest_neighbors(
    distances: np.ndarray, targets: np.ndarray, neighbor_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances and targets of each row's `neighbor_count` nearest candidates, nearest first.

    `distances` has the shape `[row_count, candidate_count]`, to which `targets` broadcasts.
    """
    nearest_indices = np.argsort(distances, kind="stable")[:, :neighbor_count]
    nearest_distances = np.take_along_axis(distances, nearest_indices, axis=1)
    nearest_targets = np.take_along_axis(np.broadcast_to(targets, distances.shape), nearest_indices, axis=1)
    return nearest_distances, nearest_targets


class RandomForestLearner(Learner):
    """A random forest whose leaf means include the support rows that fall into each leaf.

    If `refit` is true, the final predictions instead come from a new forest for every support set.
    """

    def __init__(self, seed: int, *, refit: bool):
        self.seed = seed
        self.refit = refit
        self.setting_names = [f"leaves of {leaf_size} or more" for leaf_size in MIN_LEAF_SIZES]

    def predict_groups(
        self, training_data: GroupedDataset, groups: Sequence[HeldOutGroup], setting_indices: Sequence[int]
    ) -> list[np.ndarray]:
        forests = [
            self._fit_forest(training_data.features, training_data.targets, setting_index)
            for setting_index in setting_indices
        ]
        return [
            np.array([_predict_with_updated_leaves(forest, group) for forest in forests]) for group in groups
        ]

    def predict_with_selected_settings(
        self, training_data: GroupedDataset, group: HeldOutGroup, setting_indices: Sequence[int]
    ) -> np.ndarray:
        if not self.refit:
            return super().predict_with_selected_settings(training_data, group, setting_indices)
        predictions = np.zeros((len(group.shot_counts), len(group.support_indices), len(group.features)))
        for shot_index, k in enumerate(group.shot_counts):
            for repeat, support_indices in enumerate(group.support_indices):
                features = np.vstack([training_data.features, group.features[support_indices[:k]]])
                targets = np.concatenate([training_data.targets, group.support_targets[repeat, :k]])
                forest = self._fit_forest(features, targets, setting_indices[shot_index])
                predictions[shot_index, repeat] = forest.predict(group.features)
        return predictions

    def _fit_forest(
        self, features: np.ndarray, targets: np.ndarray, setting_index: int
    ) -> RandomForestRegressor:
        feature_count = features.shape[1]
        forest = RandomForestRegressor(
            n_estimators=TREE_COUNT,
            min_samples_leaf=MIN_LEAF_SIZES[setting_index],
            max_features=max(int(feature_count**0.5), min(feature_count, MIN_FEATURES_PER_SPLIT)),
            random_state=self.seed,
        )
        return forest.fit(features, targets)


def _predict_with_updated_leaves(forest: RandomForestRegressor, group: HeldOutGroup) -> np.ndarray:
    """Return `[len(shot_counts), repeat_count, row_count]` predictions, without changing any split."""
    leaf_indices = forest.apply(group.features)  # [row_count, tree_count]
    trees = [estimator.tree_ for estimator in forest.estimators_]
    tree_leaves = list(zip(trees, leaf_indices.T, strict=True))
    leaf_means = np.column_stack([tree.value[leaves].ravel() for tree, leaves in tree_leaves])
    leaf_sizes = np.column_stack([tree.weighted_n_node_samples[leaves] for tree, leaves in tree_leaves])

    predictions = np.zeros((len(group.shot_counts), len(group.support_indices), len(group.features)))
    for repeat, support_indices in enumerate(group.support_indices):
        # [row_count, tree_count, max_shot_count]
        same_leaf_mask = leaf_indices[..., None] == leaf_indices[support_indices].T
        for shot_index, k in enumerate(group.shot_counts):
            target_sums = (
                leaf_means * leaf_sizes + same_leaf_mask[..., :k] @ group.support_targets[repeat, :k]
            )
            row_counts = leaf_sizes + same_leaf_mask[..., :k].sum(axis=-1)
            predictions[shot_index, repeat] = (target_sums / row_counts).mean(axis=1)
    return predictions
