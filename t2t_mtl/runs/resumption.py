"""Finding the stored run that a repeated command continues, and the choices that this run recorded.

A command leaves some choices to the environment: `--precision auto` depends on the hardware, and a Hub id on
the repository's latest commit. A repeated command takes them, and the protocol, from its stored run.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from t2t_mtl.config.protocol import CURRENT_PROTOCOL, LEGACY_PROTOCOL
from t2t_mtl.config.registry import AUTO
from t2t_mtl.config.settings import RunSettings, TrainConfig
from t2t_mtl.data.audit import find_leaks
from t2t_mtl.data.task import Task
from t2t_mtl.errors import UserError
from t2t_mtl.pretrained.model_source import ModelSource, resolve_model_source
from t2t_mtl.runs.directory import Run
from t2t_mtl.runs.identity import find_setting_differences, list_default_directories
from t2t_mtl.runs.provenance import compute_provenance
from t2t_mtl.runs.training_history import load_tasks_for_model

logger = logging.getLogger(__name__)


def find_candidate_runs(config: RunSettings) -> list[Run]:
    """Return the runs in default directories that have the explicit settings of `config`, stopped ones first.

    The names of the tasks and the model in `config` must be portable. The other settings are not compared,
    because a default can depend on the model, the data and the hardware.
    """
    runs = [Run(directory) for directory in list_default_directories(config)]
    matching_runs = [run for run in runs if run.has_progress and _has_matching_settings(run, config)]
    return sorted(matching_runs, key=lambda run: run.is_finished)


def restore_recorded_settings[ConfigT: RunSettings](config: ConfigT, run: Run) -> ConfigT:
    """Return `config` with the precision, model revision and protocol that `run` recorded.

    An explicit precision or a different `model_revision` is kept, so that validation reports the mismatch.
    """
    stored_config = run.config
    recorded_settings: dict[str, object] = {}
    if config.precision == AUTO:
        recorded_settings["precision"] = stored_config.precision
    if config.model == stored_config.model and config.model_revision in (None, stored_config.model_revision):
        recorded_settings["model_revision"] = read_hub_revision(run) or config.model_revision
    config = config.model_copy(update=recorded_settings)
    if stored_config.is_legacy_run and run.has_progress:
        return config.copy_with_protocols(protocol=LEGACY_PROTOCOL, model_protocol=LEGACY_PROTOCOL)
    return config


def validate_planned_run(
    run: Run, config: RunSettings, tasks: Sequence[Task], source: ModelSource | None
) -> None:
    """Raise `UserError` unless a command with `config` would return or resume the started `run`.

    `tasks` and `source` are loaded for a new run. A legacy run's data is compared only when it resumes.
    """
    config = _restore_planned_settings(config, run)
    if config.is_legacy_run:
        run.validate_reusable(config)
        report_legacy_run(run, config, tasks=[])
        return
    if source is not None and config.model_revision == read_hub_revision(run):
        source = replace(source, revision=config.model_revision)
    run.validate_reusable(config, compute_provenance(tasks, source, config))


def validate_continued_run(run: Run, config: RunSettings, parent_run: Run) -> None:
    """Like `validate_planned_run`, for a `config` whose model is `parent_run`.

    The weights of `parent_run` are compared only if they have not been deleted.
    """
    config = _restore_planned_settings(config, run)
    run.validate_reusable(config)
    if not isinstance(config, TrainConfig):
        return
    tasks = load_tasks_for_model(config, ["train", "dev", *config.eval_splits])
    source = resolve_model_source(config.model) if parent_run.model_directory.exists() else None
    provenance = compute_provenance(tasks, source, config)
    if source is None:
        provenance = provenance.model_copy(update={"model": run.read_provenance().model})
    run.validate_reusable(config, provenance)


def _restore_planned_settings(config: RunSettings, run: Run) -> RunSettings:
    config = restore_recorded_settings(config, run)
    if isinstance(config, TrainConfig) and config.conflict_every is None:
        return config.model_copy(update={"conflict_every": getattr(run.config, "conflict_every", None)})
    return config


def read_hub_revision(run: Run) -> str | None:
    """Return the commit of the Hub model that `run` started from, or None if it started from no Hub model."""
    config = run.config
    is_hub_model = config.family_spec.has_backbone and not Path(config.model).is_absolute()
    return run.read_provenance().model.revision if is_hub_model else None


def report_legacy_run(run: Run, config: RunSettings, tasks: list[Task]) -> None:
    """Warn that `run` has an earlier protocol. Raise `UserError` if it would resume with a test leak."""
    if not run.is_finished:
        _validate_leaks(run, config, tasks)
    logger.warning(
        "%s was started under the earlier protocol %d, and %s. Protocol %d differs in derived splits, the "
        "--eval-limit sample, task weights, tokenization and default metrics, so the scores are not "
        "comparable. For a current result, pass a new --log-dir.",
        run.path,
        run.protocol,
        "is returned unchanged" if run.is_finished else "resumes under it",
        CURRENT_PROTOCOL,
    )


def _validate_leaks(run: Run, config: RunSettings, tasks: list[Task]) -> None:
    test_leaks = find_leaks(tasks, "test")
    if test_leaks and not config.keep_overlap:
        raise UserError(
            f"{run.path} was started under an earlier protocol, and resuming it would continue a leak: "
            f"{'; '.join(test_leaks)}. To train without the leak, pass a new --log-dir. To start from its "
            f"checkpoint, or to evaluate or predict with it, also pass --model {run.path}."
        )
    for leak in (*test_leaks, *find_leaks(tasks, "dev")):
        logger.warning("Resuming %s continues a leak: %s.", run.path, leak)


def _has_matching_settings(run: Run, config: RunSettings) -> bool:
    try:
        stored_config = run.config
    except UserError:
        return False  # An unreadable directory is reported only by a command that maps to its name.
    explicit_names = {name for name in config.model_fields_set if getattr(config, name) not in (None, AUTO)}
    differences = find_setting_differences(stored_config, restore_recorded_settings(config, run))
    return stored_config.model_revision == config.model_revision and explicit_names.isdisjoint(differences)
