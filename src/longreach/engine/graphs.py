"""CUDA graphs: a few padded shapes, each captured once over a buffer of its own."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from threading import Lock, get_ident
from typing import NamedTuple

import torch
from torch import Tensor

from longreach.engine.batch import Inputs, Packed, Shape
from longreach.ops.backend import pick

Forward = Callable[[Inputs, Shape], tuple[Tensor, ...]]

_capturing = Lock()
# cuBLAS keeps a workspace for every stream that it has seen, so all engines share one.
_side_stream = cache(torch.cuda.Stream)


class Buckets:
    """Rounds passes up to few shapes.

    A narrow feed is one block: a token to decode, or a block to denoise. A wide one also commits
    what came before: a finished block, or the drafts last accepted. Wide feeds come first, so
    requests that are out of phase do not all pay for the width of one.
    """

    def __init__(self, max_batch: int, block_size: int, diffusion: bool, drafts: int) -> None:
        # Steps of at most a half up to 32, and of 16 from there.
        sizes = (1, 2, 4, 8, 12, 16, 24, *range(32, max_batch, 16))
        self._sizes = [*(size for size in sizes if size < max_batch), max_batch]
        self._block_size, self._diffusion, self._drafts = block_size, diffusion, drafts

    def fit(self, counts: Sequence[int]) -> Shape:
        """The least shape that holds feeds of these falling `counts`."""
        size = next(size for size in self._sizes if size >= len(counts))
        wide = sum(count > self._block_size for count in counts)
        return self._shape(size, next(n for n in self._wide_counts(size) if n >= wide))

    def __iter__(self) -> Iterator[Shape]:
        """Every shape, largest first, so that later captures reuse the memory of earlier ones."""
        for size in reversed(self._sizes):
            yield from (self._shape(size, wide) for wide in reversed(self._wide_counts(size)))

    def _wide_counts(self, size: int) -> list[int]:
        if self._diffusion:
            return sorted({0, -(-size // 4), size})
        return [0, size] if self._drafts else [0]

    def _shape(self, size: int, wide: int) -> Shape:
        block = self._block_size
        if self._diffusion:
            counts = (2 * block,) * wide + (block,) * (size - wide)
            return Shape(counts, block, "some" if wide else "none")
        if wide:
            return Shape((2 * self._drafts + 1,) * size, self._drafts + 1, "some")
        return Shape((1,) * size, 1, "all")


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    buffer: Tensor
    outputs: tuple[Tensor, ...]


class Graphs:
    """Graphs share one memory pool, so a replay's outputs last only until the next replay."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self.captured: dict[Shape, _Captured] = {}

    def capture(self, forward: Forward, shape: Shape, harmless: Packed) -> bool:
        """`harmless` is run first, to compile the kernels. False if `forward` waits for the device.

        That is found out beforehand, because a capture that fails leaves torch unfit for use.
        """
        buffer = harmless.buffer.to(self._device)
        inputs, graph = harmless.views(buffer), torch.cuda.CUDAGraph()
        with _capture_stream(self._device):
            # A first run may wait while it fills a cache.
            if all(_waits(lambda: forward(inputs, shape)) for _ in range(2)):
                return False
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = forward(inputs, shape)
            finally:
                graph.capture_end()
        self.captured[shape] = _Captured(graph, buffer, outputs)
        return True

    def replay(self, shape: Shape, packed: Packed) -> tuple[Tensor, ...]:
        graph, buffer, outputs = self.captured[shape]
        buffer.copy_(packed.buffer.pin_memory(), non_blocking=True)
        graph.replay()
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


def graphs_for(weight: Tensor) -> Graphs | None:
    """None unless the kernels run where `weight` is: portable code reads lengths on the host."""
    return Graphs(weight.device) if weight.is_cuda and pick(weight) == "triton" else None
