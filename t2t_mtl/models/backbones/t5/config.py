"""The hyperparameters that define a T5 network."""

from dataclasses import dataclass
from typing import Any

from t2t_mtl.models.backbones.loading import get_start_token_id


@dataclass(frozen=True, kw_only=True)
class T5Architecture:
    vocabulary_size: int
    hidden_size: int
    head_count: int
    head_dimension: int
    feed_forward_size: int
    encoder_block_count: int
    decoder_block_count: int
    activation: str
    is_gated: bool
    position_bucket_count: int
    max_distance: int
    norm_epsilon: float
    start_token_id: int
    eos_token_id: int
    has_tied_embeddings: bool
    scales_output: bool
    """The decoder's hidden states are divided by `sqrt(hidden_size)`, as in the original T5."""
    dropout: float = 0.0

    @classmethod
    def from_config(cls, config: Any, *, has_tied_embeddings: bool, dropout: float = 0.0) -> "T5Architecture":
        """Convert a transformers `T5Config` or `MT5Config`."""
        return cls(
            vocabulary_size=config.vocab_size,
            hidden_size=config.d_model,
            head_count=config.num_heads,
            head_dimension=config.d_kv,
            feed_forward_size=config.d_ff,
            encoder_block_count=config.num_layers,
            decoder_block_count=config.num_decoder_layers,
            activation=config.dense_act_fn,
            is_gated=config.is_gated_act,
            position_bucket_count=config.relative_attention_num_buckets,
            max_distance=config.relative_attention_max_distance,
            norm_epsilon=config.layer_norm_epsilon,
            start_token_id=get_start_token_id(config),
            eos_token_id=config.eos_token_id,
            has_tied_embeddings=has_tied_embeddings,
            scales_output=config.model_type == "t5" and config.scale_decoder_outputs,
            dropout=dropout,
        )

    @property
    def inner_size(self) -> int:
        return self.head_count * self.head_dimension
