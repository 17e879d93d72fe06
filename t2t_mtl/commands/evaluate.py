"""The `evaluate` command."""

import time

from t2t_mtl.commands.resume import prepare_run
from t2t_mtl.commands.run_writer import RunWriter
from t2t_mtl.commands.runtime import build_runtime, inherit_run_settings
from t2t_mtl.config.settings import EvaluateConfig, Split
from t2t_mtl.distributed.context import translate_runtime_errors
from t2t_mtl.errors import UserError
from t2t_mtl.kernels.device import retain_heap_memory
from t2t_mtl.runs.directory import Run
from t2t_mtl.training.gradient_conflict import ConflictEstimator


@translate_runtime_errors()
@retain_heap_memory()
def evaluate(config: EvaluateConfig) -> Run:
    """Score a model on the tasks without training it, and return the run that holds the results."""
    splits: list[Split] = list(config.eval_splits)
    if config.conflict:
        splits.append("train")
    writer = RunWriter(prepare_run(inherit_run_settings(config), splits))
    if writer.is_finished():
        return writer.run
    training_tasks = [task for task in writer.prepared.tasks if "train" in task.splits]
    if config.conflict and not training_tasks:
        raise UserError("--conflict is measured on training examples, and none of the tasks has any.")
    runtime = build_runtime(writer.prepared)
    reported_sets = writer.build_reported_sets(runtime)
    # Built before the directory is locked, so that a model without shared parameters leaves no files.
    conflict_estimator = None
    if config.conflict:
        conflict_estimator = ConflictEstimator(runtime.engine, include_decoder=config.conflict_decoder)
    with writer.lock_directory():
        durations = {}
        if conflict_estimator is not None:
            start_time = time.perf_counter()
            record = conflict_estimator.measure_tasks(
                training_tasks, runtime.featurizer, config, seed=config.seed, step=0
            )
            runtime.context.run_on_main_rank(lambda: writer.run.write_conflict([record]))
            durations["conflict"] = time.perf_counter() - start_time
        writer.write_results(runtime, reported_sets, durations=durations)
    return writer.run
