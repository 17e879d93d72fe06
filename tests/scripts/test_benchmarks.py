"""All sides of a benchmark must do the same work. Their times are not tested."""

import json
import runpy
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from t2t_mtl.engines import builder

BENCHMARK_DIRECTORY = Path(__file__).parents[2] / "scripts" / "benchmarks"
TINY_GPU_FLAGS = ["--shapes=tiny", "--precision=fp32", "--batch-size=1", "--eval-limit=4", "--attention=sdpa"]

pytestmark = pytest.mark.slow


@pytest.fixture
def run_benchmark(model_directory, glue_directory, monkeypatch, tmp_path):
    def run_script(script_name, *arguments, min_side_count=3):
        flags = ["--model", model_directory, "--data-dir", glue_directory, "--tasks", *arguments]
        flags += ["--precision=fp32", "--rounds=2", "--output=output.json"]
        monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
        monkeypatch.setattr(sys, "argv", [script_name, *map(str, flags)])
        runpy.run_path(str(BENCHMARK_DIRECTORY / script_name), run_name="__main__")
        sides = json.loads((tmp_path / "output.json").read_text())["sides"]
        assert len(sides) >= min_side_count
        return sides

    return run_script


def test_conflict_benchmark_sides_measure_equal_statistics(run_benchmark):
    sides = run_benchmark("conflict.py", "glue/rte", "glue/stsb")
    for side in sides.values():
        for statistic in ("mean_norm", "mean_cosine"):
            assert side[statistic] == pytest.approx(sides["t2t-mtl"][statistic], abs=2e-4)


@pytest.mark.parametrize(
    "flag",
    ["--family=text-to-text", "--family=heads", "--family=decoders", "--random=tiny", "--balancer=pcgrad"],
)
def test_training_benchmark_sides_reach_equal_loss(flag, run_benchmark):
    sides = run_benchmark("training.py", "glue/rte", "glue/stsb", flag, "--batch-size=4", "--peer-rows=3")
    for side in sides.values():
        assert side["last_loss"] == pytest.approx(sides["t2t-mtl"]["last_loss"], abs=2e-4)


def test_evaluation_benchmark_sides_decode_equal_text(run_benchmark):
    for side in run_benchmark("evaluation.py", "glue/rte").values():
        assert side["percent_same_as_fp32"] == 100


@pytest.mark.parametrize(
    ("workload", "flags"), [("episodes", ["--features=6"]), ("taxonomy", ["--steps=1", "--eval-limit=6"])]
)
@pytest.mark.exhaustive
def test_transfer_benchmark_sides_give_equal_result(workload, flags, run_benchmark):
    tasks = ["glue/sst2", "glue/stsb", "demo/mood"]
    sides = run_benchmark("transfer.py", *tasks, "--warm-up=0", *flags, workload, min_side_count=2)
    package_side, baseline_side = sides.values()
    assert package_side["result"] == pytest.approx(baseline_side["result"], abs=1e-3)


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    """Return the modules of the GPU suite, and its options for a tiny gated and untied model."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
        module_names = ("jobs", "report", "worker", "workloads", "graphs", "training_peer", "decoding_peer")
        suite = SimpleNamespace(**{name: import_module(f"gpu_suite.{name}") for name in module_names})
        synthetic = import_module("synthetic")
        shape = synthetic.SHAPES["v1.1-small"] | synthetic.SHAPES["tiny"] | {"num_layers": 2}
        monkeypatch.setitem(synthetic.SHAPES, "tiny-gated", shape)
        monkeypatch.setattr(suite.worker, "TIMING_SECONDS", 0)
        directory = tmp_path_factory.mktemp("gpu_suite")
        suite.model_directory = synthetic.write_model(directory / "tiny-gated", "tiny-gated")
        for lengths in synthetic.TASK_LENGTHS:
            synthetic.write_tasks(directory / lengths, lengths, train_row_count=8, test_row_count=4)
        suite.options = suite.jobs.SuiteOptions(
            directory=directory,
            precision="fp32",
            batch_size=1,
            eval_limit=4,
            new_token_count=10,
            conflict_batch_count=4,
            step_count=2,
            micro_batch_counts=(3,),
            profile=False,
        )
        yield suite


@pytest.mark.parametrize(
    ("workload", "peers", "tolerance"),
    [
        ("step", [("eager", "eager"), ("graphs", "sdpa")], 1e-5),
        # The sides project in different random orders.
        ("pcgrad", [("graphs", "sdpa")], 2e-3),
        ("conflict", [("graphs", "sdpa")], 1e-3),
        ("evaluation", [("generate", "eager"), ("static-cache-graphs", "sdpa")], 0),
        ("generation", [("static-cache-compiled", "sdpa"), ("static-cache-graphs", "eager")], 0),
    ],
)
@pytest.mark.exhaustive
def test_gpu_suite_sides_do_equal_work(workload, peers, tolerance, suite):
    lengths = suite.jobs.REQUIRED_LENGTHS.get(workload, "glue")
    job = suite.jobs.Job(workload, "tiny-gated", lengths, "eager-engine")
    expected = suite.worker.run_job(job, suite.options, lambda: None)
    for side, attention in peers:
        record = suite.worker.run_job(
            replace(job, side=side, attention=attention), suite.options, lambda: None
        )
        assert record.proof == pytest.approx(expected.proof, rel=tolerance, abs=1e-6)
        assert record.texts == expected.texts


def test_gpu_suite_rejects_fallback_of_static_engine(suite, monkeypatch):
    def fail_verification(*_arguments, **_options):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(builder, "verify_engine", fail_verification)
    job = suite.jobs.Job("step", "tiny-gated", "glue", "static-engine")
    with pytest.raises(suite.workloads.EngineFallbackError, match="no compiler"):
        suite.workloads.build_workload(job, suite.options)


def test_gpu_report_flags_side_with_other_loss(suite, tmp_path, capsys):
    report = suite.report.Report(tmp_path / "gpu.json", suite.options)
    for side, seconds, loss in [("eager", 3.0, 9.0), ("static-engine", 2.0, 8.0)]:
        job = suite.jobs.Job("step", "tiny", "glue", side)
        report.add_record(
            suite.jobs.Record(job, seconds=seconds, peak_gigabytes=1, proof={"last_loss": loss})
        )
    report.print_table()
    assert [entry["ratio"] for entry in json.loads((tmp_path / "gpu.json").read_text())] == [1.5, 1.0]
    assert "MISMATCH" in capsys.readouterr().out
    assert not report.is_successful


class OperationTrace(TorchDispatchMode):
    """Records each operation with its constant arguments, which a CUDA graph would replay unchanged."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        constants = [value for value in args if isinstance(value, int | float)]
        shapes = [value.shape for value in args if isinstance(value, torch.Tensor)]
        self.operations.append((function.__name__, constants, shapes))
        return function(*args, **kwargs or {})


@pytest.fixture
def replay_traces(suite, monkeypatch):
    """Return the traces of all replays of each captured function, by the name of the function."""
    traces = {}

    def run_and_trace(_recorder, function):
        def replay_function():
            with OperationTrace() as trace:
                function()
            traces.setdefault(getattr(function, "func", function).__name__, []).append(trace.operations)

        function()
        return replay_function

    monkeypatch.setattr(suite.graphs.GraphRecorder, "run_and_capture", run_and_trace)
    return traces


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_gpu_peers_capture_only_replayable_operations(attention, suite, replay_traces):
    model = suite.training_peer.load_model(suite.model_directory, attention)
    peer = suite.training_peer.TrainingPeer(model, use_bf16=True, is_compiled=False, uses_graphs=True)
    for length in (3, 16, 9):
        inputs = [[200 + length] * length, [300] * 2]
        micro_batches = suite.training_peer.collate_micro_batches(
            inputs, [[400, 1], [1]], np.ones(2) / length
        )
        peer.run_step(micro_batches, learning_rate=1e-3 / length)
    with torch.no_grad():
        suite.decoding_peer.GraphedDecoder(model.eval(), max_new_tokens=3)(micro_batches[0].input_ids)
    assert set(replay_traces) == {"run_pass", "update_weights", "decode_token"}
    for first_trace, second_trace in replay_traces.values():
        assert first_trace == second_trace
        operation_names = {name.partition(".")[0] for name, _, _ in first_trace}
        assert not operation_names & {"_local_scalar_dense", "lift_fresh", "nonzero", "is_nonzero", "equal"}


@pytest.mark.exhaustive
def test_gpu_script_times_step_and_whole_run_in_other_processes(tmp_path):
    selection = ["--workloads", "step", "run", "--lengths=glue", "--sides", "static-engine", "graphs"]
    flags = [*TINY_GPU_FLAGS, *selection, "--steps=2", "--micro-batch-counts=2", "--workers=2"]
    subprocess.run([sys.executable, BENCHMARK_DIRECTORY / "gpu.py", *flags], check=True, timeout=600)
    entries = json.loads((tmp_path / "gpu.json").read_text())
    assert sorted(entry["workload"] for entry in entries) == ["run", "run", "step", "step"]
    assert all(entry["has_equal_work"] for entry in entries)
    assert all(entry["ratio"] > 0 for entry in entries)
