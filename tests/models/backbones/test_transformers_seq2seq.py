"""The transformers backbone on BART, with heads, dropout, added tokens and a reset decoder."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

from t2t_mtl.generation.greedy_search import search_greedily
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.kernels.selection import create_dynamic_backend
from t2t_mtl.models.backbones.transformers.backbones import Seq2SeqBackbone
from t2t_mtl.models.weights import WEIGHTS_FILE, save_config, save_weights
from t2t_mtl.pretrained.model_source import resolve_model_source
from tests.contracts import oracle
from tests.contracts.implementations import Implementation
from tests.contracts.training_case import VOCABULARY_SIZE, TrainingCase, assert_results_close
from tests.support.architectures import build_model
from tests.support.models import generate_token_rows

KERNELS = create_dynamic_backend(torch.device("cpu"))
INPUTS = generate_token_rows(np.random.default_rng(0), 12, 30)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    model = build_model("bart", VOCABULARY_SIZE)
    directory = tmp_path_factory.mktemp("bart")
    model.save_pretrained(directory)
    return oracle.Checkpoint(model, resolve_model_source(str(directory)))


def compute_losses(backbone, targets=INPUTS):
    return backbone(PackedTensor.from_ragged(INPUTS, KERNELS), PackedTensor.from_ragged(targets, KERNELS))


@pytest.mark.parametrize("family", ["text-to-text", "heads"])
def test_bart_losses_and_gradients_match_transformers(checkpoint, family):
    """The config's dropout and LayerDrop must be disabled, and checkpointing must find BART's blocks."""
    implementation = Implementation("transformers", "eager", "cpu")
    case = TrainingCase(implementation, checkpoint, family, activation_checkpointing=True)
    batch = case.generate_batch()
    actual = case.compute_actual(batch)
    # A buffer, so its export is no gradient.
    gradients = {name: value for name, value in actual.gradients.items() if "final_logits_bias" not in name}
    assert len(case.model.get_transformer_blocks()) == 4
    assert_results_close(actual._replace(gradients=gradients), case.compute_expected(batch))


def test_decode_state_feeds_the_model_one_token_at_a_time(checkpoint):
    backbone = Seq2SeqBackbone.from_pretrained(checkpoint.source).eval()
    first_block = backbone.decoder.get_transformer_blocks()[0]
    input_lengths = []
    first_block.register_forward_pre_hook(lambda _, arguments: input_lengths.append(arguments[0].shape[1]))
    with torch.no_grad():
        search_greedily(backbone.decoder, backbone.encoder(PackedTensor.from_ragged(INPUTS, KERNELS)), 3)
    assert input_lengths == [1, 1, 1]


def test_bart_dropout_acts_in_training_only(checkpoint):
    backbone = Seq2SeqBackbone.from_pretrained(checkpoint.source, dropout=0.3)
    assert not torch.equal(compute_losses(backbone), compute_losses(backbone))
    expected = compute_losses(Seq2SeqBackbone.from_pretrained(checkpoint.source))
    assert torch.equal(compute_losses(backbone.eval()), expected)


def test_bart_conflict_layers_are_its_blocks(checkpoint):
    backbone = Seq2SeqBackbone.from_pretrained(checkpoint.source)
    layers = backbone.decoder.get_conflict_parameters()
    assert {name: len(parameters) for name, parameters in layers.items()} == {"block 0": 10, "block 1": 10}


def test_bart_with_added_tokens_and_a_reset_decoder_exports_a_transformers_checkpoint(checkpoint, tmp_path):
    backbone = Seq2SeqBackbone.from_pretrained(checkpoint.source, decoder_seed=1)
    backbone.initialize_tokens(range(VOCABULARY_SIZE, VOCABULARY_SIZE + 20))
    weights = backbone.export_weights()
    save_config(backbone.export_config(checkpoint.source), tmp_path)
    save_weights(weights, tmp_path / WEIGHTS_FILE)
    plain_model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    for name, original in checkpoint.model.named_parameters():
        if original.ndim == 2:
            is_unchanged = torch.equal(plain_model.get_parameter(name)[: len(original)], original)
            assert is_unchanged != name.startswith("model.decoder."), name
    targets = generate_token_rows(np.random.default_rng(1), len(INPUTS), 9, VOCABULARY_SIZE + 20)
    expected = oracle.compute_row_losses(plain_model, *oracle.encode_padded(plain_model, INPUTS), targets)
    torch.testing.assert_close(compute_losses(backbone, targets), expected)
    rebuilt = Seq2SeqBackbone.from_config(resolve_model_source(str(tmp_path)), has_tied_embeddings=True)
    rebuilt.encoder.load_weights(weights)
    rebuilt.decoder.load_weights(weights)
    torch.testing.assert_close(compute_losses(rebuilt, targets), expected)
