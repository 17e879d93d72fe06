import csv
import io
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import t2t_mtl
from t2t_mtl import LeaderboardConfig
from tests.support.run_factory import create_finished_run
from tests.support.subprocesses import require_program

NAMES_WITH_MARKUP = [
    "<script>alert(1)</script>",
    "a|b_c_ *d* [e](f)",
    "100% & #1 ~ ^ \\input{x} $",
    '=HYPERLINK("x")',
    "[é] 中\n-- `",
]


@pytest.fixture
def leaderboard(tmp_path):
    """Return a leaderboard whose methods are `NAMES_WITH_MARKUP`, in rank order."""
    for index, name in enumerate(NAMES_WITH_MARKUP):
        scores = {"my_task": 30 - index} | {f"task number {number}": 5 for number in range(10)}
        create_finished_run(tmp_path / f"runs/{index}", scores, name=name)
    return t2t_mtl.leaderboard(LeaderboardConfig(folders=["runs"]))


def test_markdown_escapes_names(leaderboard):
    tokens = MarkdownIt().enable("table").parse(leaderboard.render_text("markdown"))
    cells = [token.children for token in tokens if token.type == "inline" and token.children]
    plain_cells = [cell for cell in cells if all(child.type == "text" for child in cell)]
    plain_texts = {"".join(child.content for child in cell) for cell in plain_cells}
    expected_texts = {" ".join(name.split()) for name in NAMES_WITH_MARKUP}
    assert expected_texts <= plain_texts


def test_csv_escapes_formulas(leaderboard):
    names = [row["name"] for row in csv.DictReader(io.StringIO(leaderboard.render_text("csv")))]
    assert names == [f"'{name}" if name.startswith("=") else name for name in NAMES_WITH_MARKUP]


@pytest.mark.slow
@pytest.mark.parametrize("preamble", ["", r"\usepackage{booktabs,graphicx}"])
def test_latex_compiles_with_literal_names(preamble, leaderboard):
    body = leaderboard.render_text("latex")
    Path("paper.tex").write_text(
        rf"\documentclass{{article}}{preamble}\begin{{document}}{body}\end{{document}}"
    )
    log = subprocess.check_output(
        [require_program("pdflatex"), "-halt-on-error", "-no-shell-escape", "paper.tex"],
        text=True,
        stdin=subprocess.DEVNULL,
    )
    assert "Overfull" not in log
    assert "multiply defined" not in log
    pdf_text = subprocess.check_output([require_program("pdftotext"), "paper.pdf", "-"], text=True)
    expected_texts = [
        "<script>alert(1)</script>",
        "a|b",
        "100% & #1",
        "\\input{x}",
        "=HYPERLINK(",
        "(U+4E2D)",
    ]
    for expected_text in expected_texts:
        assert expected_text in pdf_text


def test_notebook_html_escapes_names(leaderboard):
    html = leaderboard._repr_html_()
    assert "<script" not in html
    assert "<td>&lt;script&gt;alert(1)&lt;/script&gt;</td>" in html
    assert "<strong>75.0</strong>" in html
