"""Parsers and converters of SuperGLUE.

A parser first builds the row that the Hub has, and passes it to the task's converter if there is one. Both
sources therefore give the same examples.
"""

import zlib
from collections.abc import Iterable, Iterator

from t2t_mtl.data.sources.benchmarks.base import BenchmarkDirectory, Row, get_class_id
from t2t_mtl.data.split_table import HIDDEN_LABEL


def parse_flat_records(directory: BenchmarkDirectory, file_name: str) -> Iterator[Row]:
    """Parse a file with one example on each line, whose fields have the Hub's names."""
    for record in directory.iterate_json_lines(file_name):
        inputs = {name: record[name] for name in directory.input_names}
        yield inputs | _parse_id_and_label(record, directory, file_name)


def _parse_id_and_label(record: Row, directory: BenchmarkDirectory, file_name: str) -> Row:
    """Return `idx` and the class id `label`. An original label is a boolean, a class id or a class name."""
    # AX-b has its ids as strings.
    row_id = int(record["idx"])
    if "label" not in record and file_name == directory.raw_files.submission:
        return {"idx": row_id, "label": HIDDEN_LABEL}
    label = record["label"]
    class_id = int(label) if isinstance(label, int) else get_class_id(label, directory.class_names)
    return {"idx": row_id, "label": class_id}


def parse_axb(directory: BenchmarkDirectory, file_name: str) -> Iterator[Row]:
    for record in directory.iterate_json_lines(file_name):
        yield from convert_axb(record | _parse_id_and_label(record, directory, file_name))


def convert_axb(row: Row) -> Iterator[Row]:
    """Give the sentences the column names of RTE, whose model predicts them."""
    yield {
        "premise": row["sentence1"],
        "hypothesis": row["sentence2"],
        "idx": row["idx"],
        "label": row["label"],
    }


def parse_multirc(directory: BenchmarkDirectory, file_name: str) -> Iterator[Row]:
    for record in directory.iterate_json_lines(file_name):
        passage = record["passage"]
        for question in passage["questions"]:
            for answer in question["answers"]:
                answer_fields = _parse_id_and_label(answer, directory, file_name)
                hub_row = {
                    "paragraph": passage["text"],
                    "question": question["question"],
                    "answer": answer["text"],
                    "idx": {"paragraph": record["idx"], "question": question["idx"], "answer": answer["idx"]},
                    "label": answer_fields["label"],
                }
                yield from convert_multirc(hub_row)


def convert_multirc(row: Row) -> Iterator[Row]:
    ids = row["idx"]
    yield {
        "paragraph": row["paragraph"],
        "question": row["question"],
        "answer": row["answer"],
        "label": row["label"],
        "paragraph_idx": ids["paragraph"],
        "question_idx": ids["question"],
        "answer_idx": ids["answer"],
        # Every split numbers its paragraphs from 0, so `paragraph_idx` alone is not disjoint.
        "paragraph_key": f"{ids['paragraph']}-{zlib.crc32(row['paragraph'].encode()):08x}",
    }


def parse_record(directory: BenchmarkDirectory, file_name: str) -> Iterator[Row]:
    is_labeled = file_name != directory.raw_files.submission
    for record in directory.iterate_json_lines(file_name):
        passage = record["passage"]["text"]
        # `end` is inclusive.
        entities = [passage[span["start"] : span["end"] + 1] for span in record["passage"]["entities"]]
        for query in record["qas"]:
            answers = query["answers"] if is_labeled else query.get("answers", [])
            hub_row = {
                "passage": passage,
                "query": query["query"],
                "entities": entities,
                "answers": [answer["text"] for answer in answers],
                "idx": {"query": query["idx"]},
            }
            yield from convert_record(hub_row)


def convert_record(row: Row) -> Iterator[Row]:
    """Sort the entities and the answers, as T5's data has them. Their order on the Hub is arbitrary."""
    answers = _sort_distinct(row["answers"])
    yield {
        "passage": row["passage"],
        "query": row["query"],
        "entities": _sort_distinct(row["entities"]),
        "answer": answers[0] if answers else None,
        "answers": answers,
        "idx": row["idx"]["query"],
    }


def _sort_distinct(texts: Iterable[str]) -> list[str]:
    return sorted(set(texts))


def parse_wsc(directory: BenchmarkDirectory, file_name: str) -> Iterator[Row]:
    """Parse WSC into the Hub's `wsc.fixed`, in which the text of a span is as `text` spells it."""
    for record in directory.iterate_json_lines(file_name):
        row = {"text": record["text"]}
        for span_name in ("span1", "span2"):
            word_index = record["target"][f"{span_name}_index"]
            span_text = record["target"][f"{span_name}_text"]
            row[f"{span_name}_index"] = word_index
            row[f"{span_name}_text"] = _correct_span_text(span_text, word_index, record["text"])
        yield row | _parse_id_and_label(record, directory, file_name)


def _correct_span_text(span_text: str, word_index: int, text: str) -> str:
    if span_text in text:
        return span_text
    is_lowercase = text.split()[word_index][0].islower()
    first_letter = span_text[0].lower() if is_lowercase else span_text[0].upper()
    return (first_letter + span_text[1:]).rstrip(".").replace("\n", " ")
