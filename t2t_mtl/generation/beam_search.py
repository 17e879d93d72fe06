"""Beam search with the rules of transformers. The model runs on the device, the bookkeeping on the host."""

import math

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.generation.base import DecodeState, GeneratedSequence, TextDecoder
from t2t_mtl.kernels.base import KernelBackend
from t2t_mtl.kernels.packed import PackedTensor


class _BeamExpander:
    """Finds the best continuations of the beams of `row_count` rows, through buffers of fixed shape."""

    def __init__(self, state: DecodeState, kernels: KernelBackend, row_count: int, beam_count: int):
        self._kernels = kernels
        token_ids = torch.zeros(row_count * beam_count, dtype=torch.int64, device=kernels.device)
        beam_scores = torch.zeros(row_count * beam_count, dtype=torch.float32, device=kernels.device)

        def expand_beams() -> tuple[Tensor, Tensor, int]:
            scores = state.compute_next_logits(token_ids).log_softmax(-1, dtype=torch.float32)
            scores += beam_scores[:, None]
            # At most `beam_count` candidates end here, so twice as many leave enough that continue.
            best_scores, best_indices = scores.view(row_count, -1).topk(2 * beam_count)
            return best_scores, best_indices, scores.shape[1]

        self._token_ids = token_ids
        self._beam_scores = beam_scores
        self._expand_beams = kernels.build_replayable(expand_beams)

    def find_candidates(
        self, token_ids: np.ndarray, beam_scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the score, parent beam and token id of each candidate, as `[row_count, 2 * beam_count]`."""
        self._kernels.profile.copy_from_host(self._token_ids, torch.from_numpy(token_ids.flatten()))
        self._kernels.profile.copy_from_host(self._beam_scores, torch.from_numpy(beam_scores.flatten()))
        scores, flat_indices, vocabulary_size = self._expand_beams()
        parent_beams, next_token_ids = np.divmod(flat_indices.cpu().numpy(), vocabulary_size)
        return scores.cpu().numpy(), parent_beams, next_token_ids


def search_beams(
    decoder: TextDecoder, encoded: PackedTensor, *, max_length: int, beam_count: int, length_penalty: float
) -> list[GeneratedSequence]:
    """Return the hypothesis with the highest `log_probability / length**length_penalty` for each row.

    A row is done when it has `beam_count` hypotheses and its best beam, if it ended now, would beat none.
    """
    kernels = encoded.kernels
    row_count = encoded.layout.row_count
    state = decoder.create_decode_state(encoded, beam_count=beam_count, max_length=max_length)
    expander = _BeamExpander(state, kernels, row_count, beam_count)
    best_sequences = [GeneratedSequence([], is_finished=False)] * row_count
    active_rows = np.arange(row_count)
    done_mask = np.zeros(row_count, bool)
    # In ascending order along the last axis.
    hypothesis_scores = np.full((row_count, beam_count), -math.inf, np.float32)
    beam_scores = np.full((row_count, beam_count), -math.inf, np.float32)
    beam_scores[:, 0] = 0
    beams = np.full((row_count, beam_count, 1), decoder.start_token_id)
    for length in range(1, max_length + 1):
        scores, parent_beams, token_ids = expander.find_candidates(beams[..., -1], beam_scores)
        rows = np.arange(len(active_rows))[:, None]
        candidates = np.concatenate([beams[rows, parent_beams], token_ids[..., None]], axis=2)
        end_mask = (token_ids == decoder.eos_token_id) | (length == max_length)

        new_scores = np.where(end_mask, scores / length**length_penalty, -math.inf)[:, :beam_count]
        for row in np.flatnonzero(~done_mask & (new_scores.max(1) > hypothesis_scores[:, -1])):
            hypothesis = candidates[row, new_scores[row].argmax(), 1:]
            best_sequences[active_rows[row]] = _to_sequence(hypothesis, decoder.eos_token_id)
        hypothesis_scores = np.sort(np.concatenate([hypothesis_scores, new_scores], axis=1))[:, -beam_count:]

        continuing = np.argsort(end_mask, axis=1, kind="stable")[:, :beam_count]
        beam_scores = scores[rows, continuing]
        beams = candidates[rows, continuing]
        sequence_indices = rows * beam_count + parent_beams[rows, continuing]
        can_improve = beam_scores[:, 0] / length**length_penalty > hypothesis_scores[:, 0]
        done_mask |= ~can_improve
        unfinished = np.flatnonzero(~done_mask)
        if not len(unfinished) or length == max_length:
            break
        if kernels.should_drop_rows(len(unfinished), len(active_rows)):
            state.retain_rows(unfinished)
            expander = _BeamExpander(state, kernels, len(unfinished), beam_count)
            active_rows = active_rows[unfinished]
            done_mask = done_mask[unfinished]
            hypothesis_scores = hypothesis_scores[unfinished]
            beam_scores = beam_scores[unfinished]
            beams = beams[unfinished]
            sequence_indices = sequence_indices[unfinished]
        state.select_sequences(sequence_indices.ravel())
    return best_sequences


def _to_sequence(token_ids: np.ndarray, eos_token_id: int) -> GeneratedSequence:
    is_finished = bool(token_ids[-1] == eos_token_id)
    return GeneratedSequence(token_ids[token_ids != eos_token_id].tolist(), is_finished)
