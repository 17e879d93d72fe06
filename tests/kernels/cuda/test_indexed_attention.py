import random

import pytest
import torch

from t2t_mtl.kernels.cuda.indexed_attention import compute_indexed_attention

KEY_COUNT = 600


def run_oracle(query, key_value, key_rows, bias_table, head_count):
    """Attend with each query to its list in `key_rows`."""
    outputs = []
    for query_vector, row_indices in zip(query.double(), key_rows, strict=True):
        key, value = key_value.double()[row_indices].unflatten(1, (2, head_count, -1)).unbind(1)
        scores = torch.einsum("hc,khc->hk", query_vector.view(head_count, -1), key)
        if bias_table is not None:
            max_distance = bias_table.shape[1] // 2
            distances = torch.arange(1 - len(row_indices), 1).clamp(min=-max_distance)
            scores = scores + bias_table[:, distances + max_distance]
        outputs.append(torch.einsum("hk,khc->hc", scores.softmax(1), value).flatten())
    return torch.stack(outputs)


def assert_matches_oracle(target, key_counts, *, uses_indices, has_bias, head_count=2, head_dimension=16):
    rng = random.Random(0)
    inner_size = head_count * head_dimension
    scale = head_dimension**-0.25
    query = target.sample_normal(len(key_counts), 3 * inner_size, scale=scale)[:, :inner_size]
    key_value = target.sample_normal(KEY_COUNT, 3 * inner_size, scale=scale)[:, inner_size:]
    bias_table = target.sample_normal(head_count, 2 * 20 + 1, dtype=torch.float32) if has_bias else None
    key_starts = None
    key_indices = None
    if uses_indices:
        key_rows = [rng.choices(range(KEY_COUNT), k=count) for count in key_counts]
        # The kernel must not read the rows of the unused entries, which are out of bounds.
        key_indices = target.to_int32([rows + [2**30] * (max(key_counts) - len(rows)) for rows in key_rows])
    else:
        starts = [rng.randint(0, KEY_COUNT - count) for count in key_counts]
        key_rows = [
            list(range(start, start + count)) for start, count in zip(starts, key_counts, strict=True)
        ]
        key_starts = target.to_int32(starts)

    output = compute_indexed_attention(
        query,
        key_value,
        key_starts=key_starts,
        key_counts=target.to_int32(key_counts),
        key_indices=key_indices,
        bias_table=bias_table,
        head_count=head_count,
    )

    assert output.dtype == target.dtype
    target.assert_close(output, run_oracle(query, key_value, key_rows, bias_table, head_count))
    assert not output[torch.tensor(key_counts) == 0].any()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("uses_indices", [False, True])
def test_indexed_attention_matches_oracle_for_random_key_counts(target, uses_indices, has_bias, seed):
    rng = random.Random(seed)
    max_key_count = 140 if target.device == "cpu" else KEY_COUNT
    key_counts = [0, 1, 64, rng.randint(2, 63), rng.randint(65, max_key_count)]
    rng.shuffle(key_counts)
    assert_matches_oracle(target, key_counts, uses_indices=uses_indices, has_bias=has_bias)


@pytest.mark.parametrize(("head_count", "head_dimension"), [(3, 8), (1, 20), (2, 64), (1, 128)])
@pytest.mark.parametrize("uses_indices", [False, True])
def test_indexed_attention_supports_head_shapes(target, uses_indices, head_count, head_dimension):
    assert_matches_oracle(
        target,
        [3, 35],
        uses_indices=uses_indices,
        has_bias=uses_indices,
        head_count=head_count,
        head_dimension=head_dimension,
    )


def test_indexed_attention_requires_starts_or_indices():
    with pytest.raises(ValueError, match="Exactly one of key_starts and key_indices"):
        compute_indexed_attention(
            torch.zeros(1, 8),
            torch.zeros(1, 16),
            key_starts=None,
            key_counts=torch.ones(1, dtype=torch.int32),
            key_indices=None,
            bias_table=None,
            head_count=1,
        )
