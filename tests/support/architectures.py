"""Tiny random checkpoints of architectures other than T5."""

from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

from tests.support.tokenizers import build_tokenizer


class TinyArchitecture(NamedTuple):
    auto_class: Any
    tokenizer_kind: str
    is_packed: bool
    config: dict


_BART_CONFIG = {
    "d_model": 24,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 40,
    "decoder_ffn_dim": 32,
    "init_std": 0.2,
    "scale_embedding": True,
    "encoder_layerdrop": 0.5,
    "forced_eos_token_id": None,
}
_COMMON_CONFIG = {
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
_BERT_CONFIG = _COMMON_CONFIG | {"intermediate_size": 40}
_LLAMA_CONFIG = _BERT_CONFIG | {"num_key_value_heads": 2, "head_dim": 6}


def _define_causal(config, *, is_packed, tokenizer_kind="gpt2"):
    return TinyArchitecture(AutoModelForCausalLM, tokenizer_kind, is_packed, config)


def _define_masked(config, *, is_packed=True, tokenizer_kind="bert"):
    return TinyArchitecture(AutoModelForMaskedLM, tokenizer_kind, is_packed, config)


# By model type. Each one that is not packed takes the padded path for another reason.
ARCHITECTURES = {
    "bart": TinyArchitecture(AutoModelForSeq2SeqLM, "bart", is_packed=True, config=_BART_CONFIG),
    "pegasus": TinyArchitecture(AutoModelForSeq2SeqLM, "bart", is_packed=True, config=_BART_CONFIG),
    "llama": _define_causal(
        _LLAMA_CONFIG | {"tie_word_embeddings": True}, is_packed=True, tokenizer_kind="chat"
    ),
    "gpt2": _define_causal(_COMMON_CONFIG, is_packed=True),
    # Packed only for sequences that are shorter than its window.
    "mistral": _define_causal(_LLAMA_CONFIG | {"sliding_window": 20}, is_packed=True),
    "gemma2": _define_causal(_LLAMA_CONFIG | {"final_logit_softcapping": 2.0}, is_packed=False),
    "bloom": _define_causal(_COMMON_CONFIG, is_packed=False),
    "mamba": _define_causal(
        {"hidden_size": 24, "num_hidden_layers": 1, "initializer_range": 0.5}, is_packed=False
    ),
    "bert": _define_masked(_BERT_CONFIG),
    "distilbert": _define_masked(_COMMON_CONFIG | {"hidden_dim": 40}),
    "roberta": _define_masked(_BERT_CONFIG | {"type_vocab_size": 1}, tokenizer_kind="roberta"),
    "deberta-v2": _define_masked(
        _BERT_CONFIG | {"relative_attention": True, "pos_att_type": ["c2p"], "pooler_hidden_size": 24},
        is_packed=False,
    ),
}


def build_model(model_type, vocabulary_size=60, **overrides):
    """Build a model in evaluation mode. As in the tiny T5s, token 0 is padding and token 1 is EOS."""
    architecture = ARCHITECTURES.get(model_type) or _define_masked(_BERT_CONFIG)
    token_ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "decoder_start_token_id": 2}
    config = architecture.config | token_ids | {"vocab_size": vocabulary_size} | overrides
    torch.manual_seed(0)
    model = architecture.auto_class.from_config(AutoConfig.for_model(model_type, **config))
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    return model.eval()


def save_checkpoint(directory, model_type, **overrides):
    """Save a tiny model with its tokenizer, and return `directory`."""
    tokenizer = build_tokenizer(ARCHITECTURES[model_type].tokenizer_kind)
    token_ids = {name: getattr(tokenizer, name) for name in ("pad_token_id", "eos_token_id", "bos_token_id")}
    build_model(model_type, len(tokenizer), **token_ids | overrides).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
