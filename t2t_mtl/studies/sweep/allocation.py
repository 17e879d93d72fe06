"""The number of worker processes, and the GPU, GPU memory and CPU threads of each."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch

from t2t_mtl.config.settings import RunSettings
from t2t_mtl.data.registry import resolve_tasks
from t2t_mtl.kernels.device import list_gpu_memory
from t2t_mtl.pretrained.model_source import ModelSource, resolve_model_source

WORKERS_PER_GPU_VARIABLE = "T2T_MTL_WORKERS_PER_GPU"
MAX_WORKERS_PER_GPU = 4
# A larger model keeps the GPU busy for most of its run, so that a second worker adds no throughput.
MAX_SHARED_PARAMETER_COUNT = 400_000_000
# One core launches kernels, and one tokenizes and prepares batches.
_CORES_PER_WORKER = 2
# The CUDA context, library workspaces and graph memory of one process.
_WORKER_OVERHEAD_BYTES = 2 * 2**30
# The default micro-batch size is proportional to a worker's memory, so activations take a fixed fraction.
_ACTIVATION_MEMORY_FRACTION = 0.3
# An fp32 weight, its gradient, two AdamW moments and a bf16 copy.
_TRAINING_BYTES_PER_PARAMETER = 18
_GRADIENT_BYTES_PER_PARAMETER = 4
# The parameters of one transformer block, in units of hidden_size ** 2.
_ENCODER_BLOCK_SIZE = 12
_DECODER_BLOCK_SIZE = 16


@dataclass(frozen=True)
class ModelSize:
    parameter_count: int
    """Of the pretrained backbone."""
    state_bytes: int
    """The GPU memory of the weights, gradients and optimizer state during training."""


def compute_workers_per_gpu(
    *, gpu_memory_bytes: int, model_size: ModelSize, cores_per_gpu: int, pending_runs_per_gpu: int
) -> int:
    """Return the default number of workers on one GPU, from 1 to `MAX_WORKERS_PER_GPU`.

    A short run of a small model is mostly host work: imports, tokenization, loading, graph capture, scoring
    and writing. Several workers overlap that with each other's steps, as far as memory and cores allow.
    """
    if model_size.parameter_count > MAX_SHARED_PARAMETER_COUNT:
        return 1
    available_bytes = int(gpu_memory_bytes * (1 - _ACTIVATION_MEMORY_FRACTION))
    memory_limit = available_bytes // (model_size.state_bytes + _WORKER_OVERHEAD_BYTES)
    core_limit = cores_per_gpu // _CORES_PER_WORKER
    return max(1, min(MAX_WORKERS_PER_GPU, memory_limit, core_limit, pending_runs_per_gpu))


def estimate_model_size(source: ModelSource, task_count: int, *, has_shared_decoder: bool) -> ModelSize:
    """Estimate the size of an encoder-decoder from its configuration, without loading weights.

    The estimate assumes untied embeddings, one gradient buffer per task (for a balancer or for conflict
    measurement) and, unless `has_shared_decoder`, one decoder per task.
    """
    embedding_parameter_count = source.config.get("vocab_size", 0) * source.hidden_size
    block_unit = source.layer_count * source.hidden_size**2
    encoder_parameter_count = _ENCODER_BLOCK_SIZE * block_unit + embedding_parameter_count
    decoder_parameter_count = _DECODER_BLOCK_SIZE * block_unit + embedding_parameter_count
    parameter_count = encoder_parameter_count + decoder_parameter_count
    decoder_count = 1 if has_shared_decoder else task_count
    trained_parameter_count = encoder_parameter_count + decoder_count * decoder_parameter_count
    training_bytes = trained_parameter_count * _TRAINING_BYTES_PER_PARAMETER
    task_gradient_bytes = task_count * parameter_count * _GRADIENT_BYTES_PER_PARAMETER
    return ModelSize(parameter_count, training_bytes + task_gradient_bytes)


def build_worker_environments(
    pending_configs: Sequence[RunSettings], requested_worker_count: int | None
) -> list[dict[str, str]]:
    """Return the environment variables of each worker: its thread count and, if there is one, its GPU.

    `requested_worker_count` is the setting `jobs`, and overrides the default. Workers are assigned to the
    GPUs round-robin. `WORKERS_PER_GPU_VARIABLE` tells each how many workers share the memory of its GPU.
    """
    gpu_memory_sizes = list_gpu_memory()
    core_count = torch.get_num_threads()
    worker_count = requested_worker_count or _compute_default_worker_count(
        pending_configs, gpu_memory_sizes, core_count
    )
    thread_environment = {"OMP_NUM_THREADS": str(max(1, core_count // worker_count))}
    if not gpu_memory_sizes:
        return [dict(thread_environment) for _ in range(worker_count)]
    gpu_ids = _list_gpu_ids(len(gpu_memory_sizes))
    assigned_gpu_ids = [gpu_ids[worker_index % len(gpu_ids)] for worker_index in range(worker_count)]
    worker_counts = Counter(assigned_gpu_ids)
    return [
        thread_environment
        | {"CUDA_VISIBLE_DEVICES": gpu_id, WORKERS_PER_GPU_VARIABLE: str(worker_counts[gpu_id])}
        for gpu_id in assigned_gpu_ids
    ]


def _list_gpu_ids(gpu_count: int) -> list[str]:
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices:
        return visible_devices.split(",")[:gpu_count]
    return [str(gpu_index) for gpu_index in range(gpu_count)]


def _compute_default_worker_count(
    pending_configs: Sequence[RunSettings], gpu_memory_sizes: list[int], core_count: int
) -> int:
    """Return a worker count at which any of the pending runs fits on any GPU."""
    gpu_count = len(gpu_memory_sizes)
    if gpu_count == 0:
        return 1
    workers_per_gpu = min(
        compute_workers_per_gpu(
            gpu_memory_bytes=min(gpu_memory_sizes),
            model_size=model_size,
            cores_per_gpu=core_count // gpu_count,
            pending_runs_per_gpu=math.ceil(len(pending_configs) / gpu_count),
        )
        for model_size in _collect_model_sizes(pending_configs)
    )
    return min(workers_per_gpu * gpu_count, len(pending_configs))


def _collect_model_sizes(configs: Sequence[RunSettings]) -> set[ModelSize]:
    resolve_cached_source = cache(resolve_model_source)
    resolve_cached_tasks = cache(resolve_tasks)
    model_sizes = set()
    for config in configs:
        if not config.family_spec.has_backbone:
            model_sizes.add(ModelSize(parameter_count=0, state_bytes=0))
            continue
        source = resolve_cached_source(config.model, config.model_revision)
        task_count = len(resolve_cached_tasks(tuple(config.tasks)))
        has_shared_decoder = config.family_spec.has_shared_decoder
        model_sizes.add(estimate_model_size(source, task_count, has_shared_decoder=has_shared_decoder))
    return model_sizes
