"""Reading and writing the safetensors files that cache hidden states and losses."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from t2t_mtl.atomic_write import open_atomic_path
from t2t_mtl.errors import UserError
from t2t_mtl.models.weights import save_weights


def load_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors at `path`, or an empty dict if the file does not exist."""
    if not path.exists():
        return {}
    try:
        return load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is corrupt. Delete it, and it will be recomputed.") from error


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with open_atomic_path(path) as temporary_path:
        save_weights(tensors, temporary_path)
