"""What the CPU loops share."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, int32, njit
from numba.extending import intrinsic, overload

Array = np.ndarray
# Every fast-math licence but those that assume there is no NaN or infinity.
_FAST = {"contract", "reassoc", "nsz", "arcp"}
# A task is only ever called from a loop, and is cached as part of it.
task = njit(fastmath=_FAST, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
serial = njit(fastmath=_FAST, error_model="numpy", cache=True, no_cfunc_wrapper=True)
parallel = njit(parallel=True, cache=True, error_model="numpy", no_cfunc_wrapper=True)


@intrinsic
def _as_float(context: Any, bits: Any) -> tuple[Any, Callable[..., Any]]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(float32))

    return float32(int32), emit


def exp(x: Any) -> Any:
    return math.exp(x)


@overload(exp, jit_options={"fastmath": {"contract"}, "forceinline": True})
def _inline_exp(x: Any) -> Callable[[Any], Any]:
    """In fp32, 2^k times a polynomial: a call to libm would stop the loop from vectorising."""

    def polynomial(x: Any) -> Any:
        z = float32(88.0) if x > float32(88.0) else x
        z = float32(-60.0) if z < float32(-60.0) else z
        k = np.floor(z * float32(1.4426950408889634) + float32(0.5))
        r = z - k * float32(0.693359375) + k * float32(2.1219444005469057e-4)
        p = float32(1 / 120) + r * (float32(1 / 720) + r * float32(1 / 5040))
        p = float32(0.5) + r * (float32(1 / 6) + r * (float32(1 / 24) + r * p))
        p = float32(1.0) + r * (float32(1.0) + r * p)
        scale = _as_float(int32((int32(k) + int32(127)) << int32(23)))
        return float32(0.0) if x < float32(-60.0) else p * scale

    def library(x: Any) -> Any:
        return math.exp(x)

    return polynomial if x == float32 else library


@task
def by_lane(source: Array, first: int, width: int) -> Array:
    """Channels `first:first + width` of a (D, N) array, as (N, width)."""
    out = np.empty((source.shape[1], width), source.dtype)
    for d in range(width):
        for n in range(source.shape[1]):
            out[n, d] = source[first + d, n]
    return out


@task
def by_channel(source: Array, out: Array, first: int) -> None:
    for d in range(source.shape[1]):
        for n in range(source.shape[0]):
            out[first + d, n] = source[n, d]
