"""The construction of the featurizer of a model family."""

from t2t_mtl.config.registry import import_object
from t2t_mtl.config.settings import DataSettings, TrainConfig
from t2t_mtl.data.features.base import Featurizer
from t2t_mtl.data.task import Task
from t2t_mtl.pretrained.model_source import ModelSource


def build_training_featurizer(
    tasks: list[Task], config: TrainConfig, source: ModelSource | None
) -> Featurizer:
    """Return the featurizer with which `config` trains on `tasks`.

    For a family with a backbone, it holds the tokenizer of `source`, extended by the characters of the
    training targets and by `config.add_characters`. For the numeric family, `source` is None and it holds the
    schema that is fitted to the train splits.
    """
    return _get_featurizer_class(config).create_for_training(tasks, config, source)


def load_featurizer(tasks: list[Task], settings: DataSettings, source: ModelSource) -> Featurizer:
    """Return the featurizer that is stored with the checkpoint `source`, to evaluate or predict `tasks`."""
    return _get_featurizer_class(settings).from_pretrained(source, tasks, settings)


def _get_featurizer_class(settings: DataSettings) -> type[Featurizer]:
    return import_object(settings.family_spec.featurizer_class_path)
