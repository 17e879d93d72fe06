"""`Run.predictions`: the records of `predictions.jsonl` as a DataFrame, with the inputs of each example."""

import logging
from collections.abc import Iterator

import pandas as pd

from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.config.task import TaskState
from t2t_mtl.data.task import load_tasks
from t2t_mtl.errors import UserError
from t2t_mtl.runs.directory import Run, iterate_split_inputs
from t2t_mtl.runs.schema import JsonObject

logger = logging.getLogger(__name__)

_KEY_COLUMNS = ("task", "split", "index")
# Reserved even where the run has no such key, so that a column has one meaning in every run.
# fmt: off
_RECORD_COLUMNS = frozenset({
    *_KEY_COLUMNS, "template", "cluster", "prediction", "prediction_norm", "choice", "output",
    "probabilities", "log_likelihoods", "reference", "references", "loss",
})
# fmt: on
_INPUT_PREFIX = "input."


def build_prediction_table(run: Run) -> pd.DataFrame:
    """Return a row for each record. Its inputs are missing unless they are certain to be the scored ones."""
    records = run.read_predictions()
    if not records:
        return pd.DataFrame(columns=[*_KEY_COLUMNS, "prediction", "reference"])
    input_records = run.read_inputs() or _reload_inputs(run)
    inputs_by_key = {_get_key(record): record["inputs"] for record in input_records}
    inputs = pd.DataFrame([inputs_by_key.get(_get_key(record), {}) for record in records])
    inputs = inputs.rename(columns=_get_input_column_name)
    table = pd.DataFrame(records)
    key_columns = [name for name in (*_KEY_COLUMNS, "template") if name in table]
    return pd.concat([table[key_columns], inputs, table.drop(columns=key_columns)], axis=1)


def _get_key(record: JsonObject) -> tuple[object, ...]:
    return tuple(record[name] for name in _KEY_COLUMNS)


def _get_input_column_name(name: str) -> str:
    """Prefix a reserved name, and one that could equal the result of that."""
    return _INPUT_PREFIX + name if name.split(_INPUT_PREFIX)[-1] in _RECORD_COLUMNS else name


def _reload_inputs(run: Run) -> Iterator[JsonObject]:
    """Yield the input records of a run that stores none, from the splits that still have the stored hash."""
    for state in run.read_task_states().values():
        try:
            yield from _reload_task_inputs(run, state)
        except UserError as error:
            logger.warning("The predictions of %s lack inputs: %s", state.definition.name, error)


def _reload_task_inputs(run: Run, state: TaskState) -> Iterator[JsonObject]:
    config = run.config
    if isinstance(config, TrainConfig):
        config = config.model_copy(update={"exclude_overlap_with": []})
    name = state.definition.name
    [task] = load_tasks(config, config.eval_splits, {name: state}, [state.definition])
    stored_hashes = run.read_provenance().data_hashes[name]
    changed_splits = []
    for split, full_table in task.splits.items():
        table = full_table.sample_for_evaluation(config.eval_limit, is_legacy_run=config.is_legacy_run)
        if table.fingerprint == stored_hashes.get(split):
            yield from iterate_split_inputs(table, split)
        else:
            changed_splits.append(split)
    if changed_splits:
        raise UserError(f"the {' and '.join(changed_splits)} data differs from what {run.path} scored.")
