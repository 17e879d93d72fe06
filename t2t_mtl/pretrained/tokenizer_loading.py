"""Loading a checkpoint's tokenizer, in the layout of its architecture."""

from typing import Any

from t2t_mtl.errors import UserError
from t2t_mtl.pretrained.byte_tokenizer import ByteTokenizer
from t2t_mtl.pretrained.causal_tokenizer import CausalTokenizer, ChatTokenizer
from t2t_mtl.pretrained.fast_tokenizer import FastTokenizer
from t2t_mtl.pretrained.library_logging import suppress_transformers_logging
from t2t_mtl.pretrained.model_source import ModelSource, translate_load_errors
from t2t_mtl.pretrained.tokenizer import Tokenizer

# The first position of these models is `pad_token_id + 1`.
_OFFSET_POSITION_MODEL_TYPES = frozenset(
    {"camembert", "data2vec-text", "ibert", "longformer", "luke", "mpnet", "roberta", "roberta-prelayernorm",
     "xlm-roberta", "xlm-roberta-xl", "xmod"}
)  # fmt: skip


def load_tokenizer(source: ModelSource, *, is_generative: bool = True) -> Tokenizer:
    """Load the tokenizer of the checkpoint `source`. Raise `UserError` if it has no usable one.

    A decoder-only model's chat template applies only if `is_generative`, that is, not under linear heads.
    """
    from transformers import AutoTokenizer, ByT5Tokenizer

    with translate_load_errors(source.location), suppress_transformers_logging():
        transformers_tokenizer = AutoTokenizer.from_pretrained(
            source.tokenizer_directory, trust_remote_code=False
        )
    if isinstance(transformers_tokenizer, ByT5Tokenizer):
        return ByteTokenizer(transformers_tokenizer)
    # If the tokenizer files are missing, transformers returns a tokenizer of the special tokens and a space.
    if len(transformers_tokenizer) <= len(transformers_tokenizer.all_special_ids) + 1:
        raise UserError(f"{source.location} has no tokenizer. Add its tokenizer.json or spiece.model.")
    if not transformers_tokenizer.is_fast:
        raise UserError(
            f"{source.location} has a {type(transformers_tokenizer).__name__}, which gives no character "
            "offsets. Use a model with a fast tokenizer (tokenizer.json)."
        )
    tokenizer_class = FastTokenizer
    if source.architecture == "decoder-only":
        has_chat_template = is_generative and transformers_tokenizer.chat_template
        tokenizer_class = ChatTokenizer if has_chat_template else CausalTokenizer
    with translate_load_errors(source.location), suppress_transformers_logging():
        return tokenizer_class(
            transformers_tokenizer, _get_max_sequence_length(source, transformers_tokenizer)
        )


def _get_max_sequence_length(source: ModelSource, transformers_tokenizer: Any) -> int | None:
    """Return None if the config has no position count, as with T5's relative positions."""
    from transformers import CONFIG_MAPPING

    config = CONFIG_MAPPING[source.model_type].from_dict(dict(source.config))
    position_count = getattr(config, "max_position_embeddings", 0)
    if position_count <= 0:
        return None
    if source.model_type in _OFFSET_POSITION_MODEL_TYPES:
        position_count -= config.pad_token_id + 1
    return min(position_count, transformers_tokenizer.model_max_length)
