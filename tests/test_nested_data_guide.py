"""The examples of docs/nested-data.md print what the page shows."""

import re

import pytest
import yaml

from t2t_mtl.cli.main import main
from tests.test_docs import execute_code, read_code_blocks, read_page

PAGE = "docs/nested-data.md"
EXAMPLES = re.findall(
    r"```(?:json|csv|conll)\n([^`]*)```\n\n```yaml\n([^`]*)```\n\n```text\n([^`]*)```", read_page(PAGE)
)


def test_every_task_file_has_rows_and_output():
    assert [task_file for _, task_file, _ in EXAMPLES] == read_code_blocks(PAGE, "yaml")


@pytest.mark.parametrize(
    ("rows", "task_file", "expected_output"), EXAMPLES, ids=[example[1].split()[1] for example in EXAMPLES]
)
def test_example_prints_documented_output(rows, task_file, expected_output, tmp_path, capsys):
    (tmp_path / yaml.safe_load(task_file)["source"]).write_text(rows)
    (tmp_path / "task.yaml").write_text(task_file)
    assert main(["tasks", "show", "task.yaml"]) == 0
    example_lines = [line.strip() for line in capsys.readouterr().out.splitlines() if line.startswith(" ")]
    assert example_lines == expected_output.splitlines()


def test_python_example_names_tags_by_class_label():
    [example] = read_code_blocks(PAGE, "python")
    assert execute_code(example)["examples"][0]["target"] == "Rain in Oslo [B-LOC]"
