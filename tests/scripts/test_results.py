"""The committed tables equal those computed from the committed records."""

import runpy
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
ARCHIVE_DIRECTORIES = sorted((REPOSITORY_ROOT / "results/studies").iterdir())
MAX_RESULT_BYTES = 15_000_000


@pytest.fixture
def result_paths():
    return [path for path in (REPOSITORY_ROOT / "results").rglob("*") if path.is_file()]


@pytest.mark.slow
@pytest.mark.parametrize("archive_directory", ARCHIVE_DIRECTORIES, ids=lambda directory: directory.name)
def test_committed_tables_match_records(archive_directory):
    render_tables = runpy.run_path(str(REPOSITORY_ROOT / "scripts/results.py"))["render_tables"]
    committed_tables = {path.name: path.read_text("utf-8") for path in archive_directory.glob("tables.*")}
    assert render_tables(archive_directory) == committed_tables


def test_results_stay_below_size_limit(result_paths):
    assert sum(path.stat().st_size for path in result_paths) < MAX_RESULT_BYTES


@pytest.mark.parametrize("pattern", ["*.safetensors", "predictions.jsonl", "mistakes.jsonl"])
def test_results_contain_no_weights_or_examples(pattern, result_paths):
    assert [path for path in result_paths if path.match(pattern)] == []
