"""Times the scans, the convolution and attention, beside their peers and the hardware's ceiling."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach import ops
from longreach.bench import peers
from longreach.bench.timing import copy_bandwidth, cost, matrix_rate, milliseconds, seconds
from longreach.ops import attention, gated_attention
from longreach.ops.conv import causal_conv
from longreach.ops.gated_attention import Masking
from longreach.ops.linear import linear
from longreach.ops.quantized import quantize
from longreach.state import Sequences, Step

Random = Callable[..., Tensor]

_CPU_TOKENS = 512
_HEADS, _HEAD_DIM = 16, 128
_SCALE = _HEAD_DIM**-0.5


class Call(NamedTuple):
    """A function whose result is shaped like the first of its inputs."""

    run: Callable[..., Tensor]
    inputs: list[Tensor]
    has_backward: bool = True


@dataclass(frozen=True)
class Work:
    """`flops` counts the matrix products that the forward pass cannot do without."""

    ours: Call
    flops: int = 0
    peer_name: str | None = None
    peer: Callable[[], Call | None] = lambda: None


def _ssd(random: Random, batch: int, length: int) -> Work:
    x, dt = random(batch, length, 64, 64), random(batch, length, 64) - 3
    B, C = random(batch, length, 1, 128), random(batch, length, 1, 128)
    inputs = [x, dt, -random(64).float().exp(), B, C, random(64).float()]

    def peer() -> Call | None:
        run = peers.mamba_ssm_ssd()
        return Call(run, inputs) if run else None

    ours = Call(lambda *inputs: ops.ssd(*inputs, dt_softplus=True)[0], inputs)
    return Work(ours, peer_name="mamba-ssm", peer=peer)


def _selective_scan(random: Random, batch: int, length: int) -> Work:
    u, dt = random(batch, length, 4096), random(batch, length, 4096) - 3
    B, C = random(batch, length, 16), random(batch, length, 16)
    inputs = [u, dt, -random(4096, 16).float().exp(), B, C, random(4096).float()]
    return Work(Call(lambda *inputs: ops.selective_scan(*inputs, dt_softplus=True)[0], inputs))


def _delta_rule(random: Random, batch: int, length: int) -> Work:
    q, k, v = (random(batch, length, _HEADS, _HEAD_DIM) for _ in range(3))
    g, beta = -F.softplus(random(batch, length, _HEADS).float() - 3), random(batch, length, _HEADS)
    inputs = [_SCALE * F.normalize(q, dim=3), F.normalize(k, dim=3), v, g, beta.sigmoid()]

    def peer() -> Call | None:
        run = peers.fla_delta_rule()
        return Call(run, inputs, has_backward=False) if run else None

    ours = Call(lambda *inputs: ops.gated_delta_rule(*inputs)[0], inputs)
    return Work(ours, peer_name="fla-core", peer=peer)


def _convolution(random: Random, batch: int, length: int) -> Work:
    inputs = [random(batch * length, 4096), random(4096, 4).float(), random(4096).float()]
    sequences = Sequences.equal(batch, length, inputs[0].device)
    return Work(Call(lambda x, weight, bias: causal_conv(x, weight, bias, None, sequences), inputs))


def _attention(
    random: Random, batch: int, length: int, window: int | None = None,
    masking: Masking | None = None, peer_name: str | None = None,
) -> Work:  # fmt: skip
    tokens = batch * length
    inputs = [random(tokens, _HEADS, _HEAD_DIM) for _ in range(3)]
    device = inputs[0].device
    inputs += [torch.rand(tokens, _HEADS, device=device).exp()] if masking else []
    step = Step.whole(Sequences.equal(batch, length, device), tokens)

    def run(q: Tensor, k: Tensor, v: Tensor, *gates: Tensor) -> Tensor:
        if masking:
            return gated_attention.attend(q, k, v, gates[0], masking, {}, step, None, _SCALE)
        return attention.attend(q, attention.KeyValues(k, v, window), step, None, _SCALE)

    def peer() -> Call:
        """On the same numbers, in the layout that both libraries prefer."""
        by_head = [
            t.detach().unflatten(0, (batch, -1)).transpose(1, 2).contiguous() for t in inputs
        ]
        if peer_name == "cuDNN":
            return Call(peers.cudnn_attention, by_head[:3])
        return Call(peers.flex(length, window or length, device), by_head)

    reach = min(length, window or (masking and masking.keep_window) or length)
    pairs = batch * _HEADS * (reach * length - reach * (reach - 1) // 2)
    return Work(Call(run, inputs), 4 * _HEAD_DIM * pairs, peer_name, peer)


def _int8_product(random: Random, batch: int, length: int) -> Work:
    x = random(batch * length, 8192 if random(0).is_cuda else 2048)
    weight = random(x.shape[1], x.shape[1])
    held, multiply = quantize(weight, x.device, x.dtype), torch.no_grad()(linear)
    ours = Call(lambda x, *_: multiply(x, held), [x, held.values, held.scale], has_backward=False)
    peer = Call(multiply, [x, weight], has_backward=False)
    return Work(ours, 2 * len(x) * weight.numel(), "unquantised", lambda: peer)


class Case(NamedTuple):
    name: str
    make: Callable[[Random, int, int], Work]
    batch: int = 8
    length: int = 4096


_by_flex = partial(_attention, peer_name="FlexAttention")
_by_cudnn = partial(_attention, peer_name="cuDNN")
CASES = [
    Case("ssd", _ssd),
    Case("ssd", _ssd, 1, 65536),
    Case("selective scan", _selective_scan),
    Case("selective scan", _selective_scan, 1, 65536),
    Case("delta rule", _delta_rule),
    Case("convolution", _convolution),
    Case("causal attention", _by_cudnn),
    Case("window attention", partial(_by_flex, window=128)),
    Case("multiplicative gate attention", partial(_by_cudnn, masking=Masking("multiplicative"))),
    Case("additive gate attention", partial(_by_flex, masking=Masking("additive"))),
    Case("keep-window attention", partial(_attention, masking=Masking("additive", None, 2048))),
]
INT8_CASES = [Case("int8 product", _int8_product, 1, rows) for rows in (1, 16, 512, 4096)]


def measure(
    device: torch.device,
    dtype: torch.dtype,
    only: str = "",
    with_peers: bool = False,
    quantized: bool = False,
) -> Iterator[dict[str, Any]]:
    """A row for each case whose name holds `only`. A CPU runs each kernel on one short sequence."""
    rates = copy_bandwidth(device), matrix_rate(device, dtype)
    random = partial(torch.randn, device=device, dtype=dtype)
    cases = [case for case in (INT8_CASES if quantized else CASES) if only in case.name]
    if device.type == "cpu" and not quantized:
        cases = [*{c.name: c._replace(batch=1, length=_CPU_TOKENS) for c in cases}.values()]
    for name, make, batch, length in cases:
        work = make(random, batch, length)
        row = {"name": name, "batch": batch, "length": length, **_times(work.ours)}
        row["queued_ms"] = _queued(work.ours) if device.type == "cuda" and not quantized else None
        peer = work.peer() if with_peers and work.peer_name else None
        yield row | {
            "ceiling": _ceiling(work, *rates) | ({"with_backward_ms": None} if quantized else {}),
            "peer": peer and {"name": work.peer_name, **_times(peer)},
        }


def _times(call: Call) -> dict[str, float | None]:
    inputs, device = (
        [tensor.requires_grad_(tensor.is_floating_point()) for tensor in call.inputs],
        call.inputs[0].device,
    )
    dy = torch.randn_like(inputs[0])

    def forward() -> object:
        return call.run(*inputs)

    def both() -> object:
        return torch.autograd.grad(call.run(*inputs), inputs, dy)

    return {
        "first_call_seconds": seconds(both if call.has_backward else forward, device),
        "forward_ms": milliseconds(forward, device),
        "with_backward_ms": milliseconds(both, device) if call.has_backward else None,
    }


def _queued(call: Call) -> float:
    """The time with backward when no launch waits for the host, which a slow one makes them do."""
    return cost(lambda: call.run(*call.inputs), call.inputs).with_backward_ms


def _ceiling(work: Work, bandwidth: float, flops_per_second: float) -> dict[str, float]:
    """The time to move each tensor once a pass, or that of the matrix products if it is longer.

    A backward pass reads the inputs and a gradient, writes the inputs' gradients, and has two and a
    half times the products.
    """
    inputs, output = sum(t.nbytes for t in work.ours.inputs), work.ours.inputs[0].nbytes
    products = work.flops / flops_per_second
    forward = max((inputs + output) / bandwidth, products)
    backward = max((2 * inputs + output) / bandwidth, 2.5 * products)
    return {"forward_ms": 1e3 * forward, "with_backward_ms": 1e3 * (forward + backward)}
