import pytest
import torch
from torch.nn import functional as F

from longreach.ops.backend import forced
from longreach.ops.conv import causal_conv
from longreach.ops.recurrence import carry
from longreach.state import Sequences
from longreach.testing import assert_close
from tests.ops.scan_cases import TOLERANCE, assert_matches_float64


def convolve(x, weight, lengths, bias=None, tail=None, silu=True):
    return causal_conv(x, weight, bias, tail, Sequences.of_lengths(lengths, x.device), silu)


def conv_inputs(lengths, channels, size):
    return {
        "x": torch.randn(sum(lengths), channels),
        "weight": torch.randn(channels, size),
        "bias": torch.randn(channels),
        "tail": torch.randn(len(lengths), size - 1, channels),
    }


def test_the_reference_is_torchs_convolution():
    x, weight, bias, _ = conv_inputs([9], 5, 4).values()
    with forced("reference"):
        y = convolve(x, weight, [9], bias)
        linear = convolve(x, weight, [9], bias, silu=False)
    expected = F.conv1d(F.pad(x.T, (3, 0)), weight[:, None], bias, groups=5)
    assert_close(y.T, F.silu(expected), "with SiLU")
    assert_close(linear.T, expected, "without")


@pytest.mark.parametrize(
    ("lengths", "channels", "size"), [([1, 2, 0, 63, 65], 5, 4), ([20, 20], 260, 2), ([3], 4, 7)]
)
def test_sequences_continue_their_own_tails(lengths, channels, size, backend_device):
    inputs = conv_inputs(lengths, channels, size)
    assert_matches_float64(convolve, inputs, backend_device, 1e-5, lengths=lengths)


def test_the_activation_may_be_left_out(backend_device):
    inputs = conv_inputs([5, 0, 2], 6, 3)
    assert_matches_float64(convolve, inputs, backend_device, 1e-5, lengths=[5, 0, 2], silu=False)


def test_without_tails_sequences_start_from_zeros(backend_device):
    inputs = {"x": torch.randn(12, 6), "weight": torch.randn(6, 4)}
    assert_matches_float64(convolve, inputs, backend_device, 1e-5, lengths=[2, 10])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("silu", [True, False])
def test_half_precision(dtype, silu):
    inputs = {name: t.to(dtype) for name, t in conv_inputs([200, 3], 512, 4).items()}
    assert_matches_float64(convolve, inputs, "cuda", TOLERANCE[dtype], lengths=[200, 3], silu=silu)


@pytest.mark.parametrize("decay_shape", [(6, 3), (6, 3, 200)], ids=str)
def test_the_carry_kernel_matches_the_loop(decay_shape, kernel_device):
    def run(added, decay, state):
        return carry(added, decay, state, Sequences.of_lengths([4, 0, 2], added.device))

    inputs = {
        "added": torch.randn(6, 3, 200),
        "decay": torch.rand(decay_shape),
        "state": torch.randn(3, 3, 200),
    }
    assert_matches_float64(run, inputs, kernel_device, 1e-5)
