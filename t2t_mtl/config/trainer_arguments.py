"""The settings that correspond to the arguments of transformers' Trainer and its example scripts.

These names are not aliases. They only make the error for an unknown flag or key point to the right setting.
"""

from collections.abc import Container
from dataclasses import dataclass


@dataclass(frozen=True)
class TrainerEquivalent:
    """The setting that replaces a Trainer argument, and a `note` on how the two differ."""

    setting_name: str
    note: str = ""

    def format_hint(self, displayed_name: str) -> str:
        """Return a hint that refers to the setting as `displayed_name`, which is its flag or its key."""
        hint = f"That is a name from transformers' Trainer; use {displayed_name}"
        return f"{hint}, {self.note}." if self.note else f"{hint}."


_BATCH_SIZE = TrainerEquivalent("batch_size", "which counts examples per task, summed over all processes")
_SHARD = TrainerEquivalent("shard", "which enables FSDP2")
_EVALUATION_INTERVAL = TrainerEquivalent("eval_every", "which counts steps")
_CHECKPOINT_INTERVAL = TrainerEquivalent("checkpoint_every", "which counts steps")

TRAINER_EQUIVALENTS = {
    "adafactor": TrainerEquivalent("optimizer", "with the value adafactor"),
    "bf16": TrainerEquivalent("precision", "with the value bf16"),
    "dataset_name": TrainerEquivalent("tasks"),
    "deepspeed": _SHARD,
    "early_stopping_patience": TrainerEquivalent("early_stopping", "which counts dev evaluations"),
    "eval_steps": _EVALUATION_INTERVAL,
    "eval_strategy": _EVALUATION_INTERVAL,
    "evaluation_strategy": _EVALUATION_INTERVAL,
    "fp16": TrainerEquivalent("precision", "with the value bf16, because T5 overflows in fp16"),
    "fsdp": _SHARD,
    "generation_num_beams": TrainerEquivalent("beams"),
    "gradient_accumulation_steps": TrainerEquivalent(
        "micro_batch_tokens", "which splits a step into micro-batches without changing the batch size"
    ),
    "gradient_checkpointing": TrainerEquivalent("activation_checkpointing"),
    "learning_rate": TrainerEquivalent("lr"),
    "load_best_model_at_end": TrainerEquivalent("select", "with the value best"),
    "logging_dir": TrainerEquivalent("log_dir"),
    "lora_r": TrainerEquivalent("lora_rank"),
    "lora_target_modules": TrainerEquivalent("lora_modules"),
    "lr_scheduler_type": TrainerEquivalent("schedule"),
    "max_eval_samples": TrainerEquivalent("eval_limit"),
    "max_grad_norm": TrainerEquivalent("grad_clip"),
    "max_seq_length": TrainerEquivalent("max_input_tokens"),
    "max_source_length": TrainerEquivalent("max_input_tokens"),
    "max_steps": TrainerEquivalent("steps"),
    "max_target_length": TrainerEquivalent("max_target_tokens"),
    "max_train_samples": TrainerEquivalent("train_limit"),
    "metric_for_best_model": TrainerEquivalent("select", "which uses the first metric of each task file"),
    "model_name_or_path": TrainerEquivalent("model"),
    "num_beams": TrainerEquivalent("beams"),
    "num_train_epochs": TrainerEquivalent("epochs", "which counts passes over all tasks' examples together"),
    "optim": TrainerEquivalent("optimizer"),
    "output_dir": TrainerEquivalent("log_dir"),
    "per_device_eval_batch_size": TrainerEquivalent("micro_batch_tokens", "which counts tokens"),
    "per_device_train_batch_size": _BATCH_SIZE,
    "report_to": TrainerEquivalent("trackers"),
    "resume_from_checkpoint": TrainerEquivalent(
        "log_dir", "with the directory of the stopped run: the same command resumes it"
    ),
    "run_name": TrainerEquivalent("name"),
    "save_steps": _CHECKPOINT_INTERVAL,
    "save_strategy": _CHECKPOINT_INTERVAL,
    "task_name": TrainerEquivalent("tasks"),
    "torch_compile": TrainerEquivalent("engine", "whose value static replays CUDA graphs"),
    "train_batch_size": _BATCH_SIZE,
    "warmup_ratio": TrainerEquivalent("warmup"),
    "warmup_steps": TrainerEquivalent("warmup", "which is a fraction of the steps"),
}


def find_trainer_equivalent(argument_name: str, setting_names: Container[str]) -> TrainerEquivalent | None:
    """Return the equivalent of the Trainer argument `argument_name`, if it is one of `setting_names`."""
    equivalent = TRAINER_EQUIVALENTS.get(argument_name)
    if equivalent and equivalent.setting_name in setting_names:
        return equivalent
    return None
