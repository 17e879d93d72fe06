"""The files that make a trained model usable without this package: prompts, generation config and card."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

from t2t_mtl.atomic_write import write_text
from t2t_mtl.commands.runtime import Runtime
from t2t_mtl.config.base import validate_config
from t2t_mtl.config.settings import TrainConfig
from t2t_mtl.config.task import TaskState
from t2t_mtl.data.features.base import EXTRA_OUTPUT_TOKEN_COUNT, compute_max_output_length
from t2t_mtl.data.features.input_layout import InputLayout
from t2t_mtl.data.prompting.formats import TaskFormat, build_task_formats
from t2t_mtl.data.prompting.serializers import Serializer
from t2t_mtl.data.prompting.verbalizers import NumberVerbalizer
from t2t_mtl.errors import UserError
from t2t_mtl.models.families.backbone_loading import get_tokenizer
from t2t_mtl.pretrained.model_source import CONFIG_FILE
from t2t_mtl.reporting.model_card import format_model_card
from t2t_mtl.runs.directory import Run
from t2t_mtl.runs.schema import EvaluationRecord, InheritedTask, JsonObject

logger = logging.getLogger(__name__)

PROMPTS_FILE = "prompts.json"
PROMPTS_FORMAT_VERSION = 1
GENERATION_CONFIG_FILE = "generation_config.json"
MODEL_CARD_FILE = "README.md"
_SERIALIZER_KEYS = {
    "label_separator": "separator",
    "empty_text": "empty_text",
    "default_tag_id": "fallback_id",
}
_HEAD_EXPORT_KEYS = ("sequence_classification", "token_classification")


def write_export_files(
    runtime: Runtime[TrainConfig],
    run: Run,
    evaluation: EvaluationRecord,
    task_states: Mapping[str, TaskState],
) -> None:
    """Add the files to each model directory of `run`, whose weights have been saved."""
    config = runtime.config
    prompts = _describe_prompts(runtime, task_states, evaluation) if config.family_spec.has_backbone else None
    card = format_model_card(config, run.read_provenance(), evaluation, prompts)
    write_text(run.model_directory / MODEL_CARD_FILE, card)
    if prompts is None:
        return
    other_steps = set(evaluation.task_steps.values()) - {evaluation.step}
    for directory in (run.model_directory, *map(run.get_step_model_directory, other_steps)):
        _write_json(directory / PROMPTS_FILE, prompts)
        if config.family_spec.has_shared_decoder:
            _write_json(
                directory / GENERATION_CONFIG_FILE, _build_generation_config(runtime, directory, prompts)
            )


def _describe_prompts(
    runtime: Runtime[TrainConfig], task_states: Mapping[str, TaskState], evaluation: EvaluationRecord
) -> JsonObject:
    tokenizer = get_tokenizer(runtime.featurizer)
    export = runtime.model.describe_export()
    presentations = {task.name: (task_states[task.name], task.formats[0]) for task in runtime.tasks}
    for name, task in evaluation.inherited_tasks.items():
        if task.ancestor:  # This model lacks the task's head or decoder.
            continue
        try:
            presentations[name] = _restore_presentation(task, runtime.config)
        except UserError as error:  # Its promptsource templates may not be installed here.
            logger.warning("%s omits %s, a task of the parent run: %s", PROMPTS_FILE, name, error)
    return {
        "format": PROMPTS_FORMAT_VERSION,
        "auto_class": export["auto_class"],
        "adapter": export["adapter"],
        "uses_chat_template": tokenizer.uses_chat_template,
        "target_delimiter": tokenizer.target_delimiter,
        "max_input_tokens": runtime.config.max_input_tokens,
        "tasks": {
            name: _describe_inputs(runtime, state, task_format)
            | _describe_outputs(runtime, state, task_format, export)
            for name, (state, task_format) in presentations.items()
        },
    }


def _restore_presentation(task: InheritedTask, config: TrainConfig) -> tuple[TaskState, TaskFormat]:
    state = validate_config(TaskState, task.state, config.model)
    settings = config.model_copy(update=task.styles)
    formats = build_task_formats(state.definition, settings, lambda style_name, _: state.bins[style_name])
    return state, formats[0]


def _describe_inputs(runtime: Runtime[TrainConfig], state: TaskState, task_format: TaskFormat) -> JsonObject:
    definition = state.definition
    prompt = task_format.prompt
    description: JsonObject = {
        "kind": definition.kind,
        "inputs": {name: _get_input_type(state, name) for name in prompt.columns},
        "choice_columns": definition.choices,
        "missing": prompt.missing_text,
        **prompt.describe_template(),
    }
    if runtime.config.family_spec.has_linear_heads:
        layout = InputLayout.create_for_heads(prompt, definition, get_tokenizer(runtime.featurizer))
        if layout.is_pair:
            first_columns = [name for name in prompt.columns if name != layout.last_column]
            description["text_pair"] = [first_columns, [layout.last_column]]
    return description


def _get_input_type(state: TaskState, column_name: str) -> str:
    return "list" if column_name in state.definition.list_columns else state.types.get(column_name, "text")


def _describe_outputs(
    runtime: Runtime[TrainConfig], state: TaskState, task_format: TaskFormat, export: JsonObject
) -> JsonObject:
    """Describe how transformers computes a prediction. `decoding` is None if only this package can."""
    config = runtime.config
    definition = state.definition
    labels = (
        (task_format.verbalizer or task_format.serializer) if config.family_spec.has_verbalizers else None
    )
    description: JsonObject = {
        "classes": definition.label_names,
        "verbalizer": labels and labels.texts,
        "decoding": None,
    }
    for key in _HEAD_EXPORT_KEYS:
        if head_directory := export.get(key, {}).get(definition.trained_as or definition.name):
            description |= {"decoding": "head", key: head_directory}
    if config.family_spec.has_shared_decoder:
        description |= _describe_decoding(runtime, state, task_format)
    if _needs_package(config, task_format, is_ranked=description["decoding"] == "rank"):
        description["decoding"] = None
    return description


def _needs_package(config: TrainConfig, task_format: TaskFormat, *, is_ranked: bool) -> bool:
    """Return whether the model's tokens depend on more than prompts.json describes."""
    has_other_rank_tokens = is_ranked and config.rank_tokens not in ("auto", "training")
    has_preprocessor = "preprocessor" in task_format.prompt.describe_template()
    return bool(config.shots) or has_other_rank_tokens or has_preprocessor


def _describe_decoding(
    runtime: Runtime[TrainConfig], state: TaskState, task_format: TaskFormat
) -> JsonObject:
    config = runtime.config
    definition = state.definition
    verbalizer = task_format.verbalizer
    generation: JsonObject = {
        "max_new_tokens": state.output_limit or config.max_target_tokens,
        "num_beams": 1,
    }
    description: JsonObject = {"decoding": "generate", "generation": generation}
    if task_format.requires_rank_scoring or (verbalizer is not None and config.scoring == "rank"):
        description["decoding"] = "rank"
    if task_format.serializer is not None:
        max_length = compute_max_output_length(config.max_target_tokens)
        generation["max_new_tokens"] = definition.max_output_tokens or max_length
        description |= _describe_serializer(task_format.serializer)
    if verbalizer is not None:
        label_lengths = get_tokenizer(runtime.featurizer).encode_targets(verbalizer.texts).lengths
        generation["max_new_tokens"] = int(label_lengths.max()) + EXTRA_OUTPUT_TOKEN_COUNT
        if isinstance(verbalizer, NumberVerbalizer) and verbalizer.grid.predict == "expectation":
            description["decoding"] = "expectation"
    elif (beam_count := config.beams or definition.beams) > 1:
        generation |= {"num_beams": beam_count, "length_penalty": definition.length_penalty}
    return description


def _describe_serializer(serializer: Serializer) -> JsonObject:
    """Return those attributes of `_SERIALIZER_KEYS` that `serializer` has."""
    return {
        key: getattr(serializer, name) for key, name in _SERIALIZER_KEYS.items() if hasattr(serializer, name)
    }


def _build_generation_config(
    runtime: Runtime[TrainConfig], directory: Path, prompts: JsonObject
) -> JsonObject:
    """Return the settings on which all tasks agree, with the largest of their output limits."""
    tokenizer = get_tokenizer(runtime.featurizer)
    model_config = json.loads((directory / CONFIG_FILE).read_bytes())
    generations = [task["generation"] for task in prompts["tasks"].values()]
    searches = [generation | {"max_new_tokens": None} for generation in generations]
    common_search = searches[0] if all(search == searches[0] for search in searches) else {}
    return common_search | {
        "max_new_tokens": max(generation["max_new_tokens"] for generation in generations),
        "do_sample": False,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "decoder_start_token_id": model_config.get("decoder_start_token_id"),
    }


def _write_json(path: Path, content: JsonObject) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")
