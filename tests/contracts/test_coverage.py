"""A new registry entry is either part of the contract suite, or fails one of these tests."""

from t2t_mtl.config.registry import BACKBONE_SPECS, ENGINE_SPECS, Architecture
from t2t_mtl.pretrained.architectures import find_architecture
from tests.contracts.implementations import DEVICE_TYPES, list_implementations
from tests.contracts.training_case import HEAD_CONFIGS, TEXT_FAMILIES
from tests.support.architectures import ARCHITECTURES
from tests.support.models import T5_VARIANTS


def test_every_backbone_and_engine_runs_on_every_device():
    for device_type in DEVICE_TYPES:
        implementations = [entry for entry in list_implementations() if entry.device_type == device_type]
        assert {entry.backbone_name for entry in implementations} == set(BACKBONE_SPECS)
        assert {entry.engine_name for entry in implementations} == set(ENGINE_SPECS)


def test_every_model_type_has_a_tiny_checkpoint():
    named_types = {model_type for spec in BACKBONE_SPECS.values() for model_type in spec.model_types or ()}
    assert named_types <= {variant.model_type for variant in T5_VARIANTS.values()} | set(ARCHITECTURES)


def test_every_architecture_has_a_tiny_checkpoint():
    assert {find_architecture({"model_type": model_type}) for model_type in ARCHITECTURES} == set(
        Architecture
    )


def test_every_text_family_has_a_training_case():
    assert set(HEAD_CONFIGS) == set(TEXT_FAMILIES)
