"""CUDA graphs, each captured once for a shape of call, over a buffer of its own."""

from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from longreach.engine.batch import Packed
from longreach.ops.backend import pick
from longreach.ops.cuda_graphs import capture_stream, captured, warn_uncaptured, watched

Forward = Callable[[Packed, Tensor], tuple[Tensor, ...]]

# Enough to keep the device busy. With more, a new request would wait behind a whole long prompt.
_MOST_QUEUED = 2


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    buffer: Tensor
    outputs: tuple[Tensor, ...]


class Graphs:
    """The graphs for one kind of `work`, on the device of `weight`.

    They share one memory pool, so a replay's outputs last only until the next replay.
    """

    def __init__(self, work: str, weight: Tensor, enabled: bool) -> None:
        self._work, self._device = work, weight.device
        # Portable code reads lengths on the host.
        self._enabled = enabled and weight.is_cuda and pick(weight) == "triton"
        self._pool = torch.cuda.graph_pool_handle() if self._enabled else None
        self._captured: dict[Hashable, _Captured] = {}
        self._queued: deque[torch.cuda.Event] = deque()

    def __len__(self) -> int:
        return len(self._captured)

    def __contains__(self, shape: Hashable) -> bool:
        return shape in self._captured

    def capture(self, shape: Hashable, forward: Forward, harmless: Callable[[], Packed]) -> bool:
        """Whether `shape` can be replayed, after capturing it if need be.

        `forward` first runs on the `harmless` inputs. That compiles its kernels and shows whether
        it waits for the device.
        """
        if shape in self._captured or not self._enabled:
            return shape in self._captured
        packed = harmless()
        buffer = packed.buffer.to(self._device)
        run = partial(forward, packed, buffer)
        with capture_stream(self._device):
            # A first run may wait while it fills a cache.
            if all(watched(run)[1] for _ in range(2)):
                self._enabled = False
                warn_uncaptured(self._work)
                return False
            graph, outputs = captured(run, self._pool)
        self._captured[shape] = _Captured(graph, buffer, outputs)
        return True

    def replay(self, shape: Hashable, packed: Packed) -> tuple[Tensor, ...]:
        if len(self._queued) == _MOST_QUEUED:
            self._queued.popleft().synchronize()
        graph, buffer, outputs = self._captured[shape]
        buffer.copy_(packed.buffer.pin_memory(), non_blocking=True)
        graph.replay()
        self._queued.append(torch.cuda.current_stream(self._device).record_event())
        return outputs
