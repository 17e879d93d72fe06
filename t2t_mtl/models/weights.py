"""Initializing, naming and saving weights, for any family."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

WEIGHTS_FILE = "model.safetensors"


@contextmanager
def fork_seeded_rng(seed: int) -> Iterator[None]:
    """Sample from `seed` on the host, identically on every rank, and restore the caller's random state."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed))
        yield


def to_stored_name(name: str, stored_names: Mapping[str, str]) -> str:
    """Translate each component of a dotted parameter `name` to its name in stored files."""
    return ".".join(stored_names.get(component, component) for component in name.split("."))


def save_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    host_weights = {name: weight.to("cpu", copy=True) for name, weight in weights.items()}
    save_file(host_weights, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors would let only the owner read it.


def save_config(config: Mapping[str, object], output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "config.json").write_text(json.dumps(config, indent=2) + "\n")
