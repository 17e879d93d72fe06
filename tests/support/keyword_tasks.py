"""Synthetic multiple-choice, multi-label and tagging tasks that a tiny model can learn."""

import json

import numpy as np

from tests.support.datasets import WORDS, write_custom_task

KEYWORDS = WORDS[:3]
LABEL_NAMES = ["a", "b", "c"]
TASK_KEYS = {
    "choice": {"kind": "multiple-choice", "inputs": ["text"], "choices": "options", "target": "answer"},
    "labels": {"kind": "multi-label", "inputs": ["text"], "target": "labels"},
    "tags": {"kind": "tagging", "inputs": ["tokens"], "target": "tags"},
}


def _generate_rows(row_count, seed):
    """Make the first keyword the correct option and an entity, and let each keyword imply one label."""
    rng = np.random.default_rng(seed)
    for _ in range(row_count):
        words = [word for word in KEYWORDS if rng.random() < 0.4] + rng.choice(WORDS[3:], 3).tolist()
        words = rng.permutation(words).tolist()
        options = rng.permutation([KEYWORDS[0], *rng.choice(WORDS[3:], rng.integers(1, 4), replace=False)])
        yield {
            "text": " ".join(words),
            "options": options.tolist(),
            "answer": options.tolist().index(KEYWORDS[0]),
            "labels": [name for name, word in zip(LABEL_NAMES, KEYWORDS, strict=True) if word in words],
            "tokens": words,
            "tags": ["B-X" if word == KEYWORDS[0] else "O" for word in words],
        }


def write_keyword_tasks(directory):
    """Write a task for each entry of `TASK_KEYS`, and return the paths of their files."""
    train, test = (
        "".join(json.dumps(row) + "\n" for row in _generate_rows(count, count)) for count in (160, 8)
    )
    return [
        write_custom_task(directory, train, f"{name}.jsonl", test, name=name, hold_out={"dev": 0.05}, **keys)
        for name, keys in TASK_KEYS.items()
    ]
