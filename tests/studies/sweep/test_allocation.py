from pathlib import Path

import pytest
import torch

from t2t_mtl import TrainConfig
from t2t_mtl.pretrained.model_source import ModelSource
from t2t_mtl.studies.sweep import allocation
from t2t_mtl.studies.sweep.allocation import (
    build_worker_environments,
    compute_workers_per_gpu,
    estimate_model_size,
)

GIB = 2**30
GLUE_TASK_COUNT = 8
# The hidden size and the layer count of the T5 v1.1 models.
T5_DIMENSIONS = {"small": (512, 8), "base": (768, 12), "large": (1024, 24)}


def build_source(size_name, revision=None):
    hidden_size, layer_count = T5_DIMENSIONS[size_name]
    config = {"model_type": "t5", "d_model": hidden_size, "num_layers": layer_count, "vocab_size": 32128}
    return ModelSource(location=size_name, config=config, revision=revision, directory=Path())


def build_configs(run_count, model="small"):
    return [TrainConfig(tasks=["glue"], model=model, seed=seed) for seed in range(run_count)]


def get_variable_values(environments, variable_name):
    return [environment[variable_name] for environment in environments]


@pytest.fixture
def simulate_machine(monkeypatch):
    """Return a function that replaces the GPUs and the core count of this machine."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(allocation, "resolve_model_source", build_source)

    def set_hardware(*, gpu_memory_gib, core_count):
        monkeypatch.setattr(allocation, "list_gpu_memory", lambda: [size * GIB for size in gpu_memory_gib])
        monkeypatch.setattr(torch, "get_num_threads", lambda: core_count)

    return set_hardware


@pytest.mark.parametrize(
    ("size_name", "memory_gib", "core_count", "run_count", "expected_count"),
    [
        pytest.param("small", 80, 16, 100, 4, id="upper limit"),
        pytest.param("small", 80, 16, 2, 2, id="limited by runs"),
        pytest.param("small", 80, 6, 100, 3, id="limited by cores"),
        pytest.param("small", 80, 1, 100, 1, id="single core"),
        pytest.param("small", 24, 16, 100, 2, id="limited by GPU memory"),
        pytest.param("base", 80, 16, 100, 4, id="medium model"),
        pytest.param("base", 40, 16, 100, 2, id="medium model on smaller GPU"),
        pytest.param("base", 8, 16, 100, 1, id="estimate exceeds GPU memory"),
        pytest.param("large", 640, 16, 100, 1, id="model saturates GPU"),
    ],
)
def test_compute_workers_per_gpu_applies_lowest_limit(
    size_name, memory_gib, core_count, run_count, expected_count
):
    worker_count = compute_workers_per_gpu(
        gpu_memory_bytes=memory_gib * GIB,
        model_size=estimate_model_size(build_source(size_name), GLUE_TASK_COUNT, has_shared_decoder=True),
        cores_per_gpu=core_count,
        pending_runs_per_gpu=run_count,
    )
    assert worker_count == expected_count


@pytest.mark.parametrize(
    ("size_name", "published_count"), [("small", 77e6), ("base", 248e6), ("large", 783e6)]
)
def test_estimate_model_size_approximates_parameter_count(size_name, published_count):
    model_size = estimate_model_size(build_source(size_name), 1, has_shared_decoder=True)
    assert model_size.parameter_count == pytest.approx(published_count, rel=0.2)


def test_estimate_model_size_counts_task_decoders():
    shared_size = estimate_model_size(build_source("small"), GLUE_TASK_COUNT, has_shared_decoder=True)
    separate_size = estimate_model_size(build_source("small"), GLUE_TASK_COUNT, has_shared_decoder=False)
    assert separate_size.state_bytes > 2 * shared_size.state_bytes


def test_workers_divide_gpus_and_cores_evenly(simulate_machine):
    simulate_machine(gpu_memory_gib=[80, 80], core_count=32)
    environments = build_worker_environments(build_configs(20), None)
    assert get_variable_values(environments, "CUDA_VISIBLE_DEVICES") == ["0", "1"] * 4
    assert get_variable_values(environments, "T2T_MTL_WORKERS_PER_GPU") == ["4"] * 8
    assert get_variable_values(environments, "OMP_NUM_THREADS") == ["4"] * 8


def test_default_worker_count_is_at_most_run_count(simulate_machine):
    simulate_machine(gpu_memory_gib=[80, 80], core_count=32)
    environments = build_worker_environments(build_configs(3), None)
    assert get_variable_values(environments, "T2T_MTL_WORKERS_PER_GPU") == ["2", "1", "2"]


def test_default_worker_count_fits_largest_model(simulate_machine):
    simulate_machine(gpu_memory_gib=[80], core_count=16)
    configs = build_configs(10) + build_configs(1, model="large")
    assert len(build_worker_environments(configs, None)) == 1


def test_default_worker_count_fits_smallest_gpu(simulate_machine):
    simulate_machine(gpu_memory_gib=[80, 12], core_count=32)
    assert len(build_worker_environments(build_configs(20), None)) == 2


def test_default_worker_count_needs_no_model_source_for_numeric_runs(simulate_machine):
    simulate_machine(gpu_memory_gib=[80], core_count=16)
    configs = [TrainConfig(tasks=["tabular"], family="numeric")] * 10
    assert len(build_worker_environments(configs, None)) == 4


@pytest.mark.parametrize(
    ("requested_count", "expected_gpu_ids", "expected_worker_counts"),
    [(None, ["4", "6"], ["1", "1"]), (3, ["4", "6", "4"], ["2", "1", "2"]), (1, ["4"], ["1"])],
)
def test_workers_are_assigned_to_visible_gpus(
    requested_count, expected_gpu_ids, expected_worker_counts, simulate_machine, monkeypatch
):
    simulate_machine(gpu_memory_gib=[80, 80], core_count=4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    environments = build_worker_environments(build_configs(20), requested_count)
    assert get_variable_values(environments, "CUDA_VISIBLE_DEVICES") == expected_gpu_ids
    assert get_variable_values(environments, "T2T_MTL_WORKERS_PER_GPU") == expected_worker_counts


@pytest.mark.parametrize(("requested_count", "expected_thread_counts"), [(None, ["8"]), (2, ["4", "4"])])
def test_workers_without_gpu_divide_cores(requested_count, expected_thread_counts, simulate_machine):
    simulate_machine(gpu_memory_gib=[], core_count=8)
    environments = build_worker_environments(build_configs(20), requested_count)
    assert environments == [{"OMP_NUM_THREADS": thread_count} for thread_count in expected_thread_counts]
