import pytest

from t2t_mtl import EvaluateConfig, FewshotConfig, TaskonomyConfig, TrainConfig, UserError
from t2t_mtl.cli.command_table import COMMANDS
from t2t_mtl.config.base import SettingRole, validate_config
from t2t_mtl.config.settings import ConflictSettings, PredictionSettings
from t2t_mtl.config.trainer_arguments import TRAINER_EQUIVALENTS

CONFLICT_SETTINGS = " ".join(ConflictSettings.model_fields)


def build_train_config(**settings):
    return validate_config(TrainConfig, {"tasks": ["demo"], **settings}, "Settings")


# The roles decide which stored runs and trials are reused, so a change here changes their identities.
@pytest.mark.parametrize(
    ("config_class", "role", "expected_names"),
    [
        (
            TrainConfig,
            SettingRole.EXECUTION,
            "log_dir name data_dir templates_dir micro_batch_tokens checkpoint_every shard "
            "activation_checkpointing trackers engine model_revision exclude_overlap_with",
        ),
        (
            TrainConfig,
            SettingRole.MEASUREMENT,
            f"eval_splits eval_templates eval_untrained conflict_every conflict_steps {CONFLICT_SETTINGS}",
        ),
        (EvaluateConfig, SettingRole.MEASUREMENT, f"eval_splits eval_templates conflict {CONFLICT_SETTINGS}"),
        (TrainConfig, SettingRole.COMPARED_SEPARATELY, "seed tasks eval_tasks model add_characters"),
        (EvaluateConfig, SettingRole.COMPARED_SEPARATELY, "seed tasks eval_tasks model"),
        (
            TrainConfig,
            SettingRole.MULTI_TASK,
            f"mixing temperature mixing_limit small_task_epochs balancer cagrad_c "
            f"loss_weights {CONFLICT_SETTINGS}",
        ),
        (
            TrainConfig,
            SettingRole.BACKBONE,
            "dropout reset_decoder add_characters head_lr_factor standardize_targets backbone model_revision "
            "optimizer balance_classes small_task_epochs lora_rank lora_alpha lora_dropout lora_modules "
            "shots shot_seed smooth_labels rank_tokens",
        ),
        (
            TrainConfig,
            SettingRole.THROUGHPUT,
            "model family balancer precision max_input_tokens backbone engine "
            "optimizer lora_rank lora_modules shots",
        ),
        (PredictionSettings, SettingRole.HARDWARE, "precision micro_batch_tokens engine"),
        (FewshotConfig, SettingRole.EXECUTION, "data_dir log_dir micro_batch_tokens engine model_revision"),
        (FewshotConfig, SettingRole.TRIAL_SELECTION, "table responses target hold_out methods"),
    ],
)
def test_find_settings_returns_fields_with_role(config_class, role, expected_names):
    assert config_class.find_settings(role) == set(expected_names.split())


def test_find_settings_unites_roles():
    names = TrainConfig.find_settings(SettingRole.HARDWARE, SettingRole.COMPARED_SEPARATELY)
    assert names == {
        "precision",
        "micro_batch_tokens",
        "engine",
        "seed",
        "tasks",
        "eval_tasks",
        "model",
        "add_characters",
    }


@pytest.mark.parametrize(
    ("settings", "expected_values"),
    [
        ({"family": "heads"}, {"prompt_style": "canonical"}),
        ({"family": "heads", "prompt_style": "default"}, {"prompt_style": "default"}),
        ({"prompt_style": "multiprompt"}, {"label_style": "multiprompt"}),
        ({"family": "numeric", "lr": 0.5}, {"steps": 500, "lr": 0.5, "grad_clip": 0}),
        ({"family": "numeric", "shared_depth": "2"}, {"steps": 2000, "lr": 0.01, "grad_clip": 0}),
    ],
)
def test_train_config_applies_dependent_defaults(settings, expected_values):
    assert build_train_config(**settings).model_dump(include=set(expected_values)) == expected_values


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"family": "numeric", "backbone": "transformers"}, "no pretrained backbone. Leave out backbone"),
        ({"family": "numeric", "dropout": 0.1}, "Leave out dropout"),
        ({"family": "numeric", "mixing": "proportional"}, "Leave out mixing"),
        ({"family": "numeric", "prompt_style": "canonical"}, "reads no text"),
        ({"family": "numeric", "precision": "bf16"}, "double precision"),
        ({"family": "decoders", "conflict_decoder": True}, "shares no decoder"),
        ({"mixing_limit": 100}, "no effect on equal mixing"),
        ({"lora_alpha": 8}, "Set lora_rank too"),
        ({"early_stopping": 2, "eval_every": 0}, "early_stopping needs dev scores"),
        ({"early_stopping": 2, "select": "last"}, "Leave out select"),
        ({"shared_depth": 2}, "shared_depth belongs to the numeric family"),
        ({"family": ["heads"]}, "'family' should be 'text-to-text', 'decoders', 'heads' or 'numeric'"),
        ({"backbone": "bert"}, "'backbone' should be 'auto', 't5' or 'transformers'"),
        ({"engine": "compiled"}, "'engine' should be 'auto', 'eager' or 'static'"),
    ],
)
def test_train_config_rejects_unsupported_settings(settings, expected_message):
    with pytest.raises(UserError, match=expected_message):
        build_train_config(**settings)


@pytest.mark.parametrize(
    ("settings", "expected_reason"),
    [
        ({"family": "numeric"}, "numeric family"),
        ({"backbone": "transformers"}, "transformers backbone"),
        ({"shard": True}, "--shard"),
        ({"activation_checkpointing": True}, "--activation-checkpointing"),
    ],
)
def test_static_engine_limitation_is_reported_without_error(settings, expected_reason):
    config = build_train_config(engine="static", **settings)
    assert expected_reason in config.find_static_engine_limitation()


@pytest.mark.parametrize("settings", [{}, {"backbone": "t5"}, {"family": "heads"}, {"family": "decoders"}])
def test_static_engine_limitation_is_none_for_native_backbone(settings):
    assert build_train_config(**settings).find_static_engine_limitation() is None


def test_model_defaults_replace_only_unset_fields():
    config = build_train_config(lr=5e-4).apply_model_defaults({"lr": 1.0, "head_lr_factor": 2.0})
    assert (config.lr, config.head_lr_factor) == (5e-4, 2.0)


@pytest.mark.parametrize("command_name", COMMANDS)
def test_command_with_precision_accepts_backbone_and_engine(command_name):
    setting_names = set(COMMANDS[command_name].config_class.model_fields)
    assert "precision" not in setting_names or {"backbone", "engine"} <= setting_names


def test_network_settings_pass_only_explicit_values_to_train():
    config = TaskonomyConfig(tasks=["demo"], budget=1, steps=7, engine="static", backbone="transformers")
    expected_config = build_train_config(
        steps=7, engine="static", backbone="transformers", eval_every=0, conflict_every=0, family="heads"
    )
    assert config.build_train_config(family="heads") == expected_config


def test_network_settings_inherit_bounds_from_train():
    with pytest.raises(UserError, match="'steps' should be greater than or equal to 1"):
        validate_config(FewshotConfig, {"tasks": ["demo"], "steps": 0}, "Settings")


def test_trainer_equivalents_name_existing_settings():
    setting_names = {equivalent.setting_name for equivalent in TRAINER_EQUIVALENTS.values()}
    assert setting_names <= set(TrainConfig.model_fields)
