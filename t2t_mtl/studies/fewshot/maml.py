"""Second-order MAML (Finn et al. 2017) on an MLP, and the same MLP with conventional pre-training.

One MLP is trained per inner learning rate. Their weights are stacked on a leading `model_count` axis.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.func import grad

from t2t_mtl.studies.fewshot.grouped_dataset import GroupedDataset
from t2t_mtl.studies.fewshot.learner import HeldOutGroup, Learner

HIDDEN_SIZE = 40
EPISODES_PER_STEP = 10
EPISODE_ROW_COUNT = 10
"""The size of an episode's support set, and of its query set."""
OUTER_LEARNING_RATE = 0.01
INNER_LEARNING_RATES = (0.03, 0.01, 0.1)
SNAPSHOT_STEPS = (60, 20, 200)
"""The outer step counts among which model selection chooses."""
INPUT_LAYER_GAIN = 0.5
MAX_UNSCALED_FEATURE_COUNT = 10
"""Wider inputs are scaled to the norm of this many features, so that the learning rates suit any table."""


class Layer(NamedTuple):
    weight: Tensor
    """`[model_count, input_size, output_size]`"""
    bias: Tensor
    """`[model_count, 1, output_size]`"""


class LabeledRows(NamedTuple):
    """The support sets, or the query sets, of a batch of episodes."""

    features: Tensor
    """`[episode_count, row_count, feature_count]`"""
    targets: Tensor
    """`[episode_count, row_count]`"""
    loss_weights: Tensor
    """`[episode_count, row_count]`: 1/k for each of a set's k rows, and 0 for padding rows."""


class EpisodeBatch(NamedTuple):
    support: LabeledRows
    query: LabeledRows


class _Setting(NamedTuple):
    step_count: int
    inner_learning_rate: float


def initialize_layers(feature_count: int, model_count: int, seed: int) -> list[Layer]:
    """Return the layers of `model_count` identically initialized MLPs."""
    generator = torch.Generator().manual_seed(seed)

    def initialize_layer(input_size: int, output_size: int, standard_deviation: float) -> Layer:
        weight = standard_deviation * torch.randn(input_size, output_size, generator=generator)
        return Layer(
            weight=weight.repeat(model_count, 1, 1).requires_grad_(),
            bias=torch.zeros(model_count, 1, output_size, requires_grad=True),
        )

    input_norm = min(feature_count, MAX_UNSCALED_FEATURE_COUNT) ** 0.5
    return [
        initialize_layer(feature_count, HIDDEN_SIZE, INPUT_LAYER_GAIN / input_norm),
        initialize_layer(HIDDEN_SIZE, HIDDEN_SIZE, (2 / HIDDEN_SIZE) ** 0.5),
        initialize_layer(HIDDEN_SIZE, 1, 1 / HIDDEN_SIZE),
    ]


def _apply_layers(
    layers: list[Layer], features: Tensor, compute_offset: Callable[[int, Tensor], Tensor | float]
) -> tuple[Tensor, list[Tensor]]:
    """Run the MLPs, adding `compute_offset(layer_index, layer_input)` to each layer's output.

    Returns the `[model_count, episode_count, row_count]` predictions and each layer's input.
    """
    layer_inputs = []
    activations = features[None]
    for layer_index, (weight, bias) in enumerate(layers):
        if layer_index > 0:
            activations = activations.relu()
        layer_inputs.append(activations)
        # An episode count of 1 is broadcast by the first offset.
        _, episode_count, row_count, _ = activations.shape
        outputs = torch.baddbmm(bias, activations.flatten(1, 2).expand(len(weight), -1, -1), weight)
        offset = compute_offset(layer_index, activations)
        activations = outputs.unflatten(1, (episode_count, row_count)) + offset
    return activations.squeeze(-1), layer_inputs


def predict_after_adaptation(
    layers: list[Layer], inner_learning_rates: Tensor, support: LabeledRows, query_features: Tensor
) -> Tensor:
    """Take one gradient step on each episode's `support`, then predict its `query_features`.

    A layer's weight gradient is the product of its inputs and its output gradients. The step is applied in
    that factored form, so no per-episode copy of the weights is needed.

    Returns `[model_count, episode_count, query_row_count]` predictions.
    """
    step_weights = -inner_learning_rates[:, None, None] * support.loss_weights

    def compute_scaled_loss(perturbations: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        predictions, layer_inputs = _apply_layers(
            layers, support.features, lambda layer_index, _: perturbations[layer_index]
        )
        errors = predictions - support.targets
        return (step_weights * errors * errors).sum(), layer_inputs

    zero_perturbations = [
        torch.zeros(len(layer.bias), *support.targets.shape, layer.bias.shape[-1]) for layer in layers
    ]
    output_updates, support_inputs = grad(compute_scaled_loss, has_aux=True)(zero_perturbations)

    def compute_update_effect(layer_index: int, query_inputs: Tensor) -> Tensor:
        # The added 1 accounts for the update of the bias.
        return (query_inputs @ support_inputs[layer_index].mT + 1) @ output_updates[layer_index]

    predictions, _ = _apply_layers(layers, query_features, compute_update_effect)
    return predictions


def compute_meta_loss(layers: list[Layer], inner_learning_rates: Tensor, episodes: EpisodeBatch) -> Tensor:
    """Return the query loss after adaptation, averaged over the episodes and summed over the models."""
    support, query = episodes
    predictions = predict_after_adaptation(layers, inner_learning_rates, support, query.features)
    return (query.loss_weights * (predictions - query.targets).square()).sum() / len(query.targets)


def _compute_pretraining_loss(layers: list[Layer], episodes: EpisodeBatch) -> Tensor:
    """Return the mean loss without adaptation, on the same support and query rows that MAML trains on."""
    support, query = episodes
    predictions, _ = _apply_layers(layers, torch.cat([support.features, query.features]), lambda *_: 0.0)
    targets = torch.cat([support.targets, query.targets])
    loss_weights = torch.cat([support.loss_weights, query.loss_weights])
    return (loss_weights * (predictions - targets).square()).sum() / len(targets)


def _scale_features(features: np.ndarray) -> Tensor:
    scale = min(1, MAX_UNSCALED_FEATURE_COUNT / features.shape[1]) ** 0.5
    return torch.from_numpy(features * scale).float()


def iterate_episode_batches(training_data: GroupedDataset, seed: int) -> Iterator[EpisodeBatch]:
    """Yield batches indefinitely. Each episode samples one group, in proportion to the groups' sizes."""
    rng = np.random.default_rng(seed)
    features = _scale_features(training_data.features)
    targets = torch.tensor(training_data.targets).float()
    group_row_indices = [
        np.flatnonzero(training_data.groups == group_name)
        for group_name in training_data.count_rows_by_group()
    ]
    group_probabilities = np.array([len(indices) for indices in group_row_indices]) / len(training_data)
    shape = (len(EpisodeBatch._fields), EPISODES_PER_STEP, EPISODE_ROW_COUNT)
    while True:
        row_indices = np.zeros(shape, int)
        loss_weights = np.zeros(shape, np.float32)
        group_indices = rng.choice(len(group_row_indices), EPISODES_PER_STEP, p=group_probabilities)
        for episode_index, group_index in enumerate(group_indices):
            candidate_indices = group_row_indices[group_index]
            sample_count = min(len(candidate_indices), 2 * EPISODE_ROW_COUNT)
            sampled_indices = rng.choice(candidate_indices, sample_count, replace=False)
            support_indices = sampled_indices[: sample_count // 2]
            query_indices = sampled_indices[sample_count // 2 :]
            for set_index, indices in enumerate([support_indices, query_indices]):
                row_indices[set_index, episode_index, : len(indices)] = indices
                loss_weights[set_index, episode_index, : len(indices)] = 1 / max(1, len(indices))
        index_tensor = torch.from_numpy(row_indices)
        sampled_features = features.index_select(0, index_tensor.ravel()).unflatten(0, shape)
        support, query = map(
            LabeledRows, sampled_features, targets[index_tensor], torch.from_numpy(loss_weights)
        )
        yield EpisodeBatch(support, query)


class MlpLearner(Learner):
    """An MLP that adapts by one gradient step, after MAML (`use_maml`) or conventional pre-training."""

    def __init__(self, seed: int, *, use_maml: bool):
        self.seed = seed
        self.use_maml = use_maml
        self._settings = [_Setting(*values) for values in product(SNAPSHOT_STEPS, INNER_LEARNING_RATES)]
        self.setting_names = [
            f"{setting.step_count} steps, inner rate {setting.inner_learning_rate:g}"
            for setting in self._settings
        ]

    def predict_groups(
        self, training_data: GroupedDataset, groups: Sequence[HeldOutGroup], setting_indices: Sequence[int]
    ) -> list[np.ndarray]:
        settings = [self._settings[index] for index in setting_indices]
        # Conventional pre-training does not depend on the inner learning rate, so it needs one model.
        model_learning_rates = (
            sorted({setting.inner_learning_rate for setting in settings}) if self.use_maml else [0.0]
        )
        max_step_count = max(setting.step_count for setting in settings)
        snapshots = self._train_models(training_data, model_learning_rates, max_step_count)

        def predict_group(group: HeldOutGroup, setting: _Setting) -> np.ndarray:
            model_index = model_learning_rates.index(setting.inner_learning_rate) if self.use_maml else 0
            layers = [
                Layer(weight[[model_index]], bias[[model_index]])
                for weight, bias in snapshots[setting.step_count]
            ]
            return _predict_shot_counts(layers, setting.inner_learning_rate, group)

        return [np.array([predict_group(group, setting) for setting in settings]) for group in groups]

    def _train_models(
        self, training_data: GroupedDataset, inner_learning_rates: list[float], step_count: int
    ) -> dict[int, list[Layer]]:
        """Return a copy of the layers at each of the `SNAPSHOT_STEPS` up to `step_count`."""
        layers = initialize_layers(training_data.features.shape[1], len(inner_learning_rates), self.seed)
        optimizer = torch.optim.Adam(chain(*layers), lr=OUTER_LEARNING_RATE, betas=(0.9, 0.99), fused=True)
        snapshots = {}
        batches = islice(iterate_episode_batches(training_data, self.seed), step_count)
        for step, episodes in enumerate(batches, start=1):
            if self.use_maml:
                loss = compute_meta_loss(layers, torch.tensor(inner_learning_rates), episodes)
            else:
                loss = _compute_pretraining_loss(layers, episodes)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step in SNAPSHOT_STEPS:
                snapshots[step] = [
                    Layer(weight.detach().clone(), bias.detach().clone()) for weight, bias in layers
                ]
        return snapshots


def _predict_shot_counts(layers: list[Layer], inner_learning_rate: float, group: HeldOutGroup) -> np.ndarray:
    """Return one model's `[len(shot_counts), repeat_count, row_count]` predictions for `group`."""
    features = _scale_features(group.features)
    support_features = features[group.support_indices]
    support_targets = torch.tensor(group.support_targets).float()
    predictions = []
    for k in group.shot_counts:
        support_mask = (torch.arange(support_targets.shape[1]) < k).expand_as(support_targets)
        support = LabeledRows(support_features, support_targets, loss_weights=support_mask / max(1, k))
        predictions.append(
            predict_after_adaptation(layers, torch.tensor([inner_learning_rate]), support, features[None])
        )
    return torch.cat(predictions).double().numpy()
