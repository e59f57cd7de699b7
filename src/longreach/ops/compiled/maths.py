"""Functions of vectors, to about one rounding of fp32. Each passes NaN on."""

from longreach.ops.compiled.launching import inlined
from longreach.ops.compiled.vectors import Vector, as_exponent, where

# A sum with this is rounded to an integer k, and its lowest bits are the exponent field of 2^k.
_ROUNDER = 1.5 * 2**23 + 127


@inlined
def exp(x: Vector) -> Vector:
    """2^k · 2^r, with |r| ≤ ½. Zero below e^−60, since subnormal products make a CPU crawl."""
    z = where(x > 88.0, 88.0, x) * 1.4426950408889634
    rounded = z + _ROUNDER
    r = z - (rounded - _ROUNDER)
    # A minimax polynomial, in three parts that do not wait for each other.
    low, middle, high = (
        0.693146978 * r,
        0.240222421 + 0.0555073375 * r,
        0.00967151297 + 0.00132647274 * r,
    )
    p = 1.0 + low + r * r * (middle + r * r * high)
    return where(x < -60.0, 0.0, p * as_exponent(rounded))


@inlined
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(-x))


@inlined
def silu_slope(x: Vector, sigmoid_x: Vector) -> Vector:
    """The derivative of SiLU(x) = x · sigmoid(x)."""
    return sigmoid_x * (1.0 + x * (1.0 - sigmoid_x))


@inlined
def softplus(x: Vector) -> Vector:
    """max(x, 0) + log(1 + e) with e = exp(−|x|), by the series of 2 atanh(e / (2 + e))."""
    e = exp(where(x < 0.0, x, -x))
    s = e / (2.0 + e)
    r = s * s
    p = 2 / 7 + r * (2 / 9 + r * (2 / 11 + r * (2 / 13)))
    return where(x < 0.0, 0.0, x) + s * (2.0 + r * (2 / 3 + r * (2 / 5 + r * p)))
