"""The values that distinguish one method from another: all that determines a model except seed and tasks."""

from collections.abc import Collection

from t2t_mtl.config.base import SettingRole
from t2t_mtl.config.settings import RunSettings, TrainConfig
from t2t_mtl.runs.discovery import RunResult
from t2t_mtl.runs.lineage import is_selected_on_dev
from t2t_mtl.runs.schema import JsonObject

ANCESTORS_KEY = "ancestors"
_NON_HYPERPARAMETER_ROLES = (SettingRole.EXECUTION, SettingRole.MEASUREMENT, SettingRole.COMPARED_SEPARATELY)
# These affect the reported model only if dev scores select it.
_CHECKPOINT_SELECTION_SETTINGS = {"eval_every", "eval_limit"}


def collect_hyperparameters(result: RunResult, config: RunSettings) -> JsonObject:
    """Return the hyperparameters of `result`, with the settings of `config`.

    Initial weights that other runs produced differ by seed, so the settings of those runs identify them.
    """
    checkpoint = result.evaluation.model.revision
    if result.ancestors:
        _, first_provenance = result.ancestors[-1]
        checkpoint = first_provenance.model.revision
    elif result.study.stages:
        checkpoint = result.study.method_id
    ancestors = [
        _collect_settings(ancestor_config)
        | {
            "protocol": provenance.protocol,
            "training_data": {
                task_name: [hashes["train"], provenance.prompt_hashes.get(task_name)]
                for task_name, hashes in provenance.data_hashes.items()
                if "train" in hashes
            },
        }
        for ancestor_config, provenance in result.ancestors
    ]
    return _collect_settings(config) | {
        "checkpoint": checkpoint,
        "added_characters": result.evaluation.added_characters,
        "protocol": result.provenance.protocol,
        ANCESTORS_KEY: ancestors,
    }


def omit_hyperparameters(hyperparameters: JsonObject, omitted_names: Collection[str]) -> JsonObject:
    """Return `hyperparameters` without `omitted_names`, which are removed from the ancestors too."""
    values = {name: value for name, value in hyperparameters.items() if name not in omitted_names}
    ancestors = values.get(ANCESTORS_KEY, [])
    return values | {ANCESTORS_KEY: [omit_hyperparameters(ancestor, omitted_names) for ancestor in ancestors]}


def _collect_settings(config: RunSettings) -> JsonObject:
    excluded_settings = config.find_settings(*_NON_HYPERPARAMETER_ROLES)
    if not isinstance(config, TrainConfig):
        # It is the seed of such a run.
        excluded_settings |= {"shot_seed"}
    if not isinstance(config, TrainConfig) or not is_selected_on_dev(config):
        excluded_settings |= _CHECKPOINT_SELECTION_SETTINGS
    return config.model_dump(mode="json", exclude=excluded_settings)
