"""Greedy search. Finished rows leave the batch."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.generation.base import DecodeState, GeneratedSequence, TextDecoder
from t2t_mtl.kernels.base import KernelBackend
from t2t_mtl.kernels.packed import PackedTensor, copy_to_device


def search_greedily(
    decoder: TextDecoder,
    encoded: PackedTensor,
    max_lengths: int | np.ndarray,
    find_stopped_rows: Callable[[np.ndarray], np.ndarray] | None = None,
) -> list[GeneratedSequence]:
    """Generate the most likely token at each step for each row of `encoded`.

    `max_lengths`, for all rows or for each, includes the EOS token. `find_stopped_rows` maps the
    `[row_count, length]` tokens so far to a mask of the rows whose further tokens the caller will discard.
    """
    kernels = encoded.kernels
    row_count = encoded.layout.row_count
    row_limits = np.broadcast_to(max_lengths, row_count)
    max_length = int(row_limits.max())
    state = decoder.create_decode_state(encoded, beam_count=1, max_length=max_length)
    token_ids = torch.full((row_count,), decoder.start_token_id, device=kernels.device)
    decode_token = _build_decode_step(state, token_ids, kernels)
    output_ids = np.full((row_count, max_length), decoder.eos_token_id)
    has_ended = np.zeros(row_count, bool)
    active_rows = np.arange(row_count)
    position = 0
    while True:
        # Labels end after a few tokens, so the interval between host reads starts at 1 and then grows.
        step_count = min(max(1, position // 2), kernels.decode_steps_per_sync, max_length - position)
        new_ids = torch.stack([decode_token().clone() for _ in range(step_count)], dim=1).cpu().numpy()
        output_ids[active_rows, position : position + step_count] = new_ids
        position += step_count
        has_ended[active_rows] |= (new_ids == decoder.eos_token_id).any(1)
        if find_stopped_rows is not None:
            has_ended[active_rows] |= find_stopped_rows(output_ids[active_rows, :position])
        unfinished = np.flatnonzero(~has_ended[active_rows] & (position < row_limits[active_rows]))
        if not len(unfinished):
            break
        if kernels.should_drop_rows(len(unfinished), len(active_rows)):
            state.retain_rows(unfinished)
            state.select_sequences(unfinished)
            active_rows = active_rows[unfinished]
            token_ids = token_ids[copy_to_device(unfinished, kernels.device)]
            decode_token = _build_decode_step(state, token_ids, kernels)
    return _cut_at_eos(output_ids, row_limits, decoder.eos_token_id)


def _build_decode_step(state: DecodeState, token_ids: Tensor, kernels: KernelBackend) -> Callable[[], Tensor]:
    """Return a function that overwrites `token_ids` with the next tokens, and returns that tensor."""

    def decode_token() -> Tensor:
        return token_ids.copy_(kernels.compute_argmax(state.compute_next_logits(token_ids)))

    return kernels.build_replayable(decode_token)


def _cut_at_eos(output_ids: np.ndarray, row_limits: np.ndarray, eos_token_id: int) -> list[GeneratedSequence]:
    eos_mask = (output_ids == eos_token_id) & (np.arange(output_ids.shape[1]) < row_limits[:, None])
    finished_mask = eos_mask.any(1)
    lengths = np.where(finished_mask, eos_mask.argmax(1), row_limits)
    rows = zip(output_ids.tolist(), lengths.tolist(), finished_mask.tolist(), strict=True)
    return [GeneratedSequence(row[:length], is_finished) for row, length, is_finished in rows]
