"""Synthetic multiple-choice, multi-label and tagging tasks that a tiny model can learn."""

import random

import t2t_mtl

ANIMALS = ["cat", "dog", "bird"]
OTHER_WORDS = ["the", "a", "sat", "ran", "on", "under", "mat", "very", "and"]


def generate_choice_row(generator):
    options = generator.sample(OTHER_WORDS, generator.randint(1, 3))
    answer = generator.randint(0, len(options))
    options.insert(answer, generator.choice(ANIMALS))
    return {"text": " ".join(generator.choices(OTHER_WORDS, k=2)), "options": options, "label": answer}


def generate_label_set_row(generator):
    labels = generator.sample(ANIMALS, generator.randint(0, 2))
    words = [*labels, *generator.choices(OTHER_WORDS, k=1)]
    return {"text": " ".join(generator.sample(words, len(words))), "label": labels}


def generate_tagging_row(generator):
    entity = generator.choice([["cat"], ["dog"], ["good", "tree"]])
    entity_tags = ["B-x"] if len(entity) == 1 else ["B-y", "I-y"]
    return {"text": [generator.choice(["the", "a"]), *entity], "label": ["O", *entity_tags]}


ROW_GENERATORS = {
    "multiple-choice": generate_choice_row,
    "multi-label": generate_label_set_row,
    "tagging": generate_tagging_row,
}


def generate_rows(kind, row_count, seed):
    generator = random.Random(seed)
    return [ROW_GENERATORS[kind](generator) for _ in range(row_count)]


def make_kind_task(kind, test_rows, **task_keys):
    """Return the path of a task named `kind`."""
    if kind == "multiple-choice":
        task_keys["choices"] = "options"
    task_keys = {"prompts": "{text}", "train": generate_rows(kind, 200, seed=0)} | task_keys
    return t2t_mtl.make_task(kind, kind=kind, inputs=["text"], target="label", test=test_rows, **task_keys)
