"""The expected results, computed by plain transformers on padded tensors."""

import copy
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from t2t_mtl.data.batch import NO_ANSWER, UNALIGNED
from t2t_mtl.generation.base import GeneratedSequence
from t2t_mtl.pretrained.model_source import ModelSource
from tests.support.models import EOS_TOKEN_ID, pad_token_rows

IGNORED_TARGET = -100


class Checkpoint(NamedTuple):
    model: Any
    """The transformers model. It is shared between tests, so copy it before changing it."""
    source: ModelSource


class TrainingResult(NamedTuple):
    task_losses: torch.Tensor
    gradients: dict[str, torch.Tensor]
    """By transformers' names, which for a head have the prefix `head <task index>: `."""


def encode_padded(model, inputs):
    """Return the encoder's padded hidden states and their mask."""
    input_ids = pad_token_rows(inputs).to(model.device)
    mask = input_ids != 0
    return model.get_encoder()(input_ids, attention_mask=mask).last_hidden_state, mask


def compute_target_logits(model, states, mask, targets):
    """Return the teacher-forced logits, and the padded `targets`."""
    labels = pad_token_rows(targets, IGNORED_TARGET).to(model.device)
    return model(encoder_outputs=(states,), attention_mask=mask, labels=labels).logits.float(), labels


def compute_row_losses(model, states, mask, targets):
    logits, labels = compute_target_logits(model, states, mask, targets)
    return functional.cross_entropy(logits.mT, labels, reduction="none").sum(1)


@torch.no_grad()
def score_labels(model, inputs, labels):
    """Return the `[row_count, label_count]` log-probabilities, and whether greedy search gives the label."""
    states, mask = encode_padded(model, inputs)
    row_indices, label_indices = np.divmod(np.arange(len(inputs) * len(labels)), len(labels))
    logits, padded_labels = compute_target_logits(
        model, states[row_indices], mask[row_indices], labels.select_rows(label_indices)
    )
    log_probabilities = -functional.cross_entropy(logits.mT, padded_labels, reduction="none").sum(1)
    greedy_mask = ((logits.argmax(2) == padded_labels) | (padded_labels == IGNORED_TARGET)).all(1)
    shape = (len(inputs), len(labels))
    return log_probabilities.view(shape).cpu().numpy(), greedy_mask.view(shape).cpu().numpy()


def generate_sequences(model, inputs, **options):
    """Return the output of `generate` for each row of `inputs`."""
    return _generate_sequences(model, tuple(map(tuple, pad_token_rows(inputs).tolist())), **options)


@cache
def _generate_sequences(model, padded_inputs, **options):
    input_ids = torch.tensor(padded_inputs)
    sequences = []
    for row in model.generate(input_ids, attention_mask=input_ids != 0, **options)[:, 1:].tolist():
        is_finished = EOS_TOKEN_ID in row
        sequences.append(
            GeneratedSequence(row[: row.index(EOS_TOKEN_ID)] if is_finished else row, is_finished)
        )
    return sequences


class FamilyOracle(torch.nn.Module):
    """A copy of a transformers model, with its decoder shared by all tasks or with a head for each."""

    def __init__(self, model, head_configs, head_weights):
        """`head_weights` holds the exported weights of each of `head_configs`. Both may be empty."""
        super().__init__()
        self.model = copy.deepcopy(model)
        self.head_types = [config["head"] for config in head_configs]
        self.heads = torch.nn.ModuleList()
        for head_type, weights in zip(self.head_types, head_weights, strict=True):
            if head_type == "decoder":
                head = copy.deepcopy(model)
                head.load_state_dict(weights, strict=False)
            else:
                head = _LinearHeadOracle(head_type, weights)
            self.heads.append(head)

    def compute_gradients(self, batch, example_weights, task_count):
        """Return the `TrainingResult` of `batch`. Parameters that no loss depends on have no entry."""
        self.zero_grad()
        losses = self._compute_losses(batch)
        with torch.autocast(losses.device.type, enabled=False):
            losses.backward(torch.from_numpy(example_weights).to(losses))
        modules = {"": self.model} | {f"head {index}: ": head for index, head in enumerate(self.heads)}
        gradients = {
            prefix + name: parameter.grad.cpu()
            for prefix, module in modules.items()
            for name, parameter in module.named_parameters()
            if parameter.grad is not None
        }
        task_losses = np.bincount(batch.task_indices, losses.detach().cpu().numpy(), task_count)
        return TrainingResult(torch.from_numpy(task_losses).float(), gradients)

    def _compute_losses(self, batch):
        states, mask = encode_padded(self.model, batch.inputs)
        if not self.heads:
            return compute_row_losses(self.model, states, mask, batch.targets)
        losses = states.new_zeros(len(batch))
        for task_index in np.unique(batch.task_indices).tolist():
            rows = np.flatnonzero(batch.task_indices == task_index)
            head = self.heads[task_index]
            if self.head_types[task_index] == "decoder":
                targets = batch.targets.select_rows(rows)
                losses[rows] = compute_row_losses(head, states[rows], mask[rows], targets)
                continue
            with torch.autocast(states.device.type, enabled=False):
                for row in rows.tolist():
                    losses[row] = head(states[row][mask[row]], batch, row)
        return losses


class _LinearHeadOracle(torch.nn.Module):
    def __init__(self, head_type, weights):
        super().__init__()
        self.head_type = head_type
        self.target_mean = float(weights.get("centre", 0))
        self.target_scale = float(weights.get("scale", 1))
        self.linear = _build_linear(weights, "linear")
        self.no_answer = _build_linear(weights, "no_answer") if "no_answer.weight" in weights else None

    def forward(self, states, batch, row):
        """Return the loss of `row` of `batch`, given its `[token_count, hidden_size]` states."""
        target_value = float(batch.target_values[row])
        if self.head_type == "classifier":
            return -self.linear(states.mean(0)).log_softmax(0)[int(target_value)]
        if self.head_type == "regressor":
            standardized = (target_value - self.target_mean) / self.target_scale
            return (self.linear(states.mean(0))[0] - standardized) ** 2
        if self.head_type == "multi-label":
            probabilities = self.linear(states.mean(0)).sigmoid()
            label_ids = batch.target_ids.tolist()[row]
            return -sum((p if index in label_ids else 1 - p).log() for index, p in enumerate(probabilities))
        if self.head_type == "option-scorer":
            groups = torch.tensor(batch.token_groups.tolist()[row])
            scores = [self.linear(states[groups == option].mean(0)) for option in range(groups.max() + 1)]
            return -torch.cat(scores).log_softmax(0)[int(target_value)]
        if self.head_type == "tagger":
            tag_ids = batch.target_ids.tolist()[row]
            words = batch.token_groups.tolist()[row]
            labels = torch.tensor([IGNORED_TARGET if word < 0 else tag_ids[word] for word in words])
            return functional.cross_entropy(self.linear(states), labels.to(states.device), reduction="sum")
        assert self.head_type == "span"
        context_start, context_end = batch.context_spans[row]
        answer_start, answer_end = batch.answer_spans[row]
        loss = states.new_zeros(())
        if self.no_answer is not None and answer_start != UNALIGNED:
            loss = loss - self.no_answer(states.mean(0)).log_softmax(0)[int(answer_start == NO_ANSWER)]
        if answer_start >= 0:
            start_scores, end_scores = self.linear(states[context_start : context_end + 1]).log_softmax(0).T
            loss = loss - start_scores[answer_start - context_start] - end_scores[answer_end - context_start]
        return loss


def _build_linear(weights, name):
    output_size, input_size = weights[f"{name}.weight"].shape
    linear = torch.nn.Linear(input_size, output_size, bias=f"{name}.bias" in weights)
    linear.load_state_dict({key: weights[f"{name}.{key}"] for key in linear.state_dict()})
    return linear
