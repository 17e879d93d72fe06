"""The first line of a multi-line target keeps its indentation from the file to the decoded output."""

import pandas as pd
import pytest

from t2t_mtl import TrainConfig
from t2t_mtl.data.task import load_tasks
from t2t_mtl.indentation import trim_keeping_indentation
from t2t_mtl.pretrained.tokenizer_loading import load_tokenizer
from tests.support.datasets import write_custom_task
from tests.support.models import build_tiny_tokenizer
from tests.support.tokenizers import write_source

EXPECTED_BY_CELL = {
    "    a\n    b\n": "    a\n    b",
    "\n\ta\n\n\tb": "\ta\n\n\tb",
    "   padded  \n": "padded",
    " a\nb": "a\nb",
}


@pytest.mark.parametrize("protocol", [1, 2])
def test_target_keeps_indentation_except_in_legacy_run(protocol, tmp_path):
    cells = list(EXPECTED_BY_CELL)
    content = pd.DataFrame({"text": cells, "label": cells}).to_csv(index=False)
    config = TrainConfig(tasks=[write_custom_task(tmp_path, content, kind="generation")])
    [task] = load_tasks(config.copy_with_protocols(protocol=protocol, model_protocol=protocol), ["train"])
    table = task.splits["train"].table
    trimmed_cells = [cell.strip() for cell in cells]
    assert table["text"].to_pylist() == trimmed_cells
    assert table["label"].to_pylist() == (trimmed_cells if protocol == 1 else list(EXPECTED_BY_CELL.values()))


def test_trim_keeps_indentation_of_multi_line_text():
    assert {cell: trim_keeping_indentation(cell) for cell in EXPECTED_BY_CELL} == EXPECTED_BY_CELL


@pytest.mark.parametrize("kind", ["t5", "byt5", "bart", "gpt2", "chat"])
def test_indented_target_survives_tokenization(kind, tmp_path):
    tokenizer = load_tokenizer(write_source(tmp_path, kind, build_tiny_tokenizer() if kind == "t5" else None))
    tokenizer.add_characters("\n\t ")
    targets = [*EXPECTED_BY_CELL.values(), "  a\n  b", "   a\nb"]
    assert tokenizer.decode_sequences(tokenizer.encode_targets(targets).tolist()) == targets
