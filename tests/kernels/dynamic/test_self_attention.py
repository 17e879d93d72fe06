import numpy as np
import torch

from t2t_mtl.kernels.dynamic.self_attention import BucketedSelfAttentionPlan


def test_chunked_inference_matches_attention_of_each_row():
    torch.manual_seed(0)
    lengths = np.array([500, 3, 490, 512])  # The 9 heads of the long rows are 3 chunks.
    bias = torch.randn(3, 512, 512)
    projected = torch.randn(lengths.sum(), 3 * 3 * 4)
    with torch.no_grad():
        output = BucketedSelfAttentionPlan.from_shared_bias(lengths, bias).compute_attention(
            projected, dropout_probability=0
        )
    for row, row_output in zip(projected.split(list(lengths)), output.split(list(lengths)), strict=True):
        query, key, value = row.view(-1, 3, 3, 4).permute(1, 2, 0, 3)
        expected = (query @ key.mT + bias[:, : len(row), : len(row)]).softmax(-1) @ value
        torch.testing.assert_close(row_output, expected.transpose(0, 1).flatten(1))
