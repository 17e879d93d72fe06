"""Every combination of backbone, engine, kernel backend and device that the registries allow."""

from dataclasses import dataclass
from itertools import product

import pytest
import torch

from t2t_mtl.config.registry import BACKBONE_SPECS, ENGINE_SPECS, import_object
from t2t_mtl.distributed.context import DistributedContext
from t2t_mtl.distributed.parallelize import parallelize_model
from t2t_mtl.kernels.device import get_device_profile
from t2t_mtl.kernels.dynamic.backend import DynamicBackend

DEVICE_TYPES = ("cpu", "cuda")
UNLIMITED_TOKEN_BUDGET = 2**16


@dataclass(frozen=True)
class Implementation:
    backbone_name: str
    engine_name: str
    device_type: str
    uses_portable_kernels: bool = False
    """Replace the engine's kernels by those that the eager engine has on a device other than the CPU."""

    @property
    def device(self):
        return torch.device(self.device_type)

    @property
    def backbone_class(self):
        return import_object(BACKBONE_SPECS[self.backbone_name].class_path)

    @property
    def repeat_count(self):
        """Enough calls to reuse state: on CUDA two warm-up calls, a graph's capture, and two replays."""
        return 5 if self.device_type == "cuda" else 2

    def build_engine(
        self, model, *, precision="fp32", token_budget=UNLIMITED_TOKEN_BUDGET, activation_checkpointing=False
    ):
        """Move `model` to the device and return its engine, without the builder's fallback to another."""
        context = DistributedContext(precision)
        # The context selects a GPU if there is one.
        context.device = self.device
        context.profile = get_device_profile(self.device)
        strategy = parallelize_model(model, context, activation_checkpointing=activation_checkpointing)
        engine = import_object(ENGINE_SPECS[self.engine_name].class_path)(strategy, token_budget)
        if self.uses_portable_kernels:
            engine.kernels = DynamicBackend(self.device)
        return engine

    def to_parameter(self, *case):
        """Return the pytest parameter of this implementation, followed by the values of `case`."""
        parts = [self.backbone_name, self.engine_name, self.device_type]
        if self.uses_portable_kernels:
            parts.append("portable")
        marks = [pytest.mark.gpu] if self.device_type == "cuda" else []
        return pytest.param(self, *case, id="-".join([*parts, *map(str, case)]), marks=marks)


def list_implementations():
    implementations = [Implementation("t5", "eager", "cpu", uses_portable_kernels=True)]
    for device_type, backbone_spec, engine_name in product(
        DEVICE_TYPES, BACKBONE_SPECS.values(), ENGINE_SPECS
    ):
        if engine_name != "static" or backbone_spec.supports_static_engine:
            implementations.append(Implementation(backbone_spec.name, engine_name, device_type))
    return implementations


def combine_with_implementations(cases):
    """Return the parameters of a costly test, each an implementation followed by the values of a case.

    Every implementation runs the first of `cases`. The others run on CUDA and on the CPU's default.
    """
    default = Implementation("t5", "eager", "cpu")
    parameters = []
    for implementation in list_implementations():
        runs_all_cases = implementation == default or implementation.device_type == "cuda"
        parameters += [
            implementation.to_parameter(*case) for case in (cases if runs_all_cases else cases[:1])
        ]
    return parameters
