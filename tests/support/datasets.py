"""Small synthetic data sets and task files.

pyarrow and the package are imported on use, so that tests which need only `WORDS` do not depend on them.
"""

from typing import NamedTuple

import numpy as np
import yaml

WORDS = "the a cat dog bird sat ran flew on under mat tree great awful good bad very not and yes no".split()  # noqa: SIM905
KEYWORDS_BY_CATEGORY = {"animal": ["cat", "dog", "bird", "tree"], "verb": ["sat", "ran", "flew", "under"]}


class GlueSchema(NamedTuple):
    input_columns: list[str]
    class_count: int | None  # None for regression.
    row_counts: dict[str, int]


GLUE_SCHEMAS = {
    "sst2": GlueSchema(["sentence"], 2, {"train": 220, "validation": 7}),
    "rte": GlueSchema(["sentence1", "sentence2"], 2, {"train": 40, "validation": 9}),
    "stsb": GlueSchema(["sentence1", "sentence2"], None, {"train": 200, "validation": 8}),
    "mnli": GlueSchema(
        ["premise", "hypothesis"], 3, {"train": 30, "validation_matched": 5, "validation_mismatched": 1}
    ),
}


def generate_sentences(rng, sentence_count, max_word_count=9):
    """Return random sentences of 1 to `max_word_count` words from `WORDS`."""
    sentences = []
    for _ in range(sentence_count):
        word_count = rng.integers(1, max_word_count + 1)
        sentences.append(" ".join(rng.choice(WORDS, word_count)))
    return sentences


def write_split(data_directory, config, split, columns, repository="glue"):
    """Write `columns` as a Parquet file in the layout of a local copy of a Hub data set. Return its path."""
    import pyarrow as pa
    import pyarrow.parquet as parquet

    path = data_directory / repository / config / f"{split}-00000-of-00001.parquet"
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table(columns), path)
    return path


def write_glue(data_directory):
    """Write random examples for the tasks of `GLUE_SCHEMAS`, and return `data_directory`."""
    rng = np.random.default_rng(0)
    for config, schema in GLUE_SCHEMAS.items():
        for split, row_count in schema.row_counts.items():
            if schema.class_count is None:
                labels = rng.uniform(0, 5, row_count).astype(np.float32)
            else:
                labels = np.arange(row_count) % schema.class_count
            columns = {name: generate_sentences(rng, row_count) for name in schema.input_columns}
            write_split(data_directory, config, split, columns | {"label": labels})
    return data_directory


def write_parquet_task(directory, train_columns, test_columns=None, **overrides):
    """Write a task named `custom` with a Hub source, and its Parquet files. Return the task file's path.

    Load the task with `data_dir=directory`. The test split defaults to `train_columns`. `overrides` replace
    keys of the task file.
    """
    write_split(directory, "custom", "train", train_columns, repository="repository")
    write_split(directory, "custom", "test", test_columns or train_columns, repository="repository")
    input_columns = [name for name in train_columns if name != "label"]
    definition = {
        "name": "custom",
        "kind": "classification",
        "source": {"hub": "example/repository", "config": "custom", "train": "train", "test": "test"},
        "inputs": input_columns,
        "target": "label",
        "prompts": {"default": " ".join(f"{name}: {{{name}}}" for name in input_columns)},
        "labels": {"default": ["bad", "good"]},
        "metrics": ["accuracy"],
    }
    path = directory / "custom.yaml"
    path.write_text(yaml.safe_dump(definition | overrides))
    return str(path)


def write_custom_task(
    directory, train_content, file_name="rows.csv", test_content=None, name="custom", **overrides
):
    """Write a minimal task file and its tables, and return the task file's path.

    `train_content` and `test_content` are text or bytes; no file is written for None. `overrides` replace
    keys of the task file, and a value of None removes the key.
    """
    source = {"train": file_name}
    if test_content is not None:
        source["test"] = f"test_{file_name}"
    for split, content in {"train": train_content, "test": test_content}.items():
        if content is not None:
            content_bytes = content if isinstance(content, bytes) else content.encode()
            (directory / source[split]).write_bytes(content_bytes)
    definition = _build_minimal_definition(name, source) | overrides
    definition = {key: value for key, value in definition.items() if value is not None}
    path = directory / f"{name}.yaml"
    path.write_text(yaml.safe_dump(definition, sort_keys=False))
    return str(path)


def load_custom_task(path, **settings):
    """Load all splits of the first task in the task file at `path`."""
    from t2t_mtl import TrainConfig
    from t2t_mtl.data.task import load_tasks

    return load_tasks(TrainConfig(tasks=[path], **settings), ["train", "dev", "test"])[0]


def write_related_tasks(directory):
    """Write four tasks with a known structure, and return the paths of their task files.

    Every sentence has one keyword of each category. The labels of `animal1` and `animal2` depend only on the
    animal, and those of `verb1` and `verb2` only on the verb.
    """
    rng = np.random.default_rng(0)
    categories = {"animal1": "animal", "verb1": "verb", "animal2": "animal", "verb2": "verb"}
    row_counts = {"train": 400, "dev": 100, "test": 100}
    task_paths = []
    for name, category in categories.items():
        source = {split: f"{name}-{split}.csv" for split in row_counts}
        for split, row_count in row_counts.items():
            lines = [_generate_keyword_example(rng, category) for _ in range(row_count)]
            (directory / source[split]).write_text("text,label\n" + "".join(lines))
        path = directory / f"{name}.yaml"
        path.write_text(yaml.safe_dump(_build_minimal_definition(name, source)))
        task_paths.append(str(path))
    return task_paths


_FILLER_WORDS = [
    word for word in WORDS if not any(word in keywords for keywords in KEYWORDS_BY_CATEGORY.values())
]


def _generate_keyword_example(rng, label_category):
    """Return a CSV line whose label depends only on its keyword of `label_category`."""
    keywords = {category: rng.choice(candidates) for category, candidates in KEYWORDS_BY_CATEGORY.items()}
    words = rng.permutation([*keywords.values(), *rng.choice(_FILLER_WORDS, 8)])
    keyword_index = KEYWORDS_BY_CATEGORY[label_category].index(keywords[label_category])
    label = "yes" if keyword_index % 2 == 0 else "no"
    return f"{' '.join(words)},{label}\n"


def _build_minimal_definition(name, source):
    return {"name": name, "kind": "classification", "source": source, "inputs": ["text"], "target": "label"}
