"""T5's blocks on packed `[token_count, hidden_size]` tensors. Attribute names are keys of checkpoints."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from t2t_mtl.kernels.base import (
    CrossAttentionPlan,
    DistinctTokens,
    FeedForwardWeights,
    KernelBackend,
    Residual,
    SelfAttentionPlan,
    get_matmul_dtype,
)
from t2t_mtl.models.backbones.base import ParametersByLayer
from t2t_mtl.models.backbones.t5.config import T5Architecture
from t2t_mtl.models.backbones.t5.position_bias import PositionBias


class Projection(nn.Module):
    """The weight of a linear layer, which a kernel backend applies.

    It is no `nn.Linear`, so that a library which wraps `forward`, such as peft, rejects it: the wrapper would
    be bypassed silently.
    """

    def __init__(self, input_size: int, output_size: int, *, fused_matrix_count: int = 1):
        """Allocate a weight with the rows of `fused_matrix_count` matrices of transformers' T5."""
        super().__init__()
        self.fused_matrix_count = fused_matrix_count
        self.weight = nn.Parameter(torch.empty(output_size, input_size))


class RmsNorm(nn.Module):
    def __init__(self, architecture: T5Architecture):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(architecture.hidden_size))
        self.epsilon = architecture.norm_epsilon

    def forward(
        self, residual: Residual, kernels: KernelBackend, output_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the hidden states and their normalization, by default in the matmul dtype."""
        output_dtype = output_dtype or get_matmul_dtype(kernels.device)
        return kernels.apply_rms_norm(residual, self.weight, epsilon=self.epsilon, output_dtype=output_dtype)


class _Sublayer(nn.Module):
    def __init__(self, architecture: T5Architecture):
        super().__init__()
        self.norm = RmsNorm(architecture)
        self.dropout = nn.Dropout(architecture.dropout)

    @property
    def dropout_probability(self) -> float:
        return self.dropout.p if self.training else 0.0


class SelfAttention(_Sublayer):
    def __init__(self, architecture: T5Architecture):
        super().__init__(architecture)
        self.query_key_value = Projection(
            architecture.hidden_size, 3 * architecture.inner_size, fused_matrix_count=3
        )
        self.output = Projection(architecture.inner_size, architecture.hidden_size)

    def forward(
        self,
        residual: Residual,
        kernels: KernelBackend,
        plan: SelfAttentionPlan,
        distinct_tokens: DistinctTokens | None,
    ) -> Residual:
        """`distinct_tokens` may be set in a first block, where all copies of a token have one state."""
        if distinct_tokens is None:
            hidden_states, projected = self._project_states(residual, kernels)
        else:
            assert isinstance(residual, Tensor)
            hidden_states = residual
            _, projected = self._project_states(hidden_states[distinct_tokens.first_indices], kernels)
            projected = projected.index_select(0, distinct_tokens.inverse_indices)
        attended = plan.compute_attention(projected, dropout_probability=self.dropout_probability)
        update = kernels.apply_linear(attended, self.output.weight)
        return kernels.add_residual(hidden_states, self.dropout(update))

    def _project_states(self, residual: Residual, kernels: KernelBackend) -> tuple[Tensor, Tensor]:
        hidden_states, normalized = self.norm(residual, kernels)
        return hidden_states, kernels.apply_linear(normalized, self.query_key_value.weight)


class CrossAttention(_Sublayer):
    def __init__(self, architecture: T5Architecture):
        super().__init__(architecture)
        self.query = Projection(architecture.hidden_size, architecture.inner_size)
        self.key_value = Projection(
            architecture.hidden_size, 2 * architecture.inner_size, fused_matrix_count=2
        )
        self.output = Projection(architecture.inner_size, architecture.hidden_size)

    def forward(self, residual: Residual, kernels: KernelBackend, plan: CrossAttentionPlan) -> Residual:
        hidden_states, normalized = self.norm(residual, kernels)
        query = kernels.apply_linear(normalized, self.query.weight)
        attended = plan.compute_attention(
            query, self.key_value.weight, dropout_probability=self.dropout_probability
        )
        update = kernels.apply_linear(attended, self.output.weight)
        return kernels.add_residual(hidden_states, self.dropout(update))


class FeedForward(_Sublayer):
    def __init__(self, architecture: T5Architecture):
        super().__init__(architecture)
        hidden_size = architecture.hidden_size
        self.expand = Projection(hidden_size, architecture.feed_forward_size)
        self.gated = (
            Projection(hidden_size, architecture.feed_forward_size) if architecture.is_gated else None
        )
        self.output = Projection(architecture.feed_forward_size, hidden_size)
        self.activation = architecture.activation

    def forward(self, residual: Residual, kernels: KernelBackend) -> Residual:
        hidden_states, normalized = self.norm(residual, kernels)
        weights = FeedForwardWeights(
            expand=self.expand.weight,
            gated=None if self.gated is None else self.gated.weight,
            output=self.output.weight,
            activation=self.activation,
        )
        update = kernels.apply_feed_forward(normalized, weights, dropout_probability=self.dropout_probability)
        return kernels.add_residual(hidden_states, self.dropout(update))


class Block(nn.Module):
    def __init__(self, architecture: T5Architecture, *, is_decoder: bool):
        super().__init__()
        self.self_attention = SelfAttention(architecture)
        self.cross_attention = CrossAttention(architecture) if is_decoder else None
        self.feed_forward = FeedForward(architecture)

    def forward(
        self,
        residual: Residual,
        kernels: KernelBackend,
        self_plan: SelfAttentionPlan,
        cross_plan: CrossAttentionPlan | None,
        distinct_tokens: DistinctTokens | None,
    ) -> Residual:
        residual = self.self_attention(residual, kernels, self_plan, distinct_tokens)
        if self.cross_attention is not None:
            residual = self.cross_attention(residual, kernels, cross_plan)
        return self.feed_forward(residual, kernels)


class Stack(nn.Module):
    """The blocks of an encoder or a decoder, from embedded tokens to final hidden states."""

    def __init__(self, architecture: T5Architecture, *, is_decoder: bool):
        super().__init__()
        block_count = architecture.decoder_block_count if is_decoder else architecture.encoder_block_count
        self.position_bias = PositionBias(architecture, is_causal=is_decoder)
        self.blocks = nn.ModuleList(Block(architecture, is_decoder=is_decoder) for _ in range(block_count))
        self.norm = RmsNorm(architecture)
        self.dropout = nn.Dropout(architecture.dropout)

    def forward(
        self,
        embedded: Tensor,
        kernels: KernelBackend,
        self_plans: Sequence[SelfAttentionPlan],
        cross_plan: CrossAttentionPlan | None = None,
        distinct_tokens: DistinctTokens | None = None,
    ) -> Tensor:
        """Return fp32 `[token_count, hidden_size]` states. `self_plans` has one plan for each block."""
        residual = self.dropout(embedded)
        for block, self_plan in zip(self.blocks, self_plans, strict=True):
            residual = block(residual, kernels, self_plan, cross_plan, distinct_tokens)
            distinct_tokens = None
        hidden_states, normalized = self.norm(residual, kernels, embedded.dtype)
        if self.training:
            # If the sum of squares overflows, RMSNorm returns zeros and the loss stays finite. Adding
            # 0 * inf = NaN makes the trainer's non-finite loss check fail.
            normalized = normalized + 0 * torch.linalg.vector_norm(hidden_states.detach()).square()
        return self.dropout(normalized)

    def get_conflict_parameters(self) -> ParametersByLayer:
        parameters = {"position bias": [self.position_bias.weight]}
        for block_index, block in enumerate(self.blocks):
            parameters[f"block {block_index}"] = [weight for weight in block.parameters() if weight.ndim == 2]
        return parameters
