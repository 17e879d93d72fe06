"""The schema of the `source` key of a task file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from t2t_mtl.config.base import StrictModel
from t2t_mtl.config.settings import FileOptions, NameOrPath, Split

type ReaderName = Literal[
    "glue",
    "squad",
    "iwslt",
    "cnn_dailymail",
    "multinli",
    "sst",
    "srl",
    "zre",
    "woz",
    "wikisql",
    "schema",
    "superglue",
    "multirc",
    "record",
    "wsc",
    "axb",
]


class SplitNames(StrictModel):
    """The source's name for each split. `a+b` concatenates two of its splits."""

    train: str | None = None
    dev: str | None = None
    test: str | None = None
    submission: str | None = None

    @property
    def splits(self) -> dict[Split, str]:
        source_names: dict[Split, str | None] = {
            "train": self.train,
            "dev": self.dev,
            "test": self.test,
            "submission": self.submission,
        }
        return {split: name for split, name in source_names.items() if name}


class RawFileSource(SplitNames):
    """A benchmark's original files, under `--data-dir`."""

    reader: ReaderName
    folder: str
    origin: str = Field(description="where to download the files")
    columns: dict[str, str] = Field({}, description="for GLUE: the file's name of each column that differs")
    test_may_be_absent: bool = Field(default=False, description="if absent, the dev files serve as test")


class HubSource(SplitNames):
    """A Hugging Face Hub data set, and the original files that can replace it."""

    hub: str
    config: str | None = None
    revision: str | None = None
    folder: str | None = Field(None, description="directory to read in a repository without a data set card")
    files: dict[str, str] = Field({}, description="the only files to download, by the Hub's split name")
    archive: str | None = Field(None, description="zip file in the repository that contains raw files")
    convert: ReaderName | None = Field(None, description="converts the Hub's rows to the task's columns")
    substitute: str | None = Field(None, description="how the Hub's rows differ from the benchmark's")
    raw: RawFileSource | None = None


class SyntheticSplit(StrictModel):
    """The row count and random seed of one generated split."""

    rows: int = Field(ge=1, le=10_000_000)
    seed: int = Field(ge=0)


class SyntheticSource(StrictModel):
    """Rows from one of the generators in `t2t_mtl.data.sources.synthetic`."""

    generator: Literal["y1", "y2", "reviews"]
    options: dict[str, float] = {}
    splits: dict[Split, SyntheticSplit]


class DataFile(FileOptions):
    """A user's table file. A plain string in a task file is its path."""

    file: NameOrPath

    @model_validator(mode="before")
    @classmethod
    def _expand_path_shorthand(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str | Path) else value


class FileSource(StrictModel):
    """One file per split. A plain string in a task file is the path of the train split."""

    train: DataFile | None = None
    dev: DataFile | None = None
    test: DataFile | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_path_shorthand(cls, value: Any) -> Any:
        return {"train": value} if isinstance(value, str) else value

    @property
    def splits(self) -> dict[Split, DataFile]:
        data_files: dict[Split, DataFile | None] = {"train": self.train, "dev": self.dev, "test": self.test}
        return {split: data_file for split, data_file in data_files.items() if data_file}

    def resolve_paths(self, base_directory: Path) -> Self:
        """Return a copy with absolute paths. Relative paths are resolved against `base_directory`."""
        resolved_files: dict[str, DataFile] = {}
        for split, data_file in self.splits.items():
            path = (base_directory / Path(data_file.file).expanduser()).resolve()
            resolved_files[split] = data_file.model_copy(update={"file": str(path)})
        return self.model_copy(update=resolved_files)


def _get_source_tag(source: Any) -> str:
    keys = source if isinstance(source, dict) else getattr(type(source), "model_fields", ())
    if "generator" in keys:
        return "synthetic"
    if "hub" in keys:
        return "hub"
    return "files"


type SourceDefinition = Annotated[
    Annotated[HubSource, Tag("hub")]
    | Annotated[SyntheticSource, Tag("synthetic")]
    | Annotated[FileSource, Tag("files")],
    Discriminator(_get_source_tag),
]
