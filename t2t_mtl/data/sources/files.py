"""Data sources on local files: a user's tables, and a benchmark's original files."""

from pathlib import Path

import pyarrow as pa

from t2t_mtl.config.data_source import DataFile, FileSource, RawFileSource
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.sources.base import DataSource
from t2t_mtl.data.sources.benchmarks.registry import parse_raw_files


class UserFileDataSource(DataSource):
    """One table file per split. The table readers open it later, when the required columns are known."""

    def __init__(self, source: FileSource) -> None:
        super().__init__("its files", {split: split for split in source.splits})
        self._data_files = {str(split): data_file for split, data_file in source.splits.items()}

    def _load_split(self, split_name: str) -> DataFile:
        return self._data_files[split_name]


class RawFileDataSource(DataSource):
    """A benchmark's original files under `directory`."""

    def __init__(self, task: TaskDefinition, raw_files: RawFileSource, directory: Path) -> None:
        split_names = dict(raw_files.splits)
        data_warning = None
        if raw_files.test_may_be_absent and raw_files.dev and _lacks_test_files(raw_files, directory):
            split_names["test"] = split_names.pop("dev")
            data_warning = "its test files are absent or empty, so test is the official validation set"
        super().__init__(str(directory), split_names, data_warning=data_warning)
        self._task = task
        self._raw_files = raw_files
        self._directory = directory

    def _load_split(self, split_name: str) -> pa.Table:
        return parse_raw_files(self._task, self._raw_files, self._directory, split_name)


def _lacks_test_files(raw_files: RawFileSource, directory: Path) -> bool:
    """Return whether `raw_files` names test files, and all of them are absent or empty."""
    if not raw_files.test:
        return False
    paths = [directory / file_name for file_name in raw_files.test.split("+")]
    return not any(path.exists() and path.stat().st_size for path in paths)
