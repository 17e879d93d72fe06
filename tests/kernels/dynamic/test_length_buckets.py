import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from t2t_mtl.kernels.device import CpuProfile
from t2t_mtl.kernels.dynamic.length_buckets import group_by_length


@given(st.lists(st.integers(1, 600), min_size=1, max_size=200))
def test_group_by_length_partitions_the_rows(lengths):
    groups = group_by_length(np.array(lengths), CpuProfile.length_bucket_cost)
    assert sorted(np.concatenate(groups)) == list(range(len(lengths)))
    assert all(len(group) for group in groups)
