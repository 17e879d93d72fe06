"""The settings that make a single-task run the matched baseline of a joint run."""

import math
from collections.abc import Mapping

from t2t_mtl.config.base import SettingRole
from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.config.task import MULTIPROMPT, TaskDefinition
from t2t_mtl.config.task_kinds import KIND_SPECS
from t2t_mtl.data.mixing import compute_mixture
from t2t_mtl.data.prompting.formats import LETTERS_STYLE
from t2t_mtl.data.sampling import build_sampler
from t2t_mtl.runs.schema import JsonObject

BASELINE_NAME = "single-task"
# Removes the rounding error of a row rate, so that an integer batch size is not rounded up.
_ROW_COUNT_DECIMAL_COUNT = 9


def compute_baseline_overrides(
    joint_config: TrainConfig, task_definitions: Mapping[str, JsonObject], train_row_counts: Mapping[str, int]
) -> dict[str, JsonObject]:
    """Return, for each task, the settings in which its baseline differs from `joint_config`.

    `task_definitions` has the form of `Provenance.task_definitions`. `train_row_counts` has an entry for each
    task with a train split, and the result has the same keys.
    """
    default_weight = TaskDefinition.model_fields["batch_share"].default
    sampling_weights = [
        task_definitions[name].get("batch_share", default_weight) for name in train_row_counts
    ]
    sampler = build_sampler(joint_config)
    row_counts = list(train_row_counts.values())
    batch_sizes = sampler.compute_single_task_batch_sizes(row_counts, sampling_weights)
    step_count = sampler.count_steps(row_counts)
    multi_task_settings = sorted(TrainConfig.find_settings(SettingRole.MULTI_TASK))
    common_overrides = {name: TrainConfig.model_fields[name].default for name in multi_task_settings}
    common_overrides |= {"conflict_every": 0, "conflict_steps": [], "steps": step_count, "epochs": None}
    small_task_overrides = {}
    if joint_config.family_spec.has_backbone:
        small_task_overrides = _match_small_tasks(
            joint_config, train_row_counts, sampling_weights, step_count
        )

    label_style = joint_config.label_style
    overrides_by_task = {}
    for task_name, batch_size in zip(train_row_counts, batch_sizes, strict=True):
        overrides = common_overrides | {"batch_size": batch_size}
        overrides |= small_task_overrides.get(task_name, {})
        # A run rejects a setting that applies to none of its tasks.
        kind = task_definitions[task_name]["kind"]
        if joint_config.family_spec.has_linear_heads and kind != "generation":
            overrides["reset_decoder"] = False
        kind_spec = KIND_SPECS[kind]
        has_label_style = kind_spec.label_form or (kind_spec.has_choices and label_style == LETTERS_STYLE)
        if not has_label_style and label_style != MULTIPROMPT:
            overrides["label_style"] = "default"
        overrides_by_task[task_name] = overrides
    return overrides_by_task


def _match_small_tasks(
    joint_config: TrainConfig,
    train_row_counts: Mapping[str, int],
    sampling_weights: list[float],
    step_count: int,
) -> dict[str, JsonObject]:
    """Return the settings that give a task alone the label smoothing and the epoch cap of the joint run."""
    row_counts = list(train_row_counts.values())
    mixture = compute_mixture(row_counts, sampling_weights, step_count, joint_config)
    overrides_by_task = {}
    for task_index, task_name in enumerate(train_row_counts):
        overrides: JsonObject = {}
        if mixture.smoothed_mask[task_index]:
            overrides["smooth_labels"] = True
        if mixture.capped_mask[task_index]:
            rows_per_step = float(mixture.row_rates[task_index]) * joint_config.batch_size * len(row_counts)
            overrides |= _match_sample_count(joint_config, rows_per_step, step_count)
        overrides_by_task[task_name] = overrides
    return overrides_by_task


def _match_sample_count(joint_config: TrainConfig, rows_per_step: float, step_count: int) -> JsonObject:
    """Return an integer batch size, with the fewer steps in which it draws as many examples."""
    batch_size = math.ceil(round(rows_per_step, _ROW_COUNT_DECIMAL_COUNT))
    step_fraction = rows_per_step / batch_size
    steps = max(min(2, step_count), round(step_count * step_fraction))
    overrides: JsonObject = {"batch_size": batch_size, "steps": steps}
    if 0 < joint_config.eval_every < step_count:
        # A checkpoint is selected among about as many as in the joint run.
        overrides["eval_every"] = min(steps - 1, math.ceil(joint_config.eval_every * step_fraction))
    return overrides
