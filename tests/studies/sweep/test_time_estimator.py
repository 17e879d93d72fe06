import re
from pathlib import Path

import pytest

import t2t_mtl
from t2t_mtl import Study, SweepConfig
from t2t_mtl.cli.main import main
from t2t_mtl.data import evaluation_set
from t2t_mtl.data.load_cache import cache_loaded_tasks
from t2t_mtl.evaluation import evaluator
from t2t_mtl.studies.sweep import time_estimator
from t2t_mtl.training.train_step import TrainStep

STUDY_DIRECTORY = Path(__file__).parents[3] / "scripts/studies"
RUN_COUNTS = {
    "paper/glue": 3 * (3 + 3 * 8),
    "paper/glue-base": 5 * (2 + 2 * 8),
    "paper/glue-styles": 3 * 5,
    "paper/glue-fresh-decoders": 3 * 2,
    "paper/glue-single-task": 3 * 2 * 8,
    "paper/decanlp": 3 * (3 + 3 * 9),
    "paper/decanlp-fresh-decoders": 3 * 2,
    "paper/decanlp-single-task": 3 * 2 * 9,
    "small/glue-families": 3 * (3 + 3 * 8),
    "small/glue-styles": 3 * 7,
    "small/glue-balancers": 3 * 3,
    "small/tabular": 3 * 3,
    "small/decanlp": 3,
    # For each family, the joint model and three baselines have two trials and three seeds.
    "bart-glue": 2 * 4 * (2 + 3),
    "t0": 1 + 3,
}
REPRESENTATIVE_STUDIES = ("paper/glue-styles", "bart-glue", "t0")
SECONDS_PER_STEP = 0.5
SECONDS_PER_TOKEN = 0.001
SECONDS_PER_EXAMPLE = 0.5


class SimulatedClock:
    """A clock that advances only in training steps and evaluations, by a known cost."""

    def __init__(self):
        self.seconds = 0.0


@pytest.fixture
def clock(monkeypatch):
    simulated_clock = SimulatedClock()
    original_run_step = TrainStep.run_step
    original_predict_sets = evaluator.predict_sets

    def run_step(train_step, batch, *arguments, **keyword_arguments):
        simulated_clock.seconds += SECONDS_PER_STEP + SECONDS_PER_TOKEN * batch.token_counts.sum()
        return original_run_step(train_step, batch, *arguments, **keyword_arguments)

    def predict_sets(engine, evaluation_sets, progress_bar):
        simulated_clock.seconds += SECONDS_PER_EXAMPLE * sum(map(len, evaluation_sets))
        return original_predict_sets(engine, evaluation_sets, progress_bar)

    monkeypatch.setattr(TrainStep, "run_step", run_step)
    monkeypatch.setattr(evaluator, "predict_sets", predict_sets)
    monkeypatch.setattr(time_estimator, "perf_counter", lambda: simulated_clock.seconds)
    return simulated_clock


@pytest.fixture(scope="module")
def shared_load_cache():
    """Read each reference task once for all study files."""
    with cache_loaded_tasks():
        yield


def parse_duration(text):
    """Return the seconds of the first duration in `text`, such as `2 days, 3:04:05`."""
    match = re.search(r"(?:(\d+) days?, )?(\d+):(\d\d):(\d\d)", text)
    days, hours, minutes, seconds = map(int, match.groups(default="0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


@pytest.mark.slow
def test_dry_run_estimate_matches_actual_duration(study_settings, write_study, clock):
    settings = study_settings | {"steps": 12, "batch_size": 16, "conflict_every": 0, "eval_every": 0}
    variants = {"short": {}, "long": {"steps": 24, "eval_every": 6, "eval_untrained": True}}
    study_path = write_study(base=settings, variants=variants, baselines=True)
    result = t2t_mtl.sweep(SweepConfig(study=study_path, dry_run=True))
    assert len(result.runs) == 6
    for sweep_run in result.runs:
        clock.seconds = 0.0
        t2t_mtl.train(sweep_run.config)
        assert sweep_run.estimated_seconds == pytest.approx(clock.seconds, rel=0.1)

    finished_result = t2t_mtl.sweep(SweepConfig(study=study_path, dry_run=True))
    assert {sweep_run.estimated_seconds for sweep_run in finished_result.runs} == {None}


@pytest.mark.slow
def test_dry_run_estimate_covers_trials_stages_and_eval_tasks(study_settings, run_study, clock):
    settings = study_settings | {"tasks": "glue/sst2", "batch_size": 16, "conflict_every": 0, "eval_every": 0}
    variants = {
        "untrained": {"steps": 0},
        "staged": {"stages": [{"tasks": "glue/mnli", "lr": 1e-3}, {"eval_tasks": "glue/stsb"}]},
    }
    study = Study(base=settings, variants=variants, tune={"lr": [1e-4, 1e-3]})
    result = t2t_mtl.sweep(SweepConfig(study=study, dry_run=True))
    clock.seconds = 0.0
    assert not run_study(**study.model_dump()).failed
    estimated_seconds = sum(sweep_run.estimated_seconds for sweep_run in result.runs)
    assert estimated_seconds == pytest.approx(clock.seconds, rel=0.1)


def test_run_counts_cover_every_study_file():
    paths = [path for pattern in ("*.yaml", "paper/*", "small/*") for path in STUDY_DIRECTORY.glob(pattern)]
    assert {path.relative_to(STUDY_DIRECTORY).with_suffix("").as_posix() for path in paths} == set(RUN_COUNTS)


@pytest.mark.slow
@pytest.mark.usefixtures("clock", "shared_load_cache")
@pytest.mark.parametrize(
    ("study_name", "run_count"),
    [
        pytest.param(name, count, marks=[] if name in REPRESENTATIVE_STUDIES else [pytest.mark.exhaustive])
        for name, count in RUN_COUNTS.items()
    ],
)
def test_dry_run_estimates_every_run_of_study_file(
    study_name, run_count, reference_directory, real_tokenizer_model_directory, capsys, monkeypatch
):
    # A random model decodes up to the length limit, which the simulated clock ignores.
    monkeypatch.setattr(evaluation_set, "_compute_output_limit", lambda *_: 2)
    step_count = 100
    command = [
        *("sweep", str(STUDY_DIRECTORY / f"{study_name}.yaml"), "--dry-run"),
        *("--log-dir", "out"),
        *("--data-dir", str(reference_directory / "data")),
        *("--model", str(real_tokenizer_model_directory)),
        *("--eval-limit", "1"),
        *("--steps", str(step_count)),
    ]
    assert main(command) == 0
    *table_lines, summary_line = capsys.readouterr().out.splitlines()
    assert summary_line.startswith(f"{run_count} runs, {run_count} to do: about ")
    durations = [parse_duration(line) for line in table_lines if "  pending  " in line]
    assert len(durations) == run_count
    # An untrained model takes no step, and neither does the first seed of a tuned model.
    untrained_count = {"t0": 1, "bart-glue": 2 * 4}.get(study_name, 0)
    assert sorted(durations)[untrained_count] >= step_count * SECONDS_PER_STEP
    # Each printed duration is rounded to a second.
    assert parse_duration(summary_line) == pytest.approx(sum(durations), abs=(run_count + 1) / 2)
    assert not Path("out").exists()
