"""Deciding whether a model can run without padding, and giving it the positions of packed tokens."""

import inspect
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from t2t_mtl.kernels.base import KernelBackend
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.kernels.selection import create_dynamic_backend
from t2t_mtl.models.backbones.transformers.attention import ATTENTION_IMPLEMENTATION
from t2t_mtl.pretrained.library_logging import suppress_transformers_logging
from t2t_mtl.ragged import RaggedArray

logger = logging.getLogger(__name__)

PROBE_TOLERANCE = 1e-4
# Two rows share a prefix, and the lengths differ. The ids are above those of the usual padding tokens.
PROBE_ROWS = RaggedArray.from_lists([[3, 4, 5, 3], [5, 3], [3, 4, 4]])
_WINDOW_KEYS = ("sliding_window", "attention_chunk_size", "window_size", "local_attention")


@dataclass(frozen=True)
class Packing:
    """How one stack of blocks runs on packed sequences."""

    position_offset: int
    """The position id of a sequence's first token."""
    max_length: float
    """Packed attention has no local window, so a pass with a longer sequence is padded."""

    @contextmanager
    def supply_positions(self, stack: nn.Module, positions: Tensor) -> Iterator[dict[str, Tensor]]:
        """Yield the arguments of the model's `forward` for tokens at `positions` of their sequences."""
        position_ids = positions + self.position_offset
        if accepts_argument(stack, "position_ids"):
            yield {"position_ids": position_ids[None]}
            return

        def replace_positions(_: nn.Module, arguments: Any, keywords: Any) -> tuple[Any, Any]:
            return arguments, keywords | {"position_ids": position_ids}

        with ExitStack() as hooks:
            for table in _list_position_tables(stack):
                hooks.enter_context(table.register_forward_pre_hook(replace_positions, with_kwargs=True))
            yield {}


class PackablePart(Protocol):
    packing: Packing | None

    @property
    def stack(self) -> nn.Module: ...

    def compute_probe_output(self, inputs: PackedTensor) -> Tensor: ...


def accepts_argument(module: nn.Module, name: str) -> bool:
    return name in inspect.signature(module.forward).parameters


@torch.no_grad()
def enable_packing(model: Any, parts: Sequence[PackablePart]) -> None:
    """Set the `packing` of the `parts` of `model` if each gives the output that it gives with padding.

    `model` is on the host and in evaluation mode. A recurrent or convolutional layer, a relative position
    bias or an attention function of the model's own fails the comparison, and leaves the model padded.
    """
    takes_positions = all(
        accepts_argument(part.stack, "position_ids") or _list_position_tables(part.stack) for part in parts
    )
    if model.config._attn_implementation != "sdpa" or not takes_positions:
        return
    inputs = PackedTensor.from_ragged(PROBE_ROWS, create_probe_kernels())
    expected_outputs = [part.compute_probe_output(inputs) for part in parts]
    with suppress_transformers_logging():
        model.set_attn_implementation(ATTENTION_IMPLEMENTATION)
        config = model.config.get_text_config()
        if all(_find_packing(*pair, inputs, config) for pair in zip(parts, expected_outputs, strict=True)):
            return
        model.set_attn_implementation("sdpa")
    for part in parts:
        part.packing = None


def create_probe_kernels() -> KernelBackend:
    return create_dynamic_backend(torch.device("cpu"))


def is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).norm() <= PROBE_TOLERANCE * expected.norm())


def _find_packing(part: PackablePart, expected: Tensor, inputs: PackedTensor, config: Any) -> bool:
    windows = [getattr(config, key, None) for key in _WINDOW_KEYS]
    # Halved, because a bidirectional window extends to both sides.
    max_length = min(
        (window // 2 for window in windows if isinstance(window, int) and window), default=math.inf
    )
    if max_length <= 2 * PROBE_ROWS.lengths.max():
        return False
    # RoBERTa and its relatives count positions from the id after that of the padding token.
    for position_offset in np.unique([0, (getattr(config, "pad_token_id", None) or 0) + 1]).tolist():
        part.packing = Packing(position_offset, max_length)
        try:
            if is_close(part.compute_probe_output(inputs), expected):
                return True
        except Exception:  # A model that reads the attention mask itself may fail with any error.
            logger.debug("The model cannot run on packed sequences.", exc_info=True)
    return False


def _list_position_tables(stack: nn.Module) -> list[nn.Module]:
    """Return the position embeddings of a stack, such as BART's, whose `forward` takes no positions."""
    return [module for module in stack.children() if accepts_argument(module, "position_ids")]
