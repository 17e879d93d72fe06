"""The ranks of a run, and their collective operations."""

import copy
import os
import re
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal, Self

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import gather_object
from torch import Tensor, distributed

from t2t_mtl.config.settings import Precision
from t2t_mtl.environment import is_distributed_launch, read_integer_variable
from t2t_mtl.errors import SignalInterrupt, UserError, get_first_line
from t2t_mtl.kernels.device import get_default_device_profile, get_device_profile
from t2t_mtl.signals import detach_closed_terminal, install_signal_handlers, list_stop_signals

DEFAULT_TIMEOUT_SECONDS = 1800
_COMMUNICATION_ERROR_PATTERN = re.compile(r"gloo|NCCL|Connection (closed|reset)|Broken pipe")
_LOST_RANK_PATTERN = re.compile(
    r"Connection (closed|reset)|Broken pipe|timed out|timeout|remote process exited|Failed to recv",
    re.IGNORECASE,
)
_NCCL_CAUSE_PATTERN = re.compile(r"Last error:\s*(\S.*)")


class DistributedContext:
    def __init__(self, precision: Precision = "auto"):
        """Join the process group of a launcher, if there is one, and resolve `precision` on all ranks."""
        accelerator = _create_accelerator()
        self._accelerator = accelerator
        self.device: torch.device = accelerator.device
        self.profile = get_device_profile(self.device)
        self.rank: int = accelerator.process_index
        self.world_size: int = accelerator.num_processes
        _validate_world_size(self.world_size)
        has_fast_bf16 = all(self.gather_objects([self.profile.has_fast_bf16()]))
        fastest_precision: Literal["bf16", "fp32"] = "bf16" if has_fast_bf16 else "fp32"
        self.precision = fastest_precision if precision == "auto" else precision
        self._signal_number = 0
        self._read_previous_signal: Callable[[], Tensor] | None = None

    @property
    def is_main_rank(self) -> bool:
        return self.rank == 0

    @property
    def matmul_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    def to_single_process(self) -> Self:
        """Return a context for this rank's device, as if there were no other ranks."""
        context = copy.copy(self)
        context.rank = 0
        context.world_size = 1
        return context

    def gather_objects[Item](self, items: list[Item]) -> list[Item]:
        """Return the concatenated `items` of all ranks, on every rank."""
        return gather_object(items) if self.world_size > 1 else items

    def all_reduce_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Sum each tensor over the ranks, in place."""
        if self.world_size > 1:
            for operation in [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
                operation.wait()

    def wait_at_barrier(self) -> None:
        self._accelerator.wait_for_everyone()

    def run_on_main_rank(self, action: Callable[[], object]) -> None:
        """Call `action` on rank 0 while the others wait. Its `UserError` is raised on every rank."""
        failure = None
        try:
            if self.is_main_rank:
                action()
        except UserError as error:
            failure = error
        if message := self.gather_objects([str(failure) if failure else None])[0]:
            raise failure or UserError(message)

    @contextmanager
    def defer_stop_signals(self) -> Iterator[None]:
        """Record a request to stop instead of acting on it. `check_stop_signal` then raises it."""

        def record_signal(signal_number: int, _frame: object) -> None:
            # A second Ctrl-C stops at once, unless a launcher may have forwarded the first one.
            if self._signal_number == signal_number == signal.SIGINT and self.world_size == 1:
                raise KeyboardInterrupt
            self._signal_number = signal_number
            detach_closed_terminal()

        with install_signal_handlers(list_stop_signals(), record_signal):
            yield

    def check_stop_signal(self) -> None:
        """Raise `SignalInterrupt` on every rank if any rank got a signal. All ranks must call this together.

        On an asynchronous device the ranks' agreement is read one call late, so that it causes no stall.
        """
        signal_number = self._signal_number
        if self.world_size > 1:
            signal_numbers = torch.full((), signal_number, device=self.device)
            distributed.all_reduce(signal_numbers, distributed.ReduceOp.MAX)
            read_signal: Callable[[], Tensor] | None = self.profile.start_host_copy(signal_numbers)
            if self.profile.is_asynchronous:
                read_signal, self._read_previous_signal = self._read_previous_signal, read_signal
            signal_number = int(read_signal()) if read_signal else 0
        if signal_number:
            raise SignalInterrupt(signal_number)

    def iterate_synchronized_items[Item](self, items: Sequence[Item]) -> Iterator[Item]:
        """Yield this rank's `items`, checking for a stop signal before each. Ranks may differ in count."""
        for index in range(max(self.gather_objects([len(items)]))):
            self.check_stop_signal()
            if index < len(items):
                yield items[index]

    def describe_hardware(self) -> dict[str, Any]:
        """Return the `hardware` entry of `evaluation.json`."""
        return {
            "device": self.device.type,
            "name": self.profile.get_name(),
            "processes": self.world_size,
            "threads": torch.get_num_threads(),
        }


def _create_accelerator() -> Accelerator:
    profile = get_default_device_profile()
    handlers = []
    if is_distributed_launch():
        if not profile.is_host:
            _validate_gpu_count(torch.cuda.device_count())
        timeout = timedelta(seconds=read_integer_variable("T2T_MTL_TIMEOUT") or DEFAULT_TIMEOUT_SECONDS)
        handlers.append(InitProcessGroupKwargs(backend=profile.communication_backend, timeout=timeout))
    # Accelerate forms a process group on CPUs only if `cpu` is set.
    return Accelerator(cpu=profile.is_host, kwargs_handlers=handlers)


def _validate_gpu_count(gpu_count: int) -> None:
    process_count = read_integer_variable("LOCAL_WORLD_SIZE") or 1
    if process_count > gpu_count:
        raise UserError(
            f"{process_count} processes were started on this machine, but the number of visible GPUs is "
            f"{gpu_count}, and each process needs its own. Start at most {gpu_count}, or set "
            "CUDA_VISIBLE_DEVICES= (empty) to run on the CPU."
        )


def _validate_world_size(world_size: int) -> None:
    hint = "Use scripts/launch.sh, torchrun, or `accelerate launch --multi_gpu` (on a CPU too)"
    for variable_name in ("T2T_MTL_PROCESSES", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS"):
        expected_world_size = read_integer_variable(variable_name)
        if expected_world_size == world_size:
            return
        if expected_world_size is not None:
            raise UserError(
                f"{variable_name}={expected_world_size}, but the process group has world_size={world_size}. "
                f"{hint}."
            )
    # `accelerate launch --cpu --num_processes N` sets MASTER_ADDR but starts a single process.
    if world_size == 1 and {"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= set(os.environ):
        raise UserError(
            f"`accelerate launch` was asked for several processes, but started one. {hint}. If one is "
            "intended, set T2T_MTL_PROCESSES=1."
        )


@contextmanager
def translate_runtime_errors() -> Iterator[None]:
    """Convert torch's errors for failed communication or exhausted device memory to `UserError`."""
    resume_hint = "The same command resumes from the last checkpoint, if there is one."
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The device is out of memory. Lower --micro-batch-tokens, or train with "
            f"--activation-checkpointing or --shard. {resume_hint}"
        ) from error
    except RuntimeError as error:
        if not isinstance(error, distributed.DistError) and not _COMMUNICATION_ERROR_PATTERN.search(
            str(error)
        ):
            raise
        raise UserError(f"{_describe_communication_error(str(error))} {resume_hint}") from error


def _describe_communication_error(message: str) -> str:
    # The first line of an NCCL error names only a source file and an error class.
    nccl_cause = _NCCL_CAUSE_PATTERN.search(message)
    first_sentence = re.sub(r"^\[.*?\] *", "", message).partition(". ")[0]
    cause = get_first_line(RuntimeError(nccl_cause[1] if nccl_cause else first_sentence))
    if _LOST_RANK_PATTERN.search(message):
        return f"Another process of this run has died or stopped responding ({cause})."
    return f"The processes of this run cannot communicate ({cause})."


def destroy_process_group() -> None:
    """Wait at a barrier, then destroy the process group.

    A rank that exits without this can abort in its communication threads.
    """
    if distributed.is_initialized():
        distributed.barrier()
        distributed.destroy_process_group()
