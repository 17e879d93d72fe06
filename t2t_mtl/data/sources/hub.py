"""Data sources for a Hugging Face Hub data set: a download, or a local copy of its repository."""

import re
import shlex
import tempfile
import zipfile
from abc import abstractmethod
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from t2t_mtl.config.data_source import HubSource
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.sources.base import DataSource, format_split_source
from t2t_mtl.data.sources.benchmarks.registry import convert_hub_table, parse_raw_files
from t2t_mtl.data.sources.hub_layout import CARD_FILES, read_layout
from t2t_mtl.errors import UserError, get_first_line
from t2t_mtl.pretrained.hub_snapshot import HubError, fetch_snapshot

_SPLIT_SLICE_PATTERN = re.compile(r"(?P<name>.*?)(?:\[:(?P<row_limit>\d+)\])?")
_SHARD_SUFFIX_PATTERNS = ("-*.parquet", ".parquet", "/*.parquet")
_SHARD_COUNT_DIGIT_COUNT = 5
# `hf download` or `git clone` creates one of these. A directory that only shares the name has none.
_REPOSITORY_MARKERS = (".cache/huggingface", ".gitattributes", "README.md")


class _SplitSlice(NamedTuple):
    name: str
    row_limit: int | None


class _HubDataSource(DataSource):
    """Base class that applies the task file's `convert` and `substitute` keys."""

    def __init__(self, name: str, task: TaskDefinition, source: HubSource) -> None:
        super().__init__(
            name, source.splits, data_warning=source.substitute, is_substitute=source.substitute is not None
        )
        self._task = task
        self._source = source

    def _load_split(self, split_name: str) -> pa.Table:
        table = self._load_hub_table(split_name)
        if not self._source.convert:
            return table
        source_name = format_split_source(self._task.name, split_name, self)
        return convert_hub_table(table, self._source.convert, source_name)

    @abstractmethod
    def _load_hub_table(self, split_name: str) -> pa.Table:
        """Load `split_name` with the columns that it has on the Hub."""


class _RepositoryDataSource(_HubDataSource):
    """Base class that reads a repository in any format: the task's `archive`, or what `datasets` supports."""

    def _load_hub_table(self, split_name: str) -> pa.Table:
        try:
            if self._source.archive:
                return self._read_archive(self._source.archive, split_name)
            layout = read_layout(self._source, self._fetch_files(CARD_FILES))
            return layout.read_split(self._fetch_files([*CARD_FILES, *layout.file_patterns]), split_name)
        except UserError:
            raise
        except Exception as error:  # The errors of `datasets` and of the file formats share no base class.
            raise UserError(
                f"{self._task.name}: cannot read {self.name} ({get_first_line(error.__cause__ or error)}). "
                f"{self._get_repair_hint()}"
            ) from error

    def _read_archive(self, archive_name: str, split_name: str) -> pa.Table:
        raw_files = self._source.raw
        if raw_files is None:
            raise UserError(
                f"{self._task.name}: the key archive requires the key raw, which names the reader of its "
                "files."
            )
        archive_path = self._fetch_files([archive_name]) / archive_name
        with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(archive_path) as archive:
            archive.extractall(directory)
            return parse_raw_files(self._task, raw_files, Path(directory), split_name)

    @abstractmethod
    def _fetch_files(self, file_patterns: list[str]) -> Path:
        """Return a directory that has the repository's files that match `file_patterns`."""

    @abstractmethod
    def _get_repair_hint(self) -> str:
        """Return what to do about files that cannot be read."""


class HubDownloadDataSource(_RepositoryDataSource):
    """A data set that is downloaded into the Hugging Face cache once."""

    def __init__(self, task: TaskDefinition, source: HubSource, data_directory: Path | None) -> None:
        """`data_directory` is `--data-dir`, which does not have the task."""
        super().__init__(source.hub, task, source)
        self._data_directory = data_directory
        self._revision = source.revision

    def _fetch_files(self, file_patterns: list[str]) -> Path:
        try:
            snapshot_directory = fetch_snapshot(self._source.hub, "dataset", self._revision, file_patterns)
        except HubError as error:
            revision_suffix = f" at revision {self._source.revision}" if self._source.revision else ""
            raise UserError(
                f"{self._task.name}: cannot load {self.name}{revision_suffix} from the Hugging Face Hub. "
                f"{error} {self._describe_local_alternatives()}"
            ) from error
        # All files must come from one commit, even if the branch moves between two downloads.
        self._revision = snapshot_directory.name
        return snapshot_directory

    def _describe_local_alternatives(self) -> str:
        data_directory = self._data_directory or Path("DIR")
        description = (
            f"Alternatively, --data-dir {data_directory} reads a copy from "
            f"{_format_download_command(self._source, data_directory)}"
        )
        if raw_files := self._source.raw:
            description += (
                f", or the original files in {data_directory / raw_files.folder} from {raw_files.origin}"
            )
        return description

    def _get_repair_hint(self) -> str:
        return (
            "Check the task's source. A repository with a loading script needs `revision: "
            "refs/convert/parquet`, and its config as `folder`. To download the files again, run "
            f"`hf cache rm dataset/{self.name}`."
        )


class RepositoryCopyDataSource(_RepositoryDataSource):
    """A copy of a Hub repository in `repository_directory`."""

    def __init__(self, task: TaskDefinition, source: HubSource, repository_directory: Path) -> None:
        super().__init__(str(repository_directory), task, source)
        self._repository_directory = repository_directory

    def _fetch_files(self, file_patterns: list[str]) -> Path:
        return self._repository_directory

    def _get_repair_hint(self) -> str:
        return "Check the task's source, and that the copy is complete."


class ParquetCopyDataSource(_HubDataSource):
    """A copy of a Hub repository under `data_directory`, in the Hub's default layout of Parquet files.

    It needs no data set card. Its files are read without `datasets` and without a cache.
    """

    def __init__(self, task: TaskDefinition, source: HubSource, data_directory: Path) -> None:
        self._data_directory = data_directory
        self._copy_directory = _get_copy_directory(source, data_directory)
        super().__init__(str(self._copy_directory), task, source)

    def _load_hub_table(self, split_name: str) -> pa.Table:
        return pa.concat_tables([self._read_slice(part) for part in _parse_split_name(split_name)])

    def _read_slice(self, split_slice: _SplitSlice) -> pa.Table:
        path_prefix = self._copy_directory / split_slice.name
        shard_paths = _list_shards(self._copy_directory, split_slice.name)
        if not shard_paths:
            raise UserError(
                f"{self._task.name}: there is no {path_prefix}-*.parquet. Download it with "
                f"{_format_download_command(self._source, self._data_directory)}."
            )
        if split_slice.row_limit is None:
            _validate_shard_count(shard_paths)
        try:
            table = pa.concat_tables(pq.ParquetFile(path).read() for path in shard_paths)
        except (pa.ArrowException, OSError) as error:
            raise UserError(
                f"{self._task.name}: cannot read {path_prefix}*.parquet ({get_first_line(error)}). Download "
                "it again."
            ) from error
        return table.slice(0, split_slice.row_limit)


def has_parquet_copy(source: HubSource, data_directory: Path) -> bool:
    return not source.archive and any(_get_copy_directory(source, data_directory).rglob("*.parquet"))


def has_repository_copy(source: HubSource, data_directory: Path) -> bool:
    """Return whether `data_directory` has a copy of the repository with data files of `source`."""
    repository_directory = get_repository_directory(source, data_directory)
    if source.archive:
        return (repository_directory / source.archive).is_file()
    if not any((repository_directory / name).exists() for name in _REPOSITORY_MARKERS):
        return False
    try:
        file_patterns = read_layout(source, repository_directory).file_patterns
    except ValueError:
        return False
    return any(path.is_file() for pattern in file_patterns for path in repository_directory.rglob(pattern))


def get_repository_directory(source: HubSource, data_directory: Path) -> Path:
    return data_directory / Path(source.hub).name


def _format_download_command(source: HubSource, data_directory: Path) -> str:
    arguments = [source.hub]
    if source.archive:
        arguments.append(source.archive)
    arguments += ["--repo-type", "dataset"]
    if source.revision:
        arguments += ["--revision", source.revision]
    arguments += ["--local-dir", str(get_repository_directory(source, data_directory))]
    return f"`hf download {shlex.join(arguments)}`"


def _get_copy_directory(source: HubSource, data_directory: Path) -> Path:
    return get_repository_directory(source, data_directory) / (source.config or source.folder or "data")


def _parse_split_name(split_name: str) -> list[_SplitSlice]:
    """Parse a split expression such as `a+b[:600]`."""
    split_slices = []
    for part in split_name.split("+"):
        if match := _SPLIT_SLICE_PATTERN.fullmatch(part):
            row_limit = int(match["row_limit"]) if match["row_limit"] else None
            split_slices.append(_SplitSlice(match["name"], row_limit))
    return split_slices


def _list_shards(directory: Path, split_name: str) -> list[Path]:
    return sorted(path for suffix in _SHARD_SUFFIX_PATTERNS for path in directory.glob(split_name + suffix))


def _validate_shard_count(shard_paths: list[Path]) -> None:
    """Detect a missing or extra shard from file names such as `train-00000-of-00002`."""
    _, separator, name_suffix = shard_paths[0].stem.rpartition("-of-")
    count_digits = name_suffix[:_SHARD_COUNT_DIGIT_COUNT]
    if not separator or not count_digits.isdigit():
        return
    expected_count = int(count_digits)
    if expected_count != len(shard_paths):
        raise UserError(
            f"{shard_paths[0]} is one of {expected_count} files, but its directory has {len(shard_paths)} "
            "for that split. Download the directory again."
        )
