"""Edits of a tokenizer's `tokenizer.json`: tokens for more characters, and unmatchable special tokens."""

import json
from abc import ABC, abstractmethod
from typing import Any

import tokenizers

type TokenizerJson = dict[str, Any]

# The placeholder of a character is this far above it, in the two supplementary private use planes.
_PLACEHOLDER_OFFSET = 0xF0000
_PLACEHOLDER_COUNT = 0x20000
# Normalization composes these with the preceding letter.
_COMBINING_DIACRITICS = range(0x300, 0x370)
# A space that precedes another space or follows other whitespace. Any other space only separates words.
_REPEATED_SPACE_PATTERN = r" (?= )|(?<=[^\S ]) "


class Vocabulary(ABC):
    """The contents of a `tokenizer.json`, and the backend that is built from them."""

    backend: tokenizers.Tokenizer
    """Never matches special tokens in the text."""
    backend_json: str
    unknown_token_id: int | None
    has_custom_pipeline = False
    """Whether the normalizer and the decoder differ from those that the model's tokenizer class builds."""

    def __init__(self, tokenizer_json: TokenizerJson):
        self.tokenizer_json: TokenizerJson = tokenizer_json | {"truncation": None, "padding": None}
        self.special_token_ids = {token["id"] for token in tokenizer_json["added_tokens"] if token["special"]}
        self._rebuild_backend()

    def normalize_text(self, text: str) -> str:
        normalizer = self.backend.normalizer
        return normalizer.normalize_str(text) if normalizer else text

    def add_characters(self, characters: set[str], *, is_exact: bool) -> str:
        """Implement `Tokenizer.add_characters`."""
        missing_characters = {character for character in characters if self.lacks_character(character)}
        changed_characters = set(filter(self._changes_character, characters)) if is_exact else set()
        added_characters = "".join(sorted(missing_characters | changed_characters))
        if added_characters:
            self._append_tokens(added_characters, changed_characters)
            self._rebuild_backend()
        return added_characters

    def _rebuild_backend(self) -> None:
        self.backend_json = json.dumps(self._build_backend_json())
        self.backend = tokenizers.Tokenizer.from_str(self.backend_json)
        self.backend.encode_special_tokens = True

    @abstractmethod
    def _build_backend_json(self) -> TokenizerJson: ...

    @abstractmethod
    def lacks_character(self, character: str) -> bool:
        """Return whether normalization keeps `character`, which is not whitespace, but it has no token."""

    @abstractmethod
    def _changes_character(self, character: str) -> bool:
        """Return whether `character` is removed or replaced before it is looked up in the vocabulary."""

    @abstractmethod
    def _append_tokens(self, characters: str, changed_characters: set[str]) -> None:
        """Add `characters` to `tokenizer_json`, and exempt `changed_characters` from normalization."""


class UnigramVocabulary(Vocabulary):
    """A SentencePiece Unigram model, as in T5. Characters become pieces, so that they can be inside a word.

    A character that normalization would change, such as a newline, is first replaced by a private use
    character, which is its piece. The decoder replaces it back.
    """

    def __init__(self, tokenizer_json: TokenizerJson):
        pieces = tokenizer_json["model"]["vocab"]
        self._min_score = min(score for _, score in pieces)
        # Added tokens whose ids follow the Unigram model become pieces, so that they keep their ids.
        added_tokens = sorted(tokenizer_json["added_tokens"], key=lambda token: token["id"])
        pieces += [
            [token["content"], self._min_score] for token in added_tokens if token["id"] >= len(pieces)
        ]
        self.unknown_token_id = tokenizer_json["model"]["unk_id"]
        super().__init__(tokenizer_json)

    def _build_backend_json(self) -> TokenizerJson:
        model = self.tokenizer_json["model"]
        # Special tokens are also pieces. No pre-tokenized word contains a space, so these never match.
        pieces = [
            [f" {piece}" if token_id in self.special_token_ids else piece, score]
            for token_id, (piece, score) in enumerate(model["vocab"])
        ]
        added_tokens = [token for token in self.tokenizer_json["added_tokens"] if not token["special"]]
        return self.tokenizer_json | {"model": model | {"vocab": pieces}, "added_tokens": added_tokens}

    def lacks_character(self, character: str) -> bool:
        return (
            not character.isspace()
            and self.backend.token_to_id(character) is None
            and self.normalize_text(character) == character
        )

    def _changes_character(self, character: str) -> bool:
        if ord(character) >= _PLACEHOLDER_COUNT:
            return False
        if self.backend.token_to_id(_get_placeholder(character)) is not None:
            return False
        return (
            character.isspace()
            or ord(character) in _COMBINING_DIACRITICS
            or self.normalize_text(character) != character
        )

    def _append_tokens(self, characters: str, changed_characters: set[str]) -> None:
        for character in characters:
            piece = character
            if character in changed_characters:
                piece = _get_placeholder(character)
                self._add_placeholder_steps(character, piece)
            self.tokenizer_json["model"]["vocab"].append([piece, self._min_score])

    def _add_placeholder_steps(self, character: str, placeholder: str) -> None:
        """Prepend a replacement to the normalizer and append its inverse to the decoder."""
        if character == " ":
            encoding_step = _build_replacement({"Regex": _REPEATED_SPACE_PATTERN}, placeholder)
            decoding_step = _build_replacement({"String": placeholder}, character)
        elif character.isspace():
            # With the space, the next word has the pieces that it has after any other whitespace.
            encoding_step = _build_replacement({"String": character}, f"{placeholder} ")
            decoding_step = _build_replacement({"Regex": f"{placeholder} ?"}, character)
        else:
            encoding_step = _build_replacement({"String": character}, placeholder)
            decoding_step = _build_replacement({"String": placeholder}, character)
        normalizers = [encoding_step, *self._list_steps("normalizer")]
        decoders = self._list_steps("decoder")
        # Without this step, a replacement applies to each token separately.
        fuse_step = {"type": "Fuse"}
        if fuse_step not in decoders:
            decoders.append(fuse_step)
        self.tokenizer_json["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        self.tokenizer_json["decoder"] = {"type": "Sequence", "decoders": [*decoders, decoding_step]}
        self.has_custom_pipeline = True

    def _list_steps(self, component_name: str) -> list[TokenizerJson]:
        component = self.tokenizer_json[component_name]
        return [] if component is None else component.get(f"{component_name}s", [component])


class AddedTokenVocabulary(Vocabulary):
    """A BPE or WordPiece model. Characters become added tokens, which are matched before the model runs."""

    def __init__(self, tokenizer_json: TokenizerJson):
        super().__init__(tokenizer_json)
        unknown_token = tokenizer_json["model"].get("unk_token")
        self.unknown_token_id = self.backend.token_to_id(unknown_token) if unknown_token else None

    def _build_backend_json(self) -> TokenizerJson:
        return self.tokenizer_json

    def lacks_character(self, character: str) -> bool:
        if character.isspace() or self.normalize_text(character).strip() != character:
            return False
        # WordPiece has separate tokens for the start and the rest of a word.
        if self.unknown_token_id in self._encode_text(f"{character} a{character}"):
            return True
        # BPE without an unknown token omits the bytes that it lacks.
        token_ids = self._encode_text(character)
        return self.unknown_token_id is None and character not in self.backend.decode(token_ids)

    def _changes_character(self, character: str) -> bool:
        # Case and accents are left to the normalizer, because an uncased model has no use for them.
        return character.isspace() and self._encode_text(f"a {character}a") == self._encode_text("a a")

    def _encode_text(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def _append_tokens(self, characters: str, changed_characters: set[str]) -> None:
        extended_backend = tokenizers.Tokenizer.from_str(self.backend_json)
        for character in characters:
            content = "  " if character == " " else character
            is_normalized = character not in changed_characters
            extended_backend.add_tokens([tokenizers.AddedToken(content, normalized=is_normalized)])
        self.tokenizer_json = json.loads(extended_backend.to_str())


def build_vocabulary(backend: tokenizers.Tokenizer) -> Vocabulary:
    """Return an editable copy of `backend`."""
    is_unigram = isinstance(backend.model, tokenizers.models.Unigram)
    vocabulary_class = UnigramVocabulary if is_unigram else AddedTokenVocabulary
    return vocabulary_class(json.loads(backend.to_str()))


def _get_placeholder(character: str) -> str:
    return chr(_PLACEHOLDER_OFFSET + ord(character))


def _build_replacement(pattern: dict[str, str], content: str) -> TokenizerJson:
    return {"type": "Replace", "pattern": pattern, "content": content}
