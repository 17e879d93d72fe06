"""The division of a model's positions between a task's input and its output."""

from dataclasses import dataclass
from typing import Self

from t2t_mtl.config.settings import DataSettings
from t2t_mtl.pretrained.tokenizer import Tokenizer


@dataclass(frozen=True)
class LengthLimits:
    """Maximum token counts. They are the same in training, evaluation and prediction."""

    input_length: int
    output_length: int | None
    """None if the model has no limit."""

    @classmethod
    def compute(cls, tokenizer: Tokenizer, settings: DataSettings, label_output_length: int | None) -> Self:
        """`label_output_length` is the number of tokens to reserve for a label, or None for free text."""
        position_count = tokenizer.max_sequence_length
        if position_count is None:
            return cls(settings.max_input_tokens, None)
        if not tokenizer.is_causal:
            return cls(min(settings.max_input_tokens, position_count), position_count)
        reserved_length = label_output_length
        if reserved_length is None:
            reserved_length = min(settings.max_target_tokens, position_count // 2)
        input_length = min(settings.max_input_tokens, position_count - reserved_length)
        return cls(input_length, position_count - input_length)

    def limit_output_length(self, length: int) -> int:
        return length if self.output_length is None else min(length, self.output_length)
