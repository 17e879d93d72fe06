import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from t2t_mtl.kernels.dynamic.backend import DynamicBackend
from t2t_mtl.kernels.dynamic.cross_attention import CachedCrossAttentionPlan, is_folding_cheaper
from t2t_mtl.kernels.packed import PackedLayout, PackedTensor


@pytest.mark.parametrize(("query_counts", "expected"), [([2, 3], True), ([40, 60], False)])
def test_folding_is_cheaper_only_for_short_targets(query_counts, expected):
    layout = PackedLayout.from_lengths(np.array([40, 60]), DynamicBackend(torch.device("cpu")))
    encoded = PackedTensor(torch.zeros(100, 24), layout)
    assert is_folding_cheaper(encoded, np.array(query_counts), head_count=4, head_dimension=8) == expected


@pytest.mark.parametrize(("max_length", "is_cached"), [(2, False), (200, True)])
def test_decoding_caches_projections_only_for_long_outputs(max_length, is_cached):
    kernels = DynamicBackend(torch.device("cpu"))
    encoded = PackedTensor(torch.zeros(100, 32), PackedLayout.from_lengths(np.array([40, 60]), kernels))
    plan = kernels.build_decode_cross_attention_plan(
        encoded, head_count=4, beam_count=1, max_length=max_length
    )
    assert isinstance(plan, CachedCrossAttentionPlan) == is_cached


@given(seed=st.integers(0, 999), beam_count=st.integers(1, 3))
def test_cached_plan_matches_torch_attention_while_rows_are_dropped(seed, beam_count):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    lengths = rng.choice([1, 7, 30, 900], 9)  # In several length buckets.
    row_states = [torch.randn(length, 6) for length in lengths]
    layout = PackedLayout.from_lengths(lengths, DynamicBackend(torch.device("cpu")))
    plan = CachedCrossAttentionPlan(PackedTensor(torch.cat(row_states), layout), 2, beam_count)
    block_weights = list(torch.randn(2, 16, 6))
    for retained_count in (6, 2, 1):
        for weight in block_weights:
            queries = torch.randn(len(row_states), beam_count, 2, 4)
            output = plan.compute_attention(queries.view(-1, 8), weight, dropout_probability=0)
            for states, query, row_output in zip(row_states, queries, output.view_as(queries), strict=True):
                key, value = (states @ weight.T).view(-1, 2, 2, 4).permute(1, 2, 0, 3)
                expected = functional.scaled_dot_product_attention(query.transpose(0, 1), key, value, scale=1)
                torch.testing.assert_close(row_output, expected.transpose(0, 1), rtol=1e-4, atol=1e-4)
        retained = np.sort(rng.choice(len(row_states), retained_count, replace=False))
        plan.retain_rows(retained)
        row_states = [row_states[row] for row in retained]
