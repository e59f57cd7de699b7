"""Retrieval against brute force, and the expert products against plain indexing in float64."""

import pytest
import torch
from torch.nn import functional as F

from longreach.ops.backend import forced
from longreach.ops.expert_gather import mix_experts
from longreach.ops.grouped import group, grouped_linear
from longreach.ops.product_keys import retrieve
from longreach.testing import assert_close


@pytest.fixture(params=["portable", "triton"])
def device(request):
    return request.getfixturevalue("kernel_device") if request.param == "triton" else "cpu"


def check_retrieval(side, k, dtype, device, tokens=2):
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
def test_retrieval_finds_the_best_of_all_experts(side, k, dtype, device):
    check_retrieval(side, k, dtype, device)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_scores_that_are_not_finite_still_pick_real_experts(device):
    scores = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf], device=device)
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
def test_the_gather_equals_plain_indexing(shape, device):
    check_mix(*shape, device)


def check_grouped(sizes, inputs, outputs, device, dtype=torch.float32, tolerance=1e-4):
    keys = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).flip(0).to(device)
    order, bounds = group(keys, len(sizes))
    assert bounds.diff().tolist() == sizes and (keys[order].diff() >= 0).all()
    tensors = [torch.randn(sum(sizes), inputs), torch.randn(len(sizes), outputs, inputs)]
    compare(lambda x, w: grouped_linear(x, w, bounds), tensors, device, [dtype] * 2, tolerance)


@pytest.mark.parametrize("sizes", [[1], [0, 31, 0, 66, 1, 0]])
def test_grouped_products_take_empty_and_ragged_groups(sizes, device):
    check_grouped(sizes, 70, 20, device)


@pytest.mark.gpu
@pytest.mark.parametrize("table_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("experts", [16, 4096])
def test_the_gather_is_right_in_bfloat16_on_the_gpu(experts, table_dtype):
    dtypes = [torch.bfloat16, table_dtype, table_dtype, torch.float32]
    check_mix(500, 32, experts, 1024, "silu", "cuda", dtypes, 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [[3, 0, 40], [700, 0, 129, 128, 1]])
def test_grouped_products_are_right_in_bfloat16_on_the_gpu(sizes):
    check_grouped(sizes, 320, 400, "cuda", torch.bfloat16, 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("side", "k", "dtype"), [(512, 8, torch.bfloat16), (128, 64, torch.float32)]
)
def test_retrieval_is_exact_on_the_gpu(side, k, dtype):
    check_retrieval(side, k, dtype, "cuda", tokens=64)


@pytest.mark.gpu
def test_a_table_may_have_more_than_two_billion_entries():
    table = torch.empty(2**21 + 1, 1024, dtype=torch.bfloat16, device="cuda")
    x, table[-1] = torch.randn(2, 1, 1024, dtype=torch.bfloat16, device="cuda")
    picks = torch.tensor([[2**21]], device="cuda")
    out = mix_experts(x, table, table, picks, torch.ones(1, 1, device="cuda"), "silu")
    assert_close(out, F.silu(x.float() @ table[-1].float()) * table[-1:], "the last row", 1e-2)
