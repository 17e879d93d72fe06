"""Hashes of the data, prompts and model of a run, and the versions of the libraries that computed it."""

import platform
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import t2t_mtl
from t2t_mtl.config.settings import RunSettings
from t2t_mtl.data.task import Task
from t2t_mtl.fingerprint import compute_file_digest, compute_sha256
from t2t_mtl.pretrained.model_source import ModelSource
from t2t_mtl.runs.schema import JsonObject, ModelProvenance, Provenance

_LIBRARY_NAMES = (
    "torch",
    "transformers",
    "tokenizers",
    "accelerate",
    "peft",
    "datasets",
    "numpy",
    "scikit-learn",
    "scipy",
    "sacrebleu",
    "rouge-score",
)
_MODEL_FILE_SUFFIXES = {".safetensors", ".bin", ".json", ".model"}
_TOKENIZER_FILE_NAMES = {"vocab.txt", "merges.txt", "chat_template.jinja"}
_HASH_LENGTH = 16


def compute_provenance(tasks: Sequence[Task], source: ModelSource | None, config: RunSettings) -> Provenance:
    """Record the task definitions, and hash the prompts, the trained and scored rows, and the initial model.

    `source` is `None` for a model that starts from no checkpoint.
    """
    provenance = Provenance(
        task_definitions={task.name: _dump_definition(task, config) for task in tasks},
        prompt_hashes={task.name: _hash_prompts(task) for task in tasks},
        data_hashes={task.name: _hash_splits(task, config) for task in tasks},
        model=_describe_model(source, config),
    )
    # Legacy runs stored no such key, and their default directory names hash the stored keys.
    return provenance if config.is_legacy_run else provenance.model_copy(update={"protocol": config.protocol})


def get_library_versions() -> dict[str, str]:
    """Return the versions of Python, this package and its libraries. A missing library is omitted."""
    versions = {"python": platform.python_version(), "t2t-mtl": t2t_mtl.__version__}
    for name in _LIBRARY_NAMES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def _describe_model(source: ModelSource | None, config: RunSettings) -> ModelProvenance:
    if source is None:
        return ModelProvenance(revision=_hash_shared_module(config), seen_benchmarks=False)
    optional_fields: JsonObject = {}
    if source.adapter_base:
        optional_fields["base_revision"] = _get_revision(source.adapter_base)
    if config.model_protocol < config.protocol:
        optional_fields["protocol"] = config.model_protocol
    return ModelProvenance(
        revision=_get_revision(source), seen_benchmarks=source.seen_benchmarks, **optional_fields
    )


def _get_revision(source: ModelSource) -> str:
    return source.revision or _hash_model_directory(source.directory)


def _dump_definition(task: Task, config: RunSettings) -> JsonObject:
    unused_fields = {"description"}
    if config.family_spec.has_backbone:
        unused_fields.add("standardized")
    # Defaults are omitted, so that a release with more task keys still recognizes the stored tasks.
    return task.definition.model_dump(mode="json", exclude_defaults=True, exclude=unused_fields)


def _hash_splits(task: Task, config: RunSettings) -> dict[str, str]:
    hashes: dict[str, str] = {}
    for split, table in task.splits.items():
        row_limit = None if split == "train" else config.eval_limit
        hashes[split] = table.sample_for_evaluation(row_limit, is_legacy_run=config.is_legacy_run).fingerprint
    return hashes


def _hash_prompts(task: Task) -> str:
    """Hash the prompts, because templates and quantile bins are not part of the task definition."""
    fingerprints = [task_format.prompt.fingerprint for task_format in task.formats]
    return compute_sha256(repr(fingerprints), length=_HASH_LENGTH)


def _hash_shared_module(config: RunSettings) -> str | None:
    """Hash the initial weights of `config.shared_module`, or return `None` if that is not a module."""
    module = getattr(config, "shared_module", None)
    if module is None or not hasattr(module, "state_dict"):
        return None
    weight_bytes = [weight.cpu().double().numpy().tobytes() for weight in module.state_dict().values()]
    return compute_sha256(*weight_bytes, length=_HASH_LENGTH)


def _hash_model_directory(model_directory: Path) -> str:
    paths = sorted(
        path
        for path in model_directory.iterdir()
        if path.suffix in _MODEL_FILE_SUFFIXES or path.name in _TOKENIZER_FILE_NAMES
    )
    return compute_sha256(*map(compute_file_digest, paths), length=_HASH_LENGTH)
