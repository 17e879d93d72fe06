"""On every architecture, the transformers backbone equals plain transformers run on one example at a time."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from t2t_mtl.config.registry import BACKBONE_SPECS, import_object
from t2t_mtl.generation.beam_search import search_beams
from t2t_mtl.generation.greedy_search import search_greedily
from t2t_mtl.generation.label_trie import LabelTrie
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.kernels.selection import create_dynamic_backend
from t2t_mtl.pretrained.model_source import resolve_model_source
from t2t_mtl.ragged import RaggedArray
from tests.contracts.training_case import assert_gradients_close
from tests.support.architectures import ARCHITECTURES, build_model
from tests.support.models import EOS_TOKEN_ID, generate_token_rows

KERNELS = create_dynamic_backend(torch.device("cpu"))
VOCABULARY_SIZE = 12
SEPARATOR_ID = 5
GENERATIVE_TYPES = [
    name for name, entry in ARCHITECTURES.items() if entry.auto_class is not AutoModelForMaskedLM
]


def generate_inputs(max_length):
    """Return rows of which some are equal, some share a prefix, and one is a prefix of others."""
    rows = generate_token_rows(np.random.default_rng(0), 5, max_length // 2, VOCABULARY_SIZE).tolist()
    longest = max(rows, key=len)
    return RaggedArray.from_lists([*rows, longest + rows[1], rows[2], longest + rows[3], [7]])


# Long inputs span several attention chunks, and exceed Mistral's window.
INPUTS = generate_inputs(70)
SHORT_INPUTS = generate_inputs(6)
TARGETS = generate_token_rows(np.random.default_rng(1), len(INPUTS), 4, VOCABULARY_SIZE)
SHOTS = [2, 3, 4, 5, 6, 7, 8] * 6
CASES = [pytest.param(name, INPUTS, id=name) for name in GENERATIVE_TYPES]
CASES.append(pytest.param("mistral", SHORT_INPUTS, id="mistral-within-window"))


@pytest.fixture(scope="module")
def load_pair(tmp_path_factory):
    """Return a function that gives the plain model and the backbone of a model type."""

    @cache
    def load_pair(model_type):
        model = build_model(model_type, VOCABULARY_SIZE)
        directory = tmp_path_factory.mktemp(model_type)
        model.save_pretrained(directory)
        source = resolve_model_source(str(directory))
        backbone_class = import_object(BACKBONE_SPECS["transformers"].class_paths[source.architecture])
        return model, backbone_class.from_pretrained(source)

    return load_pair


def pack_rows(rows):
    return PackedTensor.from_ragged(rows, KERNELS)


def compute_expected_logits(model, input_ids, target_ids):
    if getattr(model.config, "is_encoder_decoder", False):
        return model(torch.tensor([input_ids]), labels=torch.tensor([target_ids])).logits[0]
    return model(torch.tensor([input_ids + target_ids])).logits[0, len(input_ids) - 1 : -1]


def compute_expected_loss(model, input_ids, target_ids):
    logits = compute_expected_logits(model, input_ids, target_ids)
    return functional.cross_entropy(logits, torch.tensor(target_ids), reduction="sum")


def generate_expected_rows(model_type, model, inputs, **options):
    rows = []
    for input_ids in inputs.tolist():
        input_tensor = torch.tensor([input_ids])
        [output_ids] = model.generate(
            input_tensor, attention_mask=torch.ones_like(input_tensor), **options
        ).tolist()
        is_causal = ARCHITECTURES[model_type].auto_class is AutoModelForCausalLM
        rows.append(
            [token for token in output_ids[len(input_ids) if is_causal else 1 :] if token != EOS_TOKEN_ID]
        )
    return rows


def collect_gradients(backbone, loss):
    """Return the gradients under transformers' names, by exporting a copy that has them as its weights."""
    parameters = list(backbone.parameters())
    gradients = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
    replacements = {
        id(weight): torch.nn.Parameter(gradient)
        for weight, gradient in zip(parameters, gradients, strict=True)
    }
    return copy.deepcopy(backbone, replacements).export_weights()


def assert_equal_gradients(actual, model, expected_loss):
    parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    gradients = torch.autograd.grad(expected_loss, list(parameters.values()), materialize_grads=True)
    # As one vector, because the gradient of a key's bias is 0 by symmetry, and so is only rounding error.
    assert_gradients_close(
        {"all": torch.cat([actual[name].flatten() for name in parameters])},
        {"all": torch.cat([gradient.flatten() for gradient in gradients])},
    )


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_backbone_packs_exactly_the_models_that_allow_it(model_type, load_pair):
    _, backbone = load_pair(model_type)
    assert {part.packing is not None for part in backbone.get_parts()} == {
        ARCHITECTURES[model_type].is_packed
    }


@pytest.mark.parametrize(("model_type", "inputs"), CASES)
def test_losses_and_gradients_match_transformers(model_type, inputs, load_pair):
    """The backbone is in training mode, so this also shows that the config's dropout is disabled."""
    model, backbone = load_pair(model_type)
    losses = backbone.train()(pack_rows(inputs), pack_rows(TARGETS))
    pairs = zip(inputs.tolist(), TARGETS.tolist(), strict=True)
    expected = torch.stack([compute_expected_loss(model, *pair) for pair in pairs])
    torch.testing.assert_close(losses, expected, rtol=1e-5, atol=1e-4)
    weights = torch.linspace(0.1, 1, len(inputs))
    assert_equal_gradients(collect_gradients(backbone, losses @ weights), model, expected @ weights)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_hidden_states_match_transformers(model_type, load_pair):
    model, backbone = load_pair(model_type)
    backbone.encoder.token_type_separator_id = SEPARATOR_ID
    stack = model.get_encoder() if model_type in ("bart", "pegasus") else model.base_model
    expected_parts = []
    for input_ids in INPUTS.tolist():
        arguments = {"input_ids": torch.tensor([input_ids])}
        if model_type == "bert":
            token_types = [SEPARATOR_ID in input_ids[:index] for index in range(len(input_ids))]
            arguments["token_type_ids"] = torch.tensor([token_types]).long()
        expected_parts.append(stack(**arguments).last_hidden_state[0])
    expected = torch.cat(expected_parts)
    states = backbone.train().encoder(pack_rows(INPUTS)).values
    torch.testing.assert_close(states, expected, rtol=1e-4, atol=1e-4)
    if model_type not in GENERATIVE_TYPES:
        weights = torch.randn_like(states)
        assert_equal_gradients(
            collect_gradients(backbone, (states * weights).sum()), stack, (expected * weights).sum()
        )


@torch.no_grad()
@pytest.mark.parametrize(("model_type", "inputs"), CASES)
def test_label_scores_match_transformers(model_type, inputs, load_pair, monkeypatch):
    monkeypatch.setattr(KERNELS.profile, "scored_positions_per_chunk", 10)
    model, backbone = load_pair(model_type)
    inputs = inputs.select_rows(np.arange(4, 8))
    labels = [[EOS_TOKEN_ID], [3, EOS_TOKEN_ID], [3, 4, EOS_TOKEN_ID], [4, 3, 3, EOS_TOKEN_ID]]
    encoded = backbone.eval().prepare_decoder_inputs(pack_rows(inputs))
    scores = backbone.decoder.score_labels(encoded, LabelTrie(RaggedArray.from_lists(labels)))
    for (row, label_index), score in np.ndenumerate(scores.log_probabilities):
        label = torch.tensor(labels[label_index])
        logits = compute_expected_logits(model, inputs.tolist()[row], labels[label_index])
        assert -score == pytest.approx(
            functional.cross_entropy(logits, label, reduction="sum").item(), abs=1e-4
        )
        assert scores.greedy_mask[row, label_index] == torch.equal(logits.argmax(1), label)


@torch.no_grad()
@pytest.mark.parametrize(("model_type", "inputs"), CASES)
def test_greedy_and_beam_search_match_generate(model_type, inputs, load_pair):
    model, backbone = load_pair(model_type)
    encoded = backbone.eval().prepare_decoder_inputs(pack_rows(inputs))
    expected = generate_expected_rows(model_type, model, inputs, max_new_tokens=4)
    assert [row.token_ids for row in search_greedily(backbone.decoder, encoded, 4)] == expected
    rows = np.arange(3, 7)
    sequences = search_beams(
        backbone.decoder, encoded.select_rows(rows), max_length=4, beam_count=3, length_penalty=1
    )
    expected = generate_expected_rows(
        model_type, model, inputs.select_rows(rows), max_new_tokens=4, num_beams=3
    )
    assert [row.token_ids for row in sequences] == expected


@torch.no_grad()
def test_label_scoring_runs_each_shared_prefix_once(load_pair):
    _, backbone = load_pair("llama")
    context = list(range(2, 12)) * 5
    prompts = RaggedArray.from_lists([[*context, 3, 4], [*context, 4, 4]])
    labels = RaggedArray.from_lists([[5, 6, EOS_TOKEN_ID], [5, 7, EOS_TOKEN_ID]])
    model = backbone.decoder.model
    shapes = []
    with (
        model.get_input_embeddings().register_forward_hook(lambda *call: shapes.append(call[2].shape[:2])),
        model.get_output_embeddings().register_forward_hook(lambda *call: shapes.append(call[2].shape[:2])),
    ):
        backbone.decoder.score_labels(pack_rows(prompts), LabelTrie(labels))
    # Each prompt adds 2 tokens to the context, and 3 label tokens. Those and its last token need logits.
    assert shapes == [(1, len(context) + 2 * (2 + 3)), (1, 2 * (1 + 3))]


@torch.no_grad()
@pytest.mark.parametrize("model_type", GENERATIVE_TYPES)
def test_scorer_matches_transformers_over_batches_with_shots(model_type, load_pair, monkeypatch):
    """The second batch has the first one's in-context examples, and the third has only some of them."""
    monkeypatch.setattr(KERNELS.profile, "scored_positions_per_chunk", 4)
    model, backbone = load_pair(model_type)
    scorer = backbone.eval().decoder.create_scorer()
    options = [[3], [3, 4, 5], [3, 4], [6, EOS_TOKEN_ID]]
    row_indices = np.array([0, 0, 0, 1])
    for prompts in (
        [[*SHOTS, 3, 4, 9], [*SHOTS, 4]],
        [[*SHOTS, 5], [*SHOTS, 5, 3]],
        [[*SHOTS[:9], 2], [*SHOTS[:9], 2]],
    ):
        encoded = backbone.prepare_decoder_inputs(pack_rows(RaggedArray.from_lists(prompts)))
        scores = scorer.score_candidates(encoded, row_indices, RaggedArray.from_lists(options))
        pairs = zip(row_indices, options, strict=True)
        expected = [-compute_expected_loss(model, prompts[row], option).item() for row, option in pairs]
        np.testing.assert_allclose(scores.log_probabilities, expected, atol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2", "bloom"])
def test_scorer_runs_the_shots_once_and_each_prompt_once(model_type, load_pair, monkeypatch):
    monkeypatch.setattr(KERNELS.profile, "scored_positions_per_chunk", 4)
    _, backbone = load_pair(model_type)
    scorer = backbone.eval().decoder.create_scorer()
    options = RaggedArray.from_lists([[2 + index % 6, 2 + index // 6, 3] for index in range(12)] * 2)
    token_ids = []
    with backbone.decoder.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, arguments: token_ids.extend(arguments[0].flatten().tolist())
    ):
        for _ in range(2):
            prompts = RaggedArray.from_lists([[*SHOTS, 11, 9, 2], [*SHOTS, 11, 10, 2]])
            scorer.score_candidates(pack_rows(prompts), np.repeat([0, 1], 12), options)
    assert token_ids.count(11) == 1  # The last shared token.
    assert token_ids.count(9) == 2  # The first prompt's own token, once in each batch.


@torch.no_grad()
def test_generation_ends_at_the_last_position(load_pair):
    model, backbone = load_pair("gpt2")
    prompts = RaggedArray.from_lists([[3] * (model.config.n_positions - 2), [4]])
    backbone = copy.deepcopy(backbone).eval()
    backbone.decoder.eos_token_id = VOCABULARY_SIZE - 1
    backbone.decoder.model.lm_head.weight[-1] = 0
    full, short = search_greedily(backbone.decoder, pack_rows(prompts), 5)
    assert (len(full.token_ids), len(short.token_ids)) == (2, 5)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", GENERATIVE_TYPES)
def test_cuda_matches_the_cpu(model_type, load_pair):
    _, host_backbone = load_pair(model_type)
    results = []
    for device in map(torch.device, ("cpu", "cuda")):
        backbone = copy.deepcopy(host_backbone).to(device).eval()
        inputs, targets = (
            PackedTensor.from_ragged(rows, create_dynamic_backend(device)) for rows in (INPUTS, TARGETS)
        )
        losses = backbone(inputs, targets)
        gradients = collect_gradients(backbone, losses.sum())
        with torch.no_grad():
            sequences = search_greedily(backbone.decoder, backbone.prepare_decoder_inputs(inputs), 4)
        results.append((losses, gradients, [sequence.token_ids for sequence in sequences]))
        with torch.autocast(device.type, torch.bfloat16):
            torch.testing.assert_close(backbone(inputs, targets), losses, rtol=0.1, atol=0.1)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3, check_device=False)
