"""Select the data source of a task."""

import logging
from pathlib import Path

from t2t_mtl.config.data_source import FileSource, HubSource, RawFileSource, SyntheticSource
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.sources.base import DataSource
from t2t_mtl.data.sources.files import RawFileDataSource, UserFileDataSource
from t2t_mtl.data.sources.hub import (
    HubDownloadDataSource,
    ParquetCopyDataSource,
    RepositoryCopyDataSource,
    get_repository_directory,
    has_parquet_copy,
    has_repository_copy,
)
from t2t_mtl.data.sources.synthetic import SyntheticDataSource
from t2t_mtl.errors import UserError

logger = logging.getLogger(__name__)

_SHARED_NAME_SUFFIXES = (".tsv", ".jsonl")


def build_data_source(task: TaskDefinition, data_directory: Path | None) -> DataSource:
    """Return the data source of `task`, without reading any rows.

    `data_directory` is `--data-dir`. A Hub task is read from there if it has the task's files.
    """
    source = task.source
    if isinstance(source, FileSource):
        return UserFileDataSource(source)
    if isinstance(source, SyntheticSource):
        return SyntheticDataSource(task.name, source)
    if data_directory is not None:
        if local_source := _find_local_data_source(task, source, data_directory):
            return local_source
        logger.info(f"{task.name} is not in {data_directory}, so it is read from {source.hub}.")
    if Path(source.hub).is_dir():
        return RepositoryCopyDataSource(task, source, Path(source.hub))
    return HubDownloadDataSource(task, source, data_directory)


def _find_local_data_source(
    task: TaskDefinition, source: HubSource, data_directory: Path
) -> DataSource | None:
    if not data_directory.is_dir():
        raise UserError(f"The data directory {data_directory} does not exist. Correct --data-dir.")
    if has_parquet_copy(source, data_directory):
        return ParquetCopyDataSource(task, source, data_directory)
    if source.raw and (raw_directory := _find_raw_directory(source.raw, data_directory)):
        return RawFileDataSource(task, source.raw, raw_directory)
    if has_repository_copy(source, data_directory):
        return RepositoryCopyDataSource(task, source, get_repository_directory(source, data_directory))
    return None


def _find_raw_directory(raw_files: RawFileSource, data_directory: Path) -> Path | None:
    """Return the base directory of the files of `raw_files`, if the parent of one of them exists.

    A missing file in an existing directory is an error later: the Hub's rows may differ from the other files.
    """
    file_names = [name for split_name in raw_files.splits.values() for name in split_name.split("+")]
    # `data_directory` either contains the benchmark's top-level directory, or is that directory.
    relative_path = Path(raw_files.folder)
    for directory in (data_directory / relative_path, data_directory.joinpath(*relative_path.parts[1:])):
        paths = [directory / file_name for file_name in file_names]
        if any(path.parent.is_dir() for path in paths) and not _has_other_format(paths):
            return directory
    return None


def _has_other_format(paths: list[Path]) -> bool:
    """Return whether `paths` are absent, and their directory has another benchmark's task of the same name.

    GLUE has `RTE/train.tsv`, and SuperGLUE has `RTE/train.jsonl`.
    """
    if any(path.exists() for path in paths):
        return False
    return any(path.with_suffix(suffix).exists() for path in paths for suffix in _SHARED_NAME_SUFFIXES)
