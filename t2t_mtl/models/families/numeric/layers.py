"""The shared module and the task heads of the numeric model."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from t2t_mtl.data.features.numeric_schema import TaskSchema
from t2t_mtl.models.families.numeric.config import NumericModelConfig

# Of a standardized target. Without a lower bound, the loss of an exactly fitted table has no minimum.
MIN_NOISE_VARIANCE = 1e-6
MIN_SHARED_OUTPUT_VARIANCE = 1e-12


class WhitenedLinear(nn.Module):
    """A linear map that is parameterized in a basis where its inputs are uncorrelated, which suits Adam."""

    whitening_matrix: Tensor

    def __init__(self, input_size: int, output_size: int):
        super().__init__()
        self.whitened_weight = nn.Parameter(torch.zeros(output_size, input_size))
        self.register_buffer("whitening_matrix", torch.eye(input_size))

    @property
    def weight(self) -> Tensor:
        """`[output_size, input_size]`, in the basis of the inputs."""
        return self.whitened_weight @ self.whitening_matrix

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.weight.T


def build_shared_module(config: NumericModelConfig) -> nn.Module:
    """Return a linear map or an MLP with `config.shared_layer_count` layers, or the identity for none."""
    if not config.shared_layer_count:
        return nn.Identity()
    input_size = config.feature_schema.shared_feature_count
    output_size = config.shared_output_size
    if config.shared_layer_count == 1:
        return WhitenedLinear(input_size, output_size)
    layers: list[nn.Module] = [nn.Linear(input_size, output_size)]
    for _ in range(config.shared_layer_count - 1):
        layers += [nn.GELU(), nn.Linear(output_size, output_size)]
    return nn.Sequential(*layers)


def compute_output_std(reference_outputs: Tensor) -> Tensor:
    """Return the `[shared_output_size]` standard deviations of the shared outputs of the reference rows."""
    return (reference_outputs.var(0, correction=0) + MIN_SHARED_OUTPUT_VARIANCE).sqrt()


def _standardize_outputs(shared_outputs: Tensor, reference_outputs: Tensor) -> Tensor:
    return (shared_outputs - reference_outputs.mean(0)) / compute_output_std(reference_outputs)


class NumericHead(nn.Module):
    """A generalized linear model of one task, on the shared outputs and the task-specific features.

    `reference_outputs` is `[reference_row_count, shared_output_size]`: the shared module's outputs for the
    model's reference rows, whose mean and standard deviation standardize the shared outputs.
    """

    def __init__(self, task_schema: TaskSchema, config: NumericModelConfig, *, is_anchor: bool):
        super().__init__()
        self.task_schema = task_schema
        self.is_anchor = is_anchor
        self._prior_std = config.prior_std
        self._shared_feature_count = config.feature_schema.shared_feature_count
        output_count = task_schema.output_count
        self.shared_output_weight = (
            nn.Parameter(torch.zeros(output_count, config.shared_output_size))
            if config.shared_output_size and not is_anchor
            else None
        )
        specific_feature_count = task_schema.feature_count - self._shared_feature_count
        self.task_specific_linear = (
            WhitenedLinear(specific_feature_count, output_count) if specific_feature_count else None
        )
        self.intercept = nn.Parameter(torch.zeros(output_count)) if task_schema.has_intercept else None
        self.log_noise_std = None if task_schema.classes else nn.Parameter(torch.zeros(()))

    @property
    def noise_variance(self) -> Tensor:
        """Of a regression task's standardized target."""
        assert self.log_noise_std is not None
        return (2 * self.log_noise_std).exp() + MIN_NOISE_VARIANCE

    def select_task_specific_features(self, features: Tensor) -> Tensor:
        return features[:, self._shared_feature_count : self.task_schema.feature_count]

    def forward(self, features: Tensor, shared_outputs: Tensor, reference_outputs: Tensor) -> Tensor:
        """Return `[row_count, output_count]` logits or standardized predictions."""
        terms = [shared_outputs] if self.is_anchor else []
        if self.shared_output_weight is not None:
            standardized_outputs = _standardize_outputs(shared_outputs, reference_outputs)
            terms.append(standardized_outputs @ self.shared_output_weight.T)
        if self.task_specific_linear is not None:
            terms.append(self.task_specific_linear(self.select_task_specific_features(features)))
        if self.intercept is not None:
            terms.append(self.intercept)
        return sum(terms[1:], start=terms[0])

    def compute_class_logits(self, outputs: Tensor) -> Tensor:
        """Return `[row_count, class_count]` logits. With two classes, the first has the logit 0."""
        return functional.pad(outputs, (1, 0)) if self.task_schema.output_count == 1 else outputs

    def compute_losses(self, outputs: Tensor, targets: Tensor, reference_outputs: Tensor) -> Tensor:
        """Return each row's negative log-likelihood plus `1 / row_count` of the negative log prior."""
        schema = self.task_schema
        if schema.classes:
            logits = self.compute_class_logits(outputs)
            losses = functional.cross_entropy(logits, targets.long(), reduction="none")
        else:
            residuals = outputs.squeeze(1) - (targets - schema.target_mean) / schema.target_scale
            losses = (residuals.square() / self.noise_variance + self.noise_variance.log()) / 2
        return losses + self._compute_l2_penalty(reference_outputs) / (
            2 * self._prior_std**2 * schema.row_count
        )

    def _compute_l2_penalty(self, reference_outputs: Tensor) -> Tensor | float:
        """Return the sum of the squared coefficients.

        The shared outputs contribute the variance of their effect, which is invariant to their scale and
        rotation. The intercept is not penalized in a model without shared features.
        """
        penalties = []
        if self.task_specific_linear is not None:
            penalties.append(self.task_specific_linear.weight.square().sum())
        if self.shared_output_weight is not None:
            effects = _standardize_outputs(reference_outputs, reference_outputs) @ self.shared_output_weight.T
            penalties.append(effects.square().mean(0).sum())
        if self.intercept is not None and self._shared_feature_count:
            penalties.append(self.intercept.square().sum())
        return sum(penalties)
