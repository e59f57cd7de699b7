"""Compiles loops, and spreads their tasks over as many threads as torch uses.

    @loop
    def scale(t: int, part: int, x: Floats, factor: float, y: Floats) -> None:
        y[t, part * LANES :] = factor * x[t, part * LANES :]

    scale((len(x), vectors_in(x.shape[1])), x, 2.0, y)

A loop is the code of one task in a grid of two axes, like a Triton kernel. Its annotations fix its
types, so it is compiled once for each way in which its `Floats` are stored. For a `Tiles`
parameter, the caller gives the number of tiles.

numba's own `parallel=True` would compile each loop four times over. Here only `_spread` has it, and
that calls any loop by its address. A launch is a frame of 64-bit words: the address, the frame's
length, the grid, and then the arguments.
"""

import ctypes
import hashlib
import inspect
import struct
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, get_args, get_type_hints

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from longreach.ops.backend import warn_slow
from longreach.ops.compiled import recording
from longreach.ops.compiled.arrays import AXES, ScratchType, TensorType
from longreach.ops.compiled.vectors import LANES

_HEADER = 4
_WORD = ir.IntType(64)
_NUMBERS = {int: types.int64, bool: types.int64, float: types.float64}
# For each type that a loop sees, the tensors that it takes, and their entries in memory.
_STORED = {
    types.float32: {torch.float32: "float32", torch.bfloat16: "uint16", torch.int8: "int8"},
    types.int32: {torch.int32: "int32"},
}
_ZEROS = [(0,) * (AXES - axes) for axes in range(AXES + 1)]
_ENTRY = types.void(types.CPointer(types.int64), types.int64, types.int64)
_pool = threading.Lock()  # Without OpenMP or TBB, numba aborts if two threads use its pool at once.

# Decorators for the functions that loops use. Python cannot call those.
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inlined = numba.njit(forceinline=True, **_OPTIONS)
called = numba.njit(**_OPTIONS)


class Launches:
    """Frames to run in order, and the memory that they point to."""

    def __init__(self, frame: bytes, workers: int, memory: list[Tensor]) -> None:
        self._frames, self._workers, self._memory = [frame], workers, memory

    def __call__(self) -> None:
        if self._workers == 1:
            for frame in self._frames:
                _entry_of(frame[:8])(frame, 0, 1)
            return
        with _pool:
            spread = _started_pool()
            numba.set_num_threads(self._workers)
            spread(np.frombuffer(b"".join(self._frames), np.int64), self._workers)

    def join(self, later: "Launches") -> None:
        self._frames += later._frames
        self._memory += later._memory


class Loop:
    """A task's function, to be called with a grid in place of its first two arguments."""

    def __init__(self, task: Callable[..., None]) -> None:
        self._task = task
        hints = get_type_hints(task, include_extras=True)
        names = list(inspect.signature(task).parameters)[2:]
        self._kinds = [_NUMBERS.get(hints[name]) or get_args(hints[name])[1] for name in names]
        self._frame = struct.Struct("q" * _HEADER + "".join(map(_format, self._kinds)))
        self._compiled: dict[tuple[str, ...], Any] = {}

    def __call__(self, grid: tuple[int, int], *arguments: Tensor | float | None) -> None:
        workers = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        words: list[Any] = [self._frame.size // 8, *grid]
        memory: list[Tensor] = []
        stored: list[str] = []
        with torch._C.DisableTorchFunction():  # A recording can follow these addresses.
            for kind, argument in zip(self._kinds, arguments, strict=True):
                words += _words(kind, argument, workers, memory, stored)
            if (compiled := self._compiled.get(key := tuple(stored))) is None:
                compiled = self._compiled[key] = self._compile(key)
            launch = Launches(self._frame.pack(compiled.address, *words), workers, memory)
            launch()
            if (recorded := recording.current.get()) is not None:
                # A weight may be given new memory later, but its detached alias keeps the old.
                memory[:] = [tensor.detach() for tensor in memory]
                if recorded.calls and isinstance(recorded.calls[-1], Launches):
                    recorded.calls[-1].join(launch)
                else:
                    recorded.calls.append(launch)

    def _compile(self, stored: tuple[str, ...]) -> Any:
        """A copy of `_entry` with this loop's globals, and a name that keeps it apart on disk."""
        task, entries = self._task, (getattr(types, name) for name in stored)
        kinds = [
            TensorType(kind.dtype, next(entries)) if isinstance(kind, TensorType) else kind
            for kind in self._kinds
        ]
        names = {"__name__": __name__, "_task": inlined(task), "_unpack": _unpacker(kinds)}
        entry = FunctionType(_entry.__code__, names)
        entry.__qualname__ = f"{task.__name__}_{_digest(inspect.getfile(task), stored)}"
        return numba.cfunc(_ENTRY, error_model="numpy", cache=_can_cache())(entry)


loop = Loop


def _format(kind: Any) -> str:
    if isinstance(kind, TensorType):
        return "q" * (1 + 2 * AXES)
    return "qq" if isinstance(kind, ScratchType) else "d" if kind == types.float64 else "q"


def _words(
    kind: Any, argument: Any, workers: int, memory: list[Tensor], stored: list[str]
) -> tuple[Any, ...]:
    """An argument's part of a frame. A tensor is added to `memory`, and its type to `stored`."""
    if isinstance(kind, ScratchType):
        memory.append(
            torch.empty(workers, argument, LANES, LANES, dtype=torch.float32, device="cpu")
        )
        return memory[-1].data_ptr(), memory[-1].stride(0)
    if not isinstance(kind, TensorType):
        return (argument,)
    if argument is None:
        stored.append(kind.dtype.name)
        return 0, *_ZEROS[0], *_ZEROS[0]
    entry = _STORED[kind.dtype].get(argument.dtype)
    if entry is None or not argument.is_cpu:
        found = f"{argument.dtype} on {argument.device}"
        raise TypeError(f"expected torch.{kind.dtype} on the CPU, got {found}")
    stored.append(entry)
    memory.append(argument)
    padding = _ZEROS[argument.ndim]
    return argument.data_ptr(), *argument.shape, *padding, *argument.stride(), *padding


def _unpacker(kinds: list[Any]) -> Any:
    """The compiled inverse of `_words`: a worker's arguments, from a frame."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (frame, worker), at, arguments = values, _HEADER, []
        for kind in kinds:
            model, count = context.get_value_type(kind), len(_format(kind))
            if isinstance(kind, ScratchType):
                first, stride = (builder.load(builder.gep(frame, [_WORD(at + i)])) for i in (0, 1))
                value = builder.gep(builder.inttoptr(first, model), [builder.mul(worker, stride)])
            else:
                value = builder.load(
                    builder.bitcast(builder.gep(frame, [_WORD(at)]), model.as_pointer())
                )
            arguments.append(value)
            at += count
        return context.make_tuple(builder, signature.return_type, arguments)

    return intrinsic(lambda typing, frame, worker: (types.Tuple(kinds)(frame, worker), lower))


_task: Any
_unpack: Any


def _entry(frame: Any, worker: int, workers: int) -> None:
    """One worker's share of a grid, in row order. `_task` and `_unpack` are each loop's own."""
    columns, arguments = frame[3], _unpack(frame, worker)  # noqa: F821
    tasks = frame[2] * columns
    for index in range(tasks * worker // workers, tasks * (worker + 1) // workers):
        _task(index // columns, index % columns, *arguments)  # noqa: F821


@cache
def _entry_of(address: bytes) -> Any:
    kind = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
    return kind(*struct.unpack("q", address))


@intrinsic
def _enter(typing: Any, frames: Any, at: Any, worker: Any, workers: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        frame = builder.gep(context.make_helper(builder, frames, values[0]).data, [values[1]])
        kind = ir.FunctionType(ir.VoidType(), [frame.type, _WORD, _WORD])
        builder.call(builder.inttoptr(builder.load(frame), kind.as_pointer()), [frame, *values[2:]])

    return types.none(frames, types.int64, types.int64, types.int64), lower


def _spread(frames: Any, workers: int) -> None:
    at = 0
    while at < len(frames):
        for worker in numba.prange(workers):
            _enter(frames, at, np.int64(worker), workers)
        at += frames[at + 1]


@cache
def _started_pool() -> Any:
    """`_spread`, compiled. Starting numba's pool resets OpenMP's thread count, which is torch's."""
    threads = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(threads)
    return numba.njit(parallel=True, nogil=True, cache=_can_cache())(_spread)


@cache
def _digest(file: str, stored: tuple[str, ...]) -> str:
    """numba would notice changes to this file only, and a loop's code comes from several."""
    sources = [Path(file), *sorted(Path(__file__).parent.glob("*.py"))]
    text = b"".join(path.read_bytes() for path in sources) + repr(stored).encode()
    return hashlib.sha256(text).hexdigest()[:16]


@cache
def _can_cache() -> bool:
    """numba tries NUMBA_CACHE_DIR, this package's folder and the user's cache folder."""
    try:
        numba.njit(cache=True)(_spread)
    except RuntimeError:
        warn_slow(
            "compiling the CPU's loops in every run; set NUMBA_CACHE_DIR to a writable folder"
        )
        return False
    return True
