"""Parsers and converters of the generation tasks: IWSLT, CNN/DailyMail, WOZ and WikiSQL."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from t2t_mtl.data.sources.benchmarks.base import BenchmarkDirectory, Row, collapse_whitespace
from t2t_mtl.metrics.sql import AGGREGATES, OPERATORS
from t2t_mtl.progress import track_progress

_MARKUP_LINE_PATTERN = re.compile(r"\s*</?[a-z]+[ >]")
_SENTENCE_TERMINATORS = tuple(".!?)'`\"\N{RIGHT SINGLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}")
_HIGHLIGHT_MARKER = "@highlight"


def parse_iwslt(directory: BenchmarkDirectory, file_pattern: str) -> Iterator[Row]:
    """Parse an English and a German file. `file_pattern` is their name with `*` for the language code."""
    english_sentences = _read_iwslt_sentences(directory, file_pattern.replace("*", "en"))
    german_sentences = _read_iwslt_sentences(directory, file_pattern.replace("*", "de"))
    if len(english_sentences) != len(german_sentences):
        raise ValueError(
            f"it has {len(german_sentences)} sentences, and the English file has {len(english_sentences)}"
        )
    for source, target in zip(english_sentences, german_sentences, strict=True):
        if source and target:
            yield {"context": source, "answer": target}


def _read_iwslt_sentences(directory: BenchmarkDirectory, file_name: str) -> list[str]:
    text = directory.read_text(file_name)
    if file_name.endswith(".xml"):
        return [(segment.text or "").strip() for segment in ElementTree.fromstring(text).iter("seg")]
    lines = text.removesuffix("\n").split("\n")
    return [line.strip() for line in lines if not _MARKUP_LINE_PATTERN.match(line)]


def parse_cnn_dailymail(directory: BenchmarkDirectory, url_file_name: str) -> Iterator[Row]:
    """Parse the stories whose URLs `url_file_name` lists. A story's file name is the SHA-1 of its URL."""
    urls = [line.strip() for line in directory.iterate_lines(url_file_name)]
    url_file = Path(url_file_name)
    with track_progress(f"Reading {url_file.name}", len(urls)) as progress_bar:
        for url in urls:
            url_hash = hashlib.sha1(url.encode()).hexdigest()
            story = directory.read_text(f"{url_file.parent}/stories/{url_hash}.story")
            article, marker, highlights = story.partition(_HIGHLIGHT_MARKER)
            if not marker:
                raise ValueError(f"it has no {_HIGHLIGHT_MARKER}")
            summary = highlights.replace(_HIGHLIGHT_MARKER, "")
            yield {"context": _join_sentences(article), "answer": _join_sentences(summary)}
            progress_bar.advance()


def convert_cnn_dailymail(row: Row) -> Iterator[Row]:
    # The Hub's copy has a space before the period that ends each highlight.
    highlights = re.sub(r" \.$", ".", row["highlights"], flags=re.MULTILINE)
    yield {"context": unicodedata.normalize("NFKC", row["article"]), "answer": _join_sentences(highlights)}


def _join_sentences(text: str) -> str:
    """Join the non-blank lines of `text` with spaces, adding a period to each unterminated one."""
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    sentences = [line if line.endswith(_SENTENCE_TERMINATORS) else f"{line}." for line in lines]
    return unicodedata.normalize("NFKC", " ".join(sentences))


def parse_woz(directory: BenchmarkDirectory, file_name: str) -> Iterator[Row]:
    for dialogue in json.loads(directory.read_text(file_name)):
        yield from convert_woz(dialogue)


def convert_woz(dialogue: Row) -> Iterator[Row]:
    """Yield one row per turn. Its answer is the change in the belief state, followed by the requests."""
    previous_informed_slots: list[list[str]] = []
    for turn in dialogue["dialogue"]:
        system_acts = ", ".join(
            act if isinstance(act, str) else ": ".join(act) for act in turn["system_acts"]
        )
        informed_slots = _get_woz_slots(turn, "inform")
        changes = ", ".join(": ".join(slot) for slot in informed_slots if slot not in previous_informed_slots)
        requests = ", ".join(slot[1] for slot in _get_woz_slots(turn, "request"))
        previous_informed_slots = informed_slots
        context = f"{system_acts} -- {turn['transcript']}" if system_acts else turn["transcript"]
        yield {
            "dialogue": str(dialogue["dialogue_idx"]),
            "context": collapse_whitespace(context),
            "answer": f"{changes}; {requests}".strip() if changes or requests else "None",
        }


def _get_woz_slots(turn: Row, act: str) -> list[list[str]]:
    """Return the `[name, value]` pairs of the turn's belief state that have the dialogue act `act`."""
    return [slot for entry in turn["belief_state"] if entry["act"] == act for slot in entry["slots"]]


def parse_wikisql(directory: BenchmarkDirectory, file_name: str) -> Iterator[Row]:
    tables = directory.iterate_json_lines(file_name.replace(".jsonl", ".tables.jsonl"))
    headers = {table["id"]: table["header"] for table in tables}
    for record in directory.iterate_json_lines(file_name):
        sql = record["sql"]
        header = headers[record["table_id"]]
        yield _build_wikisql_row(record["question"], header, sql["sel"], sql["agg"], sql["conds"])


def convert_wikisql(row: Row) -> Iterator[Row]:
    sql = row["sql"]
    condition_fields = [sql["conds"][key] for key in ("column_index", "operator_index", "condition")]
    conditions = list(zip(*condition_fields, strict=True))
    yield _build_wikisql_row(row["question"], row["table"]["header"], sql["sel"], sql["agg"], conditions)


def _build_wikisql_row(
    question: str, header: list[str], selected_column_index: int, aggregate_index: int, conditions: list[Any]
) -> Row:
    """Render a query as text. Each of `conditions` is a column index, an operator index and a value."""
    predicate = " AND ".join(
        f"{header[column_index]} {OPERATORS[operator_index]} {value}"
        for column_index, operator_index, value in conditions
    )
    where_clause = f"WHERE {predicate}" if predicate else ""
    query = f"SELECT {AGGREGATES[aggregate_index]} {header[selected_column_index]} FROM table {where_clause}"
    logical_form = {
        "sel": selected_column_index,
        "agg": aggregate_index,
        "conds": [
            [column_index, operator_index, str(value)] for column_index, operator_index, value in conditions
        ],
    }
    return {
        "columns": ", ".join(header),
        "question": question,
        "answer": collapse_whitespace(query),
        "query": json.dumps({"header": header, "sql": logical_form}),
    }
