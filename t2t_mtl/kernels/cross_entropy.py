"""Cross-entropy that never holds an fp32 copy of all the logits."""

from typing import Any

import torch
from torch import Tensor


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target_ids: Tensor, rows_per_chunk: int) -> Tensor:
        logit_gradients = torch.empty_like(logits)
        losses = []
        for start in range(0, len(logits), rows_per_chunk):
            chunk = slice(start, start + rows_per_chunk)
            chunk_targets = target_ids[chunk, None]
            log_probabilities = logits[chunk].log_softmax(-1, dtype=torch.float32)
            target_log_probabilities = log_probabilities.gather(1, chunk_targets)
            losses.append(-target_log_probabilities[:, 0])
            # The gradient is the probabilities, minus 1 at the target.
            probabilities = log_probabilities.exp_()
            probabilities.scatter_(1, chunk_targets, target_log_probabilities.expm1())
            logit_gradients[chunk] = probabilities
        ctx.save_for_backward(logit_gradients)
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, loss_gradients: Tensor) -> tuple[Tensor, None, None]:
        (logit_gradients,) = ctx.saved_tensors
        return logit_gradients * loss_gradients[:, None].to(logit_gradients.dtype), None, None


def compute_chunked_cross_entropy(logits: Tensor, target_ids: Tensor, logits_per_chunk: int) -> Tensor:
    """Return the fp32 loss of each row of `[token_count, vocabulary_size]` logits."""
    rows_per_chunk = max(1, logits_per_chunk // logits.shape[1])
    return _ChunkedCrossEntropy.apply(logits, target_ids.long(), rows_per_chunk)
