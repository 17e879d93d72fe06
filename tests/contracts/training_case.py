"""A model of any text family beside its oracle, with batches for it."""

import copy
from dataclasses import replace

import numpy as np
import torch

from t2t_mtl.config.registry import FAMILY_SPECS, import_object
from t2t_mtl.data.batch import NO_ANSWER, NO_GROUP, UNALIGNED, Batch
from t2t_mtl.ragged import RaggedArray
from tests.contracts.oracle import FamilyOracle, TrainingResult
from tests.support.models import FIRST_RANDOM_TOKEN_ID

TEXT_FAMILIES = [name for name, spec in FAMILY_SPECS.items() if spec.has_backbone]
CLASS_NAMES = ["a", "b", "c"]
HEAD_CONFIGS = {
    "text-to-text": [],
    "decoders": [{"head": "decoder"}] * 3,
    "heads": [
        {"head": "classifier", "classes": CLASS_NAMES},
        {"head": "regressor"},
        {"head": "decoder"},
        {"head": "span", "no_answer": "none"},
        {"head": "span", "no_answer": None},
    ],
}
# These heads read `token_groups` and `target_ids`, whose values in one task are out of range in another.
LIST_HEAD_CONFIGS = [
    {"head": "option-scorer"},
    {"head": "multi-label", "classes": CLASS_NAMES},
    {"head": "classifier", "classes": CLASS_NAMES},
    {"head": "tagger", "classes": CLASS_NAMES[:2]},
    {"head": "tagger", "classes": list("abcdefg")},
]
# A batch consists of groups of rows. The rows of a group have one task if the family has heads.
GROUP_COUNT = 5
ROWS_PER_GROUP = 3
ROW_COUNT = GROUP_COUNT * ROWS_PER_GROUP
# The totals of a group. They shrink with the seed, and up to seed 5 stay in one static bucket.
INPUT_TOKEN_COUNT = 110
TARGET_TOKEN_COUNT = 24
VOCABULARY_SIZE = 60
EXAMPLE_WEIGHTS = np.linspace(0.02, 0.1, ROW_COUNT)


class TrainingCase:
    def __init__(
        self,
        implementation,
        checkpoint,
        family="text-to-text",
        *,
        dropout=0.0,
        head_configs=None,
        **engine_options,
    ):
        self.head_configs = head_configs or HEAD_CONFIGS[family]
        # Without heads, each row is a task, so that the engine returns the loss of each row.
        self.task_count = len(self.head_configs) or ROW_COUNT
        backbone = implementation.backbone_class.from_pretrained(checkpoint.source, dropout=dropout)
        self.model = self._build_model(family, backbone, checkpoint.source).train()
        head_weights = [head.export_weights() for head in self.model.get_heads()]
        self.oracle = FamilyOracle(checkpoint.model, self.head_configs, head_weights)
        self.engine = implementation.build_engine(self.model, **engine_options)

    @torch.no_grad()
    def _build_model(self, family, backbone, source):
        model_class = import_object(FAMILY_SPECS[family].model_class_path)
        if not self.head_configs:
            return model_class(backbone, None, source)
        head_configs = {f"task{index}": config for index, config in enumerate(self.head_configs)}
        model = model_class(backbone, head_configs, None, source)
        for task_index, head in enumerate(model.get_heads()):
            head.fit_target_scale(np.array([0.0, 1.0, 4.0]))
            # Equal decoders would hide a row that takes the wrong one.
            for parameter in head.parameters():
                parameter *= 1 - 0.05 * task_index
        return model

    def generate_batch(self, seed=0):
        """Return a batch whose tokens, lengths, targets and row order all depend on `seed`."""
        rng = np.random.default_rng(seed)
        inputs = _generate_rows(rng, INPUT_TOKEN_COUNT - seed)
        task_indices = np.arange(ROW_COUNT)
        if self.head_configs:
            task_indices = np.minimum(task_indices // ROWS_PER_GROUP, self.task_count - 1)
        context_spans = np.stack([inputs.lengths // 4, inputs.lengths - 1 - inputs.lengths // 8], axis=1)
        answer_spans = np.sort(rng.integers(context_spans[:, :1], context_spans[:, 1:] + 1, (ROW_COUNT, 2)))
        answer_spans[seed % 2 :: 5] = NO_ANSWER
        answer_spans[2 + seed % 2 :: 5] = UNALIGNED
        batch = Batch(
            task_indices,
            inputs,
            _generate_rows(rng, TARGET_TOKEN_COUNT - seed),
            rng.integers(len(CLASS_NAMES), size=ROW_COUNT).astype(np.float64),
            context_spans,
            answer_spans,
        )
        if self.head_configs == LIST_HEAD_CONFIGS:
            batch = _add_list_targets(batch, rng)
        return batch.select_rows(rng.permutation(ROW_COUNT))

    def compute_expected(self, batch, example_weights=EXAMPLE_WEIGHTS):
        return self.oracle.compute_gradients(batch, example_weights, self.task_count)

    def compute_actual(self, batch, **options):
        """Run `batch` on the engine, and zero the gradients afterwards."""
        task_losses = self.engine.accumulate_gradients(
            batch, EXAMPLE_WEIGHTS, task_count=self.task_count, **options
        )
        result = TrainingResult(task_losses.cpu(), self.export_gradients())
        self.engine.zero_gradients()
        return result

    def export_gradients(self, parameters=None):
        """Return the gradients of `parameters`, by default of all, and zeros for the others."""
        gradients = {id(parameter): torch.zeros(parameter.shape) for parameter in self.model.parameters()}
        for parameter in parameters or self.model.parameters():
            [buffer] = self.engine.get_gradient_buffers([parameter])
            gradients[id(parameter)].copy_(buffer.view(parameter.shape))
        # A copy of the model with the gradients as its weights exports them under transformers' names.
        replacements = {key: torch.nn.Parameter(gradient) for key, gradient in gradients.items()}
        model = copy.deepcopy(self.model, replacements)
        if not self.head_configs:
            return model.backbone.encoder.export_weights() | model.backbone.decoder.export_weights()
        exported = model.encoder.export_weights()
        for task_index, head in enumerate(model.get_heads()):
            for name, gradient in head.export_weights().items():
                if name not in ("centre", "scale"):
                    exported[f"head {task_index}: {name}"] = gradient
        return exported

    @torch.no_grad()
    def scale_weights(self, factor):
        """Change the weights of the model and of the oracle in place, as an optimizer does."""
        for parameter in (*self.model.parameters(), *self.oracle.parameters()):
            parameter *= factor


def _add_list_targets(batch, rng):
    token_groups, target_ids = [], []
    target_values = batch.target_values.copy()
    for row, (task_index, length) in enumerate(zip(batch.task_indices, batch.inputs.lengths, strict=True)):
        config = LIST_HEAD_CONFIGS[task_index]
        groups, label_ids = [], []
        if config["head"] == "option-scorer":
            starts_option = rng.random(length) < 0.15
            starts_option[-1] = True
            groups = starts_option.cumsum() - 1
            target_values[row] = rng.integers(groups[-1] + 1)
        elif config["head"] == "tagger":
            starts_word = rng.random(length) < 0.7
            groups = np.where(starts_word, starts_word.cumsum() - 1, NO_GROUP)
            # The last two words were truncated.
            label_ids = rng.integers(len(config["classes"]), size=starts_word.sum() + 2)
        elif config["head"] == "multi-label":
            label_ids = np.sort(rng.choice(len(CLASS_NAMES), row % ROWS_PER_GROUP, replace=False))
        token_groups.append(groups)
        target_ids.append(label_ids)
    return replace(
        batch,
        target_values=target_values,
        token_groups=RaggedArray.from_lists(token_groups),
        target_ids=RaggedArray.from_lists(target_ids),
    )


def _generate_rows(rng, tokens_per_group):
    lengths = []
    for _ in range(GROUP_COUNT):
        boundaries = np.sort(rng.choice(np.arange(1, tokens_per_group), ROWS_PER_GROUP - 1, replace=False))
        lengths += np.diff([0, *boundaries, tokens_per_group]).tolist()
    return RaggedArray.from_lists(
        [rng.integers(FIRST_RANDOM_TOKEN_ID, VOCABULARY_SIZE, length).tolist() for length in lengths]
    )


def assert_gradients_close(actual, expected):
    """Compare each gradient, relative to its norm. One that `expected` lacks must be zero."""
    assert actual.keys() >= expected.keys()
    for name, gradient in actual.items():
        expected_gradient = expected.get(name, torch.zeros_like(gradient))
        assert (gradient - expected_gradient).norm() <= 1e-4 * expected_gradient.norm() + 1e-6, name


def assert_results_close(actual, expected):
    torch.testing.assert_close(actual.task_losses, expected.task_losses, rtol=1e-5, atol=1e-5)
    assert_gradients_close(actual.gradients, expected.gradients)
