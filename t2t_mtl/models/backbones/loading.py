"""Loading a checkpoint through transformers, for any backbone. The code of a repository is never run."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from t2t_mtl.errors import UserError
from t2t_mtl.models.backbones import adapters
from t2t_mtl.models.weights import fork_seeded_rng
from t2t_mtl.pretrained.library_logging import suppress_transformers_logging
from t2t_mtl.pretrained.model_source import ModelSource, translate_load_errors


def load_seq2seq_model(source: ModelSource, *, decoder_seed: int | None = None) -> Any:
    return load_pretrained_model(AutoModelForSeq2SeqLM, source, decoder_seed=decoder_seed)


def load_pretrained_model(
    auto_class: Any, source: ModelSource, *, dropout: float = 0.0, decoder_seed: int | None = None
) -> Any:
    """Load the transformers model in fp32. The keywords are as in `Backbone.from_pretrained`."""
    base = source.adapter_base or source
    # Seeded, because transformers samples the weights of a missing pooler.
    with translate_load_errors(base.location), suppress_transformers_logging(), fork_seeded_rng(0):
        model, report = auto_class.from_pretrained(
            base.fetch_weights(),
            config=load_model_config(base, dropout),
            dtype=torch.float32,
            output_loading_info=True,
            trust_remote_code=False,
        )
    if missing_names := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise UserError(
            f"{base.location} lacks {len(missing_names)} of the model's weights, such as "
            f"{missing_names[0]}. Use a checkpoint of the complete {base.architecture} model."
        )
    if report["missing_keys"]:
        model.pooler = None
    if source.adapter_base:
        with translate_load_errors(source.location):
            _apply_adapter(model, source)
    if decoder_seed is not None:
        _reinitialize_decoder(model, decoder_seed)
    return model


def load_model_config(source: ModelSource, dropout: float) -> Any:
    """Set every dropout probability of the config to `dropout`, and disable LayerDrop.

    With LayerDrop, ranks would run different blocks, which FSDP does not allow.
    """
    with translate_load_errors(source.location), suppress_transformers_logging():
        config = AutoConfig.from_pretrained(source.directory, trust_remote_code=False)
    for section in filter(None, [config, *(getattr(config, name, None) for name in config.sub_configs)]):
        for key, value in list(vars(section).items()):
            if type(value) not in (int, float):
                continue
            if ("dropout" in key or key.endswith("pdrop")) and value != dropout:
                setattr(section, key, dropout)
            elif "layerdrop" in key and value:
                setattr(section, key, 0.0)
    return config


def _apply_adapter(model: Any, source: ModelSource) -> None:
    """Load the complete weights that the adapter has, and merge its LoRA weights if `source` says so."""
    assert source.adapter_base is not None
    assert source.adapter_config is not None
    options = adapters.get_adapter_options(source)
    modules = dict(model.named_modules(remove_duplicate=False))
    weights = adapters.read_adapter_weights(source, modules)
    layer_names = adapters.list_adapted_layers(weights)
    # peft adapts or copies one of two tied layers, and the other keeps the shared weight.
    changed_layers = [
        modules[name]
        for name in modules
        if name in layer_names
        or name.rpartition(".")[2] in (source.adapter_config.get("modules_to_save") or ())
    ]
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        if layer in changed_layers and has_tied_embeddings(model):
            layer.weight = nn.Parameter(layer.weight.detach().clone())
    _replace_weights(
        model, {key: weight for key, weight in weights.items() if not adapters.is_adapter_weight(key)}
    )
    if source.merges_adapter:
        adapters.merge_adapters(
            model, adapters.AdapterSpec(options, layer_names, source.adapter_base, weights)
        )


def _replace_weights(model: Any, weights: Mapping[str, Tensor]) -> None:
    previous_size = len(model.get_input_embeddings().weight)
    for name, weight in weights.items():
        model.get_parameter(name).data = weight
    update_vocabulary_size(model, previous_size)


def update_vocabulary_size(model: Any, previous_size: int) -> None:
    """Extend the config and any bias of the logits after the embedding grew from `previous_size` rows."""
    size = len(model.get_input_embeddings().weight)
    model.config.get_text_config().vocab_size = size
    output_bias = getattr(model.get_output_embeddings(), "bias", None)
    # BART's bias is a buffer of the model itself.
    for bias in (output_bias, *model.buffers(recurse=False)):
        if bias is not None and bias.shape[-1:] == (previous_size,):
            bias.data = functional.pad(bias.data, (0, size - previous_size))


def _reinitialize_decoder(model: Any, seed: int) -> None:
    with fork_seeded_rng(seed):
        initialized = AutoModelForSeq2SeqLM.from_config(model.config, dtype=torch.float32).get_decoder()
    decoder = model.get_decoder()
    for name, module in initialized.named_children():
        if module is not initialized.get_input_embeddings():
            setattr(decoder, name, module)


def get_start_token_id(config: Any) -> int:
    start_token_id = getattr(config, "decoder_start_token_id", None)
    return config.pad_token_id if start_token_id is None else start_token_id


def has_tied_embeddings(model: Any) -> bool:
    """Compare the weights, because a T5 config always claims tied embeddings."""
    output_layer = model.get_output_embeddings()
    return output_layer is not None and output_layer.weight is model.get_input_embeddings().weight
