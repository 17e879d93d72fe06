"""Inference of what a task file omits: column types, labels, prompts, metrics and splits."""
