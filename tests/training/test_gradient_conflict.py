import numpy as np
import pytest
import torch
from matplotlib.image import imread

from t2t_mtl import EvaluateConfig, Run, TrainConfig, evaluate
from t2t_mtl.cli.main import main
from t2t_mtl.commands.run_writer import RunWriter
from t2t_mtl.commands.runtime import prepare_tasks
from t2t_mtl.data.batch import Batch
from t2t_mtl.metrics.gradient_conflict import ConflictStatistics, InnerProducts
from t2t_mtl.training import gradient_sketches
from t2t_mtl.training.gradient_conflict import ConflictEstimator, compute_sample_sizes
from tests.support.engines import build_eager_engine, compute_reference_loss, flatten_tensors
from tests.support.models import build_tiny_model, generate_token_rows
from tests.support.run_files import load_weights, read_log, read_losses
from tests.support.subprocesses import format_flags
from tests.support.training import train_with_settings

BATCH_SIZE_SETTINGS = {"conflict_large_batch": 12, "conflict_small_batch": 2}
SKETCHED_KEYS = ("cosine_low", "cosine_high")


def compute_reference_gradients(reference_model, sample, batch_count, name_prefix):
    """Return transformers' gradient of each small batch, for the matrices of a stack or of one block."""
    includes_position_bias = name_prefix.endswith("block")
    matrices = [
        weight
        for name, weight in reference_model.named_parameters()
        if name.startswith(name_prefix)
        and weight.ndim == 2
        and (includes_position_bias or "relative" not in name)
    ]
    gradients = []
    for row_indices in np.split(np.arange(len(sample)), batch_count):
        small_batch = sample.select_rows(row_indices)
        token_fraction = small_batch.targets.lengths.sum() / sample.targets.lengths.sum()
        loss = compute_reference_loss(reference_model, small_batch) * token_fraction * batch_count
        gradients.append(flatten_tensors(torch.autograd.grad(loss, matrices)))
    return torch.stack(gradients).double().numpy()


def compute_reference_details(task_gradients, batch_counts, batch_sizes):
    means = np.array([gradients.mean(0) for gradients in task_gradients])
    all_gradients = np.vstack(task_gradients)
    squared_norms = np.square(all_gradients).sum(1)
    products = InnerProducts(means @ means.T, squared_norms, all_gradients @ means.T, squared_norms)
    return ConflictStatistics(products, batch_counts, batch_sizes).compute_details()


@pytest.mark.slow
@pytest.mark.parametrize("token_budget", [15, 90])
def test_statistics_equal_those_of_transformers_gradients(token_budget, monkeypatch):
    monkeypatch.setattr(gradient_sketches, "SKETCH_SIZE", 211)  # Smaller than the matrices, as at real sizes.
    rng = np.random.default_rng(0)
    reference_model = build_tiny_model("v1.1")
    batch_counts = np.array([8, 6, 10])
    batch_sizes = np.array([3, 2, 3])
    # Three rows for each task, sampled with replacement, so that the mean gradient exceeds the noise.
    pools = [
        Batch.from_text(np.zeros(3, int), generate_token_rows(rng, 3, 9), generate_token_rows(rng, 3, 3))
        for _ in batch_counts
    ]
    samples = [
        pool.select_rows(rng.integers(3, size=row_count))
        for pool, row_count in zip(pools, batch_counts * batch_sizes, strict=True)
    ]
    estimator = ConflictEstimator(build_eager_engine(reference_model, token_budget), include_decoder=True)
    record = estimator.measure_samples(samples, batch_counts, batch_sizes)
    records_by_prefix = {
        "encoder.block": record,
        "decoder.block": record["decoder"],
        "encoder.block.1": record["layers"]["block 1"],
    }
    for name_prefix, actual in records_by_prefix.items():
        task_gradients = [
            compute_reference_gradients(reference_model, sample, batch_count, name_prefix)
            for sample, batch_count in zip(samples, batch_counts, strict=True)
        ]
        expected = compute_reference_details(task_gradients, batch_counts, batch_sizes)
        assert np.isfinite(np.array(expected["cosine_corrected"], float)).sum() >= 4
        assert "cosine_corrected" in actual
        for key in set(expected) & set(actual):
            sketch_error = 0.04 if key in SKETCHED_KEYS else 0
            np.testing.assert_allclose(
                np.array(actual[key], float),
                np.array(expected[key], float),
                rtol=1e-3,
                atol=sketch_error + 1e-5,
            )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["text-to-text", "decoders", "heads", "numeric"])
def test_measurement_does_not_change_training(family, base_settings):
    settings = base_settings | {"family": family, "steps": 4, "batch_size": 2, "eval_limit": 2}
    settings |= {"tasks": ["demo/y1", "demo/y2"]} if family == "numeric" else {"dropout": 0.2}
    unmeasured_run = train_with_settings(settings, log_dir="unmeasured")
    measured_run = train_with_settings(settings | BATCH_SIZE_SETTINGS, conflict_every=2)
    assert unmeasured_run.conflict == []
    assert read_losses(measured_run.path) == read_losses(unmeasured_run.path)
    torch.testing.assert_close(
        load_weights(measured_run.path), load_weights(unmeasured_run.path), rtol=0, atol=0
    )
    assert [record["step"] for record in measured_run.conflict] == [2, 4]
    for name in ("cosine", "magnitude", "noise"):
        first_value, second_value = (str(record["summary"][name]) for record in measured_run.conflict)
        column = [row[f"conflict/{name}"] for row in read_log(measured_run.path)]
        assert column == ["", first_value, "", second_value]

    def measure_saved_model(task_names):
        config = EvaluateConfig(
            model=unmeasured_run.path,
            tasks=task_names,
            conflict=True,
            precision="fp32",
            eval_limit=1,
            **BATCH_SIZE_SETTINGS,
        )
        return evaluate(config).conflict[0]["gram"]

    # In reverse order, each task must still be routed to its head.
    task_names = measured_run.conflict[0]["tasks"]
    reversed_gram_matrix = measure_saved_model(task_names[::-1])
    np.testing.assert_allclose(measure_saved_model(task_names), np.flip(reversed_gram_matrix), rtol=1e-5)


@pytest.mark.slow
def test_decoder_measurement_does_not_change_encoder_statistics(base_settings, capsys):
    settings = base_settings | BATCH_SIZE_SETTINGS
    settings |= {"steps": 2, "batch_size": 2, "conflict_every": 1, "eval_limit": 1}
    encoder_records = train_with_settings(settings, log_dir="encoder").conflict
    assert main(["train", *format_flags(**settings, conflict_decoder=True)]) == 0
    records = Run(settings["log_dir"]).conflict
    assert len(records) == 2
    for record in records:
        decoder_record = record.pop("decoder")
        assert decoder_record["gram"] != record["gram"]
    assert records == encoder_records
    assert "decoder gradients" in capsys.readouterr().out
    assert imread(settings["log_dir"] / "conflict.png").std() > 0.05


@pytest.mark.slow
def test_conflict_steps_select_measurements(base_settings):
    settings = base_settings | BATCH_SIZE_SETTINGS | {"steps": 4, "batch_size": 2, "eval_limit": 1}
    combined_run = train_with_settings(settings, conflict_every=2, conflict_steps=[3, 2], log_dir="combined")
    assert [record["step"] for record in combined_run.conflict] == [2, 3, 4]
    assert main(["train", *format_flags(**settings), "--conflict-steps", "3"]) == 0
    run = Run(settings["log_dir"])
    assert run.config.conflict_every == 0
    assert run.conflict == [combined_run.conflict[1]]


@pytest.mark.parametrize("duration_flags", [["--steps", "4"], ["--epochs", "0.1"]])
def test_conflict_step_after_last_step_is_rejected(duration_flags, base_settings, capsys):
    settings = {name: value for name, value in base_settings.items() if name != "steps"}
    assert main(["train", *format_flags(**settings), *duration_flags, "--conflict-steps", "2", "900"]) == 1
    assert "conflict_steps includes step 900, but the run has steps=" in capsys.readouterr().err
    assert not Run(settings["log_dir"]).is_started


@pytest.mark.slow
def test_single_task_has_noise_scale_but_no_cosine(base_settings):
    settings = base_settings | BATCH_SIZE_SETTINGS | {"tasks": "glue/sst2", "steps": 2, "conflict_every": 1}
    # The noise scale is defined only if the mean gradient is significantly different from 0.
    settings |= {"conflict_large_batch": 96, "conflict_small_batch": 4}
    assert main(["train", *format_flags(**settings)]) == 0
    record = Run(settings["log_dir"]).conflict[-1]
    assert record["summary"]["cosine"] is None
    assert record["noise_scale"][0] > 0


def resolve_settings(base_settings, **overrides):
    settings = base_settings | {"tasks": ["tabular/y1", "glue/sst2"], "model": "google-t5/t5-small"}
    return RunWriter(prepare_tasks(TrainConfig(**settings | overrides), ["train", "test"])).prepared


@pytest.mark.network
def test_small_task_gets_smaller_batches(base_settings):
    prepared = resolve_settings(base_settings)
    batch_counts, batch_sizes = compute_sample_sizes(prepared.tasks, prepared.config)
    assert batch_counts.tolist() == [4, 13]
    assert batch_sizes.tolist() == [7, 16]


@pytest.mark.network
def test_default_interval_grows_with_relative_cost(base_settings):
    interval = resolve_settings(base_settings).config.conflict_every
    assert interval >= 74  # A measurement has 236 rows, as many as 7.4 steps.
    assert interval < resolve_settings(base_settings, batch_size=2).config.conflict_every
    assert resolve_settings(base_settings, tasks=["glue/sst2"]).config.conflict_every == 0
