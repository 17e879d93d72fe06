"""Python functions as metrics. A task file names one as `python:NAME@DIGEST`, and never contains code.

The name resolves only in a process that passed the function to `make_task`, and in its sweep workers.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from t2t_mtl.config.metric import CALLABLE_PREFIX, get_callable_name
from t2t_mtl.errors import UserError, get_first_line
from t2t_mtl.fingerprint import compute_sha256

type MetricFunction = Callable[[list[Any], list[Any]], Any]

_DEFAULT_NAME = "custom"
_NAME_PATTERN = re.compile(r"\w[\w.-]*")
_DIGEST_LENGTH = 8
_ENTRY_EXAMPLE = '{"function": ..., "higher_is_better": True}'
_REFERENCE_PARAMETERS = {"references", "reference", "refs", "y_true", "labels", "targets", "gold", "expected"}
_PREDICTION_PARAMETERS = {"predictions", "prediction", "preds", "y_pred", "outputs", "predicted"}
_PROBABILITY_PARAMETERS = {"y_score", "y_prob", "y_proba", "probabilities"}

_functions_by_entry_name: dict[str, Callable[..., Any]] = {}


def register_metric_entries(entries: Any) -> Any:
    """Return the argument `metrics` of `make_task` as data, with each function replaced by its name."""
    if callable(entries) or isinstance(entries, Mapping):
        entries = [entries]
    if not isinstance(entries, list | tuple):
        return entries
    stored_entries = []
    names: set[str] = set()
    for index, entry in enumerate(entries):
        function, keys = _split_entry(entry)
        if function is None:
            stored_entries.append(entry)
            continue
        entry_name = _register_function(function, keys.pop("name", None))
        name = get_callable_name(entry_name)
        if name in names:
            raise UserError(f"metrics has two functions named '{name}'. Give one entry another \"name\".")
        if index == 0 and "higher_is_better" not in keys:
            raise UserError(f"The primary metric {name} needs a direction. Pass it as {_ENTRY_EXAMPLE}.")
        names.add(name)
        stored_entries.append({"name": entry_name, **keys} if keys else entry_name)
    return stored_entries


def _split_entry(entry: Any) -> tuple[Callable[..., Any] | None, dict[str, Any]]:
    """Return the function of `entry`, if it has one, and its other keys."""
    if callable(entry):
        return entry, {}
    if isinstance(entry, Mapping):
        for key in ("function", "name"):
            if callable(entry.get(key)):
                return entry[key], {name: value for name, value in entry.items() if name != key}
    return None, {}


def _register_function(function: Callable[..., Any], name: str | None) -> str:
    # `functools.partial` stores the function that it wraps in `func`.
    inner_function = getattr(function, "func", function)
    if name is None:
        name = getattr(inner_function, "__name__", type(function).__name__).replace("<lambda>", _DEFAULT_NAME)
    if not _NAME_PATTERN.fullmatch(str(name)):
        raise UserError(f"The metric name '{name}' may contain only letters, digits and _ . -. Change it.")
    _bind_arguments(function, name)
    entry_name = f"{CALLABLE_PREFIX}{name}@{_compute_function_digest(function, inner_function)}"
    _functions_by_entry_name[entry_name] = function
    return entry_name


def _compute_function_digest(function: Callable[..., Any], inner_function: Callable[..., Any]) -> str:
    """Hash the code and the values that `function` uses, so that an edited metric starts a new run."""
    from datasets.fingerprint import Hasher  # datasets is slow to import.

    parts = [getattr(inner_function, "__qualname__", type(function).__qualname__)]
    # An object that cannot be pickled may raise any exception.
    with suppress(Exception):
        parts.append(Hasher.hash(function))
    # An importable function is pickled by its name alone.
    with suppress(OSError, TypeError):
        parts.append(inspect.getsource(inner_function))
    return compute_sha256(*parts, length=_DIGEST_LENGTH)


def _bind_arguments(function: Callable[..., Any], name: str) -> MetricFunction:
    """Return `function` with the parameters `(predictions, references)`, in whichever order it names them."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # A compiled function may have no signature.
        return function
    parameters = signature.parameters
    if "predictions" in parameters and "references" in parameters:
        return lambda predictions, references: function(predictions=predictions, references=references)
    first_name, second_name, *_ = *parameters, "", ""
    if _PROBABILITY_PARAMETERS & {first_name, second_name}:
        raise UserError(
            f"The metric {name} takes probabilities, but a function receives predictions. Use the built-in "
            "auc or log_loss, or the probabilities in Run.predictions."
        )
    try:
        signature.bind([], [])
    except TypeError as error:
        raise UserError(f"The metric {name} must accept (predictions, references): {error}.") from error
    if first_name in _REFERENCE_PARAMETERS or second_name in _PREDICTION_PARAMETERS:
        return lambda predictions, references: function(references, predictions)
    return function


def get_metric_function(entry_name: str) -> MetricFunction:
    name = get_callable_name(entry_name)
    if entry_name not in _functions_by_entry_name:
        raise UserError(
            f"The metric {name} is a Python function, which this process does not have. Call make_task with "
            f"the function and use the path that it returns, or remove {entry_name} from the task file."
        )
    return _bind_arguments(_functions_by_entry_name[entry_name], name)


def serialize_metric_functions() -> bytes:
    """Return the registered functions for a child process. One that cannot be pickled is sent as an error."""
    if not _functions_by_entry_name:
        return b""
    import dill

    payloads: dict[str, bytes | str] = {}
    for entry_name, function in _functions_by_entry_name.items():
        try:
            payloads[entry_name] = dill.dumps(function, recurse=True)
        except Exception as error:  # Pickling may raise any exception.
            payloads[entry_name] = get_first_line(error)
    return dill.dumps(payloads)


def restore_metric_functions(payload: bytes) -> None:
    """Register the functions that the parent process passed as `serialize_metric_functions()`."""
    if not payload:
        return
    import dill

    for entry_name, function_payload in dill.loads(payload).items():
        _functions_by_entry_name[entry_name] = _load_function(function_payload)


def _load_function(payload: bytes | str) -> Callable[..., Any]:
    """Unpickle a function. A failure is raised when it is called, because most runs do not use it."""
    import dill

    reason = payload
    if isinstance(payload, bytes):
        try:
            return dill.loads(payload)
        except Exception as error:  # Unpickling imports modules, which may raise any exception.
            reason = get_first_line(error)

    def raise_error(*_arguments: object) -> None:
        raise UserError(f"a sweep worker cannot receive it: {reason!s}")

    return raise_error
