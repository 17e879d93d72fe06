"""The in-context examples of `--shots`, which are drawn from a task's train split."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from t2t_mtl.config.settings import DataSettings, EvaluateConfig, SamplingSettings
from t2t_mtl.data.prompting.formats import TaskFormat, render_targets
from t2t_mtl.data.prompting.templates import Shot
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.errors import UserError
from t2t_mtl.fingerprint import compute_sha256

# Distinguishes the order of the shots from the training order of the same seed.
_SHOT_STREAM_ID = 3
_KEY_LENGTH = 16

type StoredShots = dict[str, list[tuple[str, str, int]]]
"""The shots of each format, by a hash of the format and of the settings that selected them."""


def add_shots(
    task_name: str,
    formats: Sequence[TaskFormat],
    settings: DataSettings,
    stored_shots: Mapping[str, Sequence[tuple[str, str, int]]],
    load_train_table: Callable[[], SplitTable],
) -> tuple[list[TaskFormat], StoredShots]:
    """Return `formats` with `settings.shots` examples each, and those examples for the task's state.

    `stored_shots` are reused where they apply, so that a trained model gets the examples it was trained with.
    """
    used_shots: StoredShots = {}
    formats_with_shots = []
    for task_format in formats:
        key = _compute_shots_key(task_name, task_format, settings)
        shots = [Shot(*fields) for fields in stored_shots.get(key, ())]
        shots = shots or _sample_shots(load_train_table(), task_format, settings)
        used_shots[key] = [(shot.input_text, shot.target_text, shot.input_key) for shot in shots]
        prompt = task_format.prompt.copy_with_shots(shots, settings.shots)
        formats_with_shots.append(replace(task_format, prompt=prompt))
    return formats_with_shots, used_shots


def _compute_shots_key(task_name: str, task_format: TaskFormat, settings: DataSettings) -> str:
    labels = task_format.verbalizer or task_format.serializer
    label_texts = labels.texts if labels else None
    fields = (task_name, task_format.prompt.fingerprint, label_texts, settings.shots, settings.shot_seed)
    return compute_sha256(repr(fields), length=_KEY_LENGTH)


def _get_shot_seed(settings: DataSettings) -> int:
    if settings.shot_seed is not None:
        return settings.shot_seed
    return settings.seed if isinstance(settings, SamplingSettings | EvaluateConfig) else 0


def _sample_shots(train_table: SplitTable, task_format: TaskFormat, settings: DataSettings) -> list[Shot]:
    """Return `settings.shots` examples with distinct inputs, and one spare if there is another.

    The examples for a smaller count are a prefix of those for a larger one.
    """
    task_name = train_table.task.name
    rng = np.random.default_rng([_get_shot_seed(settings), zlib.crc32(task_name.encode()), _SHOT_STREAM_ID])
    row_order = rng.permutation(len(train_table))
    required_count = settings.shots + 1
    candidate_count = required_count
    while True:
        candidates = task_format.select_applicable_rows(train_table.select_rows(row_order[:candidate_count]))
        _, first_indices = np.unique(candidates.input_keys, return_index=True)
        if len(first_indices) >= required_count or candidate_count >= len(train_table):
            break
        candidate_count *= 2
    if len(first_indices) < settings.shots:
        raise UserError(
            f"{task_name} has {len(first_indices):,} different training examples for the prompt "
            f"'{task_format.name}', but shots is {settings.shots:,}. Lower --shots."
        )
    table = candidates.select_rows(np.sort(first_indices)[:required_count])
    input_texts = task_format.prompt.render_inputs(table.table)
    return list(map(Shot, input_texts, render_targets(task_format, table), table.input_keys.tolist()))
