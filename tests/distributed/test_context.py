"""The checks of the world size, and the choice of precision and engine."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from t2t_mtl import Run, UserError
from t2t_mtl.distributed.context import DistributedContext, translate_runtime_errors
from t2t_mtl.engines import builder
from t2t_mtl.environment import get_rank
from t2t_mtl.kernels.cpu.capabilities import can_prepack_weights
from tests.support.ranks import run_on_ranks
from tests.support.run_files import read_losses
from tests.support.training import assert_runs_identical, train_with_settings


@pytest.mark.parametrize("variable_name", ["T2T_MTL_PROCESSES", "SLURM_STEP_NUM_TASKS"])
def test_unexpected_world_size_is_user_error(variable_name, monkeypatch):
    monkeypatch.setenv(variable_name, "4")
    with pytest.raises(UserError, match=f"{variable_name}=4, but the process group has world_size=1"):
        DistributedContext()


def test_more_ranks_than_gpus_is_refused_before_process_group_forms(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(UserError, match=r"2 processes were started .* visible GPUs is 1"):
        DistributedContext()


@pytest.mark.parametrize(
    ("error_class", "last_error", "expected_message"),
    [
        ("ncclInvalidUsage", "Duplicate GPU detected : rank 1 and rank 0", "cannot communicate"),
        ("ncclSystemError", "No space left on device in /dev/shm", "cannot communicate"),
        ("ncclRemoteError", "socketProgress: Connection closed by remote peer", "has died"),
    ],
)
def test_nccl_error_keeps_its_cause(error_class, last_error, expected_message):
    message = (
        f"NCCL error in: NCCLUtils.cpp:94, NCCL version 2.27\n{error_class}: ...\nLast error:\n{last_error}"
    )
    with pytest.raises(UserError, match=expected_message) as error_info, translate_runtime_errors():
        raise torch.distributed.DistBackendError(message)
    assert last_error in str(error_info.value)


@pytest.mark.parametrize("max_isa", ["AVX2", "avx512_core_vnni"])
def test_auto_precision_is_fp32_when_isa_excludes_bf16(max_isa, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", max_isa)
    assert DistributedContext("auto").precision == "fp32"


@pytest.fixture
def torch_without_mkldnn_operators(monkeypatch):
    """Simulate a CPU that has bf16 instructions, and a build of torch that lacks oneDNN's operators."""
    capabilities = dict(torch.cpu.get_capabilities()) | {"avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    can_prepack_weights.cache_clear()
    yield
    can_prepack_weights.cache_clear()


@pytest.mark.usefixtures("torch_without_mkldnn_operators")
def test_auto_precision_trains_in_fp32_without_mkldnn_bf16_operator(base_settings):
    run = train_with_settings(base_settings, precision="auto", steps=2, batch_size=2, eval_limit=1)
    assert run.config.precision == "fp32"
    assert run.is_finished
    assert np.isfinite(read_losses(run.path)).all()


def train_with_failed_check_on_second_rank(settings):
    def verify_engine(_engine, *, needs_gradients):
        if get_rank() == 1:
            raise RuntimeError("The kernel does not compile")

    train_with_settings(settings, engine="eager", log_dir="eager")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(builder, "verify_engine", verify_engine)
        train_with_settings(settings, engine="static")


@pytest.mark.slow
def test_failed_engine_check_on_one_rank_makes_all_ranks_fall_back(base_settings, tmp_path):
    settings = base_settings | {"steps": 2, "batch_size": 2, "eval_limit": 1}
    run_on_ranks(train_with_failed_check_on_second_rank, settings)
    run = Run(settings["log_dir"])
    assert run.evaluation["engine"]["name"] == "eager"
    assert "The kernel does not compile" in run.evaluation["engine"]["fallback_reason"]
    assert_runs_identical(run.path, tmp_path / "eager")
