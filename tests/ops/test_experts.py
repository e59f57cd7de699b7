"""Retrieval against brute force, and the expert products against plain indexing in float64."""

import pytest
import torch

from longreach.ops.backend import forced
from longreach.ops.expert_gather import mix_experts
from longreach.ops.grouped import group, grouped_linear
from longreach.ops.product_keys import retrieve
from longreach.testing import assert_close


def check_retrieval(side, k, dtype, device, tokens=3):
    scores = (
        (torch.randn(4, tokens, side) - 2).to(device, dtype).transpose(0, 1).unflatten(1, (2, 2))
    )
    sums, picks = retrieve(scores.requires_grad_(), k)
    rows, columns = scores.float().unbind(2)
    every = (rows[..., :, None] + columns[..., None, :]).flatten(2)
    assert torch.equal(sums, every.topk(k).values)
    assert torch.equal(every.gather(2, picks), sums)
    assert (picks.sort().values.diff() > 0).all()
    direction = torch.randn_like(sums)
    gradients = (
        torch.autograd.grad(t, scores, direction)[0] for t in (sums, every.gather(2, picks))
    )
    assert_close(*gradients, "the scores' gradient", 1e-6 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("side", "k"), [(1, 1), (3, 9), (20, 8), (300, 4)])
def test_retrieval_finds_the_best_of_all_experts(side, k, dtype, backend_device):
    check_retrieval(side, k, dtype, backend_device)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_scores_that_are_not_finite_still_pick_real_experts(backend_device):
    scores = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf], device=backend_device)
    picks = retrieve(scores[:, None, None, None].repeat(1, 1, 2, 5), 6)[1]
    assert ((picks >= 0) & (picks < 25)).all()


def compare(run, tensors, device, dtypes, tolerance):
    def results(dtypes):
        leaves = [t.to(device, d).requires_grad_() for t, d in zip(tensors, dtypes, strict=True)]
        out = run(*leaves)
        direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
        return out, *torch.autograd.grad(out, leaves, direction.to(out))

    tensors = [t.bfloat16() for t in tensors]
    actual = results(dtypes)
    with forced("reference"):
        expected = results([torch.float64] * len(tensors))
    for number, pair in enumerate(zip(actual, expected, strict=True)):
        assert_close(*pair, f"result {number}", tolerance)
    assert all(map(torch.equal, actual, results(dtypes))), "a second run differs"


def check_mix(
    tokens, k, experts, width, activation, device, dtypes=(torch.float32,) * 4, tolerance=1e-4
):
    picks = torch.randint(experts - 1, (tokens, k), device=device)  # The last is never picked.
    tensors = [torch.randn(tokens, width), *torch.randn(2, experts, width), torch.rand(tokens, k)]

    def run(x, down, up, weights):
        return mix_experts(x, down, up, picks, weights, activation)

    compare(run, tensors, device, dtypes, tolerance)


@pytest.mark.parametrize(
    "shape", [(2, 6, 40, 24, "silu"), (1, 1, 2, 200, "gelu"), (3, 25, 2, 8, "gelu")]
)
def test_the_gather_equals_plain_indexing(shape, backend_device):
    check_mix(*shape, backend_device)


def check_grouped(sizes, inputs, outputs, device, dtype=torch.float32, tolerance=1e-4):
    keys = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).flip(0).to(device)
    order, offsets = group(keys, len(sizes))
    assert offsets.diff().tolist() == sizes and (keys[order].diff() >= 0).all()
    tensors = [torch.randn(sum(sizes), inputs), torch.randn(len(sizes), outputs, inputs)]
    compare(lambda x, w: grouped_linear(x, w, offsets), tensors, device, [dtype] * 2, tolerance)


@pytest.mark.parametrize("sizes", [[1], [0, 31, 0, 66, 1, 0]])
def test_grouped_products_take_empty_and_ragged_groups(sizes, backend_device):
    check_grouped(sizes, 70, 20, backend_device)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [16, 32, 64, 128, 512, 1024, 4096])
@pytest.mark.parametrize("experts", [16, 4096], ids=["many picks each", "few picks each"])
@pytest.mark.parametrize("many", [1, 4096], ids=["many tokens", "few tokens"])
def test_every_tile_of_the_gather_is_right_in_bfloat16(many, experts, width, monkeypatch):
    monkeypatch.setattr("longreach.ops.expert_gather.kernel._MANY_TOKENS", many)
    dtypes = [torch.bfloat16] * 3 + [torch.float32]
    check_mix(200, 32, experts, width, "silu", "cuda", dtypes, 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [16, 4096], ids=["many picks each", "few picks each"])
@pytest.mark.parametrize(
    ("dtype", "table_dtype", "tolerance"),
    [
        (torch.bfloat16, torch.float32, 1e-2),
        (torch.float16, torch.float16, 2e-3),
        (torch.float32, torch.float32, 1e-4),
    ],
    ids=str,
)
def test_the_gather_is_right_in_every_type(experts, dtype, table_dtype, tolerance):
    dtypes = [dtype, table_dtype, table_dtype, torch.float32]
    check_mix(500, 32, experts, 1024, "silu", "cuda", dtypes, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [[3, 0, 40], [700, 0, 129, 128, 1]], ids=["small", "large"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.bfloat16, 1e-2), (torch.float16, 2e-3), (torch.float32, 1e-4)],
    ids=str,
)
def test_every_tile_of_grouped_products_is_right(sizes, dtype, tolerance):
    check_grouped(sizes, 320, 400, "cuda", dtype, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("side", "k", "dtype"),
    [
        *((side, 8, torch.bfloat16) for side in (64, 128, 200)),
        (512, 8, torch.bfloat16),
        (128, 64, torch.float32),
        (1100, 4, torch.float16),
    ],
)
def test_retrieval_is_exact_on_the_gpu(side, k, dtype):
    check_retrieval(side, k, dtype, "cuda", tokens=63)
