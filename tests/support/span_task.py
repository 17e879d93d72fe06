"""A small extractive question answering task with every kind of answer."""

from tests.support.datasets import write_parquet_task

# Three answers in the context, then no answer, an answer that is not in the context, and a truncated one.
SPAN_COLUMNS = {
    "context": [
        "the  Cat sat on a mat",
        "a dog ran, a dog flew",
        "Señor bird",
        "a tree",
        "a mat",
        "a tree " * 40 + "cat",
    ],
    "question": ["cat ?", "dog ?", "bird ?", "no ?", "not ?", "very ?"],
    "start": [5, 13, 0, -1, -1, 280],
    "label": ["Cat sat", "dog flew", "Señor", "none", "elsewhere", "cat"],
}


def write_span_task(data_directory):
    """Write the task, which is named `custom`, and return the path of its task file."""
    return write_parquet_task(
        data_directory,
        SPAN_COLUMNS,
        kind="span",
        labels={},
        inputs=["context", "question"],
        prompts={"default": "{question} / {context}"},
        never_truncate=["question"],
        span={"context": "context", "start": "start", "no_answer": "none"},
        metrics=["em"],
    )
