"""T5 models with random weights, and tasks with the lengths of GLUE and DecaNLP, which need no download."""

import csv
import json
import string
from pathlib import Path
from typing import NamedTuple

import numpy as np

SHAPES = {
    "tiny": {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 1},
    "small": {"d_model": 512, "d_ff": 2048, "num_heads": 8, "num_layers": 6},
    "v1.1-small": {
        "d_model": 512,
        "d_ff": 1024,
        "num_heads": 6,
        "num_layers": 8,
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
    },
    "base": {"d_model": 768, "d_ff": 3072, "num_heads": 12, "num_layers": 12},
}
# Each word is one token.
WORDS = [f"w{index}" for index in range(32_000)]
# With transformers' 1.0, a tied model only ever repeats its start token, so any two decoders would agree.
EMBEDDING_STD = 0.1
NON_WORD_EMBEDDING_SCALE = 0.3
PERCENTILES = (0, 10, 25, 50, 75, 90, 99, 100)


class TaskLengths(NamedTuple):
    """Token counts, including the EOS token. A task has either `labels` or `targets`."""

    inputs: tuple[int, ...]
    """At `PERCENTILES`."""
    labels: tuple[int, ...] = ()
    """Of each label. All labels are equally frequent."""
    targets: tuple[int, ...] = ()
    """Of free text, at `PERCENTILES`."""


# Measured on up to 2,000 training examples of each task, with the default prompts and T5's tokenizer.
TASK_LENGTHS = {
    "glue": {
        "cola": TaskLengths((8, 11, 12, 14, 17, 21, 29, 36), labels=(2, 2)),
        "sst2": TaskLengths((9, 11, 13, 18, 27, 38, 62, 87), labels=(2, 2)),
        "mrpc": TaskLengths((32, 51, 60, 71, 82, 91, 107, 143), labels=(2, 2, 6)),
        "stsb": TaskLengths((20, 27, 30, 35, 45, 67, 92, 152), labels=(3, 3)),
        "qqp": TaskLengths((19, 27, 31, 37, 46, 59, 90, 128), labels=(2, 6, 6)),
        "mnli": TaskLengths((15, 29, 36, 48, 62, 76, 115, 298), labels=(2, 2, 5)),
        "qnli": TaskLengths((21, 40, 48, 58, 71, 85, 130, 221), labels=(5, 6)),
        "rte": TaskLengths((21, 44, 55, 70, 103, 157, 227, 317), labels=(5, 6)),
    },
    "decanlp": {
        "squad": TaskLengths((39, 113, 136, 167, 208, 260, 391, 504), targets=(2, 2, 3, 5, 8, 13, 30, 50)),
        "iwslt": TaskLengths((9, 16, 19, 26, 37, 51, 82, 125), targets=(3, 10, 15, 23, 37, 54, 90, 140)),
        "cnn_dailymail": TaskLengths(
            (285, 495, 512, 512, 512, 512, 512, 512), targets=(16, 45, 56, 67, 77, 90, 115, 155)
        ),
        "multinli": TaskLengths((26, 39, 47, 59, 73, 88, 139, 246), labels=(2, 2, 5)),
        "sst": TaskLengths((11, 19, 25, 33, 43, 52, 66, 79), labels=(2, 2)),
        "srl": TaskLengths((15, 25, 31, 38, 49, 60, 78, 102), targets=(2, 2, 3, 5, 9, 16, 36, 66)),
        "zre": TaskLengths((19, 33, 40, 50, 64, 84, 160, 452), targets=(2, 2, 4, 5, 5, 6, 12, 29)),
        "woz": TaskLengths((9, 12, 15, 18, 23, 28, 40, 59), targets=(2, 2, 2, 6, 8, 11, 15, 20)),
        "wikisql": TaskLengths(
            (110, 118, 123, 131, 138, 147, 193, 216), targets=(9, 15, 17, 19, 23, 27, 36, 87)
        ),
        "schema": TaskLengths((21, 24, 26, 29, 33, 35, 44, 44), targets=(2, 2, 2, 2, 2, 3, 4, 5)),
    },
}


def write_model(output_directory: Path, shape: str) -> str:
    """Write a tokenizer and a model of `SHAPES[shape]` that generates words only, and never the EOS token."""
    # Imported here, so that a process which only reads the tables above stays small.
    import torch
    from transformers import T5Config, T5ForConditionalGeneration, T5Tokenizer

    pieces = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>")]
    pieces += [(character, -9.0) for character in f"▁{string.printable[:94]}"]
    first_word_id = len(pieces)
    pieces += [(f"▁{word}", -5.0) for word in WORDS]
    T5Tokenizer(vocab=pieces, extra_ids=0).save_pretrained(output_directory)

    torch.manual_seed(0)
    config = T5Config(**SHAPES[shape], decoder_start_token_id=0, dropout_rate=0.0)
    model = T5ForConditionalGeneration(config).requires_grad_(requires_grad=False)
    model.shared.weight *= EMBEDDING_STD
    # Both branches give logits with a standard deviation of about 1.
    if config.scale_decoder_outputs:
        model.decoder.final_layer_norm.weight /= EMBEDDING_STD
    else:
        model.lm_head.weight = torch.nn.Parameter(
            torch.randn_like(model.shared.weight) * config.d_model**-0.5, requires_grad=False
        )
    model.lm_head.weight[:first_word_id] *= NON_WORD_EMBEDDING_SCALE
    model.lm_head.weight[len(pieces) :] *= NON_WORD_EMBEDDING_SCALE
    model.save_pretrained(output_directory)
    return str(output_directory)


def list_task_paths(directory: Path, suite: str) -> list[str]:
    """Return the task files that `write_tasks` writes to `directory`."""
    return [str(directory / f"{task_name}.yaml") for task_name in TASK_LENGTHS[suite]]


def write_tasks(
    output_directory: Path, suite: str = "glue", *, train_row_count: int = 1024, test_row_count: int = 1024
) -> list[str]:
    """Write a task of random words for each entry of `TASK_LENGTHS[suite]`, and return the task files."""
    output_directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for prefix, (task_name, lengths) in zip(WORDS, TASK_LENGTHS[suite].items(), strict=False):
        labels = [_generate_text(rng, token_count - 1) for token_count in lengths.labels]
        source = {}
        for split, row_count in {"train": train_row_count, "test": test_row_count}.items():
            # The prompt's prefix and the EOS token add two tokens.
            texts = _generate_texts(rng, np.array(lengths.inputs) - 2, row_count)
            if labels:
                targets = [labels[row_index % len(labels)] for row_index in range(row_count)]
            else:
                targets = _generate_texts(rng, np.array(lengths.targets) - 1, row_count)
            source[split] = f"{task_name}-{split}.csv"
            with (output_directory / source[split]).open("w", newline="") as file:
                csv.writer(file).writerows([("text", "target"), *zip(texts, targets, strict=True)])
        definition = {
            "name": task_name,
            "kind": "classification" if labels else "generation",
            "source": source,
            "inputs": ["text"],
            "target": "target",
            "prompts": f"{prefix} {{text}}",
            "metrics": ["accuracy" if labels else "em"],
        }
        (output_directory / f"{task_name}.yaml").write_text(json.dumps(definition))
    return list_task_paths(output_directory, suite)


def _generate_texts(rng: np.random.Generator, word_count_percentiles: np.ndarray, count: int) -> list[str]:
    word_counts = np.interp(rng.uniform(0, 100, count), PERCENTILES, word_count_percentiles)
    return [_generate_text(rng, round(word_count)) for word_count in word_counts]


def _generate_text(rng: np.random.Generator, word_count: int) -> str:
    return " ".join([WORDS[index] for index in rng.integers(len(WORDS), size=word_count).tolist()])
