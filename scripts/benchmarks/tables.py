"""Time and peak memory of whole commands on synthetic tables of growing size, as numbers or as text."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from synthetic import WORDS, write_model

NUMBER_COLUMNS = [f"x{index}" for index in range(8)]
WRITERS_BY_FORMAT = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
}
TEXT_VOCABULARY_SIZE = 500
ROWS_PER_TRAINING_STEP = 100

type Measurement = dict[str, float]


def write_numeric_table(path: Path, row_count: int) -> None:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(row_count, len(NUMBER_COLUMNS))).round(4), columns=NUMBER_COLUMNS)
    frame["region"] = rng.choice(["north", "south", "east", "west", None], row_count)
    frame["label"] = np.where(frame["x0"] + rng.normal(size=row_count) > 0, "yes", "no")
    WRITERS_BY_FORMAT[path.suffix.removeprefix(".")](frame, path)


def write_text_table(path: Path, row_count: int) -> None:
    rng = np.random.default_rng(0)
    rows = [
        [WORDS[index] for index in rng.integers(TEXT_VOCABULARY_SIZE, size=word_count)]
        for word_count in rng.integers(5, 60, row_count)
    ]
    columns = {
        "text": [" ".join(words) for words in rows],
        "start": [" ".join(words[:4]) for words in rows],
        "label": rng.choice(WORDS[:3], row_count),
    }
    pd.DataFrame(columns).to_csv(path, index=False)


def write_task(table_path: Path, name: str, kind: str, inputs: list[str], target: str) -> Path:
    task_path = table_path.with_name(f"{name}.yaml")
    definition = {"name": name, "kind": kind, "source": table_path.name, "inputs": inputs, "target": target}
    task_path.write_text(json.dumps(definition))
    return task_path


def measure_command(*arguments: str | Path) -> Measurement:
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "t2t_mtl", *arguments], stdout=subprocess.DEVNULL)
    _, wait_status, usage = os.wait4(process.pid, 0)
    if exit_code := os.waitstatus_to_exitcode(wait_status):
        raise SystemExit(f"t2t-mtl {arguments[0]} failed with exit code {exit_code}.")
    return {
        "seconds": round(time.perf_counter() - start_time, 1),
        "peak_gigabytes": round(usage.ru_maxrss * 1024 / 1e9, 2),
    }


def measure_numeric_commands(
    directory: Path, file_format: str, row_count: int, model: str
) -> dict[str, Measurement]:
    table_path = directory / f"rows.{file_format}"
    run_directory = directory / "run"
    # In another process, because the peak memory of a child process starts from what its parent holds.
    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_numeric_table, table_path, row_count).result()
    task_path = write_task(table_path, "table", "classification", [*NUMBER_COLUMNS, "region"], "label")
    file_arguments = ["--input", table_path, "--output", directory / "predictions.jsonl"]
    commands = {
        "tasks show": ["tasks", "show", task_path],
        "tasks audit": ["tasks", "audit", task_path, "--model", model],
        "train": ["train", "--tasks", task_path, "--family", "numeric", "--log-dir", run_directory],
        "predict": ["predict", "--model", run_directory, *file_arguments],
    }
    return {name: measure_command(*arguments) for name, arguments in commands.items()}


def measure_text_commands(directory: Path, row_count: int) -> dict[str, Measurement]:
    """Use a tiny random T5, so that the time is that of everything around the model."""
    table_path = directory / "rows.csv"
    run_directory = directory / "run"
    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_text_table, table_path, row_count).result()
        model = pool.submit(write_model, directory / "model", "tiny").result()
    task_paths = [
        write_task(table_path, kind, kind, ["text"], target)
        for kind, target in {"classification": "label", "generation": "start"}.items()
    ]
    os.environ["T2T_MTL_CACHE"] = str(directory / "cache")
    task_arguments = ["--tasks", *task_paths, "--model", model]
    step_arguments = ["--steps", str(row_count // ROWS_PER_TRAINING_STEP), "--checkpoint-every", "20"]
    file_arguments = ["--input", table_path, "--output", directory / "predictions.jsonl"]
    commands = {
        "tasks prepare": ["tasks", "prepare", *task_arguments],
        "tasks audit": ["tasks", "audit", *task_arguments],
        "train": ["train", *task_arguments, *step_arguments, "--log-dir", run_directory],
        "evaluate": ["evaluate", "--model", run_directory, "--log-dir", directory / "evaluation"],
        "predict": ["predict", "--model", run_directory, "--task", "classification", *file_arguments],
    }
    return {name: measure_command(*arguments) for name, arguments in commands.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=[*WRITERS_BY_FORMAT, "text"], default=["csv"])
    parser.add_argument("--model", default="google-t5/t5-small", help="model whose tokenizer the audit uses")
    arguments = parser.parse_args()
    results = {}
    for file_format in arguments.formats:
        for row_count in arguments.rows:
            with tempfile.TemporaryDirectory() as directory:
                if file_format == "text":
                    measurements = measure_text_commands(Path(directory), row_count)
                else:
                    measurements = measure_numeric_commands(
                        Path(directory), file_format, row_count, arguments.model
                    )
            results[f"{file_format}, {row_count} rows"] = measurements
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
