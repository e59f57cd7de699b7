"""Random inputs for the scans, and their comparison with the float64 recurrence."""

from itertools import accumulate

import pytest
import torch

from longreach import ops
from longreach.ops.backend import forced
from longreach.testing import assert_close

TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 1.5e-2}
HALVES = [pytest.param(dtype, marks=pytest.mark.gpu) for dtype in (torch.bfloat16, torch.float16)]
dtypes = pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)


def ssd_inputs(lengths, heads=2, head_dim=16, groups=1, state=16):
    tokens = sum(lengths)
    return {
        "x": torch.randn(1, tokens, heads, head_dim),
        "dt": torch.randn(1, tokens, heads) - 3,
        "A": -torch.rand(heads) * 2 - 0.05,
        "B": torch.randn(1, tokens, groups, state),
        "C": torch.randn(1, tokens, groups, state),
        "D": torch.randn(heads),
        "initial_state": torch.randn(len(lengths), heads, head_dim, state),
    }


def selective_inputs(lengths, width=8, state=16):
    tokens = sum(lengths)
    return {
        "u": torch.randn(1, tokens, width),
        "dt": torch.randn(1, tokens, width) - 3,
        "A": -torch.rand(width, state) * 2 - 0.05,
        "B": torch.randn(1, tokens, state),
        "C": torch.randn(1, tokens, state),
        "D": torch.randn(width),
        "initial_state": torch.randn(len(lengths), width, state),
    }


SCANS = {"ssd": (ops.ssd, ssd_inputs), "selective": (ops.selective_scan, selective_inputs)}


def results(function, inputs, **options):
    """A function's outputs, and every input's gradient of a fixed random mix of them."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    outputs = function(**leaves, **options)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    mix = [
        torch.randn(t.shape, generator=generator, device="cpu").bfloat16().to(t) for t in outputs
    ]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), mix)
    named = {f"output {index}": output for index, output in enumerate(outputs)}
    return named | {f"d{name}": g for name, g in zip(leaves, gradients, strict=True)}


def assert_matches_float64(function, inputs, device, tolerance, **options):
    actual = results(function, {name: t.to(device) for name, t in inputs.items()}, **options)
    with forced("reference"):
        expected = results(function, {name: t.double() for name, t in inputs.items()}, **options)
    for name, tensor in expected.items():
        assert_close(actual[name], tensor, name, tolerance)


def check_scan(scan, inputs, lengths, device, dtype=torch.float32, softplus=True):
    inputs = {
        name: tensor if name in ("A", "D", "initial_state") else tensor.to(dtype)
        for name, tensor in inputs.items()
    }
    options = {"dt_softplus": softplus, "cu_seqlens": torch.tensor([0, *accumulate(lengths)])}
    assert_matches_float64(scan, inputs, device, TOLERANCE[dtype], **options)
