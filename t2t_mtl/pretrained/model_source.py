"""Resolution of `--model` to a checkpoint directory. It imports neither torch nor transformers."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from t2t_mtl.config.registry import DEFAULT_FAMILY, Architecture
from t2t_mtl.errors import UserError, get_first_line
from t2t_mtl.pretrained.architectures import find_architecture
from t2t_mtl.pretrained.hub_snapshot import HubError, fetch_snapshot

MODEL_DIRECTORY_NAME = "model"
"""The subdirectory of a run directory that contains the trained model."""
CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_ORIGIN_FILE = "t2t_mtl.json"
"""Marks an adapter that this package trained. peft warns about a further key in its own config."""
COEFFICIENTS_FILE = "coefficients.json"
SEEN_BENCHMARKS_KEY = "seen_benchmarks"
HEADS_KEY = "task_heads"
NUMERIC_MODEL_TYPE = "t2t-mtl-numeric"
NUMERIC_CONFIG_KEY = "design"

_VOCABULARY_FILE_PATTERNS = ["tokenizer.json", "vocab.*", "*.model", "*.spm"]
_METADATA_FILE_PATTERNS = [
    CONFIG_FILE,
    ADAPTER_CONFIG_FILE,
    ADAPTER_ORIGIN_FILE,
    *_VOCABULARY_FILE_PATTERNS,
    "*token*.json",
    "merges.txt",
    "chat_template.jinja",
]
# In order of preference. The first entry of each is the file that shows that a repository has the format.
_WEIGHT_FILE_PATTERNS = (
    ["model.safetensors", "head-*.safetensors"],
    ["model.safetensors.index.json", "model*-of-*.safetensors"],
    ["pytorch_model.bin"],
    ["pytorch_model.bin.index.json", "pytorch_model*-of-*.bin"],
)
_ADAPTER_WEIGHT_FILE_PATTERNS = (["adapter_model.safetensors"], ["adapter_model.bin"])
_BENCHMARK_TRAINED_NAME_PATTERN = re.compile(r"(^|/)t5-(small|base|large|3b|11b)$|flan[-_]", re.IGNORECASE)
# A Hub id is `name` or `owner/name`.
_MAX_HUB_ID_PART_COUNT = 2
# The defaults of transformers' config classes, for keys that a config.json omits.
_CONFIG_DEFAULTS = {
    "t5": {"d_model": 512, "num_layers": 6},
    "mt5": {"d_model": 512, "num_layers": 8},
}


@dataclass(frozen=True)
class ModelSource:
    """A checkpoint whose config and tokenizer files are on the local disk."""

    location: str
    """A Hub id, or the absolute path of a model directory."""
    config: dict[str, Any]
    """The contents of config.json; for an adapter, those of its base model."""
    revision: str | None
    """The Hub commit hash, or None for a local directory."""
    directory: Path
    """Contains the config. The weights of a Hub model are downloaded by `fetch_weights`."""
    adapter_config: dict[str, Any] | None = None
    """The contents of adapter_config.json, if the checkpoint is a PEFT adapter."""
    adapter_base: "ModelSource | None" = None
    merges_adapter: bool = True
    """False leaves the base weights without the LoRA update, for a caller that trains the adapter further."""

    @property
    def tokenizer_directory(self) -> Path:
        """An adapter without a tokenizer uses that of its base model."""
        has_vocabulary = any(any(self.directory.glob(pattern)) for pattern in _VOCABULARY_FILE_PATTERNS)
        return self.directory if has_vocabulary or not self.adapter_base else self.adapter_base.directory

    @property
    def architecture(self) -> Architecture:
        architecture = find_architecture(self.config)
        assert architecture is not None, "A numeric model has no backbone."
        return architecture

    @property
    def model_type(self) -> str:
        return self.config["model_type"]

    @property
    def family(self) -> str:
        return self.config.get(HEADS_KEY, {}).get("family", DEFAULT_FAMILY)

    @property
    def has_heads(self) -> bool:
        """Whether this is the encoder and the heads of a heads or decoders run."""
        return HEADS_KEY in self.config

    @property
    def hidden_size(self) -> int:
        return self._get_config_integer("d_model", "hidden_size", "n_embd", "n_embed", "dim", "emb_dim")

    @property
    def layer_count(self) -> int:
        """The number of transformer blocks; for an encoder-decoder, those of the encoder."""
        return self._get_config_integer(
            "num_layers", "encoder_layers", "num_hidden_layers", "n_layer", "n_layers"
        )

    @property
    def seen_benchmarks(self) -> bool:
        """Whether the checkpoint derives from one whose training data included GLUE."""
        if self.adapter_base:
            return self.adapter_base.seen_benchmarks
        # The configs of the original T5 and of Flan-T5 list their supervised tasks, which identifies
        # renamed copies.
        lists_supervised_tasks = "translation_en_to_de" in (self.config.get("task_specific_params") or {})
        name_match = _BENCHMARK_TRAINED_NAME_PATTERN.search(Path(self.location).name)
        return bool(self.config.get(SEEN_BENCHMARKS_KEY, lists_supervised_tasks or name_match))

    @property
    def is_fine_tuned(self) -> bool:
        """Whether this package trained the weights, which therefore end every target with EOS."""
        return SEEN_BENCHMARKS_KEY in self.config or (self.directory / ADAPTER_ORIGIN_FILE).is_file()

    def fetch_weights(self) -> Path:
        """Download the weights of a Hub model unless they are cached, and return their directory.

        Given a Hub id instead of a directory, transformers sends a request for each file. For a repository
        without safetensors it also starts a thread that asks an outside service to convert the weights.
        """
        if self.revision is None:
            return self.directory
        formats = _ADAPTER_WEIGHT_FILE_PATTERNS if self.adapter_base else _WEIGHT_FILE_PATTERNS
        cached_formats = [patterns for patterns in formats if (self.directory / patterns[0]).is_file()]
        for patterns in cached_formats or formats:
            if (_fetch_files(self.location, self.revision, patterns) / patterns[0]).is_file():
                break
        return self.directory

    def _get_config_integer(self, *keys: str) -> int:
        """Return the value of the first of `keys` in the config, or else the model type's default."""
        text_config = self.config.get("text_config") or self.config.get("encoder") or {}
        for values in (self.config, text_config, _CONFIG_DEFAULTS.get(self.model_type, {})):
            for key in keys:
                if key in values:
                    return values[key]
        raise UserError(f"The {CONFIG_FILE} of {self.location} has none of the keys {', '.join(keys)}.")


def has_seen_tasks(task_names: Iterable[str], *, seen_benchmarks: bool) -> bool:
    """Return whether a checkpoint with this `seen_benchmarks` flag was trained on any of `task_names`."""
    benchmark_prefixes = ("glue/", "superglue/", "decanlp/")
    return seen_benchmarks and any(name.startswith(benchmark_prefixes) for name in task_names)


def make_model_name_portable(name: str, base_directory: Path = Path()) -> str:
    """Return the absolute path if `name` is a directory relative to `base_directory`, or else `name`."""
    path = base_directory / Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else name


def resolve_model_source(name: str, revision: str | None = None) -> ModelSource:
    """Locate the checkpoint `name`: a model or adapter directory, a run directory, or a Hub id.

    For a Hub id, download the config and the tokenizer at `revision`, unless they are cached, but not the
    weights. Raise `UserError` if the checkpoint does not exist or if no backbone supports its model type.
    """
    source = _locate_checkpoint(name, revision)
    return _attach_adapter_base(source) if source.adapter_config is not None else source


def _locate_checkpoint(name: str, revision: str | None) -> ModelSource:
    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise UserError(f"{name} is a directory, which has no revisions. Remove --model-revision.")
        directory = path / MODEL_DIRECTORY_NAME if (path / MODEL_DIRECTORY_NAME).is_dir() else path
        location = str(directory.resolve())
    elif path.is_absolute() or name.startswith(".") or len(path.parts) > _MAX_HUB_ID_PART_COUNT:
        raise UserError(f"There is no model directory {name}. Correct --model.")
    else:
        directory = _fetch_files(name, revision, _METADATA_FILE_PATTERNS)
        location = name
        revision = directory.name
    if (directory / ADAPTER_CONFIG_FILE).is_file():
        return ModelSource(
            location, {}, revision, directory, _read_json(name, directory / ADAPTER_CONFIG_FILE)
        )
    if not (directory / CONFIG_FILE).is_file():
        raise UserError(
            f"{name} contains no model. Set --model to a checkpoint with {CONFIG_FILE} or "
            f"{ADAPTER_CONFIG_FILE}, or to the run directory of a training run."
        )
    config = _read_json(name, directory / CONFIG_FILE)
    _validate_model_config(name, config)
    return ModelSource(location, config, revision, directory)


def _attach_adapter_base(adapter: ModelSource) -> ModelSource:
    assert adapter.adapter_config is not None
    config_path = f"{adapter.location}/{ADAPTER_CONFIG_FILE}"
    if (peft_type := adapter.adapter_config.get("peft_type")) != "LORA":
        raise UserError(f"{config_path} has peft_type={peft_type}, but only LORA adapters are supported.")
    try:
        base = _locate_checkpoint(
            str(adapter.adapter_config.get("base_model_name_or_path") or "."),
            adapter.adapter_config.get("revision"),
        )
    except UserError as error:
        raise UserError(
            f"Cannot load the base_model_name_or_path of {config_path}. Correct it there. Cause: {error}"
        ) from error
    if base.adapter_config is not None:
        raise UserError(f"The base_model_name_or_path of {config_path} is an adapter too. Name a full model.")
    config = {key: value for key, value in base.config.items() if key != HEADS_KEY}
    return replace(adapter, config=config, adapter_base=base)


def _read_json(name: str, path: Path) -> dict[str, Any]:
    with translate_load_errors(name):
        return dict(json.loads(path.read_bytes()))


def _validate_model_config(name: str, config: dict[str, Any]) -> None:
    model_type = config.get("model_type")
    if config.get("quantization_config"):
        raise UserError(f"{name} is quantized, but weights are loaded in fp32. Use the unquantized model.")
    if model_type == NUMERIC_MODEL_TYPE or find_architecture(config) is not None:
        return
    if "auto_map" in config:
        raise UserError(
            f"{name} is a '{model_type}' model that needs the Python code of its repository, which is never "
            "run. Use a model that transformers implements."
        )
    raise UserError(
        f"{name} is a '{model_type}' model, which is not supported. Use an encoder-decoder, decoder-only or "
        "encoder-only text model that transformers implements."
    )


def _fetch_files(hub_id: str, revision: str | None, file_patterns: list[str]) -> Path:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars() if file_patterns is _METADATA_FILE_PATTERNS else nullcontext():
            return fetch_snapshot(hub_id, "model", revision, file_patterns)
    except HubError as error:
        # A cache that transformers has filled lacks the list of files, without which a request is needed.
        with suppress(ValueError):  # `hub_id` is not a valid id.
            for file_name in file_patterns[:2]:
                if isinstance(path := try_to_load_from_cache(hub_id, file_name, revision=revision), str):
                    return Path(path).parent
        raise UserError(f"Cannot load the model {hub_id}. {error}") from error


@contextmanager
def translate_load_errors(name: str) -> Iterator[None]:
    """Convert any exception that is raised while reading the checkpoint `name` to a `UserError`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Pickle, safetensors and config errors have no common base class.
        raise UserError(
            f"Cannot load the model {name} ({get_first_line(error)}). Check that its files are complete."
        ) from error
