"""Read the files of runs on which their scores do not depend."""

import logging
from collections.abc import Callable
from typing import cast

from t2t_mtl.errors import UserError
from t2t_mtl.reporting.curves import TrainLog
from t2t_mtl.runs.directory import AUDIT_FILE, Run
from t2t_mtl.runs.schema import JsonObject

logger = logging.getLogger(__name__)


class RunFileReader:
    """Caches what it reads, and adds a message to `warnings` for each damaged file."""

    def __init__(self, warnings: list[str]):
        self._warnings = warnings
        self._contents: dict[tuple[Run, object], object] = {}

    def read_content[ContentT](self, run: Run, read_file: Callable[[Run], ContentT]) -> ContentT | None:
        """Return `read_file(run)`, or None if it raises `UserError`."""
        key = (run, read_file)
        if key not in self._contents:
            try:
                self._contents[key] = read_file(run)
            except UserError as error:
                self._contents[key] = None
                self._warnings.append(f"Omitted: {error}")
                logger.warning("%s", self._warnings[-1])
        return cast("ContentT | None", self._contents[key])


def read_conflict_records(run: Run) -> list[JsonObject]:
    """Return the measurements of `run` that have a pair of tasks."""
    return [record for record in run.conflict if len(record["tasks"]) > 1]


def read_log(run: Run) -> TrainLog:
    return run.log


def read_audit(run: Run) -> list[JsonObject]:
    """Return no records for a run of `evaluate`, which has no audit."""
    return run.audit if (run.path / AUDIT_FILE).exists() else []


def read_error_examples(run: Run) -> list[JsonObject]:
    return run.mistakes
