"""Parsers and converters of the extractive tasks: SQuAD, QA-SRL, QA-ZRE and the Winograd schemas."""

import json
import re
from collections.abc import Iterator

from t2t_mtl.data.sources.benchmarks.base import BenchmarkDirectory, Row, collapse_whitespace

_TREEBANK_ESCAPES = {"-LRB-": "(", "-RRB-": ")", "-LAB-": "<", "-RAB-": ">", "-AMP-": "&"}
_TOKENIZATION_SPACE_PATTERN = re.compile(r" (?=[.,;:!?)%]|n't |'(?:ll|t|s|m|d|re)|- )|(?<=[($]) |(?<= -) ")
_QUOTATION_MARK_PATTERN = re.compile(
    "`|''| '(?!')|[\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}]"
)
_SRL_EMPTY_SLOT = "_"
# A QA-SRL predicate line holds a token index, the predicate and the number of questions.
_SRL_QUESTION_COUNT_INDEX = 2
_WINOGRAD_ALTERNATIVES_PATTERN = re.compile(r"\[([^]/]*)/([^]]*)\]")
_WINOGRAD_SPLIT_SLICES = {"train": slice(0, 80), "validation": slice(80, 162), "test": slice(162, 262)}


def parse_squad(directory: BenchmarkDirectory, file_name: str) -> Iterator[Row]:
    for article in json.loads(directory.read_text(file_name))["data"]:
        for paragraph in article["paragraphs"]:
            for example in paragraph["qas"]:
                answers = [answer["text"] for answer in example["answers"]]
                answer_starts = [answer["answer_start"] for answer in example["answers"]]
                yield _build_squad_row(example["question"], paragraph["context"], answers, answer_starts)


def convert_squad(row: Row) -> Iterator[Row]:
    answers = row["answers"]
    yield _build_squad_row(row["question"], row["context"], answers["text"], answers["answer_start"])


def _build_squad_row(question: str, context: str, answers: list[str], answer_starts: list[int]) -> Row:
    return {
        "question": collapse_whitespace(question),
        "context": context,
        "answer": answers[0],
        "answers": answers,
        "answer_start": answer_starts[0],
    }


def parse_srl(directory: BenchmarkDirectory, file_name: str) -> Iterator[Row]:
    """Parse QA-SRL blocks: an id and a predicate count, a sentence, then predicates and their questions."""
    for heading, sentence, *lines in directory.iterate_blocks(file_name):
        heading_fields = heading.split()
        sentence_id = heading_fields[0]
        rows = [line.split("\t") for line in lines]
        predicate_rows = [row for row in rows if row[0].isdigit()]
        question_rows = [row for row in rows if not row[0].isdigit()]
        expected_predicate_count = int(heading_fields[1])
        expected_question_count = sum(int(row[_SRL_QUESTION_COUNT_INDEX]) for row in predicate_rows)
        if len(predicate_rows) != expected_predicate_count or len(question_rows) != expected_question_count:
            raise ValueError(f"the preceding block {sentence_id} is incomplete")
        for *question_slots, answers in question_rows:
            if question_slots[-1] != "?":
                raise ValueError(f"a question of the preceding block {sentence_id} has no answer")
            yield _build_srl_row(sentence, question_slots, answers.split("###"))


def convert_srl(row: Row) -> Iterator[Row]:
    yield _build_srl_row(row["sentence"], row["question"], row["answers"])


def _build_srl_row(sentence: str, question_slots: list[str], tokenized_answers: list[str]) -> Row:
    context = _detokenize_text(sentence)
    answers = [_restore_letter_case(_detokenize_text(answer), context) for answer in tokenized_answers]
    question = _detokenize_text(" ".join(slot for slot in question_slots if slot != _SRL_EMPTY_SLOT))
    return {"question": question, "context": context, "answer": answers[0], "answers": answers}


def _detokenize_text(text: str) -> str:
    """Undo Penn Treebank tokenization.

    Quotation marks are removed last, as in decaNLP, although that can leave a space before a period.
    """
    text = " ".join(_TREEBANK_ESCAPES.get(token, token) for token in text.split())
    text = _TOKENIZATION_SPACE_PATTERN.sub("", text)
    return collapse_whitespace(_QUOTATION_MARK_PATTERN.sub("", text))


def _restore_letter_case(answer: str, context: str) -> str:
    """Return `answer` as `context` capitalizes it, which QA-SRL's annotators did not always preserve."""
    if answer in context:
        return answer
    match = re.search(re.escape(answer), context, re.IGNORECASE)
    return match[0] if match else answer


def parse_zre(directory: BenchmarkDirectory, file_name: str) -> Iterator[Row]:
    last_line = ""
    for line in directory.iterate_lines(file_name, include_blank=True):
        last_line = line
        if line.strip():
            relation, question_template, subject, context, *answer_cells = line.split("\t")
            answers = [answer for answer in answer_cells if answer.strip()]
            yield _build_zre_row(relation, question_template, subject, context, answers)
    # A truncated last line would otherwise be read as an unanswerable question.
    if last_line:
        raise ValueError("it ends in the middle of a line")


def convert_zre(row: Row) -> Iterator[Row]:
    yield _build_zre_row(row["relation"], row["question"], row["subject"], row["context"], row["answers"])


def _build_zre_row(
    relation: str, question_template: str, subject: str, context: str, answers: list[str]
) -> Row:
    return {
        "relation": relation,
        "question": question_template.replace("XXX", subject),
        "context": context,
        "answer": ", ".join(answers) or "unanswerable",
        "first_answer": answers[0] if answers else "",
    }


def parse_winograd(directory: BenchmarkDirectory, split_name: str) -> Iterator[Row]:
    """Parse one split of `schema.txt`, which holds all splits. As in decaNLP, its last schema is in none."""
    rows = []
    for sentence_template, question_template, options_line in directory.iterate_blocks("schema.txt"):
        options = options_line.split("/")
        for group_number, answer in enumerate(options, 1):
            group_reference = rf"\{group_number}"
            sentence = _WINOGRAD_ALTERNATIVES_PATTERN.sub(group_reference, sentence_template)
            question = _WINOGRAD_ALTERNATIVES_PATTERN.sub(group_reference, question_template)
            rows.append(_build_winograd_row(sentence, question, options, answer))
    expected_row_count = _WINOGRAD_SPLIT_SLICES["test"].stop
    if len(rows) < expected_row_count:
        raise ValueError(f"it ends after {len(rows)} of {expected_row_count} examples")
    return iter(rows[_WINOGRAD_SPLIT_SLICES[split_name]])


def convert_winograd(row: Row) -> Iterator[Row]:
    yield _build_winograd_row(row["sentence"], row["question"], row["options"], row["answer"])


def _build_winograd_row(sentence: str, question: str, options: list[str], answer: str) -> Row:
    return {"question": f"{question} {' or '.join(options)}?", "context": sentence, "answer": answer.strip()}
