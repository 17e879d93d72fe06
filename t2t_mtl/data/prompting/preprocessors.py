"""The functions that a prompt style can name as its `preprocessor`, to rewrite cells before they are shown.

A preprocessor belongs to one style. The table keeps the original cells, which other styles and promptsource's
templates need.
"""

import re
import reprlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import pyarrow as pa

from t2t_mtl.data.tables.base import STRING_TYPE
from t2t_mtl.errors import UserError, get_first_line

type _Cells = Mapping[str, str]

_COPA_CONNECTIVES = {"cause": "because", "effect": "therefore"}
_BOLD_TAG_PATTERN = re.compile("</?b>")
_HIGHLIGHT_SEPARATOR = "\n@highlight\n"
_HIGHLIGHT_AFTER_PUNCTUATION_PATTERN = re.compile(f"(?<=[.?!\"']){_HIGHLIGHT_SEPARATOR}")


def _join_copa_clauses(cells: _Cells) -> _Cells:
    """Make the premise, the connective and a choice one sentence, as lm-evaluation-harness does."""
    if cells["question"] not in _COPA_CONNECTIVES:
        raise ValueError(f"question is '{cells['question']}', expected {' or '.join(_COPA_CONNECTIVES)}")
    choices = {name: cells[name][:1].lower() + cells[name][1:] for name in ("choice1", "choice2")}
    return {
        "premise": cells["premise"].strip()[:-1],
        "question": _COPA_CONNECTIVES[cells["question"]],
        **choices,
    }


def _remove_markup(cells: _Cells) -> _Cells:
    return {name: _BOLD_TAG_PATTERN.sub("", text.replace("<br>", " ")) for name, text in cells.items()}


def _join_highlights(cells: _Cells) -> _Cells:
    """Append the highlights of a news article to it as sentences."""
    passage = _HIGHLIGHT_AFTER_PUNCTUATION_PATTERN.sub(" ", cells["passage"])
    return {"passage": passage.replace(_HIGHLIGHT_SEPARATOR, ". ")}


def _extract_inflected_word(cells: _Cells) -> _Cells:
    return {"word": cells["sentence1"][int(cells["start1"]) : int(cells["end1"])]}


def _mark_spans(cells: _Cells) -> _Cells:
    """Enclose the noun in `*` and the pronoun in `#`, each as a separate word."""
    noun_index = int(cells["span1_index"])
    pronoun_index = int(cells["span2_index"])
    text = _mark_span(cells["text"], cells["span1_text"], noun_index, "*")
    # As in T5, the pronoun is sought two words later even if the noun was not marked.
    if noun_index < pronoun_index:
        pronoun_index += 2
    return {"text": _mark_span(text, cells["span2_text"], pronoun_index, "#")}


def _mark_span(text: str, span_text: str, word_index: int, marker: str) -> str:
    """Return `text` unchanged unless `span_text` starts exactly at the word `word_index`."""
    match = re.match(rf"(?:\S+\s){{{word_index}}}({re.escape(span_text)})", text)
    if match is None:
        return text
    return f"{text[: match.start(1)]}{marker} {span_text} {marker}{text[match.end(1) :]}"


def _mark_pronoun(cells: _Cells) -> _Cells:
    """Write the pronoun as `*pronoun*`. It may be one word after `span2_index`, or precede punctuation."""
    words = cells["text"].split(" ")
    pronoun = cells["span2_text"]
    stated_index = int(cells["span2_index"])
    matches = [word.startswith(pronoun) for word in words[stated_index : stated_index + 2]]
    if not any(matches):
        raise ValueError(f"'{pronoun}' is not the word at span2_index {stated_index}")
    word_index = stated_index + matches.index(True)
    punctuation = words[word_index].removeprefix(pronoun)
    words[word_index] = f"*{pronoun}* {punctuation}".rstrip()
    text = " ".join(words)
    # T5 has a literal replacement for the one text with attached punctuation, without its trailing space.
    return {"text": text.rstrip() if punctuation else text}


class _Preprocessor(NamedTuple):
    rewrite_cells: Callable[[_Cells], _Cells]
    """Returns the new text of some of the cells of one row."""
    column_names: list[str]
    """The columns that `rewrite_cells` receives."""


_PREPROCESSORS = {
    "copa_harness": _Preprocessor(_join_copa_clauses, ["premise", "question", "choice1", "choice2"]),
    "multirc": _Preprocessor(_remove_markup, ["question", "answer", "paragraph"]),
    "record": _Preprocessor(_join_highlights, ["passage"]),
    "wic_harness": _Preprocessor(_extract_inflected_word, ["word", "sentence1", "start1", "end1"]),
    "wsc_spans": _Preprocessor(
        _mark_spans, ["text", "span1_index", "span1_text", "span2_index", "span2_text"]
    ),
    "wsc_pronoun": _Preprocessor(_mark_pronoun, ["text", "span2_index", "span2_text"]),
}


def apply_preprocessor(name: str | None, table: pa.Table) -> pa.Table:
    """Return `table` with the cells that the preprocessor `name` rewrites. `None` rewrites no cell."""
    if name is None or not len(table):
        return table
    rewrite_cells, column_names = _PREPROCESSORS[name]
    if not set(column_names) <= set(table.column_names):
        raise UserError(f"The preprocessor {name} needs the inputs {', '.join(column_names)}.")
    rewritten_rows = []
    for row in table.select(column_names).to_pylist():
        cells = {column_name: "" if value is None else str(value) for column_name, value in row.items()}
        try:
            rewritten_rows.append(rewrite_cells(cells))
        except ValueError as error:
            raise UserError(
                f"The preprocessor {name} cannot rewrite the row {reprlib.repr(cells)} "
                f"({get_first_line(error)}). Correct the row."
            ) from error
    for column_name in rewritten_rows[0]:
        column = pa.array([cells[column_name] for cells in rewritten_rows], STRING_TYPE)
        table = table.set_column(table.column_names.index(column_name), column_name, column)
    return table
