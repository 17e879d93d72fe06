"""Parsers and converters of GLUE, MultiNLI and SST."""

import csv
from collections.abc import Iterator

from t2t_mtl.data.sources.benchmarks.base import BenchmarkDirectory, Row, get_class_id
from t2t_mtl.data.split_table import HIDDEN_LABEL

_NLI_CLASS_NAMES = ["entailment", "neutral", "contradiction"]
# MultiNLI's gold label where the annotators reached no majority, so that no prediction can be correct.
_NO_CONSENSUS_LABEL = "-"


def parse_glue(directory: BenchmarkDirectory, file_name: str) -> Iterator[Row]:
    """Parse a GLUE TSV file. Split only at tabs: quotation marks are literal, and some are never closed.

    Each value of the task's `raw.columns` is a header name, or `header|index` if some files have no header.
    """
    header_names = {}
    fallback_indices = {}
    for column_name, column_spec in directory.raw_files.columns.items():
        header_name, _, fallback_index = column_spec.lower().partition("|")
        header_names[column_name] = header_name
        fallback_indices[column_name] = fallback_index

    lines = directory.iterate_lines(file_name)
    first_cells = next(lines, "").split("\t")
    cell_count = len(first_cells)
    header = [cell.strip().lower() for cell in first_cells]
    column_indices = {
        column_name: header.index(header_name)
        for column_name, header_name in header_names.items()
        if header_name in header
    }
    if not column_indices and all(fallback_indices.values()):
        column_indices = {column_name: int(index) for column_name, index in fallback_indices.items()}
        yield _build_glue_row(first_cells, column_indices, cell_count, directory.class_names)

    for column_name, header_name in header_names.items():
        is_optional = column_name == "label" and file_name == directory.raw_files.submission
        if column_name not in column_indices and not is_optional:
            raise ValueError(f"the header has no column '{header_name}'")
    for line in lines:
        yield _build_glue_row(line.split("\t"), column_indices, cell_count, directory.class_names)


def _build_glue_row(
    cells: list[str], column_indices: dict[str, int], expected_cell_count: int, class_names: list[str]
) -> Row:
    if len(cells) != expected_cell_count:
        raise ValueError(f"it has {len(cells)} cells instead of {expected_cell_count}")
    row: Row = {name: cells[index] for name, index in column_indices.items()}
    if "label" not in row:
        return row | {"label": HIDDEN_LABEL}
    label = row["label"].strip().lower()
    if class_names and not label.isdigit():
        return row | {"label": get_class_id(label, class_names)}
    return row | {"label": float(label)}


def parse_multinli(directory: BenchmarkDirectory, file_name: str) -> Iterator[Row]:
    for record in directory.iterate_json_lines(file_name):
        if record["gold_label"] != _NO_CONSENSUS_LABEL:
            class_id = get_class_id(record["gold_label"], _NLI_CLASS_NAMES)
            yield {"premise": record["sentence1"], "hypothesis": record["sentence2"], "label": class_id}


def convert_multinli(row: Row) -> Iterator[Row]:
    if row["label"] != HIDDEN_LABEL:
        yield {name: row[name] for name in ("premise", "hypothesis", "label")}


def parse_sst(directory: BenchmarkDirectory, file_name: str) -> Iterator[Row]:
    # No sentence spans lines. Parsing line by line keeps an unclosed quote from consuming later rows.
    rows = (next(csv.reader([line], strict=True)) for line in directory.iterate_lines(file_name))
    header = [name.strip().lower() for name in next(rows, [])]
    if header != ["label", "sentence"]:
        raise ValueError("the header must be label,sentence")
    for label, sentence in rows:
        yield {"context": sentence, "label": get_class_id(label.strip(), ["0", "1"])}


def convert_sst(row: Row) -> Iterator[Row]:
    yield {"context": row["text"], "label": row["label"]}
