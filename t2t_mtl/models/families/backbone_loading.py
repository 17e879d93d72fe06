"""Loading the backbone of a family that reads text."""

from dataclasses import replace

from t2t_mtl.config.registry import import_object
from t2t_mtl.config.settings import PredictionSettings, TrainConfig
from t2t_mtl.data.features.base import Featurizer
from t2t_mtl.data.features.text import TextFeaturizer
from t2t_mtl.errors import UserError
from t2t_mtl.models.backbones.base import Backbone
from t2t_mtl.models.families.parent_weights import resolve_pretrained_base
from t2t_mtl.pretrained.model_settings import select_backbone_spec
from t2t_mtl.pretrained.model_source import HEADS_KEY, ModelSource, translate_load_errors
from t2t_mtl.pretrained.tokenizer import Tokenizer
from t2t_mtl.pretrained.tokenizer_loading import load_tokenizer


def get_tokenizer(featurizer: Featurizer) -> Tokenizer:
    assert isinstance(featurizer, TextFeaturizer)
    return featurizer.tokenizer


def load_backbone(
    source: ModelSource,
    tokenizer: Tokenizer,
    settings: PredictionSettings,
    *,
    dropout: float = 0.0,
    decoder_seed: int | None = None,
    known_token_count: int | None = None,
) -> Backbone:
    """Load the checkpoint, with new embeddings for the tokens of `tokenizer` that it was not trained with.

    Those follow the first `known_token_count` tokens, by default the ones that `tokenizer` was loaded with.
    """
    known_token_count = known_token_count or tokenizer.original_vocabulary_size
    backbone_class = _import_backbone_class(source, settings)
    backbone = backbone_class.from_pretrained(source, dropout=dropout, decoder_seed=decoder_seed)
    if known_token_count > backbone.vocabulary_size:
        raise UserError(
            f"{settings.model} has {known_token_count} tokens in its tokenizer, but "
            f"{backbone.vocabulary_size} in its weights. Use the tokenizer that the model was trained with."
        )
    if added_token_ids := range(known_token_count, tokenizer.vocabulary_size):
        backbone.initialize_tokens(added_token_ids)
    backbone.adopt_special_tokens(tokenizer)
    return backbone


def build_empty_backbone(
    source: ModelSource, tokenizer: Tokenizer, settings: PredictionSettings, *, dropout: float = 0.0
) -> Backbone:
    """Build the architecture of the heads or decoders model `source`. Its parts need their `load_weights`."""
    with translate_load_errors(source.location):
        backbone = _import_backbone_class(source, settings).from_config(
            source, has_tied_embeddings=source.config[HEADS_KEY]["tied"], dropout=dropout
        )
    backbone.adopt_special_tokens(tokenizer)
    return backbone


def load_training_backbone(
    source: ModelSource, tokenizer: Tokenizer, config: TrainConfig, *, needs_decoder: bool = True
) -> Backbone:
    """Load the initial backbone.

    A heads or decoders model has no shared decoder, so if `source` is one, this is the checkpoint that it
    started from, or an empty backbone if that is not needed. The caller then loads the parent's weights.
    """
    known_token_count = None
    if source.has_heads:
        if not needs_decoder and tokenizer.vocabulary_size == tokenizer.original_vocabulary_size:
            return build_empty_backbone(source, tokenizer, config, dropout=config.dropout)
        source = resolve_pretrained_base(source)
        known_token_count = load_tokenizer(source).vocabulary_size
    elif config.lora_rank:
        source = replace(source, merges_adapter=False)
    return load_backbone(
        source,
        tokenizer,
        config,
        dropout=config.dropout,
        decoder_seed=config.seed if config.reset_decoder else None,
        known_token_count=known_token_count,
    )


def _import_backbone_class(source: ModelSource, settings: PredictionSettings) -> type[Backbone]:
    return import_object(select_backbone_spec(settings, source).class_paths[source.architecture])
