"""Readers of run directories that are independent of the package's `Run` class."""

import csv
import json


def read_predictions(run_directory):
    lines = (run_directory / "predictions.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def read_log(run_directory):
    """Return the rows of `train_log.csv` as dictionaries of strings."""
    lines = (run_directory / "train_log.csv").read_text().splitlines()
    return list(csv.DictReader(lines))


def read_log_without_timings(run_directory):
    return [row | {"seconds": None} for row in read_log(run_directory)]


def read_losses(run_directory, column="loss"):
    """Return `column` of the training log as floats, with NaN for empty cells."""
    return [float(row[column] or "nan") for row in read_log(run_directory)]


def load_weights(run_directory):
    """Return the tensors of the saved model, by file name and tensor name."""
    # Imported on use, because it imports torch.
    from safetensors.torch import load_file

    return {path.name: load_file(path) for path in (run_directory / "model").glob("*.safetensors")}


def snapshot_directory(directory):
    """Return the content of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
