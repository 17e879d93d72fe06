"""The one construction path from settings to a model of the right family."""

from t2t_mtl.config.registry import import_object
from t2t_mtl.config.settings import PredictionSettings, TrainConfig
from t2t_mtl.data.features.base import Featurizer
from t2t_mtl.data.task import Task, get_training_tasks
from t2t_mtl.models.families.base import MultiTaskModel
from t2t_mtl.pretrained.model_settings import select_backbone_spec
from t2t_mtl.pretrained.model_source import ModelSource


def build_training_model(
    tasks: list[Task], config: TrainConfig, featurizer: Featurizer, source: ModelSource | None
) -> MultiTaskModel:
    """Build the initial model, on the host, for those of `tasks` that have a train split."""
    model_class: type[MultiTaskModel] = import_object(config.family_spec.model_class_path)
    model = model_class.create_for_training(get_training_tasks(tasks), config, featurizer, source)
    return _record_backbone(model, config, source)


def load_model(
    tasks: list[Task], settings: PredictionSettings, featurizer: Featurizer, source: ModelSource
) -> MultiTaskModel:
    """Load a trained model on the host. `settings.family` must be the family of `source`."""
    model_class: type[MultiTaskModel] = import_object(settings.family_spec.model_class_path)
    return _record_backbone(
        model_class.from_pretrained(source, tasks, featurizer, settings), settings, source
    )


def _record_backbone(
    model: MultiTaskModel, settings: PredictionSettings, source: ModelSource | None
) -> MultiTaskModel:
    if source is not None and settings.family_spec.has_backbone:
        model.backbone_name = select_backbone_spec(settings, source).name
    return model
