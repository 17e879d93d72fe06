"""The single-task models of a taxonomy, and the cached hidden states of their frozen encoders."""

import json
import math
from enum import StrEnum
from functools import cached_property
from pathlib import Path

from torch import Tensor

from t2t_mtl.commands.runtime import prepare_tasks, resolve_names
from t2t_mtl.commands.train import train
from t2t_mtl.config.base import SettingRole
from t2t_mtl.config.transfer import TaskonomyConfig
from t2t_mtl.data.features.builder import build_training_featurizer
from t2t_mtl.data.registry import build_task_selectors
from t2t_mtl.data.task import Task
from t2t_mtl.distributed.parallelize import parallelize_model
from t2t_mtl.engines.base import ExecutionEngine
from t2t_mtl.engines.builder import build_engine
from t2t_mtl.errors import UserError
from t2t_mtl.models.builder import build_training_model, load_model
from t2t_mtl.models.families.base import MultiTaskModel
from t2t_mtl.pretrained.model_settings import resolve_model_settings
from t2t_mtl.pretrained.model_source import resolve_model_source
from t2t_mtl.runs.directory import Run
from t2t_mtl.runs.provenance import compute_provenance
from t2t_mtl.studies.sweep.directory_names import compute_short_hash, make_directory_name
from t2t_mtl.studies.taskonomy.target_data import TargetData, encode_target
from t2t_mtl.studies.taskonomy.tensor_files import load_tensors, save_tensors

BASELINE_EPOCH_COUNT = 5


class ModelRole(StrEnum):
    """The purpose of a single-task run. The value is its subdirectory in the output directory."""

    FULLY_SUPERVISED = "sources"
    LOW_DATA_BASELINE = "small"
    """Trained on the readouts' training rows only."""


class SourceModels:
    """Trains and loads a model of the `heads` family per task.

    All models use one tokenizer, so that their hidden states are aligned token by token. The runs train on
    the engine of the user's settings. The engines that this class returns are eager, because readouts call
    heads with dynamic shapes.
    """

    def __init__(
        self, config: TaskonomyConfig, output_directory: Path, tasks: list[Task], target_names: list[str]
    ):
        self.config = config
        self._output_directory = output_directory
        self._tasks = {task.name: task for task in tasks}
        self._target_names = target_names
        self._task_selectors = build_task_selectors(config.tasks)

        train_config = config.build_train_config(family="heads", seed=config.seed, eval_splits=["test"])
        prepared = prepare_tasks(train_config, ["train", "dev", "test"], tasks)
        assert prepared.source is not None
        self.model_source = prepared.source
        self._context = prepared.context
        train_config = resolve_model_settings(resolve_names(train_config), prepared.source)
        self._featurizer = build_training_featurizer(tasks, train_config, prepared.source)
        # Every run adds the characters of all tasks, which gives it the same tokenizer.
        self._train_config = train_config.model_copy(
            update={"add_characters": self._featurizer.added_characters}
        )
        self._eager_config = prepared.config.model_copy(update={"engine": "eager"})

    @cached_property
    def targets(self) -> dict[str, TargetData]:
        return {
            name: TargetData.from_task(
                self._tasks[name],
                self._featurizer,
                max_train_row_count=self.config.readout_rows,
                eval_limit=self.config.eval_limit,
            )
            for name in self._target_names
        }

    def get_directory(self, subdirectory_name: str, *task_names: str) -> Path:
        task_directory_names = [make_directory_name(name.replace("/", "-")) for name in task_names]
        return self._output_directory.joinpath(subdirectory_name, *task_directory_names)

    def compute_cache_key(self, *task_names: str) -> str:
        """Return a hash of everything that determines the models and rows of `task_names`."""
        return compute_short_hash("".join(self._task_identities[name] for name in task_names))

    @cached_property
    def _task_identities(self) -> dict[str, str]:
        """Per task, the JSON text that is hashed. Any change to it invalidates users' cached results."""
        train_config = self._train_config
        excluded_settings = train_config.find_settings(SettingRole.EXECUTION) | {"tasks", "precision"}
        settings_json = train_config.model_dump_json(exclude=excluded_settings, exclude_defaults=True)
        study_identity = [settings_json, self._context.precision, self.config.readout_rows]
        return {
            name: json.dumps(
                [study_identity, compute_provenance([task], self.model_source, train_config).to_dict()]
            )
            for name, task in self._tasks.items()
        }

    def train_model(self, task_name: str, role: ModelRole) -> Run:
        """Train the model of `task_name` in `role`. A finished run is validated and reused."""
        task = self._tasks[task_name]
        run = Run(self.get_directory(role, task_name))
        if run.is_started and run.config.is_legacy_run:
            raise UserError(
                f"{run.path} was trained on the splits of an earlier release, and so on examples that the "
                "transfers are evaluated on. Pass a different --log-dir."
            )
        overrides: dict[str, object] = {
            "tasks": [self._task_selectors[task_name]],
            # A source must not be trained on the examples that a target is evaluated on.
            "exclude_overlap_with": self._train_config.tasks,
            "log_dir": run.path,
        }
        if "test" not in task.splits:
            overrides["eval_splits"] = ["dev", "test"]
        if role is ModelRole.LOW_DATA_BASELINE:
            row_count = min(self.config.readout_rows, len(task.splits["train"]))
            step_count = math.ceil(BASELINE_EPOCH_COUNT * row_count / self._train_config.batch_size)
            overrides["train_limit"] = self.config.readout_rows
            overrides["steps"] = min(self._train_config.steps, step_count)
        return train(self._train_config.model_copy(update=overrides))

    def load_engine(self, task_name: str, role: ModelRole) -> ExecutionEngine:
        """Return an engine with the model that `train_model` saved."""
        source = resolve_model_source(str(self.get_directory(role, task_name)))
        return self._build_engine(
            load_model([self._tasks[task_name]], self._eager_config, self._featurizer, source)
        )

    def build_untrained_engine(self, task_name: str) -> ExecutionEngine:
        """Return an engine with the initial model of the runs of `task_name`."""
        tasks = [self._tasks[task_name]]
        return self._build_engine(
            build_training_model(tasks, self._train_config, self._featurizer, self.model_source)
        )

    def _build_engine(self, model: MultiTaskModel) -> ExecutionEngine:
        strategy = parallelize_model(model.eval(), self._context)
        return build_engine(strategy, self._eager_config, needs_gradients=False)

    def load_hidden_states(self, source_name: str, target_name: str) -> Tensor:
        """Return the result of `encode_target` for `target_name` under the encoder of `source_name`.

        On a cache miss, the source encodes every target that is not cached, so that it is loaded only once.
        """
        paths = {
            name: self.get_directory("states", source_name, name)
            / f"{self.compute_cache_key(source_name, name)}.safetensors"
            for name in self.targets
        }
        if not paths[target_name].exists():
            engine = self.load_engine(source_name, ModelRole.FULLY_SUPERVISED)
            for name, path in paths.items():
                if not path.exists():
                    hidden_states = encode_target(engine, self.targets[name], f"{name} with {source_name}")
                    save_tensors(path, {"states": hidden_states})
        return load_tensors(paths[target_name])["states"]
