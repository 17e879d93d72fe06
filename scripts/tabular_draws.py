"""Compare joint and single-task numeric models over many samples of y1's 30 training examples."""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import yaml

import t2t_mtl
from t2t_mtl.data.registry import list_builtin_files

TASK_NAME = "tabular/y1"
METRIC_NAMES = ("auc", "log_loss")
COEFFICIENT_NAMES = ("b3", "b4")
PERCENTILES = {"5%": 5, "median": 50, "95%": 95}
DECIMAL_COUNT = 4


def fit_sample(seed: int) -> dict[str, float]:
    """Train on the y1 examples that `seed` generates, and return the test scores and the coefficients."""
    definition = yaml.safe_load(list_builtin_files()[TASK_NAME].read_text())
    definition["source"]["splits"]["train"]["seed"] = seed
    with TemporaryDirectory() as temporary_directory:
        task_path = Path(temporary_directory, "y1.yaml")
        task_path.write_text(yaml.safe_dump(definition))
        config = t2t_mtl.TrainConfig(
            tasks=[task_path, "tabular/y2"],
            family="numeric",
            eval_splits=["test"],
            log_dir=Path(temporary_directory, "run"),
        )
        run = t2t_mtl.train(config)
        evaluation = run.read_evaluation()
        coefficients = run.coefficients
    # These labels are keys of results/runs/tabular-draws.json.
    score_tables = {"joint": evaluation.scores, "alone": evaluation.single_task_scores}
    scores = {
        f"{label} {metric}": score_table["test"][TASK_NAME].values[metric]
        for label, score_table in score_tables.items()
        for metric in METRIC_NAMES
    }
    return scores | {name: coefficients[name] for name in COEFFICIENT_NAMES}


def summarize_values(values: list[float]) -> dict[str, float]:
    statistics = {"mean": np.mean(values)}
    for label, percentile in PERCENTILES.items():
        statistics[label] = np.percentile(values, percentile)
    return {label: float(np.round(value, DECIMAL_COUNT)) for label, value in statistics.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=200, help="number of samples of the training set")
    results = [fit_sample(seed) for seed in range(parser.parse_args().draws)]
    win_count = sum(result["joint log_loss"] < result["alone log_loss"] for result in results)
    summary = {"draws": len(results), "joint has the lower log_loss in": win_count}
    for name in results[0]:
        summary[name] = summarize_values([result[name] for result in results])
    print(json.dumps(summary, indent=1))


if __name__ == "__main__":
    main()
