"""Timing on either device, and the hardware's ceilings."""

import gc
import platform
import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

_LARGER_THAN_L2 = 256 * 2**20
_CYCLES_PER_SECOND = 3e9  # More than any GPU's clock.
_QUEUED_RUNS = 5


def milliseconds(work: Callable[[], object], device: torch.device, budget: float = 0.1) -> float:
    """The median time of `work`, after a warm-up, over about `budget` seconds and 3 runs or more.

    On a GPU the L2 cache is flushed before each run, and events time it on the device.
    """
    work()
    synchronize(device)
    once = seconds(work, device)
    runs = min(max(3, int(budget / once)), 200)
    if device.type != "cuda":
        return 1e3 * median(seconds(work, device) for _ in range(runs))
    flush = torch.empty(_LARGER_THAN_L2, dtype=torch.int8, device=device)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    for start, end in events:
        flush.zero_()
        start.record()
        work()
        end.record()
    synchronize(device)
    return median(start.elapsed_time(end) for start, end in events)


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """Wall-clock time of one run, until the device has finished it."""
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


class Cost(NamedTuple):
    """The device's own time, and as `eager_ms` that with backward including waits for the host."""

    forward_ms: float
    with_backward_ms: float
    eager_ms: float


def cost(run: Callable[[], Tensor], leaves: list[Tensor]) -> Cost:
    """Time `run` alone, and together with the gradients of all `leaves`."""
    with torch.no_grad():
        direction = torch.randn_like(run())
        device = direction.device
        forward = _queued_milliseconds(run, device)

    def both() -> object:
        return torch.autograd.grad(run(), leaves, direction)

    eager = milliseconds(both, device, budget=0.05)
    return Cost(forward, _queued_milliseconds(both, device), eager)


def _queued_milliseconds(work: Callable[[], object], device: torch.device) -> float:
    """The median time of `work` on a GPU that is held up until all of its launches are queued."""
    if device.type != "cuda":
        return milliseconds(work, device)
    cycles, times = int(_CYCLES_PER_SECOND * seconds(work, device)), []
    with torch.cuda.device(device):
        for _ in range(_QUEUED_RUNS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.empty(_LARGER_THAN_L2, dtype=torch.int8, device=device).zero_()
            torch.cuda._sleep(cycles)
            start.record()
            work()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
    return median(times)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release_memory() -> None:
    """Return what earlier measurements left on the GPU."""
    gc.collect()
    torch.cuda.empty_cache()


def peak_since_last(device: torch.device) -> int | None:
    """The most bytes that a GPU's tensors have held since the last call."""
    if device.type != "cuda":
        return None
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written per second by a large copy, in the best of three timings."""
    source = torch.rand(2**28 if device.type == "cuda" else 2**26, device=device)
    target = torch.empty_like(source)
    best = min(milliseconds(lambda: target.copy_(source), device) for _ in range(3))
    return 2e3 * source.nbytes / best


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations per second of a large matrix product."""
    size = 8192 if device.type == "cuda" else 1536
    a, b = torch.randn(2, size, size, device=device, dtype=dtype)
    return 2e3 * size**3 / milliseconds(lambda: a @ b, device)


def hardware(device: torch.device) -> str:
    """The device and torch's version, for the head of a table."""
    threads = torch.get_num_threads()
    name = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{platform.machine()} CPU, {threads} thread{'s' * (threads > 1)}"
    )
    return f"{name}, torch {torch.__version__}"
