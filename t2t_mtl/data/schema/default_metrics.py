"""The metrics of a user's task, and their options, where the task file omits them."""

from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.metrics.entities import parse_tag_scheme
from t2t_mtl.metrics.registry import get_builtin_specs, validate_metric_options

# Class probabilities cost one decoder position per label.
_MAX_CLASS_COUNT_FOR_PROBABILITIES = 20
_METRIC_KEYS = ("metrics", "positive_class", "macro_f1", "case_sensitive")


def get_default_metrics(task: TaskDefinition) -> list[str]:
    match task.kind_spec.target_type:
        case "class" if len(task.classes) <= _MAX_CLASS_COUNT_FOR_PROBABILITIES:
            return ["accuracy", "f1", "auc", "log_loss"]
        case "class":
            return ["accuracy", "f1"]
        case "number":
            return ["r2", "rmse", "spearman"]
        case "choice":
            return ["accuracy", "accuracy_norm", "log_loss"]
        case "label_set":
            return ["micro_f1", "macro_f1", "accuracy"]
        case "tags" if parse_tag_scheme(task.label_names).has_entities:
            return ["f1", "precision", "recall", "accuracy"]
        case "tags":
            return ["accuracy", "em"]
        case _ if task.kind == "span":
            return ["token_f1", "em"]
        case _:
            return ["chrf", "em"]


def infer_metric_keys(task: TaskDefinition) -> dict[str, object]:
    """Return the keys that determine how a user's task is scored. `task.label_names` must be resolved.

    Without `macro_f1` and `case_sensitive`, `f1` and `em` have the definitions of GLUE and decaNLP.
    """
    validate_metric_options(task)
    keys: dict[str, object] = {"metrics": task.metrics or get_default_metrics(task)}
    task = task.model_copy(update=keys)
    is_f1_specified = task.positive_class is not None or "macro_f1" in task.model_fields_set
    if "f1" in task.metric_names and len(task.classes) == 2 and not is_f1_specified:
        keys["macro_f1"] = True
    has_case_option = any(spec.can_be_case_sensitive for spec in get_builtin_specs(task))
    if task.has_text_target and has_case_option and task.case_sensitive is None:
        keys["case_sensitive"] = True
    return keys


def inherit_metric_keys(task: TaskDefinition, trained_definition: TaskDefinition) -> dict[str, object]:
    """Return the keys that determine how `task` is scored: those of the run, unless the file changes them."""
    trained_keys = {name: getattr(trained_definition, name) for name in _METRIC_KEYS}
    stated_names = task.find_non_default_fields(*_METRIC_KEYS)
    if all(getattr(task, name) == trained_keys[name] for name in stated_names):
        return trained_keys
    inherited_keys = {
        "labels": trained_definition.labels | task.labels,
        "metrics": task.metrics or trained_definition.metrics,
    }
    return infer_metric_keys(task.model_copy(update=inherited_keys))
