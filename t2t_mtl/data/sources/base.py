"""The interface of every data source."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import pyarrow as pa

from t2t_mtl.config.data_source import DataFile
from t2t_mtl.config.settings import Split

type SplitData = pa.Table | DataFile
"""The unvalidated rows of one split, or the user's file that holds them."""


class DataSource(ABC):
    """Provider of the splits of one task.

    Attributes:
        name: Identifies the source in messages.
        split_names: The source's name for each split that it has, in the order of the task definition.
        data_warning: A property of the data that must be reported with the scores, if there is one.
        is_substitute: Whether the rows differ from the benchmark's official rows.
    """

    def __init__(
        self,
        name: str,
        split_names: Mapping[Split, str],
        *,
        data_warning: str | None = None,
        is_substitute: bool = False,
    ) -> None:
        self.name = name
        self.split_names = split_names
        self.data_warning = data_warning
        self.is_substitute = is_substitute
        self._split_cache: dict[str, SplitData] = {}

    def read_split(self, split_name: str) -> SplitData:
        """Return the data of `split_name`, a value of `split_names`. Each split is loaded at most once."""
        if split_name not in self._split_cache:
            self._split_cache[split_name] = self._load_split(split_name)
        return self._split_cache[split_name]

    @abstractmethod
    def _load_split(self, split_name: str) -> SplitData:
        """Load the data of `split_name`. Raise `UserError` if it is missing or malformed."""


def format_split_source(task_name: str, split_name: str, data_source: DataSource) -> str:
    """Identify one split of `data_source` in messages."""
    return f"{task_name}: {split_name} of {data_source.name}"
