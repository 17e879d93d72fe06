"""Every implementation gives the hidden states, label scores and generated tokens of plain transformers."""

import copy
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch

from t2t_mtl.generation.beam_search import search_beams
from t2t_mtl.generation.greedy_search import search_greedily
from t2t_mtl.generation.label_trie import LabelTrie
from t2t_mtl.models.families.text_to_text import TextToTextModel
from t2t_mtl.ragged import RaggedArray
from tests.contracts import oracle
from tests.contracts.implementations import combine_with_implementations
from tests.support.models import T5_VARIANTS, generate_token_rows

# The CUDA backend drops finished rows only from a batch of at least 256.
LARGE_ROW_COUNT = 270
# Beyond the maximum distance of the position bias.
DECODE_LENGTH = 24
GREEDY_CASES = [(variant,) for variant in T5_VARIANTS]
BEAM_CASES = [
    (variant, beam_count, length_penalty)
    for variant in ("v1.1", "t5")
    for beam_count, length_penalty in [(4, 0.6), (2, 1.0), (5, 2.0), (3, 0.0)]
]


@contextmanager
def encode_for_inference(implementation, checkpoint, inputs, precision="fp32"):
    """Yield the decoder of `checkpoint` and the encoded `inputs`, in the state that the evaluator sets."""
    backbone = implementation.backbone_class.from_pretrained(checkpoint.source)
    model = TextToTextModel(backbone, None, checkpoint.source).eval()
    engine = implementation.build_engine(model, precision=precision)
    with torch.no_grad(), engine.enable_autocast():
        yield backbone.decoder, engine.encode_inputs(inputs)


def decode_targets(decoder, encoded, targets):
    """Return the `[row_count, length, vocabulary_size]` logits of a replayed step that is fed `targets`."""
    state = decoder.create_decode_state(encoded, beam_count=1, max_length=targets.shape[1])
    token_ids = torch.full((len(targets),), decoder.start_token_id, device=encoded.values.device)
    compute_logits = encoded.kernels.build_replayable(partial(state.compute_next_logits, token_ids))
    logits = []
    for next_token_ids in torch.from_numpy(targets).unbind(1):
        logits.append(compute_logits().to("cpu", torch.float32, copy=True))
        token_ids.copy_(next_token_ids)
    return torch.stack(logits, dim=1)


@torch.no_grad()
def compute_expected_logits(model, inputs, targets):
    states, mask = oracle.encode_padded(model, inputs)
    logits, _ = oracle.compute_target_logits(model, states, mask, RaggedArray.from_lists(targets.tolist()))
    return logits.cpu()


@pytest.mark.parametrize("variant", T5_VARIANTS)
def test_hidden_states_and_decoding_logits_match_transformers(implementation, get_checkpoint, variant):
    checkpoint = get_checkpoint(variant)
    rng = np.random.default_rng(0)
    inputs = generate_token_rows(rng, 7, 150)
    targets = rng.integers(2, 60, (7, DECODE_LENGTH))
    with encode_for_inference(implementation, checkpoint, inputs) as (decoder, encoded):
        logits = decode_targets(decoder, encoded, targets)
        states, mask = oracle.encode_padded(checkpoint.model, inputs)
    torch.testing.assert_close(encoded.values.cpu(), states[mask], rtol=1e-4, atol=2e-4)
    expected_logits = compute_expected_logits(checkpoint.model, inputs, targets)
    torch.testing.assert_close(logits, expected_logits, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("variant", T5_VARIANTS)
def test_label_scores_match_transformers(implementation, get_checkpoint, variant):
    checkpoint = get_checkpoint(variant, 6, 0, 1)
    rng = np.random.default_rng(0)
    inputs = generate_token_rows(rng, 9, 30, 6)
    labels = generate_token_rows(rng, 25, 6, vocabulary_size=5)  # Many share their first tokens.
    with encode_for_inference(implementation, checkpoint, inputs) as (decoder, encoded):
        scores = decoder.score_labels(encoded, LabelTrie(labels))
    log_probabilities, greedy_mask = oracle.score_labels(checkpoint.model, inputs, labels)
    np.testing.assert_allclose(scores.log_probabilities, log_probabilities, rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(scores.greedy_mask, greedy_mask)


@pytest.mark.parametrize("positions_per_chunk", [7, 1000])
def test_candidate_scores_match_transformers(
    implementation, get_checkpoint, positions_per_chunk, monkeypatch
):
    """One row has no candidate, and one more than fit in a tree. Some candidates are prefixes of others."""
    checkpoint = get_checkpoint("v1.1", 6, 0, 1)
    rng = np.random.default_rng(0)
    inputs = generate_token_rows(rng, 4, 30, 6)
    row_indices = np.repeat(np.arange(4), [2, 0, 30, 3])
    lengths = rng.choice([1, 2, 3, DECODE_LENGTH], len(row_indices), p=[0.1, 0.2, 0.2, 0.5])
    targets = RaggedArray(rng.integers(1, 4, lengths.sum()).astype(np.int32), lengths)
    with encode_for_inference(implementation, checkpoint, inputs) as (decoder, encoded):
        monkeypatch.setattr(encoded.kernels.profile, "scored_positions_per_chunk", positions_per_chunk)
        scores = decoder.create_scorer().score_candidates(encoded, row_indices, targets)
    log_probabilities, greedy_mask = oracle.score_labels(checkpoint.model, inputs, targets)
    pairs = (row_indices, np.arange(len(targets)))
    np.testing.assert_allclose(scores.log_probabilities, log_probabilities[pairs], rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(scores.greedy_mask, greedy_mask[pairs])


@pytest.mark.slow
@pytest.mark.parametrize(("implementation", "variant"), combine_with_implementations(GREEDY_CASES))
def test_greedy_search_matches_generate(implementation, get_checkpoint, variant):
    output_lengths = set()
    for seed in range(6):
        # A small vocabulary makes rows end at different steps.
        checkpoint = get_checkpoint(variant, 6, seed, 1)
        inputs = generate_token_rows(np.random.default_rng(seed), 25, 45, 6)
        with encode_for_inference(implementation, checkpoint, inputs) as (decoder, encoded):
            sequences = search_greedily(decoder, encoded, DECODE_LENGTH)
        assert sequences == oracle.generate_sequences(checkpoint.model, inputs, max_new_tokens=DECODE_LENGTH)
        output_lengths |= {len(sequence.token_ids) for sequence in sequences}
    assert len(output_lengths) > 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("implementation", "variant", "beam_count", "length_penalty"), combine_with_implementations(BEAM_CASES)
)
def test_beam_search_matches_generate(implementation, get_checkpoint, variant, beam_count, length_penalty):
    output_lengths = set()
    for seed in range(5):
        checkpoint = get_checkpoint(variant, 12, seed, 2)
        inputs = generate_token_rows(np.random.default_rng(seed), 12, 30, 12)
        with encode_for_inference(implementation, checkpoint, inputs) as (decoder, encoded):
            sequences = search_beams(
                decoder, encoded, max_length=14, beam_count=beam_count, length_penalty=length_penalty
            )
        expected = oracle.generate_sequences(
            checkpoint.model, inputs, max_new_tokens=14, num_beams=beam_count, length_penalty=length_penalty
        )
        assert [row.token_ids for row in sequences] == [row.token_ids for row in expected]
        output_lengths |= {len(sequence.token_ids) for sequence in sequences}
    assert len(output_lengths) > 1


def test_greedy_search_drops_rows_that_reach_their_max_length(implementation, get_checkpoint):
    checkpoint = get_checkpoint("v1.1")
    inputs = generate_token_rows(np.random.default_rng(0), LARGE_ROW_COUNT, 4)
    max_lengths = np.resize([4, 12, 1, 4], LARGE_ROW_COUNT)
    with encode_for_inference(implementation, checkpoint, inputs) as (decoder, encoded):
        sequences = search_greedily(decoder, encoded, max_lengths)
    expected = [
        oracle.generate_sequences(checkpoint.model, inputs.select_rows(rows), max_new_tokens=max_length)
        for max_length in (1, 4, 12)
        for rows in [np.flatnonzero(max_lengths == max_length)]
    ]
    sorted_sequences = [sequences[row] for row in np.argsort(max_lengths, kind="stable")]
    assert sorted_sequences == [sequence for part in expected for sequence in part]


def test_decode_state_follows_reordered_beams_and_dropped_rows(implementation, get_checkpoint):
    checkpoint = get_checkpoint("v1.1")
    rng = np.random.default_rng(0)
    inputs = generate_token_rows(rng, 3, 30)
    row_indices = np.repeat(np.arange(3), 2)
    targets = rng.integers(2, 60, (6, 1))
    # The rows to retain, and the sequences to continue, after each step.
    selections = [
        (None, [1, 0, 2, 3, 5, 5]),
        (None, [1, 1, 3, 2, 4, 5]),
        ([0, 2], [1, 0, 5, 5]),
        ([1], [3, 2]),
    ]
    with encode_for_inference(implementation, checkpoint, inputs) as (decoder, encoded):
        state = decoder.create_decode_state(encoded, beam_count=2, max_length=len(selections) + 1)
        state.compute_next_logits(torch.full((6,), decoder.start_token_id, device=implementation.device))
        for retained_rows, sequence_indices in selections:
            if retained_rows is not None:
                state.retain_rows(np.array(retained_rows))
            state.select_sequences(np.array(sequence_indices))
            row_indices = row_indices[sequence_indices]
            targets = targets[sequence_indices]
            logits = state.compute_next_logits(torch.tensor(targets[:, -1], device=implementation.device))
            targets = np.column_stack([targets, rng.integers(2, 60, len(targets))])
            expected = compute_expected_logits(checkpoint.model, inputs.select_rows(row_indices), targets)
            torch.testing.assert_close(logits.cpu(), expected[:, -1], rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize(("implementation", "variant"), combine_with_implementations([("t5",), ("v1.1",)]))
def test_bf16_error_is_comparable_to_that_of_transformers(implementation, get_checkpoint, variant):
    """The size of a rounding error depends on the weights, so transformers under autocast sets the scale."""
    checkpoint = get_checkpoint(variant)
    rng = np.random.default_rng(0)
    inputs = generate_token_rows(rng, 24, 50)
    labels = generate_token_rows(rng, 8, 6)
    targets = rng.integers(2, 60, (24, 8))
    with encode_for_inference(implementation, checkpoint, inputs, "bf16") as (decoder, encoded):
        scores = decoder.score_labels(encoded, LabelTrie(labels)).log_probabilities
        actual = (scores, decode_targets(decoder, encoded, targets).numpy())
    model = copy.deepcopy(checkpoint.model).to(implementation.device)

    def run_transformers():
        scores, _ = oracle.score_labels(model, inputs, labels)
        return scores, compute_expected_logits(model, inputs, targets).numpy()

    exact = run_transformers()
    with torch.autocast(implementation.device_type, torch.bfloat16):
        rounded = run_transformers()
    for actual_values, exact_values, rounded_values in zip(actual, exact, rounded, strict=True):
        assert np.linalg.norm(actual_values - exact_values) < 2 * np.linalg.norm(
            rounded_values - exact_values
        )
