"""The small kernels of a decoding step equal their formulas in float64."""

from inspect import getsource
from itertools import pairwise

import pytest
import torch

from longreach.ops.linear import linear
from longreach.ops.norm import add_norm, normed_difference
from longreach.ops.rope import Rotary
from longreach.spec.rope import Rope
from longreach.state import Rows, Sequences, Step
from longreach.testing import assert_close


def check_row_product(height, width, device, dtype, tolerance):
    x, weight = (
        torch.randn(1, width).to(device, dtype),
        torch.randn(height, width).to(device, dtype),
    )
    bias, exact = torch.randn(height).to(device, dtype), x.double() @ weight.double().T
    with torch.no_grad():
        assert_close(linear(x, weight), exact, "the product", tolerance)
        assert_close(linear(x, weight, bias), exact + bias, "the product with a bias", tolerance)


@pytest.mark.parametrize(("height", "width"), [(1, 3), (7, 700)])
def test_a_single_row_is_multiplied_exactly(height, width, kernel_device):
    check_row_product(height, width, kernel_device, torch.float32, 1e-6)


def check_rows_product(multiply, count, height, width, device, dtype, tolerance):
    x, weight = (torch.randn(size, width).to(device, dtype) for size in (count, height))
    bias, exact = torch.randn(height).to(device, dtype), x.double() @ weight.double().T
    with torch.no_grad():
        assert_close(multiply(x, weight, None), exact, "the product", tolerance)
        assert_close(multiply(x, weight, 30 * bias), exact + 30 * bias, "with a bias", tolerance)


@pytest.mark.parametrize(("count", "height", "width"), [(3, 70, 400), (17, 200, 144)])
def test_a_few_rows_are_multiplied_exactly(count, height, width, kernel_device):
    from longreach.ops.linear.kernel_rows import triton_rows_product

    check_rows_product(triton_rows_product, count, height, width, kernel_device, torch.half, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 32, 50])
@pytest.mark.parametrize(("height", "width"), [(10577, 2560), (2560, 7696), (200, 28672)])
def test_a_few_rows_are_multiplied_exactly_in_bfloat16(count, height, width):
    check_rows_product(linear, count, height, width, "cuda", torch.bfloat16, 4e-3)


def test_a_single_row_is_multiplied_exactly_on_a_cpu():
    check_row_product(1027, 259, "cpu", torch.float32, 1e-6)


@pytest.mark.parametrize("centered", [False, True])
def test_the_residual_norm_equals_its_formula_on_a_cpu(centered):
    (residual, update), (weight, bias) = 1 + torch.randn(2, 3, 37), torch.randn(2, 37)
    with torch.no_grad():
        normed, total = add_norm(residual, update, 0.5, weight, bias if centered else None, 1e-5)
    x = residual.double() + 0.5 * update
    assert_close(total, x, "the sum", 1e-6)
    x = x - centered * x.mean(1, keepdim=True)
    expected = weight * x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt() + centered * bias
    assert_close(normed, expected, "its norm", 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize(("height", "width"), [(10577, 2560), (5120, 160), (300, 28672)])
def test_a_single_row_is_multiplied_exactly_in_bfloat16(height, width):
    check_row_product(height, width, "cuda", torch.bfloat16, 3e-3)


@pytest.mark.parametrize(
    ("head_dim", "fraction"),
    [
        (16, 1.0),
        (24, 0.5),
        *(pytest.param(size, 1.0, marks=pytest.mark.gpu) for size in (32, 64, 128, 256)),
    ],
)
def test_rotation_and_its_gradient_equal_complex_multiplication(head_dim, fraction, kernel_device):
    rope = Rope(fraction=fraction)
    positions = torch.tensor([0, 7, 262_143, 5], device=kernel_device)
    step = Step(Sequences.equal(1, 4, kernel_device), positions)
    whole = torch.randn(3, 2, 3, head_dim, device=kernel_device, requires_grad=True)
    x, pairs = whole[:, 1], rope.channels(head_dim) // 2
    actual = Rotary(rope, head_dim)(x, step, Rows.last([3], [4], kernel_device))

    first, second, rest = x.double().split([pairs, pairs, head_dim - 2 * pairs], dim=-1)
    angles = positions[1:, None, None] * first.new_tensor(rope.frequencies(head_dim))
    turned = torch.complex(first, second) * torch.exp(1j * angles)
    expected = torch.cat([turned.real, turned.imag, rest], dim=-1)
    assert_close(actual, expected, "the rotation", 1e-6)
    direction = torch.randn_like(actual)
    gradients = (torch.autograd.grad(y, x, direction.to(y.dtype))[0] for y in (actual, expected))
    assert_close(*gradients, "its gradient", 1e-6)


def test_the_difference_of_maps_equals_its_formula(kernel_device):
    maps = torch.randn(3, 3, 2, 2, 12, device=kernel_device)
    (q, k), gain = 0.3 * torch.randn(2, 2, 6).to(maps), torch.randn(12).to(maps)
    with torch.no_grad():
        actual = normed_difference(maps, q, k, 0.4, gain, 1e-5)
    factor = (q[0] @ k[0]).exp() - (q[1] @ k[1]).exp() + 0.4
    x = (maps[:, :, 0].double() - factor * maps[:, :, 1]).flatten(1, 2)
    expected = 0.6 * gain * x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()
    assert_close(actual, expected, "the difference", 1e-6)


def test_a_kernel_that_reads_inputs_before_its_wait_follows_one_that_holds_it_back():
    pytest.importorskip("triton")
    from longreach.ops.routed.kernel import _outward
    from longreach.ops.scans.ssd.kernel_cached import chunk_step
    from tests.ops.launches import launches_of, preset_specs

    launches = launches_of(preset_specs(["diffusion-mamba", "jamba"], [64]), torch.bfloat16)
    for early in (chunk_step, _outward):
        before = {first.kernel for first, second in pairwise(launches) if second.kernel is early}
        assert before and all("HOLD=True" in getsource(kernel.fn) for kernel in before)
