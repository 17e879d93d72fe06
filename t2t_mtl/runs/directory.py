"""The run directory: its files, and the checks that keep one run from overwriting another."""

import csv
import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

import numpy as np
import yaml
from filelock import FileLock, Timeout

from t2t_mtl.atomic_write import PARTIAL_SUFFIX, open_atomic_path, remove_path, write_text
from t2t_mtl.config.base import load_yaml, validate_config
from t2t_mtl.config.protocol import LEGACY_PROTOCOL
from t2t_mtl.config.settings import EvaluateConfig, RunSettings, TrainConfig
from t2t_mtl.config.task import TaskState
from t2t_mtl.errors import UserError
from t2t_mtl.metrics.task_scores import StoredScoreTable
from t2t_mtl.pretrained.model_source import COEFFICIENTS_FILE, MODEL_DIRECTORY_NAME
from t2t_mtl.runs.identity import find_provenance_difference, find_setting_differences, get_command
from t2t_mtl.runs.schema import EvaluationRecord, JsonObject, Provenance, StoredRecord

if TYPE_CHECKING:
    import pandas as pd

    from t2t_mtl.data.split_table import SplitTable

FORMAT_VERSION = 1
CONFIG_FILE = "config.yaml"
PROVENANCE_FILE = "provenance.json"
EVALUATION_FILE = "evaluation.json"
AUDIT_FILE = "audit.json"
PREDICTIONS_FILE = "predictions.jsonl"
INPUTS_FILE = "inputs.jsonl.gz"
ROW_SCORES_FILE = "row_scores.npz"
ERROR_EXAMPLES_FILE = "mistakes.jsonl"
TRAIN_LOG_FILE = "train_log.csv"
CONFLICT_FILE = "conflict.jsonl"
CONFLICT_PLOT_FILE = "conflict.png"
CHECKPOINT_FILE = "checkpoint.safetensors"
STEP_MODELS_DIRECTORY_NAME = "models"
STUDY_FILE = "study.json"
LOCK_FILE = ".lock"
_PREDICTIONS_SIZE_KEY = "predictions_bytes"
_INPUTS_COMPRESSION_LEVEL = 3
_LOG_DIR_HINT = "Pass a different --log-dir."

# By split, then by task. `None` stands for a metric that has no row scores.
type RowScoreTable = Mapping[str, Mapping[str, np.ndarray | None]]


@dataclass(frozen=True)
class Run:
    """A run directory. `evaluation.json` is written last, so a run that has it is complete.

    The properties are the public API: they read a file on each access, and all but `predictions` return its
    JSON content as stored.
    """

    path: Path

    @property
    def is_started(self) -> bool:
        return (self.path / CONFIG_FILE).is_file() and (self.path / PROVENANCE_FILE).is_file()

    @property
    def is_finished(self) -> bool:
        return self.is_started and (self.path / EVALUATION_FILE).is_file()

    @property
    def has_progress(self) -> bool:
        """Whether the run holds results or weights, which starting it again would discard."""
        return self.is_finished or self.checkpoint_path.exists() or self.model_directory.exists()

    @property
    def has_only_checkpoint(self) -> bool:
        """Whether training stopped before it wrote `model_directory`, and left a checkpoint."""
        return self.checkpoint_path.exists() and not self.model_directory.exists()

    @property
    def model_directory(self) -> Path:
        return self.path / MODEL_DIRECTORY_NAME

    @property
    def checkpoint_path(self) -> Path:
        return self.path / CHECKPOINT_FILE

    @property
    def conflict_plot_path(self) -> Path:
        return self.path / CONFLICT_PLOT_FILE

    @property
    def config(self) -> RunSettings:
        config_class = TrainConfig if self.provenance.get("command") == "train" else EvaluateConfig
        config_path = self.path / CONFIG_FILE
        config: RunSettings = validate_config(config_class, load_yaml(config_path), str(config_path))
        provenance = self.read_provenance()
        model_protocol = provenance.model.protocol or provenance.protocol
        return config.copy_with_protocols(protocol=provenance.protocol, model_protocol=model_protocol)

    @property
    def protocol(self) -> int:
        """The protocol under which the run was started."""
        return self.read_provenance().protocol

    @property
    def provenance(self) -> JsonObject:
        return self._read_json(PROVENANCE_FILE)

    @property
    def evaluation(self) -> JsonObject:
        return self._read_json(EVALUATION_FILE)

    @property
    def scores(self) -> StoredScoreTable:
        """By split, task and metric, with the counts `n` and `invalid` after the metrics."""
        return self.evaluation["scores"]

    @property
    def audit(self) -> list[JsonObject]:
        return self._read_json(AUDIT_FILE)["tasks"]

    @property
    def conflict(self) -> list[JsonObject]:
        """One record for each gradient conflict measurement."""
        return self._read_json_lines(CONFLICT_FILE)

    @property
    def predictions(self) -> "pd.DataFrame":
        """The records of `predictions.jsonl`, with the input columns of each example."""
        from t2t_mtl.runs.prediction_table import build_prediction_table  # pandas is slow to import.

        return build_prediction_table(self)

    @property
    def mistakes(self) -> list[JsonObject]:
        """The error examples in `mistakes.jsonl`."""
        return self._read_json_lines(ERROR_EXAMPLES_FILE)

    @property
    def log(self) -> dict[str, np.ndarray]:
        """The columns of the training log, with NaN for an empty cell."""
        if not (self.path / TRAIN_LOG_FILE).is_file():
            return {}
        with self._translate_read_errors(TRAIN_LOG_FILE) as path:
            header, *rows = csv.reader(path.read_text("utf-8").splitlines())
            columns = zip(header, *rows, strict=True)
            return {name: np.array([cell or "nan" for cell in cells], float) for name, *cells in columns}

    @property
    def coefficients(self) -> JsonObject | None:
        """The coefficients of a numeric model, or `None` for any other family."""
        path = self.model_directory / COEFFICIENTS_FILE
        return json.loads(path.read_bytes()) if path.is_file() else None

    def get_step_model_directory(self, step: int) -> Path:
        """Return the directory of the model that is best for some tasks, if that is not `model_directory`."""
        return self.path / STEP_MODELS_DIRECTORY_NAME / f"step-{step}"

    def read_provenance(self) -> Provenance:
        return self._read_record(Provenance, PROVENANCE_FILE)

    def read_evaluation(self) -> EvaluationRecord:
        return self._read_record(EvaluationRecord, EVALUATION_FILE)

    def read_predictions(self) -> list[JsonObject]:
        return self._read_json_lines(PREDICTIONS_FILE)

    def read_inputs(self) -> list[JsonObject]:
        """Return the `task`, `split`, `index` and `inputs` of each scored example, if the run stores them."""
        return self._read_json_lines(INPUTS_FILE)

    def read_task_states(self) -> dict[str, TaskState]:
        """Return each task's state. A run of `evaluate` stores only the definitions."""
        stored_states = self.read_evaluation().task_states
        audited_rates = {}
        if self.protocol == LEGACY_PROTOCOL:
            # Its task states lack the missing rates. A run of `evaluate` has no audit.
            with suppress(UserError):
                audited_rates = {record["task"]: record.get("missing", {}) for record in self.audit}
        task_states = {}
        for task_name, definition in self.read_provenance().task_definitions.items():
            values = {"definition": definition, "missing_rates": audited_rates.get(task_name, {})}
            values |= stored_states.get(task_name, {})
            task_states[task_name] = validate_config(TaskState, values, str(self.path))
        return task_states

    def read_row_scores(self, split: str) -> dict[str, np.ndarray] | None:
        """Return the row scores of `split` by task, or `None` if they are missing or stale.

        They are stale if `predictions.jsonl` exists with a size other than the one recorded with them.
        """
        if not (self.path / ROW_SCORES_FILE).is_file():
            return None
        predictions_path = self.path / PREDICTIONS_FILE
        with self._translate_read_errors(ROW_SCORES_FILE) as path, np.load(path) as arrays:
            if predictions_path.exists() and predictions_path.stat().st_size != arrays[_PREDICTIONS_SIZE_KEY]:
                return None
            prefix = f"{split}/"
            keys = [key for key in arrays if key.startswith(prefix)]
            return {key.removeprefix(prefix): arrays[key].astype(float) for key in keys}

    @contextmanager
    def _translate_read_errors(self, file_name: str) -> Iterator[Path]:
        path = self.path / file_name
        try:
            yield path
        except (OSError, ValueError, KeyError, EOFError, BadZipFile, zlib.error, csv.Error) as error:
            raise UserError(f"{path} is missing or damaged. Restore it, or use another directory.") from error

    def _read_json_lines(self, file_name: str) -> list[JsonObject]:
        with self._translate_read_errors(file_name) as path:
            if not path.is_file():
                return []
            content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            # Parsing one array is faster than parsing each line.
            return json.loads(b"[%b]" % b",".join(content.splitlines()))

    def _read_json(self, file_name: str) -> JsonObject:
        with self._translate_read_errors(file_name) as path:
            content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or content.get("format") != FORMAT_VERSION:
            raise UserError(f"{path} is not in format {FORMAT_VERSION}. A newer t2t-mtl may read it.")
        return content

    def _read_record[RecordT: StoredRecord](self, record_class: type[RecordT], file_name: str) -> RecordT:
        source_name = f"{self.path / file_name} is damaged"
        return validate_config(record_class, self._read_json(file_name), source_name)

    def validate_reusable(self, config: RunSettings, provenance: Provenance | None = None) -> None:
        """Raise `UserError` unless the directory is missing, empty, or holds the run that `config` specifies.

        If `provenance` is given, the stored tasks, prompts, data and model must match it too.
        """
        if not self.is_started:
            if self.path.exists() and (not self.path.is_dir() or self._has_unrelated_files()):
                raise UserError(f"{self.path} exists and is not a t2t-mtl run directory. {_LOG_DIR_HINT}")
            return
        stored_config = self.config
        stored_command = get_command(stored_config)
        if stored_command != get_command(config):
            raise UserError(f"{self.path} holds a run of `t2t-mtl {stored_command}`. {_LOG_DIR_HINT}")
        if differences := find_setting_differences(stored_config, config):
            description = "; ".join(differences.values())
            raise UserError(f"{self.path} holds a run with other settings: {description}. {_LOG_DIR_HINT}")
        if provenance is not None:
            self._validate_provenance(provenance)

    def _validate_provenance(self, provenance: Provenance) -> None:
        stored_provenance = self.read_provenance()
        if stored_provenance.protocol == LEGACY_PROTOCOL != provenance.protocol and not self.has_progress:
            return
        if difference := find_provenance_difference(stored_provenance, provenance):
            raise UserError(f"{self.path} holds a run whose {difference}. {_LOG_DIR_HINT}")

    def _has_unrelated_files(self) -> bool:
        # A process killed inside `lock_directory`, before it writes `config.yaml`, leaves these files. A
        # sweep writes `study.json` before the run starts.
        stale_paths = [self.path / LOCK_FILE, self.path / STUDY_FILE, *self._find_partial_files()]
        if (self.path / LOCK_FILE).exists():
            stale_paths.append(self.path / PROVENANCE_FILE)
        return any(path not in stale_paths for path in self.path.iterdir())

    def _find_partial_files(self) -> list[Path]:
        return list(self.path.glob(f".*{PARTIAL_SUFFIX}"))

    @contextmanager
    def lock_directory(self, config: RunSettings, provenance: Provenance) -> Iterator[None]:
        """Create and lock the directory, validate its contents, and store `config` and `provenance`."""
        lock = FileLock(self.path / LOCK_FILE)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout as error:
            raise UserError(
                f"Another run is using {self.path}. Wait for it, or pass a different --log-dir."
            ) from error
        except OSError as error:
            raise UserError(f"Cannot write in {self.path}: {error.strerror}. {_LOG_DIR_HINT}") from error
        try:
            self.validate_reusable(config, provenance)
            for path in self._find_partial_files():
                remove_path(path)
            self._write_json(PROVENANCE_FILE, {"command": get_command(config), **provenance.to_dict()})
            config_text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
            write_text(self.path / CONFIG_FILE, config_text)
            yield
        finally:
            lock.release()

    def write_audit(self, records: Sequence[Mapping[str, Any]]) -> None:
        self._write_json(AUDIT_FILE, {"tasks": records})

    def write_conflict(self, records: Sequence[Mapping[str, Any]]) -> None:
        if records:
            self._write_json_lines(CONFLICT_FILE, records)

    def write_log(
        self, log_rows: Sequence[Mapping[str, Any]], conflict_records: Sequence[Mapping[str, Any]]
    ) -> None:
        """Write the training log, whose columns are the union of the rows' keys, and the conflict records."""
        self.write_conflict(conflict_records)
        column_names = list(dict.fromkeys(name for row in log_rows for name in row))
        buffer = io.StringIO()
        writer = csv.DictWriter(buffer, column_names, lineterminator="\n")
        writer.writeheader()
        writer.writerows(log_rows)
        write_text(self.path / TRAIN_LOG_FILE, buffer.getvalue())

    def write_row_scores(self, row_scores: RowScoreTable) -> None:
        """Store `row_scores` in single precision, with the current size of `predictions.jsonl`."""
        arrays: dict[str, Any] = {
            f"{split}/{task_name}": scores.astype(np.float32)
            for split, scores_by_task in row_scores.items()
            for task_name, scores in scores_by_task.items()
            if scores is not None
        }
        arrays[_PREDICTIONS_SIZE_KEY] = (self.path / PREDICTIONS_FILE).stat().st_size
        with open_atomic_path(self.path / ROW_SCORES_FILE) as temporary_path:
            np.savez_compressed(temporary_path, **arrays)

    def write_results(
        self,
        evaluation: EvaluationRecord,
        *,
        predictions: Iterable[JsonObject],
        row_scores: RowScoreTable,
        error_examples: Iterable[JsonObject],
        inputs: Iterable[JsonObject] = (),
    ) -> None:
        """Write the result files, which marks the run as finished, and then delete the checkpoint."""
        self._write_json_lines(PREDICTIONS_FILE, predictions)
        self._write_inputs(inputs)
        self._write_json_lines(ERROR_EXAMPLES_FILE, error_examples)
        self.write_row_scores(row_scores)
        self._write_json(EVALUATION_FILE, evaluation.to_dict())
        remove_path(self.checkpoint_path)

    def _write_inputs(self, records: Iterable[JsonObject]) -> None:
        content = "".join(json.dumps(record) + "\n" for record in records).encode()
        with open_atomic_path(self.path / INPUTS_FILE) as temporary_path:
            # Without a timestamp, equal runs have equal files.
            temporary_path.write_bytes(gzip.compress(content, _INPUTS_COMPRESSION_LEVEL, mtime=0))

    def _write_json_lines(self, file_name: str, records: Iterable[Mapping[str, Any]]) -> None:
        lines = [json.dumps(record, allow_nan=False) + "\n" for record in records]
        write_text(self.path / file_name, "".join(lines))

    def _write_json(self, file_name: str, content: JsonObject) -> None:
        text = json.dumps({"format": FORMAT_VERSION, **content}, indent=1, allow_nan=False)
        write_text(self.path / file_name, text + "\n")


def iterate_split_inputs(table: "SplitTable", split: str) -> Iterator[JsonObject]:
    """Yield the lines of `inputs.jsonl.gz` for the rows of `table`."""
    rows = table.table.select(table.task.prompt_columns).to_pylist()
    for index, inputs in zip(table.row_indices.tolist(), rows, strict=True):
        yield {"task": table.task.name, "split": split, "index": index, "inputs": inputs}


def find_run(model: str) -> Run | None:
    """Return the run whose directory, model directory or checkpoint is the `--model` value `model`."""
    path = Path(model).expanduser().resolve()
    if path.parent.name == STEP_MODELS_DIRECTORY_NAME and Run(path.parent.parent).is_started:
        return Run(path.parent.parent)
    for run in (Run(path), Run(path.parent)):
        if run.is_started and path in (run.path, run.model_directory, run.checkpoint_path):
            return run
    return None
