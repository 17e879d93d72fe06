"""Split text of any script into the tokens that word-level metrics compare."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache

# Scripts that are written without spaces, so that each character is a token: Thai, Lao, Tibetan, Myanmar,
# Khmer, kana and the CJK ideographs.
_UNSPACED_CHARACTERS = (
    "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
)
_UNSPACED_PATTERN = re.compile(f"[{_UNSPACED_CHARACTERS}]")
_MARK_CODE_POINTS = range(0x300, 0x20000)
_MEANINGFUL_PUNCTUATION = "%#"
_MIN_SCRIPT_FRACTION = 0.1


@cache
def _compile_token_pattern() -> re.Pattern[str]:
    # `\w` does not match combining marks, such as the vowel signs of Devanagari.
    marks = "".join(
        character for character in map(chr, _MARK_CODE_POINTS) if unicodedata.category(character)[0] == "M"
    )
    letter = rf"[^\W_{_UNSPACED_CHARACTERS}]"
    number = rf"(?<!{letter})[-+\u2212]?\.?\d+(?:[.,:/]\d+)*(?!{letter})"
    word = rf"(?:{letter}[{marks}]*)+"
    return re.compile(rf"{number}|{word}|\S[{marks}]*")


def split_tokens(text: str) -> list[str]:
    """Return the words, signed numbers, symbols and punctuation marks of `text`."""
    return _compile_token_pattern().findall(text)


def split_words(text: str) -> list[str]:
    """Return the tokens of `text` without punctuation, or all of them if it has only punctuation."""
    tokens = split_tokens(text)
    return [token for token in tokens if not _is_punctuation(token)] or tokens


def _is_punctuation(token: str) -> bool:
    return len(token) == 1 and unicodedata.category(token)[0] == "P" and token not in _MEANINGFUL_PUNCTUATION


def has_non_latin_script(texts: Iterable[str]) -> bool:
    return _is_common_among_letters(texts, lambda letter: "LATIN" not in unicodedata.name(letter, ""))


def has_unspaced_script(texts: Iterable[str]) -> bool:
    return _is_common_among_letters(texts, lambda letter: bool(_UNSPACED_PATTERN.match(letter)))


def _is_common_among_letters(texts: Iterable[str], is_in_script: Callable[[str], bool]) -> bool:
    """Return whether a script has enough of the letters that it is more than a quoted symbol or name."""
    text = "".join(texts)
    if text.isascii():
        return False
    letters = [character for character in text if character.isalpha()]
    return sum(map(is_in_script, letters)) >= max(1, _MIN_SCRIPT_FRACTION * len(letters))
