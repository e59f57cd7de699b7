"""The cost of dynamic mask attention's gates, next to plain causal attention."""

from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from longreach.bench.timing import milliseconds, seconds
from longreach.ops import attention, gated_attention
from longreach.ops.gated_attention import Masking
from longreach.state import Sequences, Step

_CYCLES_PER_SECOND = 3e9  # More than any GPU's clock.
_RUNS = 5


class Cost(NamedTuple):
    """The device's own time, and as `eager_ms` that with backward including waits for the host."""

    name: str
    forward_ms: float
    with_backward_ms: float
    eager_ms: float


def cost(name: str, run: Callable[[], Tensor], leaves: list[Tensor]) -> Cost:
    """Time `run` alone, and together with the gradients of all `leaves`."""
    with torch.no_grad():
        direction = torch.randn_like(run())
        device = direction.device
        forward = _queued_milliseconds(run, device)

    def both() -> object:
        return torch.autograd.grad(run(), leaves, direction)

    eager = milliseconds(both, device, budget=0.05)
    return Cost(name, forward, _queued_milliseconds(both, device), eager)


def _queued_milliseconds(work: Callable[[], object], device: torch.device) -> float:
    """The median time of `work` on a GPU that is held up until all of its launches are queued."""
    if device.type != "cuda":
        return milliseconds(work, device)
    cycles, times = int(_CYCLES_PER_SECOND * seconds(work, device)), []
    with torch.cuda.device(device):
        for _ in range(_RUNS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.empty(2**28, dtype=torch.int8, device=device).zero_()  # Flushes the L2 cache.
            torch.cuda._sleep(cycles)
            start.record()
            work()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
    return median(times)


def gate_costs(
    rows: int,
    length: int,
    heads: int,
    head_dim: int,
    keep_window: int,
    device: torch.device,
    dtype: torch.dtype,
) -> list[Cost]:
    """Causal attention, then each gate, on random inputs with a random gate for each key."""
    tokens, scale = rows * length, head_dim**-0.5
    step = Step.whole(Sequences.equal(rows, length, device), tokens)
    q, k, v = (
        torch.randn(tokens, heads, head_dim, device=device, dtype=dtype, requires_grad=True)
        for _ in range(3)
    )
    precise = torch.promote_types(dtype, torch.float32)
    gates = torch.rand(tokens, heads, device=device, dtype=precise).exp().requires_grad_()

    def gated(name: str, masking: Masking) -> Cost:
        def run() -> Tensor:
            return gated_attention.attend(q, k, v, gates, masking, {}, step, None, scale)

        return cost(name, run, [q, k, v, gates])

    source = attention.KeyValues(k, v)
    return [
        cost("causal", lambda: attention.attend(q, source, step, None, scale), [q, k, v]),
        gated("multiplicative", Masking("multiplicative")),
        gated("additive", Masking("additive")),
        gated("keep-window", Masking("additive", keep_window=keep_window)),
    ]
