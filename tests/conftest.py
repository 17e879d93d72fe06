"""Shared fixtures and marker handling.

Heavy libraries and the package itself are imported inside the fixtures, so that any subset of the tests can
be collected on a machine that lacks the dependencies of the others.
"""

import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# The values of HF_HUB_OFFLINE that huggingface_hub interprets as true.
TRUE_VALUES = {"1", "on", "true", "yes"}


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests marked exhaustive")


# This must run before pytest deselects tests by `-m`, because it adds the `network` marker.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "real_tokenizer_model_directory" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.network)


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and not item.config.getoption("--exhaustive"):
        pytest.skip("The test runs with --exhaustive.")
    if item.get_closest_marker("network") and os.environ.get("HF_HUB_OFFLINE", "").lower() in TRUE_VALUES:
        pytest.skip("The test downloads a model, and HF_HUB_OFFLINE is set.")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("The test requires a CUDA device.")


@pytest.fixture(autouse=True)
def isolate_cache_and_working_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("T2T_MTL_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def reference_directory():
    """Return the directory of real data (`data/`) and expected values (`golden/`).

    They cannot be redistributed. If they are absent the test is skipped, or fails if `CI` is set.
    """
    directory = Path(os.environ.get("T2T_MTL_REFERENCE", Path(__file__).parents[2] / "shared"))
    if not (directory / "data" / "glue").is_dir():
        message = f"{directory} has no data/glue. Set T2T_MTL_REFERENCE to the reference data directory."
        if os.environ.get("CI"):
            pytest.fail(message)
        pytest.skip(message)
    return directory


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    """Return a tiny random T5 v1.1 checkpoint with a tiny tokenizer."""
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("model"), "v1.1")


@pytest.fixture(scope="session")
def real_tokenizer_model_directory(tmp_path_factory):
    """Return a tiny random T5 checkpoint with the tokenizer of T5-small, which covers real text."""
    from transformers import AutoTokenizer

    from tests.support.models import save_tiny_model

    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    return save_tiny_model(tmp_path_factory.mktemp("model"), tokenizer=tokenizer)


@pytest.fixture(scope="session")
def glue_directory(tmp_path_factory):
    """Return a data directory with synthetic examples of four GLUE tasks."""
    from tests.support.datasets import write_glue

    return write_glue(tmp_path_factory.mktemp("data"))


@pytest.fixture
def base_settings(model_directory, glue_directory, tmp_path):
    """Return the settings of a fast fp32 run on the tiny model and the synthetic GLUE data."""
    return {
        "tasks": ["glue/sst2", "glue/stsb", "glue/mnli", "glue/mnli-mm"],
        "model": model_directory,
        "data_dir": glue_directory,
        "precision": "fp32",
        "log_dir": tmp_path / "run",
    }
