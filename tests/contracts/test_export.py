"""What one backbone exports, plain transformers and every backbone load as the same network."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

from t2t_mtl.config.registry import BACKBONE_SPECS, import_object
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.kernels.selection import create_dynamic_backend
from t2t_mtl.models.weights import WEIGHTS_FILE, save_config, save_weights
from t2t_mtl.pretrained.model_source import resolve_model_source
from tests.contracts import oracle
from tests.support.models import T5_VARIANTS, generate_token_rows

# The checkpoints have 3 more embedding rows than this.
TOKENIZER_SIZE = 57


def list_backbone_classes():
    return [import_object(spec.class_path) for spec in BACKBONE_SPECS.values()]


def export_part_weights(backbone):
    return backbone.encoder.export_weights() | backbone.decoder.export_weights()


@torch.no_grad()
def compute_losses(backbone, inputs, targets):
    kernels = create_dynamic_backend(torch.device("cpu"))
    return backbone(PackedTensor.from_ragged(inputs, kernels), PackedTensor.from_ragged(targets, kernels))


@pytest.mark.parametrize("variant", T5_VARIANTS)
@pytest.mark.parametrize(
    ("backbone_name", "added_token_count"), [("t5", 0), ("t5", 2), *((name, 9) for name in BACKBONE_SPECS)]
)
def test_export_preserves_the_losses(backbone_name, variant, added_token_count, get_checkpoint, tmp_path):
    model, source = get_checkpoint(variant)
    backbone = import_object(BACKBONE_SPECS[backbone_name].class_path).from_pretrained(source)
    vocabulary_size = TOKENIZER_SIZE + added_token_count
    backbone.initialize_tokens(range(TOKENIZER_SIZE, vocabulary_size))
    weights = backbone.export_weights()
    for name, original in model.named_parameters():
        assert torch.equal(weights[name][:TOKENIZER_SIZE], original[:TOKENIZER_SIZE])
    assert backbone.has_tied_embeddings == T5_VARIANTS[variant].has_tied_embeddings
    save_config(backbone.export_config(source), tmp_path)
    save_weights(weights, tmp_path / WEIGHTS_FILE)

    rng = np.random.default_rng(0)
    inputs = generate_token_rows(rng, 6, 12, vocabulary_size)
    targets = generate_token_rows(rng, 6, 12, vocabulary_size)
    exported_source = resolve_model_source(str(tmp_path))
    plain_model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    expected = oracle.compute_row_losses(plain_model, *oracle.encode_padded(plain_model, inputs), targets)
    torch.testing.assert_close(compute_losses(backbone, inputs, targets), expected, rtol=1e-5, atol=0)
    for backbone_class in list_backbone_classes():
        rebuilt = backbone_class.from_config(
            exported_source, has_tied_embeddings=backbone.has_tied_embeddings
        )
        rebuilt.encoder.load_weights(weights)
        rebuilt.decoder.load_weights(weights)
        for loaded in (backbone_class.from_pretrained(exported_source), rebuilt):
            assert loaded.has_tied_embeddings == backbone.has_tied_embeddings
            assert loaded.vocabulary_size == backbone.vocabulary_size
            torch.testing.assert_close(compute_losses(loaded, inputs, targets), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("variant", ["t5", "v1.1"])
def test_backbones_agree_on_added_tokens_reset_decoders_and_conflict_layers(variant, get_checkpoint):
    source = get_checkpoint(variant).source
    weights = []
    conflict_layers = []
    for backbone_class in list_backbone_classes():
        backbone = backbone_class.from_pretrained(source, decoder_seed=7)
        backbone.initialize_tokens(range(TOKENIZER_SIZE, TOKENIZER_SIZE + 9))
        weights.append(export_part_weights(backbone))
        conflict_layers.append(
            [
                (name, torch.nn.utils.parameters_to_vector(parameters).tolist())
                for part in (backbone.encoder, backbone.decoder)
                for name, parameters in part.get_conflict_parameters().items()
            ]
        )
    torch.testing.assert_close(weights[1:], weights[:-1], rtol=0, atol=0)
    assert conflict_layers[1:] == conflict_layers[:-1]
