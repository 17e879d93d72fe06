"""Greedy decoding with transformers' T5, on batches that are sorted by length."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, StaticCache

from gpu_suite.graphs import GraphRecorder
from gpu_suite.training_peer import (
    INPUT_LENGTH_MULTIPLE,
    PAD_TOKEN_ID,
    build_additive_mask,
    pad_rows,
    round_up,
)

STEPS_PER_EOS_CHECK = 8

type DecodeBatch = Callable[[Tensor], Tensor]
"""From `[row_count, length]` input ids on the device to `[row_count, new_token_count]` output ids."""
type SortedBatches = list[tuple[np.ndarray, Tensor]]
"""The row indices and the padded input ids of each batch."""


def collate_sorted_batches(inputs: Sequence[Sequence[int]], token_budget: int) -> SortedBatches:
    """Sort the rows by length, and split them into batches of at most `token_budget` padded tokens."""
    remaining_rows = np.argsort([-len(row) for row in inputs], kind="stable")
    batches = []
    while len(remaining_rows):
        row_count = max(1, token_budget // round_up(len(inputs[remaining_rows[0]]), INPUT_LENGTH_MULTIPLE))
        rows, remaining_rows = np.split(remaining_rows, [row_count])
        batches.append((rows, pad_rows([inputs[row] for row in rows], INPUT_LENGTH_MULTIPLE)))
    return batches


@torch.no_grad()
def decode_batches(batches: SortedBatches, decode: DecodeBatch, device: torch.device) -> list[list[int]]:
    """Return the output ids of each row, in the original order."""
    outputs = {}
    for rows, input_ids in batches:
        output_ids = decode(input_ids.to(device, non_blocking=True))
        outputs.update(zip(rows.tolist(), output_ids.tolist(), strict=True))
    return [outputs[row] for row in range(len(outputs))]


def build_generate_decoder(model: Any, max_new_tokens: int, *, use_static_cache: bool) -> DecodeBatch:
    """Call `generate`. With a static cache on a GPU, it compiles the decoder and replays CUDA graphs."""
    options = {"cache_implementation": "static"} if use_static_cache else {}

    def decode_batch(input_ids: Tensor) -> Tensor:
        attention_mask = input_ids != PAD_TOKEN_ID
        output_ids = model.generate(
            input_ids,
            attention_mask=attention_mask,
            do_sample=False,
            max_new_tokens=max_new_tokens,
            **options,
        )
        return output_ids[:, 1:]

    return decode_batch


class GraphedDecoder:
    """A greedy loop over transformers' static cache, which captures its decoding step for each batch.

    It has no compilation time, and none of the host overhead of `generate`.
    """

    def __init__(self, model: Any, max_new_tokens: int):
        self.recorder = GraphRecorder(is_enabled=True)
        self._model = model
        self._max_new_tokens = max_new_tokens
        # Later releases of transformers rename the argument.
        has_new_name = "cache" in inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if has_new_name else "past_key_values"

    def __call__(self, input_ids: Tensor) -> Tensor:
        model = self._model
        padding_mask = build_additive_mask(input_ids == PAD_TOKEN_ID, model.dtype)[:, None, None, :]
        encoder_outputs = model.encoder(input_ids, attention_mask=padding_mask)
        cache = EncoderDecoderCache(
            StaticCache(config=model.decoder.config, max_cache_len=self._max_new_tokens), DynamicCache()
        )
        positions = torch.arange(self._max_new_tokens, device=model.device)
        position = input_ids.new_zeros(1)
        token_ids = input_ids.new_full((len(input_ids), 1), PAD_TOKEN_ID)
        output_ids = input_ids.new_full((len(input_ids), self._max_new_tokens), PAD_TOKEN_ID)

        def decode_token() -> None:
            logits = model(
                encoder_outputs=encoder_outputs,
                attention_mask=padding_mask,
                decoder_input_ids=token_ids,
                decoder_attention_mask=build_additive_mask(positions > position, model.dtype)[
                    None, None, None
                ],
                use_cache=True,
                **{self._cache_argument: cache},
            ).logits
            token_ids.copy_(logits.argmax(-1))
            output_ids.index_copy_(1, position, token_ids)
            position.add_(1)

        # The first call fills the cross-attention cache, so the capture records a step that only reads it.
        replay_step = self.recorder.run_and_capture(decode_token)
        for step in range(1, self._max_new_tokens):
            if step % STEPS_PER_EOS_CHECK == 0 and (output_ids == model.config.eos_token_id).any(1).all():
                break
            replay_step()
        return output_ids
