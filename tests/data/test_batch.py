import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from t2t_mtl.data.batch import split_micro_batches


@given(
    token_counts=st.lists(st.integers(1, 300), min_size=1, max_size=80).map(np.array),
    token_budget=st.integers(1, 900),
    world_size=st.integers(1, 5),
)
def test_split_micro_batches_partitions_rows_within_budget(token_counts, token_budget, world_size):
    micro_batches = [
        row_indices
        for rank in range(world_size)
        for row_indices in split_micro_batches(token_counts, token_budget, rank=rank, world_size=world_size)
    ]
    assert sorted(np.concatenate(micro_batches)) == list(range(len(token_counts)))
    for row_indices in micro_batches:
        if len(row_indices) != 1:
            assert token_counts[row_indices].sum() <= token_budget
