"""What the suite times. A case is a workload, a shape and a length distribution; a job is one side of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import NamedTuple

from synthetic import list_task_paths

STATIC_SIDE = "static-engine"
ENGINES_BY_SIDE = {STATIC_SIDE: "static", "eager-engine": "eager"}
TRAINING_PEERS = ("eager", "graphs", "compiled", "compiled-graphs")
DECODING_PEERS = ("generate", "static-cache-graphs", "static-cache-compiled")
ALL_SIDES = (*ENGINES_BY_SIDE, *TRAINING_PEERS, *DECODING_PEERS)
WORKLOAD_SIDES = {
    "step": (*ENGINES_BY_SIDE, *TRAINING_PEERS),
    "evaluation": (*ENGINES_BY_SIDE, *DECODING_PEERS),
    "generation": (*ENGINES_BY_SIDE, *DECODING_PEERS),
    "conflict": (*ENGINES_BY_SIDE, *TRAINING_PEERS),
    "pcgrad": (*ENGINES_BY_SIDE, *TRAINING_PEERS),
    "run": (*ENGINES_BY_SIDE, *TRAINING_PEERS),
}
# Labels are evaluated on GLUE, and only DecaNLP has free text.
REQUIRED_LENGTHS = {"evaluation": "glue", "generation": "decanlp", "run": "glue"}


class Case(NamedTuple):
    workload: str
    shape: str
    lengths: str


# In order of importance, because a timeout cancels the last ones.
DEFAULT_CASES = [
    Case("step", "small", "glue"),
    Case("evaluation", "small", "glue"),
    Case("generation", "small", "decanlp"),
    Case("step", "small", "decanlp"),
    Case("pcgrad", "small", "glue"),
    Case("conflict", "small", "glue"),
    Case("step", "v1.1-small", "glue"),
    Case("step", "base", "glue"),
    Case("evaluation", "base", "glue"),
    Case("generation", "base", "decanlp"),
    Case("step", "base", "decanlp"),
]
# `generate` compiles the whole decoder for every batch shape, so other cases need --sides for that peer.
COMPILED_DECODER_CASES = [Case("generation", "small", "decanlp")]


@dataclass(frozen=True)
class Job:
    workload: str
    shape: str
    lengths: str
    side: str
    attention: str | None = None
    """transformers' attention implementation, or None for t2t-mtl."""

    def __str__(self) -> str:
        return " ".join(filter(None, (*self.case, self.side, self.attention)))

    @property
    def case(self) -> Case:
        return Case(self.workload, self.shape, self.lengths)

    @property
    def is_compiled(self) -> bool:
        return "compiled" in self.side

    @property
    def uses_graphs(self) -> bool:
        return "graphs" in self.side

    @property
    def compilation_key(self) -> object:
        """Jobs with equal keys run the same compiled blocks, so one process runs them all."""
        if self.is_compiled and self.side in TRAINING_PEERS:
            return (self.shape, self.attention, self.workload == "conflict")
        return self

    @property
    def estimated_gigabytes(self) -> float:
        """The GPU memory that the job reserves. It only limits how many jobs warm up at once."""
        gigabytes = 10 if self.lengths == "decanlp" else 6
        return gigabytes * (2.4 if self.shape == "base" else 1)


@dataclass(frozen=True)
class SuiteOptions:
    directory: Path
    """Temporary, for the models, tasks and caches."""
    precision: str
    batch_size: int
    eval_limit: int
    new_token_count: int
    conflict_batch_count: int
    step_count: int
    micro_batch_counts: tuple[int, ...]
    profile: bool

    def get_model_directory(self, job: Job) -> Path:
        return self.directory / job.shape

    def get_task_directory(self, job: Job) -> Path:
        """Return a separate directory for a whole run, which times the tokenization of larger tables."""
        return self.directory / ("run-tasks" if job.workload == "run" else job.lengths)

    def list_task_paths(self, job: Job) -> list[str]:
        return list_task_paths(self.get_task_directory(job), job.lengths)

    def list_micro_batch_counts(self, job: Job) -> tuple[int, ...]:
        """Return the counts that a peer tries. Under graphs a pass is cheap, and padding matters more."""
        if self.micro_batch_counts:
            return self.micro_batch_counts
        if job.lengths == "glue":
            return (2, 3, 4) if job.uses_graphs else (1, 2, 3)
        return (3, 4, 6) if job.uses_graphs else (2, 3, 4)


@dataclass
class Record:
    """The result of a job. If it failed, only `error` is set."""

    job: Job
    error: str | None = None
    seconds: float | None = None
    """The median time of one step, evaluation, measurement or run."""
    block_seconds: list[float] = field(default_factory=list)
    """That time in each timed block."""
    variant: int | None = None
    """A peer's fastest micro-batch count, or its fastest batch size in padded tokens."""
    variant_seconds: dict[int | None, float] = field(default_factory=dict)
    peak_gigabytes: float | None = None
    proof: dict[str, float] = field(default_factory=dict)
    """Values that are equal on all sides if they did the same work."""
    texts: list[str] = field(default_factory=list)
    """The decoded outputs, which are compared but not stored."""
    phase_seconds: dict[str, float] = field(default_factory=dict)
    """The wall time of each phase of the job, including any time for which it was suspended."""
    profile_table: str | None = None


def select_jobs(
    workloads: Sequence[str] | None,
    shapes: Sequence[str] | None,
    lengths: Sequence[str] | None,
    sides: Sequence[str] | None,
    attention_names: Sequence[str],
) -> list[Job]:
    """Return the jobs of `DEFAULT_CASES`, in which each argument that is not None replaces its field."""
    default_cases = DEFAULT_CASES
    if workloads:
        available_cases = [*DEFAULT_CASES, Case("run", "small", "glue")]
        default_cases = [case for case in available_cases if case.workload in workloads]
    cases = dict.fromkeys(
        Case(case.workload, shape, suite)
        for case in default_cases
        for shape, suite in product(shapes or [case.shape], lengths or [case.lengths])
        if REQUIRED_LENGTHS.get(case.workload, suite) == suite
    )
    return [job for case in cases for job in _list_case_jobs(case, sides, attention_names)]


def _list_case_jobs(case: Case, sides: Sequence[str] | None, attention_names: Sequence[str]) -> list[Job]:
    jobs = []
    for side in WORKLOAD_SIDES[case.workload]:
        is_default = side != "static-cache-compiled" or case in COMPILED_DECODER_CASES
        if not (side in sides if sides else is_default):
            continue
        if side in ENGINES_BY_SIDE:
            jobs.append(Job(*case, side))
        elif case.workload == "run":
            jobs.append(Job(*case, side, attention_names[0]))
        else:
            jobs += [Job(*case, side, attention) for attention in attention_names]
    return jobs
