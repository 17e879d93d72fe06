"""Reading the model directory of a heads or decoders run, to predict with it or to start another run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from t2t_mtl.errors import UserError
from t2t_mtl.models.backbones.base import build_extended_table
from t2t_mtl.models.weights import WEIGHTS_FILE
from t2t_mtl.pretrained.model_source import (
    HEADS_KEY,
    ModelSource,
    resolve_model_source,
    translate_load_errors,
)
from t2t_mtl.pretrained.tokenizer import Tokenizer
from t2t_mtl.runs.directory import find_run

BASE_KEY = "base"


def get_head_path(model_directory: Path, head_index: int) -> Path:
    return model_directory / f"head-{head_index}.safetensors"


def describe_pretrained_base(source: ModelSource) -> dict[str, Any] | None:
    """Return the name and revision of `source`, or of its last ancestor that is a complete backbone."""
    if not source.has_heads:
        return {"model": source.location, "revision": source.revision}
    if base := source.config[HEADS_KEY].get(BASE_KEY):
        return base
    # A model of an earlier release does not record its base, but its run does.
    run = find_run(source.location)
    if run is None:
        return None
    is_hub_id = not Path(run.config.model).is_absolute()
    return {
        "model": run.config.model,
        "revision": run.read_provenance().model.revision if is_hub_id else None,
    }


def resolve_pretrained_base(source: ModelSource) -> ModelSource:
    problem = (
        f"A new decoder or a new token for {source.location} needs the checkpoint that it was trained from"
    )
    base = describe_pretrained_base(source)
    if base is None:
        raise UserError(f"{problem}, which only its run directory records. Set --model to that directory.")
    try:
        return resolve_model_source(base["model"], base["revision"])
    except UserError as error:
        raise UserError(f"{problem}. Restore {base['model']}. Cause: {error}") from error


def load_encoder_weights(source: ModelSource, tokenizer: Tokenizer) -> dict[str, Tensor]:
    with translate_load_errors(source.location):
        return _extend_tables(load_file(source.fetch_weights() / WEIGHTS_FILE), source, tokenizer)


def load_head_weights(source: ModelSource, task_name: str, tokenizer: Tokenizer) -> dict[str, Tensor]:
    head_configs = source.config[HEADS_KEY]["tasks"]
    with translate_load_errors(source.location):
        weights = load_file(get_head_path(source.fetch_weights(), list(head_configs).index(task_name)))
    return (
        _extend_tables(weights, source, tokenizer)
        if head_configs[task_name]["head"] == "decoder"
        else weights
    )


def _extend_tables(
    weights: Mapping[str, Tensor], source: ModelSource, tokenizer: Tokenizer
) -> dict[str, Tensor]:
    """Extend each embedding, output layer and logit bias by the tokens that were added to `tokenizer`."""
    extended = dict(weights)
    token_ids = range(tokenizer.original_vocabulary_size, tokenizer.vocabulary_size)
    if not token_ids:
        return extended
    stored_size = source.config.get("text_config", source.config)["vocab_size"]
    generator = torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        if weight.ndim == 2 and len(weight) == stored_size:
            extended[name] = build_extended_table(weight, token_ids, generator).data
        elif weight.numel() == stored_size and "bias" in name:
            extended[name] = functional.pad(weight, (0, max(0, token_ids.stop - stored_size)))
    return extended
