"""Every tokenizer against transformers' own calls: tiny ones of each kind, and those of published models."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from t2t_mtl.errors import UserError
from t2t_mtl.indentation import trim_keeping_indentation
from t2t_mtl.pretrained.model_source import resolve_model_source
from t2t_mtl.pretrained.tokenizer import T5_MISSING_ASCII_CHARACTERS
from t2t_mtl.pretrained.tokenizer_loading import load_tokenizer
from tests.support.models import build_tiny_tokenizer
from tests.support.tokenizers import CHAT_TEMPLATE, build_tokenizer, write_source

T5_HUB_ID = "google-t5/t5-small"
HUB_IDS = [
    T5_HUB_ID,
    "facebook/bart-base",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilbert-base-uncased",
]
TEXTS = st.lists(st.text() | st.text("abc de.\n ñ<€"), min_size=1, max_size=5)


def resolve_source(name, directory):
    if "/" in name:
        return resolve_model_source(name)
    return write_source(directory, name, build_tiny_tokenizer() if name == "t5" else None)


def mark_network(*names):
    return [pytest.param(name, marks=[pytest.mark.network] if "/" in name else []) for name in names]


@pytest.fixture(scope="module", params=mark_network("byt5", "t5", "bart", "bert", "gpt2", "chat", *HUB_IDS))
def source(request, tmp_path_factory):
    return resolve_source(request.param, tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def oracle(source):
    return AutoTokenizer.from_pretrained(source.directory)


@pytest.fixture(scope="module")
def tokenizer(source):
    """Return the counterpart of `oracle`. Tests must not add characters to it."""
    return load_tokenizer(source)


def encode_with_oracle(oracle, text):
    if oracle.chat_template:
        messages = [{"role": "user", "content": text}]
        return oracle.apply_chat_template(messages, add_generation_prompt=True).input_ids
    return oracle(text).input_ids or [oracle.bos_token_id]


@given(texts=TEXTS)
@example(texts=["", "\nthe cat \n"])
def test_encode_inputs_and_decode_sequences_match_transformers(tokenizer, oracle, texts):
    sequences = tokenizer.encode_inputs(texts).tolist()
    assert sequences == [encode_with_oracle(oracle, text) for text in texts]
    expected_texts = oracle.batch_decode(
        sequences, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    assert tokenizer.decode_sequences(sequences) == list(map(trim_keeping_indentation, expected_texts))


@pytest.mark.parametrize("target", ["positive", "Señor,\n  the cat"])
def test_encode_targets_matches_transformers(source, tokenizer, oracle, target):
    [input_ids] = tokenizer.encode_inputs(["the dog:"]).tolist()
    [target_ids] = tokenizer.encode_targets([target]).tolist()
    assert target_ids[-1] == tokenizer.eos_token_id
    if oracle.chat_template:
        messages = [{"role": "user", "content": "the dog:"}, {"role": "assistant", "content": target}]
        # The template ends with a newline after the end-of-turn token.
        assert input_ids + target_ids == oracle.apply_chat_template(messages).input_ids[:-1]
    elif source.architecture == "decoder-only":
        assert input_ids + target_ids == oracle(f"the dog: {target}{oracle.eos_token}").input_ids
    else:
        assert target_ids == oracle(text_target=target).input_ids


def test_text_that_spells_special_tokens_stays_text(tokenizer, oracle):
    text = " ".join(oracle.all_special_tokens[:8]) + "a".join(oracle.all_special_tokens[:8])
    special_ids = set(oracle.all_special_ids) - {tokenizer.unknown_token_id}
    for encode_texts in (tokenizer.encode_inputs, tokenizer.encode_targets):
        token_ids, expected_ids = encode_texts([text, "a"]).tolist()
        assert [token_id for token_id in token_ids if token_id in special_ids] == [
            token_id for token_id in expected_ids if token_id in special_ids
        ]


@pytest.mark.parametrize("text", ["", "the cat", "Señor € a"])
def test_compute_offsets_covers_text_and_no_special_token(tokenizer, text):
    [offsets] = tokenizer.compute_offsets([text])
    assert len(offsets) == len(tokenizer.encode_inputs([text]).values)
    covered_indices = {index for start, stop in offsets for index in range(start, stop)}
    assert "".join(text[index] for index in sorted(covered_indices)).replace(" ", "") == text.replace(" ", "")
    assert (offsets[:, 0] < offsets[:, 1]).sum() <= len(tokenizer.compute_prefix_lengths([text])[0])


@pytest.mark.parametrize(
    "name", mark_network("bert", "roberta", "google-bert/bert-base-uncased", "FacebookAI/roberta-base")
)
def test_pairs_match_transformers_with_token_types_and_offsets(name, tmp_path):
    source = resolve_source(name, tmp_path)
    tokenizer = load_tokenizer(source)
    pair = ("the cat?", "a dog ran")
    expected = AutoTokenizer.from_pretrained(source.directory)(*pair)
    assert tokenizer.supports_pairs
    assert tokenizer.encode_inputs([pair]).tolist() == [expected.input_ids]
    if "token_type_ids" in expected:
        first_length = expected.input_ids.index(tokenizer.token_type_separator_id) + 1
        assert expected.token_type_ids.index(1) == first_length
    else:
        assert tokenizer.token_type_separator_id is None
    [offsets] = tokenizer.compute_offsets([pair])
    words = ["".join(pair)[start:stop] for start, stop in offsets if start < stop]
    assert words == ["the", "cat", "?", "a", "dog", "ran"]


@pytest.mark.parametrize(
    ("kind", "config", "expected_length"),
    [
        ("byt5", {"n_positions": 512}, None),
        ("bart", {"max_position_embeddings": 64}, 64),
        ("roberta", {"max_position_embeddings": 66}, 64),
        ("gpt2", {"n_positions": 64}, 64),
    ],
)
def test_max_sequence_length_is_usable_position_count(kind, config, expected_length, tmp_path):
    assert load_tokenizer(write_source(tmp_path, kind, **config)).max_sequence_length == expected_length


def test_chat_template_that_trims_messages_is_applied_only_for_generation(tmp_path):
    oracle = build_tokenizer("chat")
    oracle.chat_template = CHAT_TEMPLATE.replace("message['content']", "message['content'] | trim")
    source = write_source(tmp_path, "chat", oracle)
    tokenizer = load_tokenizer(source)
    assert tokenizer.encode_inputs([" the cat\n"]).tolist() == [encode_with_oracle(oracle, " the cat\n")]
    assert tokenizer.eos_token_id == oracle.convert_tokens_to_ids("<|im_end|>") != oracle.eos_token_id
    heads_tokenizer = load_tokenizer(source, is_generative=False)
    assert heads_tokenizer.encode_inputs(["the cat"]).tolist() == [oracle("the cat").input_ids]
    assert heads_tokenizer.fingerprint != tokenizer.fingerprint


def test_load_tokenizer_never_runs_code_of_checkpoint(tmp_path):
    source = write_source(tmp_path, "gpt2")
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w').close()")
    config_path = tmp_path / "tokenizer_config.json"
    custom_class = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": [None, "custom.Custom"]}}
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | custom_class))
    assert load_tokenizer(source).encode_inputs(["the cat"]).tolist() == [
        build_tokenizer("gpt2")("the cat").input_ids
    ]
    assert not (tmp_path / "executed").exists()


def test_load_tokenizer_rejects_broken_chat_template(tmp_path):
    oracle = build_tokenizer("chat")
    oracle.chat_template = "constant"
    with pytest.raises(UserError, match="chat template does not contain a user message"):
        load_tokenizer(write_source(tmp_path, "chat", oracle))


EXACT_ALPHABET = "ab .\n\n\t\xa0ñ😀²…e\u0301\u200d<"


@pytest.fixture(scope="module", params=mark_network("t5", T5_HUB_ID, "HuggingFaceTB/SmolLM2-135M"))
def extended_tokenizers(request, tmp_path_factory):
    """Return a tokenizer with `EXACT_ALPHABET`, and its export as loaded by us and by transformers."""
    source = resolve_source(request.param, tmp_path_factory.mktemp("tokenizer"))
    tokenizer = load_tokenizer(source)
    tokenizer.add_characters(T5_MISSING_ASCII_CHARACTERS + EXACT_ALPHABET + "\x04")
    export_directory = tmp_path_factory.mktemp("export")
    tokenizer.save_pretrained(export_directory)
    (export_directory / "config.json").write_text(json.dumps(source.config))
    reloaded_tokenizer = load_tokenizer(resolve_model_source(str(export_directory)))
    return tokenizer, reloaded_tokenizer, AutoTokenizer.from_pretrained(export_directory)


@given(text=st.text(EXACT_ALPHABET, min_size=1, max_size=40).map(str.strip).filter(bool))
@example(text="for x in y:\n    print[x]\n\n b\t c  \nd\x04")
def test_text_round_trips_exactly_after_adding_characters_and_exporting(extended_tokenizers, text):
    tokenizer, reloaded_tokenizer, exported_tokenizer = extended_tokenizers
    assert tokenizer.decode_sequences(tokenizer.encode_targets([text]).tolist()) == [text]
    [token_ids] = tokenizer.encode_inputs([text]).tolist()
    assert reloaded_tokenizer.encode_inputs([text]).tolist() == [token_ids]
    assert dict(exported_tokenizer(text)) == {"input_ids": token_ids, "attention_mask": [1] * len(token_ids)}
    assert exported_tokenizer.decode(token_ids, skip_special_tokens=True) == text


@pytest.mark.parametrize("text", ["great</s>awful", "a <pad> b <unk> c <extra_id_0>", "a < 30 , {x} ~`^\\"])
def test_special_token_text_round_trips_after_adding_characters(extended_tokenizers, text):
    for tokenizer in extended_tokenizers[:2]:
        [token_ids] = tokenizer.encode_targets([text]).tolist()
        assert token_ids.index(tokenizer.eos_token_id) == len(token_ids) - 1
        assert tokenizer.decode_sequences([token_ids]) == [text]


def test_add_characters_adds_nothing_twice(extended_tokenizers):
    tokenizer, reloaded_tokenizer, _ = extended_tokenizers
    assert reloaded_tokenizer.add_characters(EXACT_ALPHABET) == ""
    assert reloaded_tokenizer.original_vocabulary_size == tokenizer.vocabulary_size


@pytest.mark.network
def test_added_characters_are_saved_and_preserve_other_tokens(tmp_path):
    tokenizer = load_tokenizer(resolve_model_source(T5_HUB_ID))
    original_sequences = tokenizer.encode_inputs(["An ordinary sentence. "]).tolist()
    added_characters = tokenizer.add_characters(T5_MISSING_ASCII_CHARACTERS + "ñ é\n")
    assert sorted(added_characters) == sorted(T5_MISSING_ASCII_CHARACTERS + "ñ \n")
    assert tokenizer.vocabulary_size == tokenizer.original_vocabulary_size + len(added_characters)
    assert tokenizer.encode_inputs(["An ordinary sentence. "]).tolist() == original_sequences

    tokenizer.save_pretrained(tmp_path)
    saved_tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert [saved_tokenizer("a<b < Señor").input_ids] == tokenizer.encode_inputs(["a<b < Señor"]).tolist()
    assert saved_tokenizer.convert_tokens_to_ids("<extra_id_0>") == 32099


@pytest.mark.parametrize("name", mark_network("bert", "google-bert/bert-base-uncased"))
def test_word_piece_distinguishes_added_characters_after_export(name, tmp_path):
    source = resolve_source(name, tmp_path / "source")
    tokenizer = load_tokenizer(source)
    texts = ["cat😀dog", "cat😡dog", "cat 鑫 dog", "cat dog", "cat\ndog", "cat\n  dog"]
    assert tokenizer.add_characters({*tokenizer.find_missing_characters(texts), "\n", " "}) == "\n 鑫😀😡"
    sequences = tokenizer.encode_inputs(texts).tolist()
    assert len(set(map(tuple, sequences))) == len(texts)
    assert not any(tokenizer.unknown_token_id in sequence for sequence in sequences)
    tokenizer.save_pretrained(tmp_path / "export")
    exported = AutoTokenizer.from_pretrained(tmp_path / "export")(texts)
    assert exported.input_ids == sequences
    assert "token_type_ids" in exported


def test_add_characters_preserves_ids_of_added_tokens(tmp_path):
    oracle = build_tiny_tokenizer()
    oracle.add_tokens(["zebra"])
    tokenizer = load_tokenizer(write_source(tmp_path, "t5", oracle))
    tokenizer.add_characters("<")
    zebra_token_id, *_, new_token_id, _ = tokenizer.encode_inputs(["zebra <"]).values.tolist()
    assert zebra_token_id == oracle.convert_tokens_to_ids("zebra")
    assert new_token_id == len(oracle)
