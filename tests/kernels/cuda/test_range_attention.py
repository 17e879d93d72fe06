import itertools
import random
from dataclasses import dataclass

import pytest
import torch
from torch import Tensor

from t2t_mtl.kernels.cuda import range_attention
from t2t_mtl.kernels.cuda.range_attention import compute_range_attention
from tests.kernels.cuda.targets import Target

KINDS = ["encoder", "causal", "cross"]


@dataclass
class AttentionCase:
    """The inputs of one call. `visible_mask` is the `[query_count, key_count]` relation behind the ranges."""

    projected: Tensor
    key_value: Tensor | None
    bias_table: Tensor | None
    visible_mask: Tensor
    head_count: int

    def __post_init__(self):
        self.key_ranges = compute_ranges(self.visible_mask)
        self.query_ranges = compute_ranges(self.visible_mask.T)

    @property
    def differentiable_inputs(self):
        tensors = (self.projected, self.key_value, self.bias_table)
        return [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]

    def run_kernel(self, dropout_probability=0.0):
        return compute_range_attention(
            self.projected,
            self.key_value,
            key_ranges=self.key_ranges,
            query_ranges=self.query_ranges,
            bias_table=self.bias_table,
            head_count=self.head_count,
            dropout_probability=dropout_probability,
        )

    def run_oracle(self, dropout_scales=1.0):
        if self.key_value is None:
            projections = self.projected.double().chunk(3, 1)
        else:
            projections = (self.projected.double(), *self.key_value.double().chunk(2, 1))
        query, key, value = (matrix.unflatten(1, (self.head_count, -1)) for matrix in projections)
        scores = torch.einsum("qhc,khc->hqk", query, key)
        if self.bias_table is not None:
            max_distance = self.bias_table.shape[1] // 2
            distances = torch.arange(len(key)) - torch.arange(len(query))[:, None]
            scores = (
                scores
                + self.bias_table.double()[:, distances.clamp(-max_distance, max_distance) + max_distance]
            )
        probabilities = scores.masked_fill(~self.visible_mask, -1e9).softmax(2) * self.visible_mask
        return torch.einsum("hqk,khc->qhc", probabilities * dropout_scales, value).flatten(1)


def compute_ranges(visible_mask):
    """Return each row's range of true values. Empty ranges have varying starts, which must not matter."""
    counts = visible_mask.sum(1)
    empty_starts = torch.arange(len(counts), device=counts.device) % visible_mask.shape[1]
    starts = torch.where(counts > 0, visible_mask.int().argmax(1), empty_starts)
    return torch.stack([starts, starts + counts]).int()


def build_visible_mask(kind, lengths, padding_count):
    """Return the mask of rows with `lengths` keys. In cross-attention, they have 0 to 20 queries."""
    if kind == "cross":
        blocks = [torch.ones((length * 5) % 21, length) for length in lengths]
    elif kind == "causal":
        blocks = [torch.ones(length, length).tril() for length in lengths]
    else:
        blocks = [torch.ones(length, length) for length in lengths]
    return torch.block_diag(*blocks, torch.zeros(padding_count, padding_count)).bool()


def build_case(target, kind, lengths, *, padding_count=3, head_count=2, head_dimension=16, max_distance=20):
    visible_mask = build_visible_mask(kind, lengths, padding_count).to(target.device)
    query_count, key_count = visible_mask.shape
    inner_size = head_count * head_dimension
    scale = head_dimension**-0.25
    if kind == "cross":
        query = target.sample_normal(query_count, inner_size, scale=scale)
        key_value = target.sample_normal(key_count, 2 * inner_size, scale=scale)
        return AttentionCase(query, key_value, None, visible_mask, head_count)
    projected = target.sample_normal(query_count, 3 * inner_size, scale=scale)
    bias_table = target.sample_normal(head_count, 2 * max_distance + 1, dtype=torch.float32)
    return AttentionCase(projected, None, bias_table, visible_mask, head_count)


def assert_matches_oracle(target, case):
    output = case.run_kernel()
    expected_output = case.run_oracle()
    assert output.dtype == target.dtype
    target.assert_close(output, expected_output)
    target.assert_gradients_close([output], [expected_output], case.differentiable_inputs)


def extract_keep_mask(target, visible_mask, dropout_probability, *, seed, head_count=2):
    """Return the `[head, query, key]` dropout mask of the first call after `torch.manual_seed(seed)`.

    With zero scores and one-hot values, an output channel is positive exactly where dropout kept its key.
    """
    head_dimension = 64
    query_count, key_count = visible_mask.shape
    query = torch.zeros(query_count, head_count * head_dimension, device=target.device, dtype=target.dtype)
    keep_masks = []
    for first_key in range(0, key_count, head_dimension):
        one_hot_values = torch.arange(key_count)[:, None] == first_key + torch.arange(head_dimension)
        case = AttentionCase(
            query, one_hot_values.repeat(1, 2 * head_count).to(query), None, visible_mask, head_count
        )
        if seed is not None:
            torch.manual_seed(seed)
        keep_masks.append(case.run_kernel(dropout_probability).unflatten(1, (head_count, -1)) > 0)
    return torch.cat(keep_masks, 2)[:, :, :key_count].transpose(0, 1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", KINDS)
def test_range_attention_matches_oracle_for_random_lengths(target, kind, seed):
    rng = random.Random(f"{kind} {seed}")
    max_length = 45 if target.device == "cpu" else 300
    lengths = [rng.choice([0, 1, 2, 16, 33, rng.randint(3, max_length)]) for _ in range(3)]
    lengths.insert(rng.randrange(4), rng.randint(22, max_length))
    assert_matches_oracle(target, build_case(target, kind, lengths, padding_count=rng.choice([0, 1, 35])))


@pytest.mark.parametrize("kind", KINDS)
def test_range_attention_matches_oracle_for_single_token(target, kind):
    assert_matches_oracle(target, build_case(target, kind, [1], padding_count=0))


@pytest.mark.parametrize(("head_count", "head_dimension"), [(3, 8), (1, 20), (2, 64), (1, 128)])
@pytest.mark.parametrize("kind", ["encoder", "cross"])
def test_range_attention_supports_head_shapes(target, kind, head_count, head_dimension):
    case = build_case(target, kind, [5, 29], head_count=head_count, head_dimension=head_dimension)
    assert_matches_oracle(target, case)


@pytest.mark.parametrize("max_distance", [1, 128, 200])
def test_range_attention_supports_max_distances(target, max_distance):
    length = 40 if target.device == "cpu" else 512
    assert_matches_oracle(target, build_case(target, "encoder", [3, length], max_distance=max_distance))


@pytest.mark.parametrize("kind", ["encoder", "cross"])
def test_range_attention_matches_oracle_with_bf16_tilings(target, kind, monkeypatch):
    if target.device == "cuda":
        pytest.skip("The bf16 tests run these tilings.")
    tilings = range_attention._select_tilings(torch.bfloat16, is_self_attention=kind == "encoder")
    monkeypatch.setattr(range_attention, "_select_tilings", lambda *_, **__: tilings)
    assert_matches_oracle(target, build_case(target, kind, [7, 131, 2], head_count=1))


def test_range_attention_supports_frozen_bias_table(target):
    case = build_case(target, "encoder", [5, 29])
    case.bias_table.requires_grad = False
    assert_matches_oracle(target, case)


@pytest.mark.parametrize("lengths", [[], [4, 9]])
@pytest.mark.parametrize("kind", ["encoder", "cross"])
def test_range_attention_gives_zeros_for_padding(target, kind, lengths):
    padding_count = 35
    case = build_case(target, kind, lengths, padding_count=padding_count)
    output = case.run_kernel()
    output.sum().backward()
    assert not output[-padding_count:].any()
    assert not case.projected.grad[-padding_count:].any()
    if case.key_value is not None:
        assert not case.key_value.grad[-padding_count:].any()


@pytest.mark.parametrize("kind", KINDS)
def test_range_attention_with_dropout_matches_oracle(target, kind):
    dropout_probability = 0.25
    case = build_case(target, kind, [3, 37 if target.device == "cpu" else 150, 9])
    keep_mask = extract_keep_mask(target, case.visible_mask, dropout_probability, seed=1)
    torch.manual_seed(1)
    output = case.run_kernel(dropout_probability)
    expected_output = case.run_oracle(keep_mask.double() / (1 - dropout_probability))
    target.assert_close(output, expected_output)
    target.assert_gradients_close([output], [expected_output], case.differentiable_inputs)


def test_range_attention_dropout_masks_are_independent(target):
    dropout_probability = 0.25
    visible_mask = torch.ones(64, 64, dtype=torch.bool, device=target.device)
    calls = [extract_keep_mask(target, visible_mask, dropout_probability, seed=None) for _ in range(2)]
    keep_masks = torch.cat(calls).double()
    # Each standardized element has mean 0 and variance 1, as has the product of two independent elements.
    noise = (keep_masks - (1 - dropout_probability)) / (
        dropout_probability * (1 - dropout_probability)
    ) ** 0.5
    samples = [
        noise,
        (noise * noise.mT).triu(1),
        *(first * second for first, second in itertools.combinations(noise, 2)),
    ]
    for shift in [(1, 0), (0, 1), (1, 1), (1, -1), (16, 0), (0, 32)]:
        samples.append(noise * noise.roll(shift, (1, 2)))
    for sample in samples:
        assert sample.mean().abs() < 4.5 / sample.numel() ** 0.5


def test_range_attention_drops_all_weights_at_probability_one(target):
    assert not build_case(target, "encoder", [5]).run_kernel(1.0).any()


def test_range_attention_without_dropout_preserves_rng_state(target):
    case = build_case(target, "encoder", [5])
    get_rng_state = torch.cuda.get_rng_state if target.device == "cuda" else torch.get_rng_state
    rng_state = get_rng_state()
    case.run_kernel()
    assert torch.equal(get_rng_state(), rng_state)


@pytest.mark.parametrize(
    ("attribute", "shape"),
    [("key_ranges", (2, 7)), ("query_ranges", (8, 2)), ("bias_table", (2, 40)), ("bias_table", (3, 41))],
)
def test_range_attention_rejects_wrong_shapes(target, attribute, shape):
    case = build_case(target, "encoder", [5])
    setattr(case, attribute, getattr(case, attribute).new_zeros(shape))
    with pytest.raises(ValueError, match=f"{attribute} must have shape"):
        case.run_kernel()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["encoder", "cross"])
def test_range_attention_graph_replay_equals_eager_call_bitwise(kind):
    case = build_case(Target("cuda", torch.bfloat16), kind, [130, 7, 300, 64], head_dimension=64)

    def compute_results():
        output = case.run_kernel(0.25)
        return [output.detach(), *torch.autograd.grad(output, case.differentiable_inputs, output.detach())]

    torch.manual_seed(1)
    expected_results = compute_results()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = compute_results()
    torch.manual_seed(1)
    graph.replay()
    for result, expected_result in zip(results, expected_results, strict=True):
        assert torch.equal(result, expected_result)
    graph.replay()
    assert not torch.equal(results[0], expected_results[0])
