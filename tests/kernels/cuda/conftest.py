from importlib.util import find_spec

import pytest
import torch

from tests.kernels.cuda.targets import Target

# Triton has wheels for Linux only.
collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


@pytest.fixture(
    params=[
        pytest.param(Target("cpu", torch.float32), id="interpreter"),
        pytest.param(Target("cuda", torch.float32), id="cuda-fp32", marks=pytest.mark.gpu),
        pytest.param(Target("cuda", torch.bfloat16), id="cuda-bf16", marks=pytest.mark.gpu),
    ]
)
def target(request):
    """Yield the device and dtype of a test, with seeded generators. The CPU runs the Triton interpreter."""
    from tests.kernels.cuda.interpreter import interpret_kernels

    torch.manual_seed(0)
    if request.param.device == "cuda":
        yield request.param
        return
    with interpret_kernels():
        yield request.param
