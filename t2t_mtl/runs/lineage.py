"""What the runs that produced a model's weights imply for its scores."""

from collections.abc import Iterator
from contextlib import suppress

from t2t_mtl.config.settings import MULTIPROMPT, RunSettings, TrainConfig
from t2t_mtl.errors import UserError
from t2t_mtl.runs.directory import Run, find_run


def iterate_ancestor_runs(config: RunSettings) -> Iterator[Run]:
    """Yield the run that `config.model` names, then that run's own, until one is missing or unreadable."""
    visited_runs = set()
    with suppress(UserError):
        while (run := find_run(config.model)) and run not in visited_runs:
            visited_runs.add(run)
            config = run.config
            yield run


def is_selected_on_dev(config: RunSettings) -> bool:
    """Return whether dev scores chose the weights that a run with `config` reports, which biases them."""
    if not isinstance(config, TrainConfig):
        parent_run = next(iterate_ancestor_runs(config), None)
        if parent_run is None or not isinstance(config := parent_run.config, TrainConfig):
            return False
    return config.select != "last"


def find_multiprompt_tasks(config: RunSettings) -> set[str]:
    """Return the tasks whose multiprompt templates the ancestors of `config.model` were trained on."""
    return {
        task_name
        for run in iterate_ancestor_runs(config)
        if run.config.prompt_style == MULTIPROMPT
        for task_name, hashes in run.read_provenance().data_hashes.items()
        if "train" in hashes
    }
