"""The messages between the sweep and a worker. Each is one line of JSON."""

import json
from dataclasses import asdict, dataclass
from typing import Literal, Self

from t2t_mtl.runs.schema import JsonObject


@dataclass(frozen=True, kw_only=True)
class _Message:
    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, line: str) -> Self:
        return cls(**json.loads(line))


@dataclass(frozen=True, kw_only=True)
class JobRequest(_Message):
    settings: JsonObject
    """The fields of the config of `command`."""
    log_path: str
    command: Literal["train", "trial", "evaluate"] = "train"
    trial_path: str | None = None
    """The finished trial whose checkpoint replaces the training of this run."""
    metric_functions: str = ""
    """The result of `serialize_metric_functions`, in hexadecimal."""


@dataclass(frozen=True, kw_only=True)
class JobResponse(_Message):
    error_message: str | None = None
    has_diverged: bool = False
    is_worker_reusable: bool = True
    """False after an unexpected exception, which may have left the process in an invalid state."""
