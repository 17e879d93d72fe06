"""The formats of the files in a leaderboard submission: GLUE's TSV and SuperGLUE's JSON Lines."""

import json
from collections import defaultdict
from collections.abc import Sequence

from t2t_mtl.config.task import NumberGrid, Submission, TaskDefinition

type RowId = tuple[int, ...]
"""A row's value in each of the columns `Submission.ids`."""
type SubmittedLabel = str | int

# A row of a nested file is an answer to a question about a paragraph.
_NESTED_ID_COUNT = 3


def format_labels(task: TaskDefinition, values: Sequence[float]) -> list[SubmittedLabel]:
    """Convert predicted class ids or numbers to the labels that the leaderboard expects.

    Without `task.submission.labels`, a class's label is its id.
    """
    assert task.submission is not None
    labels = task.labels["default"]
    if isinstance(labels, NumberGrid):
        return [f"{min(max(value, labels.low), labels.high):.3f}" for value in values]
    submitted_labels = task.submission.labels or range(len(labels))
    return [submitted_labels[int(value)] for value in values]


def is_nested(submission: Submission) -> bool:
    """Return whether the file groups its rows, so that their ids cannot be derived from their count."""
    return len(submission.ids) == _NESTED_ID_COUNT


def format_file(submission: Submission, row_ids: Sequence[RowId], labels: Sequence[SubmittedLabel]) -> str:
    rows = list(zip(row_ids, labels, strict=True))
    if submission.file.endswith(".tsv"):
        return "index\tprediction\n" + "".join(f"{index}\t{label}\n" for (index,), label in rows)
    if is_nested(submission):
        records = _group_by_paragraph(rows)
    else:
        records = [{"idx": index, "label": label} for (index,), label in rows]
    return "".join(json.dumps(record) + "\n" for record in records)


def _group_by_paragraph(rows: Sequence[tuple[RowId, SubmittedLabel]]) -> list[dict[str, object]]:
    paragraphs: dict[int, dict[int, list[object]]] = defaultdict(lambda: defaultdict(list))
    for (paragraph_id, question_id, answer_id), label in rows:
        paragraphs[paragraph_id][question_id].append({"idx": answer_id, "label": label})
    records: list[dict[str, object]] = []
    for paragraph_id, answers_by_question in paragraphs.items():
        questions = [
            {"idx": question_id, "answers": answers} for question_id, answers in answers_by_question.items()
        ]
        records.append({"idx": paragraph_id, "passage": {"questions": questions}})
    return records
