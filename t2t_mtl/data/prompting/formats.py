"""Resolution of a prompt style and a label style to the formats in which a task is presented."""

import string
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from t2t_mtl.config.settings import DataSettings
from t2t_mtl.config.task import MULTIPROMPT, Multiprompt, PromptStyle, TaskDefinition
from t2t_mtl.data.prompting.promptsource import (
    SELECTION_HINT,
    PromptsourcePrompt,
    PromptsourceTemplate,
    TemplateRenderError,
    load_templates,
    nest_columns,
)
from t2t_mtl.data.prompting.serializers import SERIALIZER_CLASSES, Serializer
from t2t_mtl.data.prompting.templates import BinEdges, Prompt, TaskFilePrompt, encode_index
from t2t_mtl.data.prompting.verbalizers import ClassVerbalizer, Verbalizer, build_verbalizer
from t2t_mtl.data.split_table import SplitTable
from t2t_mtl.errors import UserError, suggest_choices
from t2t_mtl.fingerprint import compute_digest

OVERLAP_STYLE = "nonsemantic-overlap"
NO_OVERLAP_STYLE = "nonsemantic-no-overlap"
LETTERS_STYLE = "letters"
# Its clause "color is missing" needs the word.
_SENTENCE_STYLE = "sentence"
_VALIDATED_ROW_COUNT = 20
_REVERSED_ALPHABET = string.ascii_lowercase[::-1]
# A label without vowels is unlikely to be a word.
_CONSONANTS = "bcdfghjklmnpqrstvwxz"
_TASK_PREFIX_COUNT = len(_CONSONANTS) ** 3

type BinEdgesGetter = Callable[[str, PromptStyle], BinEdges]
"""Returns the quantile bin edges for a prompt style's name and definition."""


@dataclass(frozen=True)
class TaskFormat:
    """A prompt, and the text form of its targets."""

    name: str
    prompt: Prompt
    verbalizer: Verbalizer | None
    """None unless the target is a class or a number. A prompt's own options take precedence over it."""
    is_held_out: bool = False
    """Whether the format is excluded from training."""
    serializer: Serializer | None = None
    """None unless the target is a list of labels."""
    has_fixed_choices: bool = False
    """Whether the prompt style supplied the verbalizer, through its key `choices`."""

    @property
    def requires_rank_scoring(self) -> bool:
        return self.prompt.has_options or self.has_fixed_choices

    def select_applicable_rows(self, table: SplitTable) -> SplitTable:
        """Return the rows of `table` for which the prompt renders an input."""
        applicable_mask = self.prompt.compute_applicable_mask(table.table)
        return table if applicable_mask.all() else table.select_rows(np.flatnonzero(applicable_mask))


def build_task_formats(
    task: TaskDefinition, settings: DataSettings, get_bin_edges: BinEdgesGetter
) -> list[TaskFormat]:
    """Return one format, or one per template for multiprompt. Dev and test use the first."""
    if settings.prompt_style != MULTIPROMPT:
        return [
            _build_task_file_format(
                task, settings.prompt_style, settings.label_style, settings, get_bin_edges
            )
        ]
    if task.multiprompt is None:
        raise UserError(
            f"{task.name} has no templates for multiprompt. Add the key multiprompt to its task file, or "
            "choose another style."
        )
    if task.multiprompt.promptsource:
        if task.span and settings.family_spec.has_linear_heads:
            raise UserError(
                f"{task.name}: a span head cannot use promptsource, whose templates may rewrite the context. "
                "List the task file's prompts under multiprompt, or choose another --family."
            )
        templates = load_templates(task.multiprompt.promptsource, settings.templates_dir)
        templates = _select_templates(task.name, templates, task.multiprompt.templates)
        formats = [_build_promptsource_format(task, template, settings) for template in templates]
    else:
        formats = [
            _build_task_file_format(
                task, name, name if name in task.labels else "default", settings, get_bin_edges
            )
            for name in task.multiprompt.prompts
        ]
    return _hold_out_formats(task.name, task.multiprompt, formats, settings.hold_out_templates)


def _build_task_file_format(
    task: TaskDefinition,
    prompt_style_name: str,
    label_style_name: str,
    settings: DataSettings,
    get_bin_edges: BinEdgesGetter,
) -> TaskFormat:
    style = _get_prompt_style(task, prompt_style_name)
    bin_edges = get_bin_edges(prompt_style_name, style) if style.bins else {}
    uses_letters = bool(task.choices) and label_style_name == LETTERS_STYLE
    if uses_letters and not set(task.choices) <= set(style.columns):
        placeholders = " ".join(f"{{{name}}}" for name in task.choices)
        raise UserError(
            f"{task.name}: the label style {LETTERS_STYLE} needs the options in the prompt. Add "
            f"{placeholders} to the template prompts.{prompt_style_name}."
        )
    # A style that names its own text for an empty cell writes it in every input.
    optional_columns = task.choices
    if not style.find_non_default_fields("missing") and prompt_style_name != _SENTENCE_STYLE:
        optional_columns = _list_optional_columns(task, settings)
    prompt = TaskFilePrompt(
        style, bin_edges, task, uses_letters=uses_letters, optional_columns=optional_columns
    )
    if style.choices and not prompt.has_options and label_style_name == "default":
        return TaskFormat(prompt_style_name, prompt, ClassVerbalizer(style.choices), has_fixed_choices=True)
    return _build_format(task, prompt_style_name, prompt, _build_task_verbalizer(task, label_style_name))


def _list_optional_columns(task: TaskDefinition, settings: DataSettings) -> list[str]:
    """Return the choice columns and the text inputs, for which protocol 1 wrote `missing`."""
    text_columns = [name for name, column_type in task.types.items() if column_type == "text"]
    return [*task.choices, *([] if settings.has_legacy_weights else text_columns)]


def _build_format(task: TaskDefinition, name: str, prompt: Prompt, labels: Verbalizer | None) -> TaskFormat:
    if serializer_class := SERIALIZER_CLASSES.get(task.kind_spec.target_type):
        assert labels is not None
        return TaskFormat(name, prompt, None, serializer=serializer_class(labels.texts, task.label_names))
    return TaskFormat(name, prompt, labels)


def _get_prompt_style(task: TaskDefinition, name: str) -> PromptStyle:
    canonical_template = " ".join(f"{{{column}}}" for column in task.inputs)
    canonical_style = task.prompts["default"].model_copy(update={"template": canonical_template})
    styles = {"canonical": canonical_style} | task.prompts
    if name not in styles:
        suggestion = suggest_choices(name, [*styles, MULTIPROMPT])
        raise UserError(f"{task.name} has no prompt style '{name}'. {suggestion}")
    return styles[name]


def _build_task_verbalizer(task: TaskDefinition, style_name: str) -> Verbalizer | None:
    if style_name in task.labels:
        return build_verbalizer(task.labels[style_name])
    if task.kind_spec.label_form is None:
        return None
    if style_name not in ("default", OVERLAP_STYLE, NO_OVERLAP_STYLE):
        suggestion = suggest_choices(style_name, {*task.labels, OVERLAP_STYLE, NO_OVERLAP_STYLE})
        raise UserError(f"{task.name} has no label style '{style_name}'. {suggestion}")
    if not task.label_names:
        return build_verbalizer(task.labels["default"])
    class_ids = range(len(task.label_names))
    if style_name == OVERLAP_STYLE:
        return ClassVerbalizer([encode_index(class_id, _REVERSED_ALPHABET) for class_id in class_ids])
    # The prefix depends on the task's name and not on its index, so the labels are the same in every run.
    name_hash = compute_digest(task.trained_as or task.name)
    prefix = encode_index(int.from_bytes(name_hash) % _TASK_PREFIX_COUNT, _CONSONANTS)
    return ClassVerbalizer([prefix + encode_index(class_id, _CONSONANTS) for class_id in class_ids])


def _select_templates(
    task_name: str, templates: list[PromptsourceTemplate], selected_names: list[str]
) -> list[PromptsourceTemplate]:
    if not selected_names:
        # The other templates define different tasks, such as generating a paraphrase.
        return [template for template in templates if template.is_original_task]
    names = [template.name for template in templates]
    for name in selected_names:
        if name not in names:
            raise UserError(f"{task_name} has no template '{name}'. {suggest_choices(name, names)}")
    return [template for template in templates if template.name in selected_names]


def _build_promptsource_format(
    task: TaskDefinition, template: PromptsourceTemplate, settings: DataSettings
) -> TaskFormat:
    optional_columns = _list_optional_columns(task, settings)
    prompt = PromptsourcePrompt(
        template, task, optional_columns, restores_integers=not settings.has_legacy_weights
    )
    if not task.classes or prompt.has_options:
        return _build_format(task, template.name, prompt, _build_task_verbalizer(task, "default"))
    choices = template.answer_choices or []
    if not len(choices) == len(set(choices)) == len(task.classes):
        raise UserError(
            f"{template.error_context} must have {len(task.classes)} different answer choices for "
            f"{task.name}. Correct the task's labels, or {SELECTION_HINT}."
        )
    return TaskFormat(template.name, prompt, ClassVerbalizer(choices))


def _hold_out_formats(
    task_name: str, multiprompt: Multiprompt, formats: list[TaskFormat], held_out_count: int
) -> list[TaskFormat]:
    """Sort `formats` and mark the first `held_out_count` as held out.

    The evaluation template comes first. The others follow in a fixed pseudorandom order.
    """
    names = [task_format.name for task_format in formats]
    if multiprompt.evaluate not in names:
        suggestion = suggest_choices(multiprompt.evaluate, names)
        raise UserError(f"{task_name} has no template '{multiprompt.evaluate}'. {suggestion}")
    if held_out_count >= len(formats):
        raise UserError(
            f"{task_name} has {len(formats)} templates, so hold_out_templates={held_out_count} leaves none "
            "for training. Lower --hold-out-templates."
        )

    def get_sort_key(task_format: TaskFormat) -> tuple[bool, int]:
        return task_format.name != multiprompt.evaluate, zlib.crc32(task_format.name.encode())

    return [
        replace(task_format, is_held_out=index < held_out_count)
        for index, task_format in enumerate(sorted(formats, key=get_sort_key))
    ]


def render_targets(task_format: TaskFormat, split_table: SplitTable) -> list[str]:
    """Return the target text of each row of `split_table`."""
    if task_format.serializer is not None:
        return task_format.serializer.render_targets(split_table)
    if task_format.prompt.has_options:
        row_options = task_format.prompt.render_options(split_table)
        return [options[index] for options, index in zip(row_options, split_table.targets, strict=True)]
    verbalizer = task_format.verbalizer
    if verbalizer is None:
        return split_table.targets.tolist()
    return [verbalizer.texts[index] for index in verbalizer.get_label_indices(split_table.targets)]


def validate_template(task_format: TaskFormat, split_table: SplitTable) -> None:
    """Raise `UserError` unless a promptsource template's target is the verbalized label of a row.

    Training renders the input and the label separately, so together they must equal the template's output.
    """
    prompt = task_format.prompt
    if not isinstance(prompt, PromptsourcePrompt) or not split_table.is_labeled:
        return
    task = split_table.task
    sample = split_table.select_first_rows(_VALIDATED_ROW_COUNT)
    rows = zip(
        sample.table.to_pylist(),
        prompt.format_cells(sample.table),
        render_targets(task_format, sample),
        strict=True,
    )
    for row, cells, target in rows:
        input_text = prompt.render_input(cells)
        references = {task.references: [target]} if task.references else {}
        try:
            example = prompt.template.render_example(nest_columns(row | cells | references))
        except TemplateRenderError:
            # The template may look up the data set's own answer key, which has been converted to an index.
            if task.choices:
                continue
            raise
        is_skipped = not input_text and not example[0]
        if not is_skipped and example != [input_text, target.strip()]:
            raise UserError(
                f"{prompt.template.error_context} does not ask for the target of {task.name}. Correct it, or "
                f"{SELECTION_HINT}."
            )
