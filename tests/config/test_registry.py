import pytest

from t2t_mtl import UserError
from t2t_mtl.config.registry import (
    BACKBONE_SPECS,
    ENGINE_SPECS,
    FAMILY_SPECS,
    find_backbone_spec,
    import_object,
)

CLASS_PATHS = {
    *(spec.model_class_path for spec in FAMILY_SPECS.values()),
    *(spec.featurizer_class_path for spec in FAMILY_SPECS.values()),
    *(spec.sampler_class_path for spec in FAMILY_SPECS.values()),
    *(spec.class_path for spec in BACKBONE_SPECS.values()),
    *(spec.class_path for spec in ENGINE_SPECS.values()),
}


@pytest.mark.parametrize("class_path", sorted(CLASS_PATHS))
def test_registry_path_imports_class(class_path):
    assert isinstance(import_object(class_path), type)


@pytest.mark.parametrize(
    ("backbone_setting", "model_type", "expected_name"),
    [
        ("auto", "t5", "t5"),
        ("auto", "mt5", "t5"),
        ("auto", "bert", "transformers"),
        ("t5", "t5", "t5"),
        ("transformers", "mt5", "transformers"),
    ],
)
def test_find_backbone_spec_selects_by_setting(backbone_setting, model_type, expected_name):
    assert find_backbone_spec(backbone_setting, model_type).name == expected_name


def test_find_backbone_spec_rejects_unsupported_model_type():
    with pytest.raises(UserError, match="runs only the model types t5, mt5, not 'bert'"):
        find_backbone_spec("t5", "bert")
