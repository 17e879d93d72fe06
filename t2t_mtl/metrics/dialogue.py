"""decaNLP's dialogue state exact match for WOZ. A turn has the form `slot: value, ...; request, ...`."""

from collections import defaultdict
from typing import NamedTuple

from t2t_mtl.metrics.predictions import RowScoresByMetric, TextPredictions
from t2t_mtl.metrics.text import to_percentages


class _Turn(NamedTuple):
    slots: dict[str, str]
    requests: list[str]


def is_valid_turn(text: str) -> bool:
    return text.count(";") == 1 or text.strip().lower() == "none"


def count_invalid_turns(predictions: TextPredictions) -> int:
    return sum(not is_valid_turn(value) for value in predictions.lowercased.values)


def _parse_turn(text: str) -> _Turn:
    """Parse the slots that a turn sets and its requests. Malformed text gives an empty turn."""
    if text.count(";") != 1 or text.strip() == ";":
        return _Turn({}, [])
    slot_text, request_text = text.split(";")
    slot_pairs = [item.split(":") for item in slot_text.split(",") if item.count(":") == 1]
    return _Turn(
        slots={slot.strip(): value.strip() for slot, value in slot_pairs},
        requests=[item.strip() for item in request_text.split(",")],
    )


def score_dialogue_state(predictions: TextPredictions) -> RowScoresByMetric:
    """Compute the exact match of the accumulated state, and of each turn's slots and requests.

    `predictions.details` holds each turn's dialogue id. The turns of one dialogue must be in order.
    """
    predicted_states: dict[str, dict[str, str]] = defaultdict(dict)
    reference_states: dict[str, dict[str, str]] = defaultdict(dict)
    state_matches = []
    slot_matches = []
    request_matches = []
    rows = zip(predictions.values, predictions.references, predictions.details, strict=True)
    for value, references, dialogue_id in rows:
        predicted_turn = _parse_turn(value)
        reference_turn = _parse_turn(references[0])
        predicted_states[dialogue_id].update(predicted_turn.slots)
        reference_states[dialogue_id].update(reference_turn.slots)
        state_matches.append(predicted_states[dialogue_id] == reference_states[dialogue_id])
        slot_matches.append(predicted_turn.slots == reference_turn.slots)
        request_matches.append(predicted_turn.requests == reference_turn.requests)
    return {
        "dsem": to_percentages(state_matches),
        "turn_goal": to_percentages(slot_matches),
        "turn_request": to_percentages(request_matches),
    }
