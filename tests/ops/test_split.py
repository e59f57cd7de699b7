"""Kernels write their gradients into the columns that their inputs were split from."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from longreach.network import Network
from longreach.ops.backend import forced
from longreach.ops.conv import causal_conv
from longreach.ops.gate import silu_gate
from longreach.ops.norm import l2_norm, rms_norm
from longreach.ops.rope import Rotary
from longreach.ops.scans.ssd import SSD
from longreach.ops.split import halves, split
from longreach.spec import ModelSpec, Rope
from longreach.state import Sequences, Step
from tests.ops.scan_cases import TOLERANCE, assert_matches_float64

kernel = pytest.importorskip("longreach.ops.split.kernel")

DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


@pytest.fixture
def copied(monkeypatch):
    """The widths of the parts whose gradients had to be copied."""
    widths, copy = [], kernel._copy_columns
    monkeypatch.setattr(
        kernel, "_copy_columns", lambda *both: (widths.append(both[0].shape[1]), copy(*both))
    )
    return widths


def every_kernel(projected, taps, gain, A):
    sequences = Sequences.of_lengths([len(projected) - 3, 3], projected.device)
    z, r, turned, delta, _unused = split(projected, [32, 48, 32, 2, 6])
    x, rest = split(causal_conv(r, taps, None, None, sequences), [32, 16])
    turned = turned.unflatten(1, (4, 8))
    turned = Rotary(Rope(), 8)(turned, Step.whole(sequences, len(x))).flatten(1)
    x, B, C = (t.unflatten(1, (2, -1)) for t in (x, *halves(turned)))
    y = SSD(-A.exp(), None).outputs([x, delta.sigmoid(), B, C], None, sequences).flatten(1)
    first, second = halves(rest)
    return rms_norm(y, gain, 1e-5, z), silu_gate(first, second)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("recompute", [False, True])
def test_only_what_no_kernel_wrote_is_copied(recompute, dtype, kernel_device, copied):
    def run(**inputs):
        return checkpoint(every_kernel, **inputs, use_reentrant=False)

    inputs = {"projected": torch.randn(9, 120).to(dtype), "taps": torch.randn(48, 4)}
    inputs |= {"gain": torch.randn(32), "A": torch.randn(2)}
    function = run if recompute else every_kernel
    assert_matches_float64(function, inputs, kernel_device, 2 * TOLERANCE[dtype])
    assert copied == [2]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_part_may_be_used_twice_or_in_another_shape(dtype, kernel_device):
    def run(x):
        a, b, c = split(x, [8, 8, 300])
        whole_rows = l2_norm(split(x.contiguous(), [316])[0].view(-1, 158), 2, 0.1)
        return silu_gate(a, a), silu_gate(b, a), l2_norm(b, 2, 0.1), c.sin(), whole_rows

    assert_matches_float64(
        run, {"x": torch.randn(9, 316).to(dtype)}, kernel_device, TOLERANCE[dtype]
    )


def test_a_second_backward_pass_leaves_the_firsts_gradient_alone(kernel_device):
    x = torch.randn(3, 8, device=kernel_device, requires_grad=True)
    y = silu_gate(*halves(x)).sum()
    first, second = (torch.autograd.grad(n * y, x, retain_graph=True)[0] for n in (1, 2))
    assert torch.equal(2 * first, second) and first.any()


@pytest.mark.parametrize(
    ("mixer", "expected"),
    [
        ({"kind": "mamba2", "heads": 32}, []),
        ({"kind": "mamba", "inner": 128, "rank": 8}, []),
        ({"kind": "rotary-ssd", "heads": 6, "head_dim": 128, "state": 128, "rope": {}}, []),
        ({"kind": "attention", "heads": 4, "kv_heads": 1, "head_dim": 64, "rope": {}}, [64]),
    ],
    ids=["mamba2", "mamba", "rotary-ssd", "attention"],
)
def test_mixers_copy_only_their_values(mixer, expected, copied, monkeypatch):
    monkeypatch.setattr(type(kernel._copy), "run", lambda *arguments, **options: None)
    spec = ModelSpec.parse({"width": 64, "vocab_size": 8, "blocks": [{"mixer": mixer}]})
    with torch.device("meta"), forced("triton"):
        step = Step.whole(Sequences.equal(16, 2048, torch.device("meta")), 2**15)
        Network(spec)(torch.empty(2**15, dtype=torch.int64), step).hidden.sum().backward()
    assert copied == expected
