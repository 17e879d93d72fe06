"""The templates of promptsource (Bach et al. 2022), read from its YAML files without importing its code."""

import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from jinja2 import StrictUndefined, TemplateError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from t2t_mtl.config.base import load_yaml
from t2t_mtl.config.task import TaskDefinition
from t2t_mtl.data.prompting.templates import Cells, Prompt
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.errors import UserError, get_first_line

INSTALL_COMMAND = "pip install --no-deps --ignore-requires-python promptsource==0.2.3"
# An environment that uv created has no pip.
UV_INSTALL_COMMAND = "uv pip install --no-deps promptsource==0.2.3"
SELECTION_HINT = "list only the other templates under multiprompt.templates in the task file"
_SEPARATOR = "|||"
# Replaces the separator during rendering, so that a cell which contains the separator cannot split the text.
_SEPARATOR_SENTINEL = uuid.uuid4().hex
_CHOICES_VARIABLE = "answer_choices"


def _find_most_frequent(items: Sequence[Any]) -> list[Any] | None:
    counts = Counter(items)
    return [item for item, count in counts.items() if count == max(counts.values())] or None


_JINJA_ENVIRONMENT = ImmutableSandboxedEnvironment(undefined=StrictUndefined)
_JINJA_ENVIRONMENT.globals["zip"] = zip
# promptsource's `choice` is random. A fixed element keeps a row's text the same in every run.
_JINJA_ENVIRONMENT.filters.update(
    choice=_JINJA_ENVIRONMENT.filters["first"], most_frequent=_find_most_frequent
)


class TemplateRenderError(UserError):
    """A template raised an error for a row."""


class PromptsourceTemplate:
    """One entry of a templates.yaml file: a Jinja template that renders an input and a target."""

    def __init__(self, entry: Mapping[str, Any], path: Path):
        self.name: str = entry["name"]
        self.jinja_source: str = entry["jinja"]
        self.choices_source: str = entry["answer_choices"] or ""
        self.error_context = f"The template '{self.name}' in {path}"
        self.is_original_task = str(entry["metadata"]["original_task"]).lower() == "true"
        self._jinja_template, self._choices_template = (
            _JINJA_ENVIRONMENT.from_string(source.replace(_SEPARATOR, _SEPARATOR_SENTINEL))
            for source in (self.jinja_source, self.choices_source)
        )
        syntax_tree = _JINJA_ENVIRONMENT.parse(self.jinja_source)
        self.variable_names = meta.find_undeclared_variables(syntax_tree)
        self.choice_variable_names = meta.find_undeclared_variables(
            _JINJA_ENVIRONMENT.parse(self.choices_source)
        )
        self.literal_text = "".join(node.data for node in syntax_tree.find_all(nodes.TemplateData))
        self.applies_to_all_rows = _has_unconditional_input(syntax_tree)
        self.answer_choices: list[str] | None = None
        """The answer choices, if they are the same for all rows."""
        if not self.choice_variable_names:
            self.answer_choices = self.render_choices({})

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (TemplateError, TypeError, ArithmeticError, ValueError, LookupError) as error:
            raise TemplateRenderError(
                f"{self.error_context} cannot be rendered ({get_first_line(error)}). Add each column that it "
                f"reads to the task's inputs, or {SELECTION_HINT}."
            ) from error

    def render_choices(self, row: Mapping[str, Any]) -> list[str] | None:
        if self.answer_choices or not self.choices_source:
            return self.answer_choices
        with self._translate_errors():
            return _split_parts(self._choices_template.render(row))

    def _generate_chunks(self, row: Mapping[str, Any]) -> Iterator[str]:
        choices = self.render_choices(row) if _CHOICES_VARIABLE in self.variable_names else None
        return self._jinja_template.generate(row, answer_choices=choices)

    def render_example(self, row: Mapping[str, Any]) -> list[str]:
        """Return `[input, target]` for `row`, or `[""]` if the template does not apply to it."""
        with self._translate_errors():
            return _split_parts("".join(self._generate_chunks(row)))

    def render_input(self, row: Mapping[str, Any]) -> str:
        """Return the text before the separator, or "" if there is none. The target is not evaluated."""
        text = ""
        with self._translate_errors():
            for chunk in self._generate_chunks(row):
                text += chunk
                if _SEPARATOR_SENTINEL in chunk:
                    return _split_parts(text)[0]
        return ""


def _split_parts(text: str) -> list[str]:
    return [part.strip() for part in text.split(_SEPARATOR_SENTINEL)]


def _has_unconditional_input(syntax_tree: nodes.Template) -> bool:
    """Return whether the separator, and some text before it, are outside of every conditional block."""
    text = "".join(
        node.data
        for statement in syntax_tree.body
        if isinstance(statement, nodes.Output)
        for node in statement.nodes
        if isinstance(node, nodes.TemplateData)
    )
    input_text, separator, _ = text.partition(_SEPARATOR)
    return bool(separator and input_text.strip())


def nest_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return `row` with each dotted column name as nested records, as in the data set that it came from."""
    record: dict[Any, Any] = {}
    for name, value in row.items():
        *parent_keys, key = (int(part) if part.isdecimal() else part for part in name.split("."))
        parent = record
        for parent_key in parent_keys:
            if not isinstance(parent.get(parent_key), dict):
                parent[parent_key] = {}
            parent = parent[parent_key]
        parent[key] = value
    return {str(key): value for key, value in record.items()}


class PromptsourcePrompt(Prompt):
    """The input side of a template. It is rendered with a constant target, so it cannot leak the label."""

    def __init__(
        self,
        template: PromptsourceTemplate,
        task: TaskDefinition,
        optional_columns: Sequence[str],
        *,
        restores_integers: bool,
    ):
        """With `restores_integers`, a whole number that the table readers parsed as a float is an integer."""
        self._label_placeholders: dict[str, object] = {task.target: 0}
        if task.references:
            self._label_placeholders[task.references] = ["0"]
        variable_names = template.variable_names - {*self._label_placeholders, _CHOICES_VARIABLE}
        if not variable_names and not template.choice_variable_names:
            raise UserError(
                f"{template.error_context} uses no input, so every example would have the same text. Put a "
                f"column name in double braces, as in {{{{{task.inputs[0]}}}}}."
            )
        self.template = template
        self.columns = task.prompt_columns
        self.optional_columns = optional_columns
        self._parsed_columns = set(task.types) if restores_integers else set()
        self.fingerprint = repr(
            (template.jinja_source, template.answer_choices or template.choices_source or None)
        )
        self.literal_text = template.literal_text.replace(_SEPARATOR, "")
        self.has_options = bool(task.choices or (task.classes and template.choice_variable_names))
        self.option_columns = task.choices
        if task.classes:
            self.option_columns = [name for name in self.columns if name in template.choice_variable_names]

    def _format_column(self, name: str, column: pa.ChunkedArray) -> list[Any]:
        """Keep numbers and lists, with which a template can compute."""
        missing_text = "" if name in self.optional_columns else self.missing_text
        values = [missing_text if value is None else value for value in column.to_pylist()]
        if name not in self._parsed_columns:
            return values
        return [int(value) if isinstance(value, float) and value.is_integer() else value for value in values]

    def _build_variables(self, cells: Cells) -> dict[str, Any]:
        return nest_columns({**cells, **self._label_placeholders})

    def render_input(self, cells: Cells) -> str:
        return self.template.render_input(self._build_variables(cells))

    def render_options(self, table: SplitTable) -> list[list[str]]:
        task = table.task
        if not self.template.choices_source:
            return table.choices
        option_counts = map(len, table.choices) if task.choices else [len(task.classes)] * len(table)
        row_options = []
        for cells, option_count in zip(self.format_cells(table.table), option_counts, strict=True):
            options = self.template.render_choices(self._build_variables(cells)) or []
            # A multiple-choice row may have fewer options than the template provides for.
            if len(options) < option_count or (task.classes and len(options) > option_count):
                raise UserError(
                    f"{self.template.error_context} gives {len(options)} answer choices for an example of "
                    f"{task.name} that has {option_count}. Correct it, or {SELECTION_HINT}."
                )
            row_options.append(options[:option_count])
        return row_options

    def compute_applicable_mask(self, table: pa.Table) -> np.ndarray:
        if self.template.applies_to_all_rows:
            return super().compute_applicable_mask(table)
        return np.array([bool(self.render_input(cells)) for cells in self.format_cells(table)], bool)

    def describe_template(self) -> dict[str, object]:
        variables = {**self._label_placeholders, _CHOICES_VARIABLE: self.template.answer_choices}
        description: dict[str, object] = {
            "jinja_template": self.template.jinja_source,
            "jinja_variables": variables,
        }
        if self.template.choice_variable_names:
            description["jinja_answer_choices"] = self.template.choices_source
        return description


def load_templates(dataset_name: str, templates_directory: Path | None) -> list[PromptsourceTemplate]:
    """Return the templates of `dataset_name`, such as `glue/rte`, sorted by name.

    If `templates_directory` is None, read those of the installed promptsource package.
    """
    path = (templates_directory or _get_installed_templates_directory()) / dataset_name / "templates.yaml"
    if not path.is_file():
        raise UserError(
            f"There is no file {path}. Correct --templates-dir, or omit it and run `{INSTALL_COMMAND}`."
        )
    try:
        templates = [PromptsourceTemplate(entry, path) for entry in load_yaml(path)["templates"].values()]
    except (KeyError, TypeError, AttributeError, TemplateError) as error:
        raise UserError(
            f"{path} is not a promptsource template file that can be used ({get_first_line(error)})."
        ) from error
    return sorted(templates, key=lambda template: template.name)


def _get_installed_templates_directory() -> Path:
    package_spec = find_spec("promptsource")
    if package_spec is None or not package_spec.submodule_search_locations:
        raise UserError(
            f"multiprompt needs promptsource's templates. Run `{INSTALL_COMMAND}` (in a uv environment: "
            f"`{UV_INSTALL_COMMAND}`), or pass --templates-dir."
        )
    return Path(package_spec.submodule_search_locations[0], "templates")
