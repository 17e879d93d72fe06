"""Run identity: the settings that determine a run's results, and the directory name derived from them."""

import glob
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from t2t_mtl.config.base import SettingRole
from t2t_mtl.config.settings import RunSettings, TrainConfig
from t2t_mtl.fingerprint import compute_sha256
from t2t_mtl.runs.schema import JsonObject, Provenance

type Command = Literal["train", "evaluate"]

DEFAULT_PARENT_DIRECTORY = "runs"
_NAME_HASH_LENGTH = 8

# The settings that release 0.3.0 hashed, in its order. Any edit to these tuples renames the default
# directories, so users' stopped runs would restart from step 0. A new setting needs no entry.
# fmt: off
_FORMAT_1_COMMON_SETTINGS = (
    "tasks", "model", "family", "prompt_style", "label_style", "hold_out_templates", "max_input_tokens",
    "max_target_tokens", "scoring", "beams", "precision", "conflict_large_batch", "conflict_small_batch",
    "conflict_decoder", "eval_limit", "eval_splits", "eval_templates",
)
_FORMAT_1_SETTINGS: Mapping[Command, tuple[str, ...]] = {
    "evaluate": (*_FORMAT_1_COMMON_SETTINGS, "conflict"),
    "train": (
        *_FORMAT_1_COMMON_SETTINGS, "steps", "batch_size", "train_limit", "mixing", "temperature", "seed",
        "shared_columns", "shared_depth", "shared_width", "shared_module", "prior", "lr", "warmup",
        "weight_decay", "dropout", "grad_clip", "reset_decoder", "add_characters", "head_lr_factor",
        "standardize_targets", "select", "eval_every", "eval_untrained", "conflict_every", "balancer",
        "cagrad_c", "loss_weights",
    ),
}
# fmt: on
# Format 1 omits these at their defaults, like every later setting, but hashes them at their position above.
_FORMAT_1_OPTIONAL_SETTINGS = ("train_limit", "add_characters")


def get_command(config: RunSettings) -> Command:
    return "train" if isinstance(config, TrainConfig) else "evaluate"


def dump_identity_settings(config: RunSettings) -> JsonObject:
    """Return the JSON values of the settings that identify the run `config`, in a canonical order.

    The format-1 settings come first. Any later setting follows, sorted by name, and only if it is not at its
    default. Declaring a new setting, or reordering the fields, therefore changes no existing identity.
    """
    values = config.model_dump(mode="json")
    format_1_names = _FORMAT_1_SETTINGS[get_command(config)]
    later_names = sorted(set(values) - set(format_1_names) - config.find_settings(SettingRole.EXECUTION))
    if config.is_legacy_run:
        # Such a run always keeps overlapping examples, so this setting only consents to resuming it.
        later_names.remove("keep_overlap")
    optional_names = [name for name in (*_FORMAT_1_OPTIONAL_SETTINGS, *later_names) if name in values]
    omitted_names = set(optional_names) - set(config.find_non_default_fields(*optional_names))
    return {name: values[name] for name in (*format_1_names, *later_names) if name not in omitted_names}


def find_setting_differences(stored_config: RunSettings, config: RunSettings) -> dict[str, str]:
    """Describe, by name, each identifying setting in which two configs of the same command differ."""
    # A setting that is in neither identity is at its default in both configs, or is an execution setting.
    names = dump_identity_settings(config) | dump_identity_settings(stored_config)
    stored_values = stored_config.model_dump(mode="json")
    values = config.model_dump(mode="json")
    return {
        name: f"{name} is {stored_values.get(name, 'unset')} there and {values.get(name, 'unset')} here"
        for name in names
        if name not in stored_values or name not in values or stored_values[name] != values[name]
    }


def find_provenance_difference(stored_provenance: Provenance, provenance: Provenance) -> str | None:
    """Describe the first section that differs, as in `data differed (glue/rte)`, or return None."""
    if stored_provenance.protocol != provenance.protocol:
        return f"protocol differed ({stored_provenance.protocol} there and {provenance.protocol} here)"
    stored_sections = stored_provenance.to_dict()
    sections = provenance.to_dict()
    sections.pop("protocol", None)
    for section_name, entries in sections.items():
        stored_entries = stored_sections[section_name]
        if changed_names := [name for name in entries if stored_entries.get(name) != entries[name]]:
            return f"{section_name} differed ({', '.join(changed_names)})"
    return None


def compute_default_directory(config: RunSettings, provenance: Provenance) -> Path:
    """Return the absolute run directory that the same settings, tasks, data and model always map to."""
    # Format 1 hashes the keys in this order, so `compute_fingerprint`, which sorts them, does not apply.
    identity = json.dumps([dump_identity_settings(config), provenance.to_dict()])
    name_hash = compute_sha256(identity, length=_NAME_HASH_LENGTH)
    return Path(DEFAULT_PARENT_DIRECTORY, _get_name_prefix(config) + name_hash).resolve()


def list_default_directories(config: RunSettings) -> list[Path]:
    """Return the existing default directories with the command and the first task of `config`."""
    pattern = glob.escape(_get_name_prefix(config)) + "?" * _NAME_HASH_LENGTH
    return sorted(Path(DEFAULT_PARENT_DIRECTORY).resolve().glob(pattern))


def _get_name_prefix(config: RunSettings) -> str:
    first_task, *_ = *config.tasks, *config.eval_tasks
    return f"{get_command(config)}-{Path(first_task).stem}-"
