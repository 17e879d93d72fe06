from functools import cache

import pytest
import torch

from t2t_mtl.pretrained.model_source import resolve_model_source
from tests.contracts.implementations import list_implementations
from tests.contracts.oracle import Checkpoint
from tests.support.models import build_tiny_model


@pytest.fixture(params=[implementation.to_parameter() for implementation in list_implementations()])
def implementation(request):
    return request.param


@pytest.fixture(scope="session")
def get_checkpoint(tmp_path_factory):
    """Return a function that saves a tiny model once for each set of arguments."""

    @cache
    def get_checkpoint(variant, vocabulary_size=60, seed=0, output_norm_deviation=None):
        model = build_tiny_model(variant, vocabulary_size, seed)
        if output_norm_deviation is not None:
            # Without this, a model with tied embeddings only repeats its last token.
            torch.nn.init.normal_(model.decoder.final_layer_norm.weight, std=output_norm_deviation)
        directory = tmp_path_factory.mktemp("checkpoint")
        model.save_pretrained(directory)
        return Checkpoint(model, resolve_model_source(str(directory)))

    return get_checkpoint
