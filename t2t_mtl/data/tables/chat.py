"""Read the messages of a conversation, in the layouts of OpenAI and ShareGPT, as turns and transcripts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from t2t_mtl.data.tables.record_paths import to_builtin

MAX_TURN_COUNT = 1000
"""Each reply repeats its history, so the examples of a conversation grow with the square of its length."""

_ASSISTANT_ROLE = "assistant"
_ROLE_ALIASES = {"human": "user", "gpt": _ASSISTANT_ROLE, "bot": _ASSISTANT_ROLE, "model": _ASSISTANT_ROLE}
_KEYS_BY_ROLE_KEY = {"role": "content", "from": "value"}


class Turn(NamedTuple):
    role: str
    text: str
    is_reply: bool
    """Whether this is an assistant's turn that may be a target, which `weight: 0` rules out."""


def parse_turns(messages: Any) -> list[Turn] | None:
    """Return the turns that have text, or None unless `messages` is a non-empty list of messages."""
    if not isinstance(messages, list) or not messages:
        return None
    turns = []
    for message in messages:
        turn = _parse_message(message) if isinstance(message, Mapping) else None
        if turn is None:
            return None
        if turn.text:
            turns.append(turn)
    return turns


def format_transcript(turns: Sequence[Turn]) -> str:
    return "\n".join(f"{turn.role}: {turn.text}" for turn in turns)


def iterate_exchanges(turns: Sequence[Turn]) -> Iterator[tuple[str, str]]:
    """Yield the transcript before each reply, with that reply. An opening greeting answers nothing."""
    for index, turn in enumerate(turns):
        if index and turn.is_reply:
            yield format_transcript(turns[:index]), turn.text


def format_open_history(turns: Sequence[Turn]) -> str:
    """Return the transcript that the next reply answers, which excludes a final turn of the assistant."""
    has_final_reply = bool(turns) and turns[-1].role == _ASSISTANT_ROLE
    return format_transcript(turns[:-1] if has_final_reply else turns)


def _parse_message(message: Mapping[str, Any]) -> Turn | None:
    for role_key, content_key in _KEYS_BY_ROLE_KEY.items():
        if isinstance(message.get(role_key), str):
            role = message[role_key].strip().lower()
            role = _ROLE_ALIASES.get(role, role)
            is_reply = role == _ASSISTANT_ROLE and message.get("weight") not in (0, "0", "0.0")
            return Turn(role, _extract_text(message.get(content_key)), is_reply)
    return None


def _extract_text(content: Any) -> str:
    """Return the text of a string, or of a list of parts such as `{type: text, text: ...}`."""
    content = to_builtin(content)
    if isinstance(content, Mapping):
        return _extract_text(content.get("text"))
    if isinstance(content, list):
        return "\n".join(filter(None, map(_extract_text, content)))
    return "" if content is None else str(content).strip()
