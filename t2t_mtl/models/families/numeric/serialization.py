"""The model directory of the numeric family."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from t2t_mtl.models.families.numeric.coefficients import compute_coefficients
from t2t_mtl.models.families.numeric.config import NumericModelConfig
from t2t_mtl.models.families.numeric.custom_module import ExportedModule, export_module
from t2t_mtl.models.families.numeric.layers import build_shared_module
from t2t_mtl.models.families.numeric.network import NumericNetwork
from t2t_mtl.models.weights import WEIGHTS_FILE, save_weights, to_stored_name
from t2t_mtl.pretrained.model_source import (
    COEFFICIENTS_FILE,
    CONFIG_FILE,
    HEADS_KEY,
    NUMERIC_CONFIG_KEY,
    NUMERIC_MODEL_TYPE,
    ModelSource,
    translate_load_errors,
)

EXPORTED_MODULE_FILE = "shared.pt2"
STORED_NAMES = {
    "shared_module": "shared",
    "reference_features": "reference",
    "shared_output_weight": "of_index",
    "task_specific_linear": "of_own",
    "whitened_weight": "coordinates",
    "whitening_matrix": "whitener",
    "log_noise_std": "log_noise",
}


def save_network(network: NumericNetwork, output_directory: Path) -> None:
    """Switch `network` to evaluation mode, and write it and its coefficients to a new directory."""
    network.eval()
    output_directory.mkdir(parents=True)
    config_json = {
        "model_type": NUMERIC_MODEL_TYPE,
        HEADS_KEY: {"family": "numeric"},
        NUMERIC_CONFIG_KEY: network.config.model_dump(),
    }
    json_files = {CONFIG_FILE: config_json, COEFFICIENTS_FILE: compute_coefficients(network)}
    for file_name, content in json_files.items():
        (output_directory / file_name).write_text(json.dumps(content, indent=1) + "\n")
    weights = {to_stored_name(name, STORED_NAMES): weight for name, weight in network.state_dict().items()}
    save_weights(weights, output_directory / WEIGHTS_FILE)
    if network.config.has_custom_shared_module:
        program = export_module(network.shared_module, network.reference_features)
        torch.export.save(program, output_directory / EXPORTED_MODULE_FILE)


def load_network[Network: NumericNetwork](network_class: type[Network], source: ModelSource) -> Network:
    """Load what `save_network` wrote as a `network_class` on the host."""
    with translate_load_errors(source.location):
        config = NumericModelConfig.model_validate(source.config[NUMERIC_CONFIG_KEY])
        weights = load_file(source.directory / WEIGHTS_FILE)
        # A user's module is the identity at this point. Its exported program contains its weights.
        network = network_class(config, build_shared_module(config))
        network.load_state_dict(
            {name: weights[to_stored_name(name, STORED_NAMES)] for name in network.state_dict()}
        )
        if config.has_custom_shared_module:
            network.shared_module = ExportedModule(source.directory / EXPORTED_MODULE_FILE)
    return network
