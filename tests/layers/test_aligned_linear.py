import pytest
import torch
from torch.nn import functional as F

from longreach.layers.linear import AlignedLinear
from longreach.testing import assert_close


@pytest.mark.gpu
@pytest.mark.parametrize("bias", [False, True])
def test_padding_aligns_the_rows_and_changes_no_value(bias):
    layer = AlignedLinear(24, 38, bias).cuda()
    x = torch.randn(5, 24, device="cuda", requires_grad=True)
    actual, expected = layer(x), F.linear(x, layer.weight, layer.bias)
    assert actual.stride() == (40, 1)
    assert_close(actual, expected, "the product")
    inputs = [x, *layer.parameters()]
    gradients = (torch.autograd.grad(y.square().sum(), inputs) for y in (actual, expected))
    for pair in zip(*gradients, strict=True):
        assert_close(*pair, "a gradient")
