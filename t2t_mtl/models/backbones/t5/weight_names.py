"""The names of transformers' T5 weights beside ours, which fuse the query, key and value matrices."""

from t2t_mtl.models.backbones.t5.config import T5Architecture


def map_weight_names(architecture: T5Architecture, *, is_decoder: bool) -> dict[str, list[str]]:
    """Map each weight of an encoder or decoder to the transformers weights that are concatenated in it."""
    stack_name = "decoder" if is_decoder else "encoder"
    block_count = architecture.decoder_block_count if is_decoder else architecture.encoder_block_count
    module_names = {
        "embedding": ["shared"],
        "stack.position_bias": [f"{stack_name}.block.0.layer.0.SelfAttention.relative_attention_bias"],
        "stack.norm": [f"{stack_name}.final_layer_norm"],
    }
    sublayers = _list_sublayers(architecture, is_decoder=is_decoder)
    for block_index in range(block_count):
        for sublayer_index, (native_sublayer, transformers_module, matrices) in enumerate(sublayers):
            native_prefix = f"stack.blocks.{block_index}.{native_sublayer}"
            transformers_prefix = f"{stack_name}.block.{block_index}.layer.{sublayer_index}"
            module_names[f"{native_prefix}.norm"] = [f"{transformers_prefix}.layer_norm"]
            for native_matrix, parts in matrices.items():
                module_names[f"{native_prefix}.{native_matrix}"] = [
                    f"{transformers_prefix}.{transformers_module}.{part}" for part in parts
                ]
    if is_decoder and not architecture.has_tied_embeddings:
        module_names["output"] = ["lm_head"]
    return {
        f"{native_name}.weight": [f"{name}.weight" for name in transformers_names]
        for native_name, transformers_names in module_names.items()
    }


def _list_sublayers(
    architecture: T5Architecture, *, is_decoder: bool
) -> list[tuple[str, str, dict[str, list[str]]]]:
    """Return the native name, the transformers name and the matrices of each sublayer of a block."""
    self_attention = {"query_key_value": ["q", "k", "v"], "output": ["o"]}
    cross_attention = {"query": ["q"], "key_value": ["k", "v"], "output": ["o"]}
    expansion = {"expand": ["wi_0"], "gated": ["wi_1"]} if architecture.is_gated else {"expand": ["wi"]}
    sublayers = [("self_attention", "SelfAttention", self_attention)]
    if is_decoder:
        sublayers.append(("cross_attention", "EncDecAttention", cross_attention))
    sublayers.append(("feed_forward", "DenseReluDense", expansion | {"output": ["wo"]}))
    return sublayers
