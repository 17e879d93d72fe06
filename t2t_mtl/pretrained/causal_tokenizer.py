"""The tokenizers of decoder-only models, whose target continues the prompt."""

import re
import uuid
from collections.abc import Sequence
from itertools import cycle

import numpy as np
import tokenizers
from jinja2 import TemplateError

from t2t_mtl.fingerprint import compute_sha256
from t2t_mtl.pretrained.fast_tokenizer import FastTokenizer
from t2t_mtl.pretrained.tokenizer import InputText, to_offset_array
from t2t_mtl.ragged import RaggedArray

# Random, so that no text contains it.
_MARKER = uuid.uuid4().hex


class CausalTokenizer(FastTokenizer):
    """A target is a space, its text and EOS. The space is lm-evaluation-harness's default delimiter."""

    is_causal = True

    def _configure_layout(self) -> None:
        backend = self._vocabulary.backend
        first_ids, second_ids, joined_ids = (
            backend.encode(text, add_special_tokens=False).ids for text in ("a", "b", "a b")
        )
        # A SentencePiece tokenizer prepends the space itself.
        self.target_delimiter = "" if first_ids + second_ids == joined_ids else " "


class ChatTokenizer(FastTokenizer):
    """An input is a user message with the generation prompt, and a target is the assistant's reply.

    The backend does not match special tokens, because a message may spell one. So the template's special
    tokens are written as aliases, which are tokens after the vocabulary, and their ids are mapped back.
    """

    is_causal = True
    uses_chat_template = True

    def _configure_layout(self) -> None:
        self._special_tokens = {
            token["content"]: token
            for token in self._vocabulary.tokenizer_json["added_tokens"]
            if token["special"]
        }
        longest_first = sorted(self._special_tokens, key=len, reverse=True)
        self._special_token_pattern = re.compile("|".join(map(re.escape, longest_first)))
        template_parts = self._render_messages(_MARKER).split(_MARKER)
        if len(template_parts) != 2:
            raise ValueError("its chat template does not contain a user message exactly once")
        self._template_parts = template_parts
        self._turn_delimiters = self._find_turn_delimiters()
        self._strips_messages = f"\t{_MARKER}" not in self._render_messages(f"\t{_MARKER}")
        _, _, reply_suffix = self._render_messages("a", _MARKER).partition(_MARKER)
        if end_of_turn := self._special_token_pattern.search(reply_suffix):
            self.eos_token_id = self._special_tokens[end_of_turn.group()]["id"]

    def _find_turn_delimiters(self) -> list[str]:
        """Return the texts before and after an earlier reply, or none if the template has only one turn."""
        try:
            parts = self._render_messages(_MARKER, _MARKER, _MARKER).split(_MARKER)
        except TemplateError:
            return []
        delimiters = parts[1:-1]
        return delimiters if len(delimiters) == 2 else []

    def _render_messages(self, *contents: str) -> str:
        """Apply the chat template to alternating messages of the user and the assistant."""
        roles = cycle(("user", "assistant"))
        messages = [{"role": next(roles), "content": content} for content in contents]
        return self._transformers_tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=messages[-1]["role"] == "user"
        )

    def _apply_vocabulary(self) -> None:
        super()._apply_vocabulary()
        template_key = repr((self._template_parts, self._turn_delimiters, self._strips_messages))
        self.fingerprint = compute_sha256(self.fingerprint, template_key, length=16)
        template_text = "".join([*self._template_parts, *self._turn_delimiters])
        contents = dict.fromkeys(self._special_token_pattern.findall(template_text))
        tokens = [self._special_tokens[content] for content in contents]
        aliases = [
            tokenizers.AddedToken(
                token["content"] + _MARKER, lstrip=token["lstrip"], rstrip=token["rstrip"], normalized=False
            )
            for token in tokens
        ]
        self._backend.add_tokens(aliases)
        self._original_ids = np.array(
            [*range(self.vocabulary_size), *(token["id"] for token in tokens)], np.int32
        )
        self._prefix, self._suffix = map(self._insert_aliases, self._template_parts)

    def _insert_aliases(self, template_part: str) -> str:
        return self._special_token_pattern.sub(rf"\g<0>{_MARKER}", template_part)

    def _format_message(self, text: str) -> str:
        return text.strip() if self._strips_messages else text

    def prepend_shots(self, shots: Sequence[tuple[str, str]], text: str) -> str:
        """Write each shot as a user message and the assistant's reply."""
        if not self._turn_delimiters:
            return super().prepend_shots(shots, text)
        before_reply, after_reply = map(self._insert_aliases, self._turn_delimiters)
        turns = (
            self._format_message(shot_input) + before_reply + self._format_message(target) + after_reply
            for shot_input, target in shots
        )
        return "".join(turns) + self._format_message(text)

    def _apply_template(self, text: InputText) -> str:
        assert isinstance(text, str)
        return self._prefix + self._format_message(text) + self._suffix

    def encode_inputs(self, texts: Sequence[InputText]) -> RaggedArray:
        encodings = self._iterate_encodings(map(self._apply_template, texts), add_special_tokens=False)
        inputs = RaggedArray.from_lists([encoding.ids for encoding in encodings])
        return RaggedArray(self._original_ids[inputs.values], inputs.lengths)

    def compute_offsets(self, texts: Sequence[InputText]) -> list[np.ndarray]:
        chat_texts = [self._apply_template(text) for text in texts]
        encodings = self._iterate_encodings(chat_texts, add_special_tokens=False, with_offsets=True)
        row_offsets = []
        for text, chat_text, encoding in zip(texts, chat_texts, encodings, strict=True):
            message = chat_text.removeprefix(self._prefix).removesuffix(self._suffix)
            offsets = (to_offset_array(encoding.offsets) - len(self._prefix)).clip(0, len(message))
            row_offsets.append(offsets + text.index(message))
        return row_offsets
