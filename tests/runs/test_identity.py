from typing import Annotated

import pytest
from pydantic import create_model

from t2t_mtl import EvaluateConfig, Run, TrainConfig, UserError
from t2t_mtl.commands.run_writer import RunWriter
from t2t_mtl.commands.runtime import prepare_tasks
from t2t_mtl.config.base import SettingRole
from t2t_mtl.runs.identity import compute_default_directory
from t2t_mtl.runs.schema import Provenance

TASKS = ["glue/rte"]
PROVENANCE = Provenance(
    task_definitions={"glue/rte": {"name": "glue/rte", "kind": "classification"}},
    prompt_hashes={"glue/rte": "0123"},
    data_hashes={"glue/rte": {"train": "4567", "test": "89ab"}},
    model={"revision": "cdef", "seen_benchmarks": False},
)
# All expected names in this file were computed by release 0.3.0.
DEFAULT_TRAIN_NAME = "train-rte-bd531624"


class ExtendedTrainConfig(TrainConfig):
    """The settings of a hypothetical later release."""

    adapter_rank: int = 0
    adapter_scale: float = 1.0
    prefetch_count: Annotated[int, SettingRole.EXECUTION] = 2


def compute_name(config_class, **settings):
    return compute_default_directory(config_class(tasks=TASKS, **settings), PROVENANCE).name


@pytest.mark.parametrize(
    ("config_class", "settings", "expected_name"),
    [
        (TrainConfig, {}, DEFAULT_TRAIN_NAME),
        (TrainConfig, {"engine": "eager", "micro_batch_tokens": 64, "name": "other"}, DEFAULT_TRAIN_NAME),
        (TrainConfig, {"train_limit": 50, "add_characters": "é"}, "train-rte-c8cfd838"),
        (
            TrainConfig,
            {
                "family": "heads",
                "steps": 20,
                "balancer": "pcgrad",
                "loss_weights": {"glue/rte": 0.5},
                "precision": "bf16",
            },
            "train-rte-965e4ae3",
        ),
        (TrainConfig, {"family": "numeric"}, "train-rte-4ec8e1a3"),
        (TrainConfig, {"family": "numeric", "shared_depth": 2}, "train-rte-89659f51"),
        (EvaluateConfig, {}, "evaluate-rte-7f547721"),
        (EvaluateConfig, {"conflict": True, "scoring": "rank", "eval_limit": 5}, "evaluate-rte-1fdd9147"),
    ],
)
def test_default_directory_matches_release_0_3(config_class, settings, expected_name):
    assert compute_name(config_class, **settings) == expected_name


def test_default_directory_depends_on_protocol():
    provenance = PROVENANCE.model_copy(update={"protocol": 2})
    assert compute_default_directory(TrainConfig(tasks=TASKS), provenance).name != DEFAULT_TRAIN_NAME


def test_run_writer_resolves_default_directory_without_creating_it():
    config = TrainConfig(tasks=["demo/y2"], family="numeric", conflict_every=0)
    writer = RunWriter(prepare_tasks(config, ["train", "dev", "test"]))
    assert writer.provenance.protocol == 2
    assert writer.run.path == compute_default_directory(writer.config, writer.provenance)
    assert not writer.run.path.exists()


def test_later_setting_changes_directory_only_when_not_default():
    assert compute_name(ExtendedTrainConfig) == DEFAULT_TRAIN_NAME
    assert compute_name(ExtendedTrainConfig, adapter_rank=0) == DEFAULT_TRAIN_NAME
    assert compute_name(ExtendedTrainConfig, prefetch_count=8) == DEFAULT_TRAIN_NAME
    assert compute_name(ExtendedTrainConfig, adapter_rank=8) != DEFAULT_TRAIN_NAME
    assert compute_name(TrainConfig, backbone="transformers") != DEFAULT_TRAIN_NAME


def test_default_directory_is_independent_of_field_order():
    reversed_fields = {
        name: (field.annotation, field) for name, field in reversed(ExtendedTrainConfig.model_fields.items())
    }
    # The fields of the last base class are declared first.
    reversed_base = create_model("ReversedBase", **reversed_fields)
    reordered_class = create_model("ReorderedConfig", __base__=(ExtendedTrainConfig, reversed_base))
    assert list(reordered_class.model_fields) == list(reversed_fields)
    settings = {"adapter_rank": 8, "adapter_scale": 2.0}
    assert compute_name(reordered_class) == DEFAULT_TRAIN_NAME
    assert compute_name(reordered_class, **settings) == compute_name(ExtendedTrainConfig, **settings)


def test_stored_run_is_reusable_unless_later_setting_differs(tmp_path):
    run = Run(tmp_path / "run")
    with run.lock_directory(TrainConfig(tasks=TASKS, train_limit=50), PROVENANCE):
        pass
    run.validate_reusable(ExtendedTrainConfig(tasks=TASKS, train_limit=50, prefetch_count=8), PROVENANCE)
    with pytest.raises(UserError, match="adapter_rank is unset there and 8 here"):
        run.validate_reusable(ExtendedTrainConfig(tasks=TASKS, train_limit=50, adapter_rank=8), PROVENANCE)
    with pytest.raises(UserError, match="train_limit is 50 there and None here"):
        run.validate_reusable(TrainConfig(tasks=TASKS), PROVENANCE)
