"""The LaTeX writer. Its tables need no package, and fit the text width of a two-column paper."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from t2t_mtl.reporting.cells import DisplayTable, NumberCell, TableCell
from t2t_mtl.reporting.table_formats import collapse_whitespace

# Widths are in points. Those of characters are estimates for Computer Modern at \footnotesize.
_TEXT_WIDTH = 450
_ARTICLE_TEXT_WIDTH = 345
_PAPER_COLUMN_WIDTH = 215
_MAX_TEXT_COLUMN_WIDTH = 130
_MAX_STACKED_TEXT_COLUMN_WIDTH = 75
_MAX_HEADER_WIDTH = 50
_COLUMN_PADDING = 3
_UPPERCASE_WIDTH = 6.2
_NARROW_CHARACTER_WIDTH = 2.7
_CHARACTER_WIDTH = 4.4
_NARROW_CHARACTERS = " .,:()-iljft"
_LATEX_ESCAPES = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "`": r"\`{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "→": r"$\to$",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "Ø": r"\O{}",
    "æ": r"\ae{}",
}
_LATEX_ACCENT_COMMANDS = {
    "\N{COMBINING GRAVE ACCENT}": "`",
    "\N{COMBINING ACUTE ACCENT}": "'",
    "\N{COMBINING CIRCUMFLEX ACCENT}": "^",
    "\N{COMBINING TILDE}": "~",
    "\N{COMBINING MACRON}": "=",
    "\N{COMBINING BREVE}": "u",
    "\N{COMBINING DOT ABOVE}": ".",
    "\N{COMBINING DIAERESIS}": '"',
    "\N{COMBINING RING ABOVE}": "r",
    "\N{COMBINING DOUBLE ACUTE ACCENT}": "H",
    "\N{COMBINING CARON}": "v",
    "\N{COMBINING CEDILLA}": "c",
}
_BOOKTABS_FALLBACKS = "".join(
    rf"\providecommand{{\{position}rule}}{{\hline}}" for position in ("top", "mid", "bottom")
)


_SHRINK_COMMANDS = (
    r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi"
    r"\makebox[\linewidth]{\usebox0}"
)
_GROUP_REFERENCE_PATTERN = re.compile(r"^Not ranked with table (\d+)")


class _Column(NamedTuple):
    specifier: str
    cells: list[str]
    """The LaTeX of the header and of each row."""
    width: float


def format_latex(table: DisplayTable) -> str:
    """Format `table` as a float with a caption, a label and notes. It uses booktabs if that is loaded.

    A table that is too wide has each spread below its number and, if necessary, continues below itself.
    On a narrower page it shrinks if graphicx is loaded, and otherwise extends into both margins.
    """
    columns = _build_columns(table, is_stacked=False)
    if _sum_widths(columns) > _TEXT_WIDTH:
        columns = _build_columns(table, is_stacked=True)
    environment = "table" if _sum_widths(columns) <= _PAPER_COLUMN_WIDTH else "table*"
    caption = _escape_latex(" ".join([f"{table.title}.", *table.notes[:1]]))
    lines = [
        rf"\begin{{{environment}}}[htp]",
        _BOOKTABS_FALLBACKS,
        rf"\centering\footnotesize\setlength{{\tabcolsep}}{{{_COLUMN_PADDING}pt}}",
        r"\renewcommand{\arraystretch}{1.15}",
        rf"\caption{{{caption}}}",
    ]
    if table.label:
        lines.append(rf"\label{{tab:{table.label}}}")
    for block in _split_columns(columns):
        lines += _format_tabular(block)
    if footnotes := " ".join(map(_format_note, table.notes[1:])):
        lines.append(rf"\par\smallskip{{\raggedright\scriptsize {footnotes}\par}}")
    lines.append(rf"\end{{{environment}}}")
    return "\n".join(lines) + "\n"


def _format_note(note: str) -> str:
    """Escape `note`, and refer to another comparison group by its label, because LaTeX numbers each table."""
    return _GROUP_REFERENCE_PATTERN.sub(r"Not ranked with Table~\\ref{tab:scores-\1}", _escape_latex(note))


def _format_tabular(columns: Sequence[_Column]) -> list[str]:
    cell_rows = zip(*(column.cells for column in columns), strict=True)
    header, *rows = [" & ".join(cells) + r" \\" for cells in cell_rows]
    lines = [
        rf"\begin{{tabular}}{{{''.join(column.specifier for column in columns)}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    if _sum_widths(columns) > _ARTICLE_TEXT_WIDTH:
        lines = [r"\sbox0{%", *lines[:-1], lines[-1] + "}%", _SHRINK_COMMANDS]
    return [r"\par\smallskip", *lines]


def _sum_widths(columns: Sequence[_Column]) -> float:
    return sum(column.width + 2 * _COLUMN_PADDING for column in columns)


def _split_columns(columns: Sequence[_Column]) -> Iterator[list[_Column]]:
    """Yield blocks of columns that fit the text width. Each begins with the first column."""
    block = [columns[0]]
    for column in columns[1:]:
        if len(block) > 1 and _sum_widths([*block, column]) > _TEXT_WIDTH:
            yield block
            block = [columns[0]]
        block.append(column)
    yield block


def _build_columns(table: DisplayTable, *, is_stacked: bool) -> list[_Column]:
    columns = zip(table.numeric_column_mask, table.columns, *table.rows, strict=True)
    return [
        _build_numeric_column(header, cells, is_stacked=is_stacked)
        if is_numeric
        else _build_text_column([header, *map(str, cells)], is_stacked=is_stacked)
        for is_numeric, header, *cells in columns
    ]


def _build_text_column(texts: list[str], *, is_stacked: bool) -> _Column:
    max_width = _MAX_STACKED_TEXT_COLUMN_WIDTH if is_stacked else _MAX_TEXT_COLUMN_WIDTH
    cells = list(map(_escape_latex, texts))
    width = max(map(_estimate_width, texts))
    if width <= max_width:
        return _Column("l", cells, width)
    breakable_cells = [re.sub(r"=|/|\\_", r"\g<0>\\allowbreak{}", cell) for cell in cells]
    wrapped_cells = [rf"\parbox[t]{{{max_width}pt}}{{\raggedright {cell}\strut}}" for cell in breakable_cells]
    return _Column("l", wrapped_cells, max_width)


def _build_numeric_column(header: str, cells: Sequence[TableCell], *, is_stacked: bool) -> _Column:
    header_lines = [header]
    if is_stacked and _estimate_width(header) > _MAX_HEADER_WIDTH:
        header_lines = textwrap.wrap(
            header, int(_MAX_HEADER_WIDTH / _CHARACTER_WIDTH), break_long_words=False
        )
    latex_cells = [_stack_lines(list(map(_escape_latex, header_lines)), alignment="b")]
    widths = list(map(_estimate_width, header_lines))
    for cell in cells:
        if isinstance(cell, str):
            latex_cells.append(_escape_latex(cell))
            widths.append(_estimate_width(cell))
            continue
        latex_cells.append(_format_number_cell(cell, is_stacked=is_stacked))
        part_widths = [_estimate_width(cell.value_text), _estimate_width(cell.spread_text)]
        widths.append(max(part_widths) if is_stacked else sum(part_widths) + _CHARACTER_WIDTH)
    return _Column("r", latex_cells, max(widths))


def _format_number_cell(cell: NumberCell, *, is_stacked: bool) -> str:
    value = rf"$\mathbf{{{cell.value_text}}}$" if cell.is_bold else f"${cell.value_text}$"
    if not cell.spread_text:
        return value
    spread_text = _escape_latex(cell.spread_text).replace("-", "$-$")
    spread = rf"{{\scriptsize {spread_text}}}"
    return _stack_lines([value, spread], alignment="t") if is_stacked else f"{value} {spread}"


def _stack_lines(lines: list[str], *, alignment: str) -> str:
    if len(lines) == 1:
        return lines[0]
    body = r"\\[-2pt]".join(lines)
    return rf"\begin{{tabular}}[{alignment}]{{@{{}}r@{{}}}}{body}\end{{tabular}}"


def _estimate_width(text: str) -> float:
    width = 0.0
    for character in text:
        if character in _NARROW_CHARACTERS:
            width += _NARROW_CHARACTER_WIDTH
        elif character.isupper() or character in "+=±mw":
            width += _UPPERCASE_WIDTH
        else:
            width += _CHARACTER_WIDTH * (
                1 if character.isascii() else len(_escape_latex_character(character))
            )
    return width


def _escape_latex(text: str) -> str:
    """Convert `text` to ASCII LaTeX, which every TeX engine compiles."""
    normalized_text = unicodedata.normalize("NFC", collapse_whitespace(text))
    escaped_text = "".join(map(_escape_latex_character, normalized_text))
    # An empty group between hyphens prevents the dash ligatures.
    return re.sub("-(?=-)", "-{}", escaped_text)


def _escape_latex_character(character: str) -> str:
    """Return the LaTeX for `character`, or its code point if TeX's default fonts lack it."""
    if character.isascii() or character in _LATEX_ESCAPES:
        return _LATEX_ESCAPES.get(character, character)
    decomposition = unicodedata.normalize("NFD", character)
    letter = decomposition[0]
    accent_command = _LATEX_ACCENT_COMMANDS.get(decomposition[1:])
    if letter.isascii() and letter.isalpha() and accent_command:
        return f"\\{accent_command}{{{letter}}}"
    return f"(U+{ord(character):04X})"
