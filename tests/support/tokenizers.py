"""Tiny transformers tokenizers with the special tokens of BART, RoBERTa, BERT, GPT-2 and a chat model."""

import json
import string

import tokenizers
from transformers import AutoConfig, BertTokenizer, ByT5Tokenizer, GPT2Tokenizer, RobertaTokenizer

from t2t_mtl.pretrained.model_source import resolve_model_source
from tests.support.datasets import WORDS

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_FREQUENT_WORDS = [*WORDS, "negative", "positive", "sentence", "user", "assistant"]


def _train_byte_level_model(special_tokens):
    """Return the `vocab` and `merges` of a BPE model with a token for each of `_FREQUENT_WORDS`."""
    backend = tokenizers.ByteLevelBPETokenizer()
    texts = [*_FREQUENT_WORDS, *(f" {word}" for word in _FREQUENT_WORDS), "\n\n"]
    backend.train_from_iterator(texts, min_frequency=1, special_tokens=special_tokens, show_progress=False)
    model = json.loads(backend.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(merge) for merge in model["merges"]]}


def build_tokenizer(kind):
    """Build the tokenizer `kind`, which is one of bart, roberta, bert, gpt2 and chat."""
    if kind == "bert":
        characters = string.ascii_lowercase + string.digits + string.punctuation
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *_FREQUENT_WORDS]
        tokens += [f"##{character}" for character in characters]
        return BertTokenizer(vocab={token: index for index, token in enumerate(dict.fromkeys(tokens))})
    if kind in ("bart", "roberta"):
        return RobertaTokenizer(**_train_byte_level_model(["<s>", "<pad>", "</s>", "<unk>", "<mask>"]))
    tokenizer = GPT2Tokenizer(**_train_byte_level_model(["<|endoftext|>", "<|im_start|>", "<|im_end|>"]))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.chat_template = {"gpt2": None, "chat": CHAT_TEMPLATE}[kind]
    return tokenizer


def write_tokenizer(directory, kind):
    """Save the tokenizer `kind` in `directory`, and return it."""
    tokenizer = build_tokenizer(kind)
    tokenizer.save_pretrained(directory)
    return tokenizer


def write_source(directory, kind, tokenizer=None, **config):
    """Write a model without weights, with `tokenizer` or else the tokenizer `kind`, which may be byt5."""
    if tokenizer is None:
        tokenizer = ByT5Tokenizer() if kind == "byt5" else build_tokenizer(kind)
    tokenizer.save_pretrained(directory)
    model_type = {"byt5": "t5", "chat": "llama"}.get(kind, kind)
    AutoConfig.for_model(model_type, **config).save_pretrained(directory)
    return resolve_model_source(str(directory))
