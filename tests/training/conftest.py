import pytest


@pytest.fixture
def short_run_settings(base_settings):
    """Return the settings of an 8-step run on two tasks, with checkpoints and dev evaluations."""
    return base_settings | {
        "tasks": ["glue/sst2", "glue/rte"],
        "steps": 8,
        "batch_size": 3,
        "checkpoint_every": 2,
        "eval_every": 4,
        "eval_limit": 3,
    }
