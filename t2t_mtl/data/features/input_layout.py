"""The arrangement of a row's cells as one text or as a sentence pair."""

from dataclasses import dataclass
from typing import Self

from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.prompting.templates import Cells, Prompt
from t2t_mtl.pretrained.tokenizer import InputText, Tokenizer


@dataclass(frozen=True)
class InputLayout:
    """Renders cells with `prompt`, unless `last_column` is set."""

    prompt: Prompt
    last_column: str | None = None
    """The column that follows all others: the second text of a pair, or else the end of the one text."""
    is_pair: bool = False
    removed_suffix: str = ""
    """The end of the template that is scored as the start of each option instead."""

    @classmethod
    def create_for_heads(cls, prompt: Prompt, task: TaskDefinition, tokenizer: Tokenizer) -> Self:
        """Return the conventional layout of the model if `prompt` only joins columns, as `canonical` does.

        A span's context comes last, so that its tokens attend to the question in a causal model too.
        """
        if len(prompt.columns) == 1 or not prompt.joins_columns:
            return cls(prompt)
        if tokenizer.supports_pairs:
            return cls(prompt, task.span.context if task.span else prompt.columns[-1], is_pair=True)
        if tokenizer.is_causal and task.span:
            return cls(prompt, task.span.context)
        return cls(prompt)

    def render_input(self, cells: Cells) -> InputText:
        if self.last_column is None:
            return self.prompt.render_input(cells).removesuffix(self.removed_suffix)
        first_text = " ".join(cells[name] for name in self.prompt.columns if name != self.last_column)
        second_text = cells[self.last_column]
        return (first_text, second_text) if self.is_pair else f"{first_text} {second_text}"

    def render_joined_input(self, cells: Cells) -> str:
        """Return the text into which `Tokenizer.compute_offsets` indexes."""
        text = self.render_input(cells)
        return text if isinstance(text, str) else "".join(text)
