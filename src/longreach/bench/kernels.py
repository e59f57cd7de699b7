"""Times the scans and attention at the shapes for which peers' times are known."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from longreach import ops
from longreach.bench.timing import copy_bandwidth, milliseconds, seconds
from longreach.ops.attention import KeyValues, attend
from longreach.ops.conv import causal_conv
from longreach.state import Sequences, Step

Random = Callable[..., Tensor]
Work = tuple[Callable[..., Tensor], list[Tensor]]


def ssd(random: Random, batch: int, length: int) -> Work:
    x, dt = random(batch, length, 64, 64), random(batch, length, 64) - 3
    B, C = random(batch, length, 1, 128), random(batch, length, 1, 128)
    inputs = [x, dt, -random(64).float().exp(), B, C, random(64).float()]
    return lambda *inputs: ops.ssd(*inputs, dt_softplus=True)[0], inputs


def selective_scan(random: Random, batch: int, length: int) -> Work:
    u, dt = random(batch, length, 4096), random(batch, length, 4096) - 3
    B, C = random(batch, length, 16), random(batch, length, 16)
    inputs = [u, dt, -random(4096, 16).float().exp(), B, C, random(4096).float()]
    return lambda *inputs: ops.selective_scan(*inputs, dt_softplus=True)[0], inputs


def convolution(random: Random, batch: int, length: int) -> Work:
    inputs = [random(batch * length, 4096), random(4096, 4).float(), random(4096).float()]
    sequences = Sequences.equal(batch, length, inputs[0].device)
    return lambda x, weight, bias: causal_conv(x, weight, bias, None, sequences), inputs


def attention(random: Random, batch: int, length: int, window: int | None = None) -> Work:
    inputs = [random(batch * length, 16, 128) for _ in range(3)]
    step = Step.whole(Sequences.equal(batch, length, inputs[0].device), batch * length)
    return lambda q, k, v: attend(q, KeyValues(k, v, window), step, None, 128**-0.5), inputs


@dataclass(frozen=True)
class Case:
    """`peer` is the best other library's milliseconds, forward and with backward, on an H100."""

    name: str
    make: Callable[[Random, int, int], Work]
    batch: int
    length: int
    peer: tuple[float, float] | None = None


# Peers in bf16 on an H100 80GB: mamba-ssm 2.3.2 for the scans, cuDNN and FlexAttention otherwise.
CASES = [
    Case("ssd H64 P64 N128", ssd, 8, 4096, (1.28, 5.41)),
    Case("ssd H64 P64 N128", ssd, 1, 65536, (2.84, 11.2)),
    Case("selective scan D4096 N16", selective_scan, 8, 4096, (2.16, 11.9)),
    Case("selective scan D4096 N16", selective_scan, 1, 65536, (5.55, 25.5)),
    Case("convolution C4096", convolution, 8, 4096),
    Case("causal attention H16 P128", attention, 8, 4096, (0.91, 3.91)),
    Case("window-128 attention H16 P128", partial(attention, window=128), 8, 4096, (0.34, 1.33)),
]
CPU_TOKENS = 512


def measure(device: torch.device, dtype: torch.dtype, only: str = "") -> Iterator[dict[str, Any]]:
    """A row for each case whose name holds `only`. A CPU runs each kernel on one short sequence."""
    bandwidth = copy_bandwidth(device)
    random = partial(torch.randn, device=device, dtype=dtype)
    cases = [case for case in CASES if only in case.name]
    if device.type == "cpu":
        cases = [*{c.name: Case(c.name, c.make, 1, CPU_TOKENS) for c in cases}.values()]
    like_peer = device.type == "cuda" and "H100" in torch.cuda.get_device_name(device)
    for case in cases:
        row = _time(*case.make(random, case.batch, case.length), bandwidth)
        peer = case.peer if like_peer and dtype == torch.bfloat16 else None
        yield {
            "name": case.name,
            "batch": case.batch,
            "length": case.length,
            **row,
            "peer_ms": peer,
        }


def _time(run: Callable[..., Tensor], inputs: list[Tensor], bandwidth: float) -> dict[str, float]:
    inputs, device = [tensor.requires_grad_() for tensor in inputs], inputs[0].device
    dy = torch.randn_like(inputs[0])

    def both() -> object:
        return torch.autograd.grad(run(*inputs), inputs, dy)

    return {
        "first_call_seconds": seconds(both, device),
        "forward_ms": milliseconds(lambda: run(*inputs), device),
        "with_backward_ms": milliseconds(both, device),
        "copy_ms": 1e3 * sum(tensor.nbytes for tensor in [*inputs, dy]) / bandwidth,
    }
