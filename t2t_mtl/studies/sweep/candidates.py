"""Load and validate the inputs of a study's configs, and derive their single-task baselines."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property

from t2t_mtl.config.base import SettingRole
from t2t_mtl.config.settings import DataSettings, RunSettings, Split, TrainConfig
from t2t_mtl.data.features.builder import build_training_featurizer
from t2t_mtl.data.registry import build_task_selectors
from t2t_mtl.data.sampling import resolve_step_count
from t2t_mtl.data.task import get_training_tasks
from t2t_mtl.pretrained.model_settings import resolve_model_settings, validate_task_kinds
from t2t_mtl.pretrained.model_source import resolve_model_source
from t2t_mtl.pretrained.tokenizer import T5_MISSING_ASCII_CHARACTERS
from t2t_mtl.runs.baselines import BASELINE_NAME, compute_baseline_overrides
from t2t_mtl.runs.evaluation_rules import validate_evaluation_settings, validate_trained_family
from t2t_mtl.runs.training_history import load_tasks_for_model
from t2t_mtl.studies.sweep.directory_names import compute_short_hash
from t2t_mtl.studies.sweep.experiment import Candidate

_INPUT_SETTINGS = {
    *DataSettings.model_fields,
    "eval_splits",
    "train_limit",
    "exclude_overlap_with",
    "keep_overlap",
}


class _Inputs:
    """The tasks and the model source of all configs that agree in `_INPUT_SETTINGS`."""

    def __init__(self, config: RunSettings):
        self._config = config
        splits: list[Split] = ["train", "dev"] if isinstance(config, TrainConfig) else []
        self.tasks = load_tasks_for_model(config, [*splits, *config.eval_splits])
        self.source = None
        if config.family_spec.has_backbone:
            self.source = resolve_model_source(config.model, config.model_revision)
            validate_task_kinds([task.definition for task in self.tasks], config, self.source)

    @cached_property
    def added_characters(self) -> set[str]:
        """The characters that the tasks add to the tokenizer, except those that every run adds."""
        assert isinstance(self._config, TrainConfig)
        config = self._config.model_copy(update={"add_characters": ""})
        featurizer = build_training_featurizer(self.tasks, config, self.source)
        return set(featurizer.added_characters) - set(T5_MISSING_ASCII_CHARACTERS)


class CandidateLoader:
    def __init__(self) -> None:
        self._inputs: dict[str, _Inputs] = {}

    def load_candidates(self, configs: Sequence[RunSettings]) -> list[Candidate]:
        """Return the distinct `configs`, with the defaults that depend on the model and on the data."""
        return _remove_duplicates(map(self._load_candidate, configs))

    def build_baselines(
        self, candidates: list[Candidate], first_stage: RunSettings
    ) -> dict[str, list[Candidate]]:
        """Return, for each training task of `candidates`, the candidates of its matched baseline."""
        baselines = defaultdict(list)
        for candidate in candidates:
            for task_name, baseline in self._iterate_baselines(candidate, first_stage):
                baselines[task_name].append(baseline)
        return {task_name: _remove_duplicates(members) for task_name, members in baselines.items()}

    def _get_inputs(self, config: RunSettings) -> _Inputs:
        key = config.model_dump_json(include=_INPUT_SETTINGS)
        if key not in self._inputs:
            self._inputs[key] = _Inputs(config)
        return self._inputs[key]

    def _load_candidate(self, config: RunSettings) -> Candidate:
        inputs = self._get_inputs(config)
        config = resolve_model_settings(config, inputs.source)
        if isinstance(config, TrainConfig):
            config = resolve_step_count(config, get_training_tasks(inputs.tasks))
        else:
            validate_trained_family(inputs.source or resolve_model_source(config.model), config)
        validate_evaluation_settings(config, inputs.tasks)
        return Candidate(config, inputs.tasks, inputs.source)

    def _iterate_baselines(
        self, joint: Candidate, first_stage: RunSettings
    ) -> Iterator[tuple[str, Candidate]]:
        joint_config = joint.config
        assert isinstance(joint_config, TrainConfig)
        assert isinstance(first_stage, TrainConfig)
        if first_stage.reset_decoder:
            joint_config = joint_config.model_copy(update={"reset_decoder": True})
        row_counts = {task.name: len(task.splits["train"]) for task in get_training_tasks(joint.tasks)}
        joint_task_names = [*joint_config.tasks, *joint_config.eval_tasks]
        selectors = build_task_selectors(joint_task_names)
        definitions = {task.name: dict(task.definition) for task in joint.tasks}
        # A baseline adds the characters of all tasks, so that its tokenizer equals that of the joint run.
        characters = self._get_inputs(joint_config).added_characters | set(joint_config.add_characters)
        for task_name, overrides in compute_baseline_overrides(joint_config, definitions, row_counts).items():
            tasks = [task for task in joint.tasks if task.trained_as == task_name]
            baseline_settings = {
                "tasks": [selectors[task.name] for task in tasks if not task.is_evaluation_only],
                "eval_tasks": [selectors[task.name] for task in tasks if task.is_evaluation_only],
                "name": BASELINE_NAME,
                "add_characters": "".join(sorted(characters)),
            }
            if any(task.overlap_counts for task in tasks):
                other_task_names = [*joint_task_names, *joint_config.exclude_overlap_with]
                baseline_settings["exclude_overlap_with"] = other_task_names
            config = joint_config.model_copy(update=overrides | baseline_settings)
            yield task_name, Candidate(config, tasks, joint.source)


def compute_candidate_hash(candidate: Candidate, omitted_names: Collection[str] = ()) -> str:
    """Hash the settings and data of `candidate`, so that variants that need the same run share it.

    The hash is part of a baseline's directory name: if its input changes, existing sweeps retrain their
    baselines. Defaults are excluded, so that a new setting or task key does not change it.
    """
    config = candidate.config
    excluded_names = config.find_settings(SettingRole.EXECUTION) | {"tasks", "eval_tasks", *omitted_names}
    settings = config.model_dump(mode="json", exclude=excluded_names, exclude_defaults=True)
    task_identities = []
    for task in candidate.tasks:
        definition = task.definition.model_dump_json(exclude={"source"}, exclude_defaults=True)
        split_fingerprints = [table.fingerprint for table in task.splits.values()]
        task_identities.append([definition, *split_fingerprints])
    return compute_short_hash(json.dumps([settings, task_identities], sort_keys=True))


def _remove_duplicates(candidates: Iterable[Candidate]) -> list[Candidate]:
    return list({compute_candidate_hash(candidate): candidate for candidate in candidates}.values())
