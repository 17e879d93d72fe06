"""From tasks to affinities: train the source models, fit readouts, and compare their per-example losses."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from t2t_mtl.distributed.context import translate_runtime_errors
from t2t_mtl.kernels.device import retain_heap_memory
from t2t_mtl.progress import ProgressBar, track_progress
from t2t_mtl.studies.taskonomy.affinity import (
    compute_affinities,
    compute_pairwise_win_rates,
    compute_win_rate,
    iterate_higher_order_sources,
)
from t2t_mtl.studies.taskonomy.head_losses import evaluate_trained_head
from t2t_mtl.studies.taskonomy.integer_program import Transfer
from t2t_mtl.studies.taskonomy.ridge_readout import compute_classification_losses, compute_regression_losses
from t2t_mtl.studies.taskonomy.source_models import ModelRole, SourceModels
from t2t_mtl.studies.taskonomy.target_data import TargetData, encode_target
from t2t_mtl.studies.taskonomy.tensor_files import load_tensors, save_tensors
from t2t_mtl.studies.taskonomy.token_readout import TokenReadout


@translate_runtime_errors()
@retain_heap_memory()
def measure_transfers(models: SourceModels, source_names: list[str], max_order: int) -> list[Transfer]:
    """Return, for each of `models.targets`, its candidate transfers from up to `max_order` sources."""
    targets = models.targets
    # A target-only task also gets a fully supervised model, which is the reference for its quality.
    runs = [(name, ModelRole.FULLY_SUPERVISED) for name in dict.fromkeys([*source_names, *targets])]
    runs += [(name, ModelRole.LOW_DATA_BASELINE) for name in targets]
    with track_progress("Models", len(runs)) as progress_bar:
        for task_name, role in runs:
            models.train_model(task_name, role)
            progress_bar.advance()
    transfers = []
    with track_progress("Targets", len(targets)) as progress_bar:
        for target in targets.values():
            transfers += TargetEvaluator(models, target, progress_bar).measure_transfers(
                source_names, max_order
            )
            progress_bar.advance()
    return transfers


class TargetEvaluator:
    """Compares the candidates of one target. Each candidate's losses are cached on disk once computed."""

    def __init__(self, models: SourceModels, target: TargetData, progress_bar: ProgressBar):
        self.models = models
        self.target = target
        self._target_name = target.task.name
        self._progress_bar = progress_bar
        self._losses_path = models.get_directory("losses", self._target_name) / "losses.safetensors"
        self._cached_losses = load_tensors(self._losses_path)
        self._states_by_source: dict[str, Tensor] = {}

    def measure_transfers(self, source_names: list[str], max_order: int) -> list[Transfer]:
        """Return the target's candidates, with affinities from the dev rows and win rates from test rows."""
        baseline_losses = self._get_losses("small", (), self._compute_baseline_losses)
        supervised_losses = self._get_losses("full", (), self._compute_supervised_losses)
        losses_by_sources = self._search_readouts(source_names, max_order)
        losses_by_sources[(self._target_name,)] = supervised_losses

        losses = np.array(list(losses_by_sources.values()))
        affinities = self._compute_dev_affinities(losses)
        test_rows = slice(self.target.dev_row_count, None)
        gains = compute_win_rate(losses[:, test_rows], baseline_losses[test_rows])
        qualities = compute_win_rate(losses[:, test_rows], supervised_losses[test_rows])
        return [
            Transfer(
                self._target_name,
                sources,
                affinity=float(affinities[index]),
                gain=float(gains[index]),
                quality=float(qualities[index]),
            )
            for index, sources in enumerate(losses_by_sources)
        ]

    def get_source_states(self, source_name: str) -> Tensor:
        """Return the target's hidden states under the encoder of `source_name`."""
        if source_name not in self._states_by_source:
            self._states_by_source[source_name] = self.models.load_hidden_states(
                source_name, self._target_name
            )
        return self._states_by_source[source_name]

    def _search_readouts(self, source_names: list[str], max_order: int) -> dict[tuple[str, ...], np.ndarray]:
        """Return the readout losses of every other source, and of the higher-order sets of the best ones."""
        other_names = [name for name in source_names if name != self._target_name]
        if not other_names:
            return {}
        losses_by_sources: dict[tuple[str, ...], np.ndarray] = {
            (name,): self._get_readout_losses((name,)) for name in other_names
        }
        affinities = self._compute_dev_affinities(np.array(list(losses_by_sources.values())))
        ranked_names = [other_names[index] for index in np.argsort(-affinities, kind="stable")]
        beam_width = self.models.config.beam
        for sources in iterate_higher_order_sources(ranked_names, beam_width=beam_width, max_order=max_order):
            losses_by_sources[sources] = self._get_readout_losses(sources)
        return losses_by_sources

    def _compute_dev_affinities(self, losses: np.ndarray) -> np.ndarray:
        return compute_affinities(compute_pairwise_win_rates(losses[:, : self.target.dev_row_count]))

    def _get_losses(
        self, key_prefix: str, sources: tuple[str, ...], compute_losses: Callable[[], np.ndarray]
    ) -> np.ndarray:
        """Return a candidate's losses on the dev and test rows. `key_prefix` is part of the file format."""
        key = " ".join([key_prefix, *sources, self.models.compute_cache_key(self._target_name, *sources)])
        if key not in self._cached_losses:
            self._cached_losses[key] = torch.from_numpy(compute_losses())
            save_tensors(self._losses_path, self._cached_losses)
            self._progress_bar.advance(0, f"{self._target_name}: {len(self._cached_losses)} candidates")
        return self._cached_losses[key].numpy()

    def _get_readout_losses(self, sources: tuple[str, ...]) -> np.ndarray:
        if self.target.is_pooled:
            return self._get_losses("ridge on", sources, partial(self._compute_ridge_readout_losses, sources))
        key_prefix = f"{self.models.config.readout_steps} steps on"
        return self._get_losses(key_prefix, sources, partial(self._compute_token_readout_losses, sources))

    def _compute_ridge_readout_losses(self, sources: tuple[str, ...]) -> np.ndarray:
        target = self.target
        features = torch.cat([self.get_source_states(name) for name in sources], dim=1).numpy()
        target_values = target.examples.target_values
        if class_names := target.task.definition.classes:
            return compute_classification_losses(
                features, target_values, train_row_count=target.train_row_count, class_count=len(class_names)
            )
        return compute_regression_losses(
            features, target_values, train_row_count=target.train_row_count, target_scale=target.target_scale
        )

    def _compute_token_readout_losses(self, sources: tuple[str, ...]) -> np.ndarray:
        config = self.models.config
        source_states = [self.get_source_states(name) for name in sources]
        return self._token_readout.compute_losses(
            source_states, step_count=config.readout_steps, seed=config.seed
        )

    @cached_property
    def _token_readout(self) -> TokenReadout:
        return TokenReadout(self.models.build_untrained_engine(self._target_name), self.target)

    def _compute_baseline_losses(self) -> np.ndarray:
        engine = self.models.load_engine(self._target_name, ModelRole.LOW_DATA_BASELINE)
        held_out_target = self.target.drop_training_rows()
        hidden_states = encode_target(engine, held_out_target, self._target_name)
        return evaluate_trained_head(engine, held_out_target, hidden_states)

    def _compute_supervised_losses(self) -> np.ndarray:
        hidden_states = self.get_source_states(self._target_name)
        engine = self.models.load_engine(self._target_name, ModelRole.FULLY_SUPERVISED)
        return evaluate_trained_head(engine, self.target, hidden_states)
