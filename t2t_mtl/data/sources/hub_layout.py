"""The files of a Hub repository that a task needs, and reading them from a local directory."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import yaml

from t2t_mtl.config.data_source import HubSource
from t2t_mtl.errors import suggest_choices

_README_FILE = "README.md"
_STANDALONE_METADATA_FILE = ".huggingface.yaml"
_DEFAULT_CONFIG_NAME = "default"

CARD_FILES = [_README_FILE, _STANDALONE_METADATA_FILE, "dataset_infos.json"]
"""The files that define the configs and the column types of a data set."""


@dataclass(frozen=True)
class DatasetLayout:
    """The location of one config in a repository. It does not depend on which data files are downloaded."""

    config_name: str | None
    subdirectory: str | None = None
    data_files: dict[str, list[str]] | None = None
    """Glob patterns by split name. If None, `datasets` finds the splits by their file names."""
    features: Any = None
    """The column types that the card declares, which include the names of classes."""

    @property
    def file_patterns(self) -> list[str]:
        """The required files, as `fnmatch` patterns, in which `*` also matches `/`."""
        patterns = ["*"]
        if self.data_files:
            patterns = [pattern for split_patterns in self.data_files.values() for pattern in split_patterns]
        return [
            str(PurePosixPath(self.subdirectory or "", pattern.replace("**/", "*"))) for pattern in patterns
        ]

    def read_split(self, repository_directory: Path, split_name: str) -> pa.Table:
        """Read the split expression `split_name` from local files, without a request."""
        import datasets  # Slow to import.

        dataset = datasets.load_dataset(
            str(repository_directory),
            self.config_name,
            data_dir=self.subdirectory,
            data_files=self.data_files,
            features=self.features,
            split=split_name,
        )
        return dataset.with_format("arrow")[:]


def read_layout(source: HubSource, repository_directory: Path) -> DatasetLayout:
    """Apply `source` to the `CARD_FILES` in `repository_directory`. Raise `ValueError` for a wrong config."""
    if source.files or source.folder:
        data_files = {split_name: [pattern] for split_name, pattern in source.files.items()}
        return DatasetLayout(source.config, source.folder, data_files or None)

    from datasets.data_files import sanitize_patterns
    from datasets.info import DatasetInfosDict
    from datasets.utils.metadata import MetadataConfigs

    card = _read_card(repository_directory)
    configs = MetadataConfigs.from_dataset_card_data(card)
    config_names = list(configs) or [_DEFAULT_CONFIG_NAME]
    config_name = source.config or configs.get_default_config_name() or _DEFAULT_CONFIG_NAME
    if config_name not in config_names:
        suggestion = suggest_choices(config_name, config_names)
        raise ValueError(f"it has no config '{config_name}'; set the key config. {suggestion}")
    if not configs or any("data_dir" in config or "data_files" not in config for config in configs.values()):
        # `datasets` inspects the directories of all such configs, so it needs the whole repository.
        return DatasetLayout(source.config)
    dataset_info = DatasetInfosDict.from_dataset_card_data(card).get(config_name)
    return DatasetLayout(
        config_name,
        data_files=sanitize_patterns(configs[config_name]["data_files"]),
        features=dataset_info.features if dataset_info else None,
    )


def _read_card(repository_directory: Path) -> Any:
    from huggingface_hub import DatasetCardData, metadata_load

    metadata: dict[str, Any] = {}
    if (readme_path := repository_directory / _README_FILE).is_file():
        metadata |= metadata_load(readme_path) or {}
    if (standalone_path := repository_directory / _STANDALONE_METADATA_FILE).is_file():
        metadata |= yaml.safe_load(standalone_path.read_bytes()) or {}
    return DatasetCardData(**metadata, ignore_metadata_errors=True)
