"""CUDA graphs, each captured once for a shape of call, over a buffer of its own."""

import gc
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock, get_ident
from typing import NamedTuple

import torch
from torch import Tensor

from longreach.engine.batch import Packed
from longreach.ops.backend import pick, warn_slow

Forward = Callable[[Packed, Tensor], tuple[Tensor, ...]]

_capturing = Lock()
# cuBLAS keeps a workspace for every stream that it has seen, so all engines share one.
_side_stream = cache(torch.cuda.Stream)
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
        it waits for the device, which must be known: a failed capture leaves torch unfit for use.
        """
        if shape in self._captured or not self._enabled:
            return shape in self._captured
        packed, graph = harmless(), torch.cuda.CUDAGraph()
        buffer = packed.buffer.to(self._device)
        with _capture_stream(self._device):
            # A first run may wait while it fills a cache.
            if all(_waits(lambda: forward(packed, buffer)) for _ in range(2)):
                self._enabled = False
                warn_slow(
                    f"{self._work} runs without CUDA graphs, because a layer waits for the device; "
                    'torch.cuda.set_sync_debug_mode("error") shows where'
                )
                return False
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = forward(packed, buffer)
            finally:
                graph.capture_end()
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


@contextmanager
def _capture_stream(device: torch.device) -> Iterator[None]:
    """The collector pauses meanwhile: freeing another graph would invalidate the capture."""
    with _capturing:
        stream, collecting = _side_stream(device), gc.isenabled()
        stream.wait_stream(torch.cuda.current_stream(device))
        gc.disable()
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            stream.synchronize()
            if collecting:
                gc.enable()


def _waits(run: Callable[[], object]) -> bool:
    """Run something, and say whether it made this thread wait for the device."""
    heard, mode = [], torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda text, *_, **__: heard.append((get_ident(), str(text)))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any(who == get_ident() and "called a synchronizing" in text for who, text in heard)
