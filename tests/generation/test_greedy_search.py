import numpy as np
import torch

from t2t_mtl.generation.greedy_search import search_greedily
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.kernels.selection import create_dynamic_backend
from t2t_mtl.models.backbones.t5.backbone import T5Backbone
from tests.support.models import build_tiny_model, generate_token_rows


@torch.no_grad()
def test_search_greedily_accepts_a_max_length_for_each_row():
    backbone = T5Backbone.from_transformers(build_tiny_model("v1.1"))
    inputs = generate_token_rows(np.random.default_rng(0), 9, 12)
    encoded = backbone.encoder(PackedTensor.from_ragged(inputs, create_dynamic_backend(torch.device("cpu"))))
    max_lengths = np.arange(9) % 4 + 1
    expected = [
        search_greedily(backbone.decoder, encoded, max_length)[row]
        for row, max_length in enumerate(max_lengths)
    ]
    assert search_greedily(backbone.decoder, encoded, max_lengths) == expected
