"""Operations on int8 weights, against float64 products with the numbers that they stand for."""

import pytest
import torch
from torch.nn import functional as F

from longreach import LongreachError
from longreach.ops import linear as linear_ops
from longreach.ops.expert_gather import mix_experts
from longreach.ops.expert_gather.reference import reference_mix
from longreach.ops.grouped import grouped_linear
from longreach.ops.linear import linear
from longreach.ops.quantized import Quantized, dequantize, quantize
from longreach.ops.routed import mix_few_picks
from longreach.testing import assert_close
from tests.ops.cards import on_every_card

CPU = torch.device("cpu")
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}


def random_matrix(*shape, device, dtype=torch.float32):
    """Any bytes, under scales of many sizes; and the matrix that they mean."""
    values = torch.randint(-128, 128, shape, dtype=torch.int8, device=device)
    scale = (torch.randn(shape[:-1], device=device).exp() * shape[-1] ** -0.5).to(dtype)
    return Quantized(values, scale), values.double() * scale.double()[..., None] / 127


def test_each_weight_is_within_half_a_step_of_its_row():
    weight = torch.randn(9, 50) * torch.logspace(-30, 30, 9)[:, None]
    weight[4] = 0
    held = quantize(weight, CPU, torch.float32)
    assert torch.equal(held.scale, weight.abs().amax(1))
    error = held.values.double() * held.scale[:, None] / 127 - weight
    assert (error.abs() <= held.scale[:, None] / 253.9).all()
    assert torch.equal(quantize(weight, CPU, torch.bfloat16).values, held.values)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_not_hidden(fault):
    weight = torch.randn(3, 20)
    weight[1, 7] = fault
    y = linear(torch.randn(1, 20), quantize(weight, CPU, torch.float32))
    assert y[0].isfinite().tolist() == [True, False, True]


def check_product(count, height, width, device, dtype=torch.float32):
    held, exact = random_matrix(height, width, device=device, dtype=dtype)
    x, bias = (torch.randn(shape).to(device, dtype) for shape in ((count, width), height))
    expected = x.double() @ exact.T
    assert_close(linear(x, held), expected, "the product", TOLERANCES[dtype])
    assert_close(linear(x, held, bias), expected + bias, "with a bias", TOLERANCES[dtype])


@pytest.mark.parametrize(
    "shape", [(0, 5, 16), (1, 1, 3), (1, 37, 1700), (3, 70, 403), (16, 17, 32), (40, 130, 80)]
)
def test_products_are_exact(shape, backend_device):
    check_product(*shape, backend_device)


def test_many_rows_take_the_weights_a_piece_at_a_time(backend_device, monkeypatch):
    monkeypatch.setitem(linear_ops._WIDENED, backend_device.type, 64 * 24)
    check_product(600, 150, 24, backend_device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("count", [1, 6, 40])
def test_products_in_half_precision_on_a_cpu(count, dtype):
    check_product(count, 37, 100, CPU, dtype)


@pytest.mark.gpu
@on_every_card
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("count", [1, 2, 32, 50, 100, 300, 512])
def test_every_tile_multiplies_exactly(count, dtype):
    for height, width in (10577, 2560), (2560, 7696), (200, 28672):
        check_product(count, height, width, "cuda", dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 32, 64, 128, 512])
def test_repeated_products_have_the_same_bits(count):
    for height, width in (10577, 2560), (300, 28672):
        held = random_matrix(height, width, device="cuda", dtype=torch.bfloat16)[0]
        x = torch.randn(count, width).to("cuda", torch.bfloat16)
        first, *others = (linear(x, held) for _ in range(50))
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("size", [1e-12, 1e15])
def test_one_row_may_be_tiny_or_huge(size, kernel_device):
    held, exact = random_matrix(5, 300, device=kernel_device)
    x = torch.randn(1, 300, device=kernel_device)
    assert_close(linear(size * x, held) / size, x.double() @ exact.T, "the product", 1e-5)


def test_rows_of_another_width_are_refused():
    with pytest.raises(RuntimeError, match="rows of 9 cannot multiply a matrix of 8 inputs"):
        linear(torch.randn(1, 9), random_matrix(4, 8, device=CPU)[0])


def test_chosen_rows_are_widened(backend_device):
    held, exact = random_matrix(11, 600, device=backend_device)
    rows = torch.tensor([10, 0, 3, 3], device=backend_device)
    assert_close(dequantize(held.values, held.scale, rows, held.dtype), exact[rows], "rows", 1e-6)


def check_groups(sizes, height, width, device, dtype=torch.float32):
    held, exact = random_matrix(len(sizes), height, width, device=device, dtype=dtype)
    x = torch.randn(sum(sizes), width).to(device, dtype)
    offsets = torch.tensor([0, *sizes], device=device).cumsum(0)
    expected = torch.cat(list(map(F.linear, x.double().split(sizes), exact)))
    assert_close(grouped_linear(x, held, offsets), expected, "the products", TOLERANCES[dtype])


@pytest.mark.parametrize("sizes", [[0, 2, 0, 1], [40, 0, 1, 5], [7]], ids=str)
def test_each_run_of_rows_has_its_own_matrix(sizes, backend_device):
    check_groups(sizes, 70, 150, backend_device)


def check_few_picks(width, hidden, shared, gated, device, dtype=torch.float32):
    def pair(*lead, hidden):
        shapes = (*lead, (1 + gated) * hidden, width), (*lead, width, hidden)
        return zip(*(random_matrix(*s, device=device, dtype=dtype) for s in shapes), strict=True)

    def mlp(x, first, second):
        u = first @ x
        return second @ (F.silu(u.chunk(2)[0]) * u.chunk(2)[1] if gated else u.relu().square())

    x, weights = torch.randn(2, width).to(device, dtype), torch.rand(2, 3, device=device)
    picks = torch.tensor([[4, 0, 2], [1, 4, 3]], dtype=torch.int32, device=device)
    held, (first, second) = pair(5, hidden=hidden)
    own, exact = pair(hidden=shared) if shared else ((), ())
    expected = [
        sum(w * mlp(row, first[e], second[e]) for e, w in zip(picks[t], weights[t], strict=True))
        + (mlp(row, *exact) if shared else 0)
        for t, row in enumerate(x.double())
    ]
    actual = mix_few_picks(x, picks, weights, *held, list(own))
    assert_close(actual, torch.stack(expected), "the mixture", 2 * TOLERANCES[dtype])


@pytest.mark.parametrize("sizes", [(6, 5, 0, True), (5, 3, 7, True), (4, 200, 150, False)], ids=str)
def test_a_few_picks_find_their_scales(sizes, kernel_device):
    check_few_picks(*sizes, kernel_device)


def check_neurons(width, activation, device, dtype=torch.float32):
    (down, U), (up, V) = (random_matrix(9, width, device=device, dtype=dtype) for _ in range(2))
    x, weights = (torch.randn(3, size).to(device, dtype) for size in (width, 5))
    picks = torch.randint(9, (3, 5), device=device)
    expected = reference_mix(x.double(), U, V, picks, weights.double(), activation)
    actual = mix_experts(x, down, up, picks, weights, activation)
    assert_close(actual, expected, "the mixture", 2 * TOLERANCES[dtype])


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_one_neuron_experts_find_their_scales(activation, backend_device):
    check_neurons(40, activation, backend_device)


def test_one_neuron_experts_where_the_loops_cannot():
    check_neurons(40, "silu", CPU, torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_experts_at_published_sizes(dtype):
    for sizes in [3, 0, 9, 1], [30, 0, 90, 1], [300, 0, 900, 1]:
        check_groups(sizes, 1024, 1536, "cuda", dtype)
    check_few_picks(1536, 512, 1024, True, "cuda", dtype)
    check_neurons(1024, "silu", "cuda", dtype)


def test_no_operation_drops_a_gradient_in_silence():
    held, x = random_matrix(8, 8, device=CPU)[0], torch.randn(2, 8, requires_grad=True)
    for y in (
        linear(x, held),
        grouped_linear(x, held.unflatten(0, (2, 4)), torch.tensor([0, 1, 2])),
        mix_experts(x, held, held, torch.tensor([[0], [5]]), torch.ones(2, 1), "silu"),
    ):
        with pytest.raises(LongreachError, match="a quantised model cannot be trained"):
            y.sum().backward()
