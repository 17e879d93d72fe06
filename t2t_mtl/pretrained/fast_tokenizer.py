"""Any tokenizer of the tokenizers library, with the special tokens of an encoder or an encoder-decoder."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from t2t_mtl.fingerprint import compute_sha256
from t2t_mtl.indentation import trim_keeping_indentation
from t2t_mtl.pretrained.tokenizer import InputText, Tokenizer, to_offset_array
from t2t_mtl.pretrained.vocabulary import build_vocabulary
from t2t_mtl.ragged import RaggedArray

# The backend's result takes over 100 bytes per token, so it is converted after this many characters.
BATCH_CHARACTER_COUNT = 2**20
# Stands for the text before a continuation. A tokenizer may treat the start of its text specially.
_PRECEDING_TEXT = "a"


class FastTokenizer(Tokenizer):
    """Gives the tokens of `transformers_tokenizer(text)` and `transformers_tokenizer(text_target=text)`."""

    def __init__(self, transformers_tokenizer: Any, max_sequence_length: int | None = None):
        self._transformers_tokenizer = transformers_tokenizer
        self._vocabulary = build_vocabulary(transformers_tokenizer.backend_tokenizer)
        self.max_sequence_length = max_sequence_length
        self.unknown_token_id = self._vocabulary.unknown_token_id
        self.eos_token_id = _get_token_id(transformers_tokenizer, "eos", "sep")
        self.pad_token_id = _get_token_id(transformers_tokenizer, "pad", "eos", "sep")
        self._start_token_id = _get_token_id(transformers_tokenizer, "bos", "eos", "sep")
        self._target_prefix_ids: list[int] = []
        self._configure_layout()
        self._apply_vocabulary()
        self.original_vocabulary_size = self.vocabulary_size

    def _configure_layout(self) -> None:
        """Set the attributes that describe the special tokens around inputs and targets."""
        pair = self._vocabulary.backend.encode("a", "b")
        self._target_prefix_ids = list(takewhile(self._vocabulary.special_token_ids.__contains__, pair.ids))
        separator_id = self._transformers_tokenizer.sep_token_id
        self.supports_pairs = separator_id in pair.ids
        if self.supports_pairs and any(pair.type_ids):
            self.token_type_separator_id = separator_id

    def _apply_vocabulary(self) -> None:
        """Update what depends on `_vocabulary`, after it has built a new backend."""
        self._backend = self._vocabulary.backend
        self.vocabulary_size = self._backend.get_vocab_size()
        self.fingerprint = compute_sha256(
            self._vocabulary.backend_json, repr((self.target_delimiter, self.eos_token_id)), length=16
        )

    def _iterate_encodings(
        self, texts: Iterable[InputText], *, add_special_tokens: bool, with_offsets: bool = False
    ) -> Iterator[tokenizers.Encoding]:
        encode_batch = self._backend.encode_batch if with_offsets else self._backend.encode_batch_fast
        for batch in _iterate_batches(texts):
            yield from encode_batch(batch, add_special_tokens=add_special_tokens)

    def encode_inputs(self, texts: Sequence[InputText]) -> RaggedArray:
        encodings = self._iterate_encodings(texts, add_special_tokens=True)
        return RaggedArray.from_lists([encoding.ids or [self._start_token_id] for encoding in encodings])

    def encode_targets(self, texts: Sequence[str]) -> RaggedArray:
        delimited_texts = (self.target_delimiter + text if text else "" for text in texts)
        encodings = self._iterate_encodings(delimited_texts, add_special_tokens=False)
        return RaggedArray.from_lists(
            [[*self._target_prefix_ids, *encoding.ids, self.eos_token_id] for encoding in encodings]
        )

    def encode_continuations(self, texts: Sequence[str]) -> RaggedArray:
        preceding_length = len(self._backend.encode(_PRECEDING_TEXT, add_special_tokens=False).ids)
        encodings = self._iterate_encodings(
            (_PRECEDING_TEXT + text for text in texts), add_special_tokens=False
        )
        return RaggedArray.from_lists(
            [encoding.ids[preceding_length:] or [self.eos_token_id] for encoding in encodings]
        )

    def decode_sequences(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        special_token_ids = self._vocabulary.special_token_ids
        filtered_sequences = [
            [
                token_id
                for token_id in sequence
                if token_id < self.vocabulary_size and token_id not in special_token_ids
            ]
            for sequence in sequences
        ]
        texts = self._backend.decode_batch(filtered_sequences)
        return [trim_keeping_indentation(text.removeprefix(self.target_delimiter)) for text in texts]

    def compute_offsets(self, texts: Sequence[InputText]) -> list[np.ndarray]:
        encodings = self._iterate_encodings(texts, add_special_tokens=True, with_offsets=True)
        row_offsets = []
        for text, encoding in zip(texts, encodings, strict=True):
            offsets = to_offset_array(encoding.offsets or [(0, 0)])
            if isinstance(text, tuple):
                first_text, _ = text
                offsets[np.array(encoding.sequence_ids) == 1] += len(first_text)
            row_offsets.append(offsets)
        return row_offsets

    def compute_prefix_lengths(self, texts: Sequence[str]) -> list[np.ndarray]:
        # A byte-level token contains the space before its word, which its offsets may exclude.
        has_trimmed_offsets = isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel)
        prefix_lengths = []
        for encoding in self._iterate_encodings(texts, add_special_tokens=False, with_offsets=True):
            starts, stops = to_offset_array(encoding.offsets).T
            if has_trimmed_offsets:
                starts[1:] = np.minimum(starts[1:], stops[:-1])
            prefix_lengths.append(starts)
        return prefix_lengths

    def find_missing_characters(self, texts: Iterable[str]) -> set[str]:
        characters: set[str] = set()
        for text in texts:
            characters.update(self._vocabulary.normalize_text(text))
        return set(filter(self._vocabulary.lacks_character, characters))

    def add_characters(self, characters: Iterable[str], *, is_exact: bool = True) -> str:
        added_characters = self._vocabulary.add_characters(set(characters), is_exact=is_exact)
        if added_characters:
            self._apply_vocabulary()
        return added_characters

    def save_pretrained(self, output_directory: Path) -> None:
        self._transformers_tokenizer.save_pretrained(output_directory)
        extended_backend = tokenizers.Tokenizer.from_str(json.dumps(self._vocabulary.tokenizer_json))
        extended_backend.save(str(output_directory / "tokenizer.json"))
        # The SentencePiece model does not contain the added characters.
        (output_directory / "spiece.model").unlink(missing_ok=True)
        config_path = output_directory / "tokenizer_config.json"
        config = json.loads(config_path.read_bytes())
        if config.get("pad_token") is None:
            config["pad_token"] = extended_backend.id_to_token(self.pad_token_id)
        if self._vocabulary.has_custom_pipeline:
            # A model's own class reads only the vocabulary from tokenizer.json. This class reads all of it.
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
            config["model_input_names"] = self._transformers_tokenizer.model_input_names
        config_path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _get_token_id(transformers_tokenizer: Any, *roles: str) -> int:
    """Return the id of the first of the special tokens `roles` that the tokenizer has."""
    token_ids = (getattr(transformers_tokenizer, f"{role}_token_id") for role in roles)
    token_id = next((token_id for token_id in token_ids if token_id is not None), None)
    if token_id is None:
        raise ValueError(f"its tokenizer has no {' or '.join(f'{role}_token' for role in roles)}")
    return token_id


def _iterate_batches(texts: Iterable[InputText]) -> Iterator[list[InputText]]:
    """Yield consecutive `texts` in lists of about `BATCH_CHARACTER_COUNT` characters."""
    batch = []
    character_count = 0
    for text in texts:
        batch.append(text)
        character_count += len(text) if isinstance(text, str) else sum(map(len, text))
        if character_count >= BATCH_CHARACTER_COUNT:
            yield batch
            batch = []
            character_count = 0
    yield batch
