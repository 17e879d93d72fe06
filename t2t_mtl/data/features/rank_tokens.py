"""The conventions for the tokens whose log-probabilities rank scoring sums."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from t2t_mtl.pretrained.tokenizer import Tokenizer
from t2t_mtl.ragged import RaggedArray


@dataclass(frozen=True)
class RankTokens:
    """A value of `--rank-tokens`."""

    keeps_input_eos: bool = True
    scores_continuations: bool = False
    """Whether an option is the continuation of its input, without special tokens, instead of a target."""

    def get_moved_whitespace(self, tokenizer: Tokenizer, trailing_whitespace: str) -> str:
        """Return the part of a template's `trailing_whitespace` that belongs to the options instead."""
        return trailing_whitespace if self.scores_continuations and not tokenizer.uses_chat_template else ""

    def encode_options(
        self, tokenizer: Tokenizer, texts: Sequence[str], moved_whitespace: str
    ) -> RaggedArray:
        if not self.scores_continuations:
            return tokenizer.encode_targets(texts)
        if tokenizer.uses_chat_template:
            return RaggedArray.from_lists(
                [row[:-1] or row for row in tokenizer.encode_targets(texts).tolist()]
            )
        return tokenizer.encode_continuations([f"{moved_whitespace} {text}" for text in texts])

    def finish_inputs(self, tokenizer: Tokenizer, inputs: RaggedArray) -> RaggedArray:
        """Return `inputs` without their final EOS tokens, unless the convention keeps them."""
        if self.keeps_input_eos:
            return inputs
        last_indices = inputs.starts + inputs.lengths - 1
        eos_mask = (inputs.values[last_indices] == tokenizer.eos_token_id) & (inputs.lengths > 1)
        return RaggedArray(np.delete(inputs.values, last_indices[eos_mask]), inputs.lengths - eos_mask)


RANK_TOKENS: Mapping[str, RankTokens] = {
    "training": RankTokens(),
    "harness": RankTokens(scores_continuations=True),
    "t0": RankTokens(keeps_input_eos=False),
}
