"""File access and helpers that all benchmark parsers share."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from t2t_mtl.config.data_source import RawFileSource

type Row = dict[str, Any]


@dataclass
class BenchmarkDirectory:
    """The directory of a benchmark's original files. It tracks the read position for error messages."""

    path: Path
    raw_files: RawFileSource
    class_names: list[str]
    input_names: list[str]
    current_location: str = ""
    """The file, and the line if it is known, that was read last."""

    def read_text(self, file_name: str) -> str:
        file_path = self.path / file_name
        self.current_location = str(file_path)
        return file_path.read_text(encoding="utf-8-sig")

    def iterate_lines(self, file_name: str, *, include_blank: bool = False) -> Iterator[str]:
        file_path = self.path / file_name
        for line_number, line in enumerate(self.read_text(file_name).split("\n"), 1):
            self.current_location = f"{file_path}, line {line_number}"
            if include_blank or line.strip():
                yield line

    def iterate_json_lines(self, file_name: str) -> Iterator[Row]:
        return map(json.loads, self.iterate_lines(file_name))

    def iterate_blocks(self, file_name: str) -> Iterator[list[str]]:
        """Yield the groups of stripped lines that blank lines separate."""
        block: list[str] = []
        for line in self.iterate_lines(file_name, include_blank=True):
            if line.strip():
                block.append(line.strip())
            elif block:
                yield block
                block = []
        if block:
            yield block


type Parser = Callable[[BenchmarkDirectory, str], Iterator[Row]]
"""Yields the task's rows, given the directory and the task file's name for a split (usually a file name).

A parser raises `ValueError` or another built-in error for malformed data. The caller adds the location.
"""


def collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def get_class_id(label: str, class_names: list[str]) -> int:
    if label not in class_names:
        raise ValueError(f"the label '{label}' is not one of {', '.join(class_names)}")
    return class_names.index(label)
