"""What capturing a CUDA graph takes, for the engine and for the trainer."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock, get_ident
from typing import Any, TypeVar

import torch

from longreach.ops.backend import warn_slow

T = TypeVar("T")

_capturing = Lock()
# cuBLAS keeps a workspace for every stream that it has seen, so all captures share one.
_side_stream = cache(torch.cuda.Stream)


@contextmanager
def capture_stream(device: torch.device) -> Iterator[None]:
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


def release_cached(device: torch.device) -> None:
    """Give the driver what torch has cached, before making anything that lasts.

    A graph can use no block that was cached outside it, and one small tensor in a huge block keeps
    the whole from being released. A dropped engine leaves most of the card in such blocks.
    """
    if device.type == "cuda":
        with _capturing:
            torch.cuda.empty_cache()


def watched(run: Callable[[], T]) -> tuple[T, bool]:
    """The result of `run`, and whether it made this thread wait for the device.

    That must be known before a capture, because a failed one leaves torch unfit for use.
    """
    heard, mode = [], torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda text, *_, **__: heard.append((get_ident(), str(text)))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = run()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    own = (text for thread, text in heard if thread == get_ident())
    return result, any("called a synchronizing" in text for text in own)


def captured(run: Callable[[], T], pool: Any) -> tuple[torch.cuda.CUDAGraph, T]:
    """A graph of what `run` launches, and the tensors that a replay fills. Nothing runs yet."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        return graph, run()
    finally:
        graph.capture_end()


def warn_uncaptured(work: str) -> None:
    warn_slow(
        f"{work} runs without CUDA graphs, because a layer waits for the device; "
        'torch.cuda.set_sync_debug_mode("error") shows where'
    )
