"""The argument parser, generated from the settings classes."""

import argparse
import shutil
import textwrap
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from t2t_mtl import __version__
from t2t_mtl.cli.command_table import COMMANDS, Command
from t2t_mtl.cli.setting_specs import SettingSpec, build_setting_specs, format_flag
from t2t_mtl.config.base import ArgumentKind, SettingGroup, StrictModel, load_yaml, validate_config
from t2t_mtl.config.trainer_arguments import find_trainer_equivalent
from t2t_mtl.errors import UserError, suggest_choices

PROGRAM_NAME = "t2t-mtl"
_HELP_COLUMN = 32
# The namespace key of the positional values of a setting that is also a flag starts with this.
_POSITIONAL_PREFIX = "positional:"


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse_arguments(arguments: Sequence[str]) -> tuple[str, StrictModel]:
    """Return the command's name and its settings. Flags override the `--config` file."""
    normalized_arguments = [_normalize_flag(argument) for argument in arguments]
    namespace, unknown_arguments = _build_parser().parse_known_args(normalized_arguments)
    flag_values = vars(namespace)
    command_name = flag_values.pop("command")
    config_path = flag_values.pop("config", None)
    if unknown_arguments:
        raise UserError(_format_unknown_argument(unknown_arguments[0], command_name))

    values = _merge_positional_values(flag_values)
    source_name = "Settings"
    if config_path:
        file_values = {str(key).replace("-", "_"): value for key, value in load_yaml(config_path).items()}
        values = file_values | values
        source_name = f"Settings ({config_path} and flags)"
    return command_name, validate_config(COMMANDS[command_name].config_class, values, source_name)


def _normalize_flag(argument: str) -> str:
    """Replace underscores by hyphens in the name of a flag, but not in its value."""
    if not argument.startswith("--"):
        return argument
    name, separator, value = argument.partition("=")
    return name.replace("_", "-") + separator + value


def _merge_positional_values(flag_values: dict[str, Any]) -> dict[str, Any]:
    """Return `flag_values` with each setting's positional values placed before those of its flag."""
    values = {key: value for key, value in flag_values.items() if not key.startswith(_POSITIONAL_PREFIX)}
    for key, positional_values in flag_values.items():
        if key.startswith(_POSITIONAL_PREFIX) and positional_values:
            name = key.removeprefix(_POSITIONAL_PREFIX)
            values[name] = positional_values + values.get(name, [])
    return values


def _format_unknown_argument(argument: str, command_name: str) -> str:
    argument = argument.partition("=")[0]
    message = f"`{PROGRAM_NAME} {command_name}` does not accept {argument}."
    if not argument.startswith("-"):
        return message
    setting_names = COMMANDS[command_name].config_class.model_fields
    if equivalent := find_trainer_equivalent(argument.lstrip("-").replace("-", "_"), setting_names):
        return f"{message} {equivalent.format_hint(format_flag(equivalent.setting_name))}"
    return f"{message} {suggest_choices(argument, map(format_flag, setting_names))}"


def _build_parser() -> _ArgumentParser:
    parser = _ArgumentParser(
        prog=PROGRAM_NAME,
        description="A text-to-text multi-task benchmark suite.",
        epilog=f"Run `{PROGRAM_NAME} COMMAND --help` for a command's settings and examples.",
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM_NAME} {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, title="commands", metavar="COMMAND")
    for command_name, command in COMMANDS.items():
        specs_by_group = build_setting_specs(command.config_class)
        command_parser = subparsers.add_parser(
            command_name,
            help=_escape_help(command.description),
            usage=_format_usage(specs_by_group),
            description=textwrap.fill(command.description, max(shutil.get_terminal_size().columns - 2, 40)),
            epilog=_format_examples(command_name, command),
            formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=_HELP_COLUMN),
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
            add_help=False,
        )
        _add_settings(command_parser, specs_by_group)
    return parser


def _format_usage(specs_by_group: dict[SettingGroup, list[SettingSpec]]) -> str:
    """Return a usage line with only the positional and the required settings."""
    positional_parts: list[str] = []
    required_parts = []
    for specs in specs_by_group.values():
        for spec in specs:
            value = f"{spec.metavar} ..." if spec.is_multiple else spec.metavar
            if spec.argument_kind and spec.is_required:
                positional_parts.insert(0, value)
            elif spec.argument_kind:
                positional_parts.append(f"[{value}]")
            elif spec.is_required:
                required_parts.append(f"{spec.flag} {value}")
    return " ".join(["%(prog)s", *positional_parts, *required_parts, "[options]"])


def _format_examples(command_name: str, command: Command) -> str:
    lines = [f"  {PROGRAM_NAME} {command_name} {arguments}" for arguments in command.examples]
    return "\n".join(["Examples:", *lines])


def _add_settings(
    parser: argparse.ArgumentParser, specs_by_group: dict[SettingGroup, list[SettingSpec]]
) -> None:
    """Add an argument for each setting. Values stay strings, for the settings class to validate."""
    general_section = parser.add_argument_group(SettingGroup.GENERAL.value)
    general_section.add_argument("-h", "--help", action="help", help="show this help and exit")
    general_section.add_argument(
        "--config", type=Path, metavar="PATH", help="YAML file of settings; flags override it"
    )
    for group, specs in specs_by_group.items():
        section = general_section if group is SettingGroup.GENERAL else parser.add_argument_group(group.value)
        # argparse assigns positional values in the order of these calls, so the required ones come first.
        for spec in sorted(specs, key=lambda spec: not spec.is_required):
            if spec.argument_kind:
                _add_positional(section, spec)
            if spec.argument_kind is not ArgumentKind.POSITIONAL and not spec.is_python_only:
                _add_flag(section, spec)


def _add_positional(section: argparse._ArgumentGroup, spec: SettingSpec) -> None:
    if spec.argument_kind is ArgumentKind.POSITIONAL_OR_FLAG:
        help_text = f"the same as {spec.flag}"
        section.add_argument(_POSITIONAL_PREFIX + spec.name, nargs="*", metavar=spec.metavar, help=help_text)
    elif spec.choices:
        section.add_argument(spec.name, choices=spec.choices, help=_format_help(spec))
    else:
        # Optional for argparse, because the value may come from the `--config` file.
        value_count = "*" if spec.is_multiple else "?"
        section.add_argument(spec.name, nargs=value_count, metavar=spec.metavar, help=_format_help(spec))


def _add_flag(section: argparse._ArgumentGroup, spec: SettingSpec) -> None:
    help_text = _format_help(spec)
    if spec.is_boolean:
        section.add_argument(spec.flag, action=argparse.BooleanOptionalAction, help=help_text)
    elif not spec.is_multiple:
        section.add_argument(spec.flag, metavar=spec.metavar, help=help_text)
    elif spec.choices:
        # argparse prints the metavar of a list twice, which is too long for a list of choices.
        help_text = f"{help_text}; choices: {', '.join(spec.choices)}"
        section.add_argument(spec.flag, nargs="+", action="extend", metavar="NAME", help=help_text)
    else:
        section.add_argument(spec.flag, nargs="+", action="extend", metavar=spec.metavar, help=help_text)


def _format_help(spec: SettingSpec) -> str:
    default_suffix = f" (default: {spec.default_text})" if spec.default_text else ""
    return _escape_help(spec.description + default_suffix)


def _escape_help(text: str) -> str:
    """Escape `text` for argparse, which applies %-formatting to help strings."""
    return text.replace("%", "%%")
