"""Convert a tag sequence to entities, by the rules of the CoNLL evaluation script and of seqeval."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

OUTSIDE_TAG = "O"
# BILOU and BMES are IOBES with other letters.
_POSITIONS_BY_LETTER = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S"}
_LETTER_PATTERN = f"(?P<letter>[{''.join(_POSITIONS_BY_LETTER)}])"
_PREFIX_PATTERN = re.compile(rf"{_LETTER_PATTERN}(?:[-_](?P<type>.+))?")
_SUFFIX_PATTERN = re.compile(rf"(?P<type>.+)-{_LETTER_PATTERN}")
# seqeval's type for the tags B, I, E and S alone.
_DEFAULT_TYPE = "_"


class Entity(NamedTuple):
    type: str
    start: int
    """The index of the first word."""
    end: int
    """The index after the last word."""


@dataclass(frozen=True)
class TagScheme:
    """The position (B, I, E, S or O) and the entity type of each tag id."""

    positions: list[str]
    types: list[str]
    has_entities: bool
    """False if every word has a plain tag, as with parts of speech."""

    def extract_entities(self, tag_ids: Sequence[int]) -> list[Entity]:
        """Return the entities of one sentence. An I or E tag that continues no entity begins one."""
        entities: list[Entity] = []
        is_open = False
        for index, tag_id in enumerate(tag_ids):
            position = self.positions[tag_id]
            entity_type = self.types[tag_id]
            if is_open and position in "IE" and entity_type == entities[-1].type:
                entities[-1] = entities[-1]._replace(end=index + 1)
            elif position != OUTSIDE_TAG:
                entities.append(Entity(entity_type, index, index + 1))
            is_open = position in "BI"
        return entities


def parse_tag_scheme(tag_names: Sequence[str]) -> TagScheme:
    """Detect the scheme of the tag inventory `tag_names`. A plain tag such as `PER` is read as `I-PER`."""
    entity_tags = [name for name in tag_names if name != OUTSIDE_TAG]
    pattern = _detect_pattern(entity_tags)
    positions = []
    types = []
    for name in tag_names:
        if pattern and (match := pattern.fullmatch(name)):
            positions.append(_POSITIONS_BY_LETTER[match["letter"]])
            types.append(match["type"] or _DEFAULT_TYPE)
        else:
            positions.append(OUTSIDE_TAG if name == OUTSIDE_TAG else "I")
            types.append(name)
    return TagScheme(positions, types, has_entities=pattern is not None or OUTSIDE_TAG in tag_names)


def _detect_pattern(entity_tags: Sequence[str]) -> re.Pattern[str] | None:
    """Return the pattern of `entity_tags`, or `None` if they are plain, such as the sizes S, M and L."""
    if any(name.startswith(("B-", "I-")) for name in entity_tags):
        return _PREFIX_PATTERN
    for pattern in (_PREFIX_PATTERN, _SUFFIX_PATTERN):
        matches = [match for name in entity_tags if (match := pattern.fullmatch(name))]
        is_complete = len(matches) == len(entity_tags)
        if is_complete and any(match["type"] or match["letter"] in "BI" for match in matches):
            return pattern
    return None
