"""Which architecture a checkpoint has, determined without importing torch or transformers."""

import ast
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from t2t_mtl.config.registry import BACKBONE_SPECS, Architecture

_AUTO_MODULE = "transformers.models.auto.modeling_auto"
MODEL_TYPE_TABLE_NAMES = {
    Architecture.ENCODER_DECODER: "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    Architecture.ENCODER_ONLY: "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    Architecture.DECODER_ONLY: "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
}


def find_architecture(config: Mapping[str, Any]) -> Architecture | None:
    """Return the architecture of the `config.json` contents `config`, or None if no backbone runs it."""
    model_type = config.get("model_type")
    for spec in BACKBONE_SPECS.values():
        if model_type in (spec.model_types or ()):
            return next(iter(spec.class_paths))
    candidates = [kind for kind in MODEL_TYPE_TABLE_NAMES if model_type in list_model_types(kind)]
    if config.get("is_encoder_decoder"):
        return Architecture.ENCODER_DECODER if Architecture.ENCODER_DECODER in candidates else None
    # BERT and BART have causal variants, whose configs say so.
    if config.get("is_decoder") and Architecture.DECODER_ONLY in candidates:
        return Architecture.DECODER_ONLY
    return next(iter(candidates), None)


@cache
def list_model_types(architecture: Architecture) -> frozenset[str]:
    """Return the model types of transformers' auto class for `architecture`."""
    table_name = MODEL_TYPE_TABLE_NAMES[architecture]
    try:
        return frozenset(dict(ast.literal_eval(_parse_auto_tables()[table_name].args[0])))
    except (OSError, LookupError, ValueError):  # A release of transformers has changed the file's layout.
        return frozenset(getattr(import_module(_AUTO_MODULE), table_name))


@cache
def _parse_auto_tables() -> dict[str, ast.Call]:
    """Read the module's source, because importing it imports torch, which takes seconds."""
    package_name, *module_path = _AUTO_MODULE.split(".")
    package = find_spec(package_name)
    assert package is not None
    assert package.origin is not None
    module = ast.parse(Path(package.origin).parent.joinpath(*module_path).with_suffix(".py").read_bytes())
    return {
        ast.unparse(statement.targets[0]): statement.value
        for statement in module.body
        if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Call)
    }
