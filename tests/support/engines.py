"""Eager engines around transformers models, and the losses that transformers computes for the same batch."""

import copy

import torch

from t2t_mtl.distributed.context import DistributedContext
from t2t_mtl.distributed.parallelize import parallelize_model
from t2t_mtl.engines.eager import EagerEngine
from t2t_mtl.models.backbones.t5.backbone import T5Backbone
from t2t_mtl.models.families.text_to_text import TextToTextModel
from tests.support.models import pad_token_rows

IGNORED_LABEL = -100


def build_eager_engine(reference_model, token_budget, *, activation_checkpointing=False):
    """Return an fp32 engine for a text-to-text copy of the transformers T5 `reference_model`."""
    backbone = T5Backbone.from_transformers(copy.deepcopy(reference_model))
    strategy = parallelize_model(
        TextToTextModel(backbone, tokenizer=None, source=None),
        DistributedContext("fp32"),
        activation_checkpointing=activation_checkpointing,
    )
    return EagerEngine(strategy, token_budget)


def compute_reference_loss(reference_model, batch):
    """Return the mean loss over the target tokens of `batch`, computed by transformers."""
    input_ids = pad_token_rows(batch.inputs)
    labels = pad_token_rows(batch.targets, IGNORED_LABEL)
    return reference_model(input_ids, input_ids != 0, labels=labels).loss


def flatten_tensors(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])
