"""Tiny random T5 checkpoints, and random token sequences for them."""

import string
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, T5Tokenizer

from t2t_mtl.ragged import RaggedArray
from tests.support.datasets import WORDS


class T5Variant(NamedTuple):
    model_type: str
    feed_forward: str
    has_tied_embeddings: bool
    scales_outputs: bool


T5_DIMENSIONS = {
    "d_model": 24,
    "d_kv": 8,
    "d_ff": 40,
    "num_heads": 4,
    "num_layers": 3,
    "num_decoder_layers": 2,
}
T5_POSITION_BUCKETS = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
T5_VARIANTS = {
    "t5": T5Variant("t5", "relu", has_tied_embeddings=True, scales_outputs=True),
    "v1.1": T5Variant("t5", "gated-gelu", has_tied_embeddings=False, scales_outputs=False),
    "mt5": T5Variant("mt5", "gated-gelu", has_tied_embeddings=False, scales_outputs=False),
    "tied-unscaled": T5Variant("t5", "gated-silu", has_tied_embeddings=True, scales_outputs=False),
    "untied-scaled": T5Variant("t5", "gelu", has_tied_embeddings=False, scales_outputs=True),
}
EOS_TOKEN_ID = 1
FIRST_RANDOM_TOKEN_ID = 2


def build_tiny_tokenizer():
    """Build a Unigram tokenizer that, like T5's, lacks `<`, six other ASCII symbols and accented letters."""
    characters = string.ascii_letters + string.digits + ".,:?!-_/>'\"[]"
    pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁", -2.0)]
    pieces += [(character, -8.0) for character in characters]
    pieces += [(f"▁{word}", -4.0) for word in WORDS]
    pieces += [("<extra_id_1>", 0.0), ("<extra_id_0>", 0.0)]
    return T5Tokenizer(vocab=pieces, extra_ids=2)


def build_tiny_model(variant="t5", vocabulary_size=60, seed=0):
    """Build a transformers model in evaluation mode. `variant` is a key of `T5_VARIANTS`."""
    architecture = T5_VARIANTS[variant]
    torch.manual_seed(seed)
    config = AutoConfig.for_model(
        architecture.model_type,
        vocab_size=vocabulary_size,
        feed_forward_proj=architecture.feed_forward,
        tie_word_embeddings=architecture.scales_outputs,
        dropout_rate=0.0,
        decoder_start_token_id=0,
        **T5_DIMENSIONS,
        **T5_POSITION_BUCKETS,
    )
    model = AutoModelForSeq2SeqLM.from_config(config)
    if not architecture.has_tied_embeddings:
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.shared.weight) * 0.3)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # With norm weights of 1 and position biases near 0, swapped weights would go undetected.
            if "layer_norm" in name or "relative_attention_bias" in name:
                weight += 0.4 * torch.randn_like(weight)
            if name.endswith((".q.weight", "EncDecAttention.o.weight")):
                weight *= 3
    return model.eval()


def save_tiny_model(directory, variant="t5", tokenizer=None, extra_embedding_count=3):
    """Save a tiny model and its tokenizer, and return `directory`.

    As in T5, the embedding matrix has `extra_embedding_count` more rows than the tokenizer has tokens.
    """
    tokenizer = tokenizer or build_tiny_tokenizer()
    build_tiny_model(variant, len(tokenizer) + extra_embedding_count).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def generate_token_rows(rng, row_count, max_length, vocabulary_size=60):
    """Return a `RaggedArray` of random sequences of 1 to `max_length` tokens, each ending with EOS."""
    rows = []
    for length in rng.integers(1, max_length + 1, row_count):
        token_ids = rng.integers(FIRST_RANDOM_TOKEN_ID, vocabulary_size, length - 1)
        rows.append([*token_ids, EOS_TOKEN_ID])
    return RaggedArray.from_lists(rows)


def pad_token_rows(rows, padding_value=0):
    """Convert the `RaggedArray` `rows` to a right-padded `[row_count, max_length]` tensor."""
    sequences = [torch.tensor(row) for row in rows.tolist()]
    return torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=padding_value)
