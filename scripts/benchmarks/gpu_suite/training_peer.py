"""transformers' T5 tuned for training on a GPU: eager or compiled, with or without CUDA graphs.

Its step never reads a tensor on the host. This module does not import t2t-mtl, so that a peer's whole run has
its own start-up time.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import T5ForConditionalGeneration

from gpu_suite.graphs import GraphRecorder

PAD_TOKEN_ID = 0
INPUT_LENGTH_MULTIPLE = 16
# Labels are short, and 8 is enough to align the rows of the attention bias.
TARGET_LENGTH_MULTIPLE = 8
MASKED_SCORE = -1e9
MAX_GRADIENT_NORM = 5.0


def get_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load_model(model_directory: Path, attention: str, dtype: torch.dtype = torch.float32) -> Any:
    # cuDNN builds a plan for each new shape, which includes each length of a growing key-value cache.
    torch.backends.cuda.enable_cudnn_sdp(enabled=False)
    model = T5ForConditionalGeneration.from_pretrained(model_directory, attn_implementation=attention)
    return model.to(get_device(), dtype)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def pad_rows(rows: Sequence[Sequence[int]], length_multiple: int) -> Tensor:
    """Return `[row_count, length]` token ids on the host, in pinned memory if there is a GPU."""
    token_ids = np.full((len(rows), round_up(max(map(len, rows)), length_multiple)), PAD_TOKEN_ID, np.int64)
    for padded_row, row in zip(token_ids, rows, strict=True):
        padded_row[: len(row)] = row
    return _pin_tensor(torch.from_numpy(token_ids))


def _pin_tensor(tensor: Tensor) -> Tensor:
    return tensor.pin_memory() if torch.cuda.is_available() else tensor


def build_additive_mask(is_masked: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(is_masked, dtype=dtype).masked_fill_(is_masked, MASKED_SCORE)


class PaddedBatch(NamedTuple):
    input_ids: Tensor
    target_ids: Tensor
    example_weights: Tensor


def collate_micro_batches(
    inputs: Sequence[Sequence[int]],
    targets: Sequence[Sequence[int]],
    example_weights: np.ndarray,
    *,
    micro_batch_count: int = 1,
    row_multiple: int = 1,
) -> list[PaddedBatch]:
    """Sort the rows by length, and split them at the multiples of `row_multiple` that pad least."""
    input_lengths = np.array([len(row) for row in inputs])
    row_order = np.argsort(input_lengths, kind="stable")
    target_lengths = np.array([len(row) for row in targets])[row_order]
    input_lengths = input_lengths[row_order]

    @cache
    def count_padded_tokens(start: int, stop: int) -> int:
        input_length = round_up(int(input_lengths[stop - 1]), INPUT_LENGTH_MULTIPLE)
        target_length = round_up(int(target_lengths[start:stop].max()), TARGET_LENGTH_MULTIPLE)
        return (stop - start) * (input_length + target_length)

    split_points = range(row_multiple, len(inputs), row_multiple)
    partitions = (
        list(pairwise((0, *points, len(inputs))))
        for points in combinations(split_points, min(micro_batch_count - 1, len(split_points)))
    )
    best_partition = min(partitions, key=lambda spans: sum(count_padded_tokens(*span) for span in spans))
    micro_batches = []
    for start, stop in best_partition:
        rows = row_order[start:stop]
        micro_batches.append(
            PaddedBatch(
                pad_rows([inputs[row] for row in rows], INPUT_LENGTH_MULTIPLE),
                pad_rows([targets[row] for row in rows], TARGET_LENGTH_MULTIPLE),
                _pin_tensor(torch.from_numpy(example_weights[rows]).float()),
            )
        )
    return micro_batches


def _run_encoder_block(block: nn.Module, states: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
    return block(states, attention_mask=mask, position_bias=bias)[0]


def _run_decoder_block(
    block: nn.Module, states: Tensor, bias: Tensor, encoded: Tensor, cross_bias: Tensor
) -> Tensor:
    # `bias` includes the causal mask, which transformers would otherwise build in every block.
    return block(
        states,
        position_bias=bias,
        encoder_hidden_states=encoded,
        encoder_decoder_position_bias=cross_bias,
        is_causal=False,
    )[0]


def _compute_output_loss(model: Any, states: Tensor, target_ids: Tensor, token_weights: Tensor) -> Tensor:
    states = model.decoder.final_layer_norm(states)
    if model.config.scale_decoder_outputs:
        states = states * model.config.d_model**-0.5
    token_losses = functional.cross_entropy(model.lm_head(states), target_ids, reduction="none")
    return (token_losses * token_weights).sum()


@cache
def _compile_function(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compile once for all blocks and shapes."""
    from torch._dynamo import config as dynamo_config
    from torch._inductor import config as inductor_config
    from torch.fx.experimental import _config as shape_config

    dynamo_config.recompile_limit = 64
    dynamo_config.specialize_float = True
    # Sizes that are equal in the first batch would otherwise be assumed to stay equal.
    shape_config.use_duck_shape = False
    # This fusion applies from about 10,000 tokens. Its guard would compile each block once for either side.
    inductor_config.triton.mix_order_reduction = False
    return torch.compile(function, dynamic=True)


class GradientPeer:
    """Computes the gradient of `parameters` into one flat buffer, a micro-batch at a time."""

    def __init__(
        self,
        model: Any,
        parameters: Sequence[nn.Parameter],
        *,
        use_bf16: bool,
        is_compiled: bool,
        uses_graphs: bool,
        accumulates: bool = True,
    ):
        """If `accumulates` is false, each micro-batch overwrites the gradient instead of adding to it."""
        self.model = model.train()
        self.parameters = list(parameters)
        self.recorder = GraphRecorder(is_enabled=uses_graphs)
        self.loss = torch.zeros((), device=model.device)
        sizes = [parameter.numel() for parameter in self.parameters]
        self.flat_gradient = torch.zeros(sum(sizes), device=model.device)
        self.gradients = [
            gradient.view_as(parameter)
            for gradient, parameter in zip(self.flat_gradient.split(sizes), self.parameters, strict=True)
        ]
        self._store_gradients = torch._foreach_add_ if accumulates else torch._foreach_copy_
        self._use_bf16 = use_bf16
        self._is_compiled = is_compiled
        self._uses_graphs = uses_graphs
        self._passes: dict[object, tuple[PaddedBatch, Callable[[], None]]] = {}

    def enable_autocast(self) -> torch.autocast:
        """Around all the micro-batches of a step, so that an eager peer casts its weights once."""
        return torch.autocast(
            self.model.device.type,
            torch.bfloat16,
            enabled=self._use_bf16,
            cache_enabled=not self._uses_graphs,
        )

    def compile_blocks(self, batch: PaddedBatch) -> None:
        """Compile the forward and backward pass with the sizes of `batch` as hints, and change no state."""
        with self.enable_autocast():
            self._compute_gradients(self._copy_to_device(batch))

    def run_micro_batch(self, batch: PaddedBatch) -> None:
        """Store the gradient of the host `batch`, and add its loss. Call inside `enable_autocast`."""
        shape = (batch.input_ids.shape, batch.target_ids.shape)
        if not self._uses_graphs:
            self.run_pass(self._copy_to_device(batch))
        elif shape in self._passes:
            device_batch, replay_pass = self._passes[shape]
            for destination, source in zip(device_batch, batch, strict=True):
                destination.copy_(source, non_blocking=True)
            replay_pass()
        else:
            device_batch = self._copy_to_device(batch)
            replay_pass = self.recorder.run_and_capture(partial(self.run_pass, device_batch))
            self._passes[shape] = (device_batch, replay_pass)

    def run_pass(self, batch: PaddedBatch) -> None:
        loss, gradients = self._compute_gradients(batch)
        self._store_gradients(self.gradients, gradients)
        self.loss += loss

    def _copy_to_device(self, batch: PaddedBatch) -> PaddedBatch:
        return PaddedBatch(*(tensor.to(self.model.device, non_blocking=True, copy=True) for tensor in batch))

    def _compute_gradients(self, batch: PaddedBatch) -> tuple[Tensor, Sequence[Tensor]]:
        loss = self._compute_loss(batch)
        with torch.autocast(self.model.device.type, enabled=False):
            return loss.detach(), torch.autograd.grad(loss, self.parameters)

    def _select_function(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return _compile_function(function) if self._is_compiled else function

    def _compute_loss(self, batch: PaddedBatch) -> Tensor:
        """Run transformers' blocks as its T5 stacks do, but with each bias and 4-D mask built in advance.

        All blocks of a stack then take the same arguments and share one compilation, no mask is read on the
        host, and the bias has the layout that the fused attention kernels require.
        """
        model = self.model
        dtype = torch.bfloat16 if self._use_bf16 else torch.float32
        input_length = batch.input_ids.shape[1]
        target_length = batch.target_ids.shape[1]
        decoder_input_ids = functional.pad(batch.target_ids[:, :-1], (1, 0), value=PAD_TOKEN_ID)
        padding_mask = build_additive_mask(batch.input_ids == PAD_TOKEN_ID, dtype)[:, None, None, :]

        encoder_bias = _compute_position_bias(model.encoder, input_length, dtype)
        encoder_mask = padding_mask
        # Inductor fuses the sum into the softmax. Every other path is faster if it is computed only once.
        if not (self._is_compiled and model.config._attn_implementation == "eager"):
            encoder_bias = encoder_bias + padding_mask
            encoder_mask = None
        states = model.encoder.embed_tokens(batch.input_ids)
        for block in model.encoder.block:
            states = self._select_function(_run_encoder_block)(block, states, encoder_bias, encoder_mask)
        encoded = model.encoder.final_layer_norm(states).to(dtype)

        positions = torch.arange(target_length, device=model.device)
        causal_mask = build_additive_mask(positions > positions[:, None], dtype)
        decoder_bias = _compute_position_bias(model.decoder, target_length, dtype) + causal_mask
        states = model.decoder.embed_tokens(decoder_input_ids)
        for block in model.decoder.block:
            states = self._select_function(_run_decoder_block)(
                block, states, decoder_bias, encoded, padding_mask
            )
        token_weights = batch.example_weights[:, None] * (batch.target_ids != PAD_TOKEN_ID)
        return self._select_function(_compute_output_loss)(
            model, states.flatten(0, 1), batch.target_ids.flatten(), token_weights.flatten()
        )


def _compute_position_bias(stack: Any, length: int, dtype: torch.dtype) -> Tensor:
    """Return `[1, head_count, length, length]`."""
    return stack.block[0].layer[0].SelfAttention.compute_bias(length, length).to(dtype).contiguous()


class TrainingPeer(GradientPeer):
    """Clipping and fused AdamW. Under graphs the update is captured too."""

    def __init__(self, model: Any, *, use_bf16: bool, is_compiled: bool, uses_graphs: bool):
        super().__init__(
            model, model.parameters(), use_bf16=use_bf16, is_compiled=is_compiled, uses_graphs=uses_graphs
        )
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient
        self._learning_rate = torch.zeros((), device=model.device)
        self.optimizer = torch.optim.AdamW(
            self.parameters,
            self._learning_rate,
            weight_decay=0,
            fused=True,
            capturable=self.recorder.is_enabled,
        )
        self._replay_update: Callable[[], None] | None = None

    def run_step(self, micro_batches: Sequence[PaddedBatch], learning_rate: float) -> Tensor:
        """Queue one optimizer step, and return its loss on the device."""
        with self.enable_autocast():
            for micro_batch in micro_batches:
                self.run_micro_batch(micro_batch)
        return self.finish_step(learning_rate)

    def finish_step(self, learning_rate: float) -> Tensor:
        """Apply and zero the gradient. Return the loss since the last call."""
        self._learning_rate.fill_(learning_rate)
        if self._replay_update is None:
            self._replay_update = self.recorder.run_and_capture(self.update_weights)
        else:
            self._replay_update()
        loss = self.loss.clone()
        self.loss.zero_()
        return loss

    def update_weights(self) -> None:
        norm = torch.linalg.vector_norm(self.flat_gradient)
        self.flat_gradient *= (MAX_GRADIENT_NORM / (norm + 1e-6)).clamp(max=1)
        self.optimizer.step()
        self.flat_gradient.zero_()
