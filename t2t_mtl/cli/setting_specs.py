"""Descriptions of a command's settings, from which the flags and the settings reference are generated."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from t2t_mtl.config.base import ArgumentKind, SettingGroup, StrictModel

_METAVARS_BY_TYPE: dict[object, str] = {int: "N", float: "X", Path: "PATH"}


@dataclass(frozen=True, kw_only=True)
class SettingSpec:
    """One setting as the command line presents it."""

    name: str
    description: str
    group: SettingGroup
    argument_kind: ArgumentKind | None
    """None if the setting is only a flag."""
    metavar: str
    choices: tuple[str, ...]
    default_text: str
    """Empty if there is no default, or if the description states it."""
    is_required: bool
    is_boolean: bool
    is_multiple: bool
    is_python_only: bool
    """Whether the value is a Python object, which no flag or file can express."""

    @property
    def flag(self) -> str:
        return format_flag(self.name)


def format_flag(setting_name: str) -> str:
    return f"--{setting_name.replace('_', '-')}"


def build_setting_specs(config_class: type[StrictModel]) -> dict[SettingGroup, list[SettingSpec]]:
    """Return the settings of `config_class` by group, in display order. Empty groups are omitted."""
    specs_by_group: dict[SettingGroup, list[SettingSpec]] = {group: [] for group in SettingGroup}
    for name, field in config_class.model_fields.items():
        spec = _build_setting_spec(name, field)
        specs_by_group[spec.group].append(spec)
    return {group: specs for group, specs in specs_by_group.items() if specs}


def _build_setting_spec(name: str, field: FieldInfo) -> SettingSpec:
    value_type = next(_iterate_union_members(field.annotation))
    container_type = get_origin(value_type)
    element_annotation = get_args(value_type)[0] if container_type is list else value_type
    element_types = list(_iterate_union_members(element_annotation))
    literal_types = [element_type for element_type in element_types if get_origin(element_type) is Literal]
    choices = tuple(
        dict.fromkeys(value for literal_type in literal_types for value in get_args(literal_type))
    )
    if choices:
        metavar = "|".join(choices)
    elif container_type is dict:
        metavar = "TASK=X"
    elif container_type is list:
        metavar = _METAVARS_BY_TYPE.get(element_types[0], "NAME")
    else:
        metavar = _METAVARS_BY_TYPE.get(element_types[0], name.rpartition("_")[2].upper())
    return SettingSpec(
        name=name,
        description=field.description or "",
        group=_find_marker(field, SettingGroup) or SettingGroup.GENERAL,
        argument_kind=_find_marker(field, ArgumentKind),
        metavar=metavar,
        choices=choices,
        default_text=_format_default(field),
        is_required=field.is_required(),
        is_boolean=value_type is bool,
        is_multiple=container_type in (list, dict),
        is_python_only=value_type is Any,
    )


def _iterate_union_members(annotation: Any) -> Iterator[Any]:
    """Yield the types that `annotation` accepts, without aliases, `Annotated` metadata and None."""
    origin = get_origin(annotation)
    if isinstance(annotation, TypeAliasType):
        yield from _iterate_union_members(annotation.__value__)
    elif origin is Annotated:
        yield from _iterate_union_members(get_args(annotation)[0])
    elif origin in (Union, UnionType):
        for member in get_args(annotation):
            yield from _iterate_union_members(member)
    elif annotation is not NoneType:
        yield annotation


def _find_marker[Marker](field: FieldInfo, marker_class: type[Marker]) -> Marker | None:
    return next((marker for marker in field.metadata if isinstance(marker, marker_class)), None)


def _format_default(field: FieldInfo) -> str:
    if field.is_required() or field.default in (None, [], {}, ""):
        return ""
    if isinstance(field.default, bool):
        return "on" if field.default else "off"
    if isinstance(field.default, list):
        return " ".join(str(value) for value in field.default)
    return str(field.default)
