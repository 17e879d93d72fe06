"""The base class of all typed records, and YAML loading with errors that name the file and the key."""

import reprlib
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Any, TypeAliasType, get_args

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from t2t_mtl.config.trainer_arguments import find_trainer_equivalent
from t2t_mtl.errors import UserError, suggest_choices

MAX_YAML_SIZE = 1_000_000
"""The limit in bytes of a YAML file, and in characters of its content once aliases are expanded."""
_MAX_REPORTED_ERROR_COUNT = 5
_MAX_MESSAGE_PART_LENGTH = 600


class SettingRole(Enum):
    """How the package treats a setting. A field declares its roles as `Annotated` metadata."""

    EXECUTION = auto()
    """Changes where or how a run executes, but not what it computes, so it is no part of its identity."""
    HARDWARE = auto()
    """Depends on the machine, so a command that loads a run's model does not inherit it from the run."""
    MEASUREMENT = auto()
    """Selects what is measured, and does not affect the model or its predictions."""
    COMPARED_SEPARATELY = auto()
    """Is no hyperparameter of a method: a leaderboard aggregates over it, or compares what it resolves to."""
    MULTI_TASK = auto()
    """Has an effect only with several tasks, so a single-task baseline resets it to its default."""
    BACKBONE = auto()
    """Applies only to a family with a pretrained backbone."""
    THROUGHPUT = auto()
    """Changes the time per token, so a sweep's dry run times each of its values separately."""
    TRIAL_SELECTION = auto()
    """Locates the data of few-shot trials or selects which trials run, and changes no trial's result."""


class SettingGroup(Enum):
    """The section that lists a setting in `--help` and in the settings reference, in display order."""

    GENERAL = "General"
    DATA = "Tasks and data"
    TABLE = "Table"
    FILE_FORMAT = "File format"
    MODEL = "Model"
    PROMPTS = "Prompts and labels"
    OPTIMIZATION = "Optimization"
    MULTI_TASK = "Task mixing and gradient balancing"
    NUMERIC = "Numeric family"
    BUDGET = "Labeling budget"
    READOUT = "Readouts"
    PROTOCOL = "Few-shot protocol"
    DECODING = "Decoding"
    EVALUATION = "Evaluation"
    CONFLICT = "Gradient conflict"
    STUDY_OVERRIDES = "Overrides of the study file"
    HARDWARE = "Speed and memory"
    OUTPUT = "Output"


class ArgumentKind(Enum):
    """Marks a setting that the command line accepts as a positional argument."""

    POSITIONAL = auto()
    POSITIONAL_OR_FLAG = auto()


class StrictModel(BaseModel):
    """An immutable record that rejects unknown keys, so that a mistyped key cannot select a default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def find_settings(cls, *roles: SettingRole) -> set[str]:
        """Return the names of the fields that declare at least one of `roles`."""
        return {
            name for name, field in cls.model_fields.items() if any(role in field.metadata for role in roles)
        }

    def find_non_default_fields(self, *names: str) -> list[str]:
        """Return those of `names` whose value differs from the field's default."""
        fields = type(self).model_fields
        return [name for name in names if getattr(self, name) != fields[name].default]


def get_literal_values(alias: TypeAliasType) -> tuple[Any, ...]:
    """Return the values of a `type Name = Literal[...]` alias."""
    return get_args(alias.__value__)


class _StringScalarLoader(yaml.BaseLoader):
    """Leaves scalars as strings for pydantic to convert, so that the label `no` never becomes `False`."""

    def construct_scalar(self, node: Any) -> Any:
        is_null = node.style is None and node.value in ("", "null", "~")
        return None if is_null else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:  # noqa: FBT001, FBT002
        seen_keys = set()
        for key_node, _ in node.value:
            if isinstance(key_node, yaml.ScalarNode) and key_node.value in seen_keys:
                raise yaml.MarkedYAMLError(
                    problem=f"the key '{key_node.value}' occurs twice", problem_mark=key_node.start_mark
                )
            seen_keys.add(str(key_node.value))
        return super().construct_mapping(node, deep)


def load_yaml(path: Path) -> dict[str, Any]:
    """Return the top-level mapping of the YAML file at `path`. Every scalar is a string or None."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_YAML_SIZE + 1)
        if len(data) > MAX_YAML_SIZE:
            raise UserError(
                f"{path} is larger than the limit of {MAX_YAML_SIZE:,} bytes for a YAML file. Keep rows in a "
                "table file."
            )
        content = yaml.load(data, _StringScalarLoader)
        if _compute_expanded_size(content, {}) > MAX_YAML_SIZE:
            raise UserError(
                f"The aliases of {path} expand to more than {MAX_YAML_SIZE:,} characters. Use fewer."
            )
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line_suffix = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{path}{line_suffix} is not valid YAML: {_truncate_message(str(error.problem))}."
        ) from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to be a task or settings file.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must contain lines of the form 'key: value'.")
    return content


def _compute_expanded_size(value: Any, sizes_by_id: dict[int, int]) -> int:
    """Count the characters and nodes of `value`, an aliased node each time, in time linear in the file."""
    if not isinstance(value, dict | list):
        return len(value or "") + 1
    if id(value) not in sizes_by_id:
        children = [*value, *value.values()] if isinstance(value, dict) else value
        sizes_by_id[id(value)] = 1 + sum(_compute_expanded_size(child, sizes_by_id) for child in children)
    return sizes_by_id[id(value)]


def validate_config[Model: BaseModel](
    model: type[Model], values: Mapping[str, Any], source_name: str
) -> Model:
    """Return `values` as a `model`, or raise one `UserError` with `source_name` and the invalid values."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        messages = [
            _truncate_message(_format_validation_error(details, model))
            for details in error.errors()[:_MAX_REPORTED_ERROR_COUNT]
        ]
        if error.error_count() > len(messages):
            messages.append(f"There are {error.error_count() - len(messages):,} more errors.")
        raise UserError(f"{source_name}: {' '.join(messages)}") from error


def _truncate_message(message: str) -> str:
    """Remove the middle of a long `message`, where a key or a value of the file is quoted."""
    if len(message) <= 2 * _MAX_MESSAGE_PART_LENGTH:
        return message
    return f"{message[:_MAX_MESSAGE_PART_LENGTH]} ... {message[-_MAX_MESSAGE_PART_LENGTH:]}"


def _format_validation_error(details: Mapping[str, Any], model: type[BaseModel]) -> str:
    # The location also contains the tag of the union member, which is not a key of the file.
    key = ".".join(str(part) for part in details["loc"]).replace("source.files", "source")
    match details["type"]:
        case "missing":
            return f"'{key}' is required."
        case "extra_forbidden":
            is_top_level = len(details["loc"]) == 1
            hint = f" {_suggest_key(key, model)}" if is_top_level else ""
            return f"'{key}' is not a known key.{hint}"
        case "value_error":
            message = str(details["ctx"]["error"])
            return f"{key}: {message}" if key else message
        case _:
            requirement = details["msg"].removeprefix("Input ")
            return f"'{key}' {requirement}, but is {reprlib.repr(details['input'])}."


def _suggest_key(key: str, model: type[BaseModel]) -> str:
    if equivalent := find_trainer_equivalent(key, model.model_fields):
        return equivalent.format_hint(equivalent.setting_name)
    return suggest_choices(key, model.model_fields)
