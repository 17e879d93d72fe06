"""A user's `shared_module`: validation, and export so that the run directory needs none of its code."""

import copy
import warnings
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from t2t_mtl.errors import UserError, get_first_line


def copy_custom_module(module: object, example_features: Tensor) -> nn.Module:
    """Return a float64 copy of `module` on the host, in evaluation mode.

    Raise `UserError` unless it returns one row per row of `example_features` and can be exported.
    """
    if not isinstance(module, nn.Module):
        raise UserError("shared_module must be a torch nn.Module. Pass it to TrainConfig from Python.")
    module_copy = copy.deepcopy(module).to("cpu", torch.float64).eval()
    try:
        output_row_count = len(module_copy(example_features))
        if output_row_count != len(example_features):
            raise ValueError(f"it returned {output_row_count} rows for {len(example_features)} input rows")
        export_module(module_copy, example_features)
    except Exception as error:  # A user's module can raise any exception.
        raise UserError(
            f"shared_module failed on a [rows, {example_features.shape[1]}] tensor "
            f"({get_first_line(error)}). It must map that to [rows, outputs], and torch.export must be able "
            "to trace it."
        ) from error
    return module_copy


def export_module(module: nn.Module, example_features: Tensor) -> torch.export.ExportedProgram:
    """Trace a copy of `module` in evaluation mode, with a dynamic row count."""
    program = torch.export.export(
        copy.deepcopy(module).cpu().eval(),
        (example_features.cpu(),),
        dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}],
    )
    # `torch.export.save` would pickle the example inputs.
    program.example_inputs = None
    return program


class ExportedModule(nn.Module):
    """An exported module loaded from `path`. It is always in evaluation mode."""

    def __init__(self, path: Path):
        super().__init__()
        # torch warns that the weights are read from a read-only buffer.
        with warnings.catch_warnings(action="ignore"):
            self.module = torch.export.load(path).module()

    def train(self, mode: bool = True) -> Self:  # noqa: FBT001, FBT002
        return self

    def forward(self, features: Tensor) -> Tensor:
        return self.module(features)
