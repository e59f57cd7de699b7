"""One pair of Triton kernels for every norm: y = norm((x + multiplier · update) ⊙ SiLU(gate)).

With `LATE`, the gate multiplies the norm's result instead. The gain may be one for all groups, or a
constant. It is read before the wait for the inputs, so no kernel of ours may have just made it.

A program holds whole rows of one group in registers, so each tensor is read once. The backward
pass sums the gain's gradient over the rows that it visits.

The product that follows a norm keeps y for its own gradient. So the residual stream's RMSNorm and
the gated one keep only each row's `scales` beside it, and divide gain and gate out of y again. A
bias, fp16's narrow range or a `writable` y would not allow that: those norms keep x, and find the
statistics anew.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.backend import compute_dtype
from longreach.ops.gpu import (
    await_inputs,
    card,
    dense,
    launch,
    padded,
    sigmoid,
    sum_rows,
    tile_count,
    token_rows,
    token_stride,
)
from longreach.ops.gpu.kernel_parts import nonzero
from longreach.ops.operators import differentiable, operator
from longreach.ops.split.kernel import Destination, destination

_PAIRS = 4  # of differential heads, in a program


@triton.jit
def _standardize(x, inside, eps, WIDTH: tl.constexpr, CENTER: tl.constexpr):
    if CENTER:
        x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    return x * scale, scale


@triton.jit
def _gain(weight, GAIN: tl.constexpr, STRIDE: tl.constexpr, in_group, TILE: tl.constexpr):
    gain = tl.full((1, TILE), GAIN, tl.float32)
    if weight is not None:
        column = tl.program_id(1) * STRIDE + tl.arange(0, TILE)[None, :]
        gain = tl.load(weight + column, in_group, 0.0).to(tl.float32)
    return gain


@triton.jit(do_not_specialize=["tokens"])
def _normalize(
    x, update, gate, weight, bias, rho, y, total, scales, tokens, multiplier, eps,
    X_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, GAIN: tl.constexpr, GAIN_STRIDE: tl.constexpr,
    LATE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    in_group = tl.arange(0, TILE)[None, :] < WIDTH
    column = tl.program_id(1) * WIDTH + tl.arange(0, TILE)[None, :]
    inside, place = (row < tokens) & in_group, row * (GROUPS * WIDTH) + column
    gain = _gain(weight, GAIN, GAIN_STRIDE, in_group, TILE)
    if scales is not None:
        gain = nonzero(gain)
    if bias is not None:
        shift = tl.load(bias + column, in_group, 0.0).to(tl.float32)
    carried = _gain(rho, 1.0, WIDTH, in_group, TILE)
    await_inputs(OVERLAP)
    value = tl.load(x + row * X_STRIDE + column, inside, 0.0).to(tl.float32)
    if update is not None:
        value += multiplier * tl.load(update + place, inside, 0.0).to(tl.float32)
    if total is not None:
        tl.store(total + place, value * carried, inside)
    if gate is not None:
        z = tl.load(gate + row * GATE_STRIDE + column, inside, 0.0).to(tl.float32)
        if LATE:
            gain = gain * z * sigmoid(z)
        else:
            value *= (z if scales is None else nonzero(z)) * sigmoid(z)
    normed, scale = _standardize(value, inside, eps, WIDTH, bias is not None)
    if scales is not None:
        tl.store(scales + row * GROUPS + tl.program_id(1), scale, row < tokens)
    normed *= gain
    if bias is not None:
        normed += shift
    tl.store(y + place, normed, inside)


@triton.jit(do_not_specialize=["tokens"])
def _normalize_back(
    x, scales, gate, weight, rho, dy, dtotal, dx, dupdate, dgate, dweight, dbias, drho, tokens,
    multiplier, eps, DX_STRIDE: tl.constexpr, DGATE_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, GAIN: tl.constexpr, GAIN_STRIDE: tl.constexpr,
    LATE: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Here x already includes the update. With `scales`, it is the norm's output."""
    await_inputs(OVERLAP)
    in_group = tl.arange(0, TILE)[None, :] < WIDTH
    column = tl.program_id(1) * WIDTH + tl.arange(0, TILE)[None, :]
    gain = _gain(weight, GAIN, GAIN_STRIDE, in_group, TILE)
    undo_gain, carried = 1.0 / nonzero(gain), _gain(rho, 1.0, WIDTH, in_group, TILE)
    dcarried, stride = tl.zeros([ROWS, TILE], tl.float32), tl.num_programs(0) * ROWS
    dgain, dshift = tl.zeros([ROWS, TILE], tl.float32), tl.zeros([ROWS, TILE], tl.float32)
    for first in tl.range(tl.program_id(0) * ROWS, tokens, stride, num_stages=STAGES):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside, place = (row < tokens) & in_group, row * (GROUPS * WIDTH) + column
        raw = tl.load(x + row * X_STRIDE + column, inside, 0.0).to(tl.float32)
        dout = tl.load(dy + place, inside, 0.0).to(tl.float32)
        if dtotal is not None:
            passed = tl.load(dtotal + place, inside, 0.0)
        value = raw
        if gate is not None:
            z = tl.load(gate + row * GATE_STRIDE + column, inside, 0.0).to(tl.float32)
            opening = sigmoid(z)
            slope = opening * (1.0 + z * (1.0 - opening))
            if not LATE:
                value *= z * opening
        if scales is None:
            normed, scale = _standardize(value, inside, eps, WIDTH, dbias is not None)
        else:
            scale = tl.load(scales + row * GROUPS + tl.program_id(1), row < tokens, 1.0)
            normed = raw * undo_gain
            value = normed * (1.0 / scale)
        if LATE:
            tl.store(dgate + row * DGATE_STRIDE + column, dout * normed * gain * slope, inside)
            dout *= z * opening
        dgain += dout * normed
        dshift += dout
        dnormed = dout * gain
        dvalue = dnormed - normed * (tl.sum(dnormed * normed, 1, keep_dims=True) / WIDTH)
        if dbias is not None:
            dvalue -= tl.sum(dnormed, 1, keep_dims=True) / WIDTH
        dvalue *= scale
        if gate is not None and not LATE:
            by_gate = raw * slope if scales is None else value * (1.0 / nonzero(z) + 1.0 - opening)
            tl.store(dgate + row * DGATE_STRIDE + column, dvalue * by_gate, inside)
            dvalue *= z * opening
        if dtotal is not None:
            dvalue += passed * carried
            dcarried += passed * value
        tl.store(dx + row * DX_STRIDE + column, dvalue, inside)
        if dupdate is not None:
            tl.store(dupdate + place, multiplier * dvalue, inside)
    own = tl.program_id(0) * (GROUPS * WIDTH) + column
    if weight is not None:
        tl.store(dweight + own, tl.sum(dgain, 0, keep_dims=True), in_group)
    if dbias is not None:
        tl.store(dbias + own, tl.sum(dshift, 0, keep_dims=True), in_group)
    if rho is not None:
        tl.store(drho + own, tl.sum(dcarried, 0, keep_dims=True), in_group)


class _Settings(NamedTuple):
    eps: float
    dtype: torch.dtype
    groups: int = 1
    multiplier: float = 1.0
    late: bool = False
    gain: float = 1.0
    from_output: bool = False

    def constants(self, x: Tensor, gate: Tensor | None, weight: Tensor | None) -> dict[str, Any]:
        width = x.shape[1] // self.groups
        tile = padded(width)
        return {
            "X_STRIDE": x.stride(0), "GATE_STRIDE": token_stride(gate),
            "WIDTH": width, "GROUPS": self.groups, "ROWS": max(1, 1024 // tile), "TILE": tile,
            "GAIN": self.gain, "GAIN_STRIDE": width * (weight is not None and len(weight) > width),
            "LATE": self.late, "num_warps": min(max(tile // 256, 4), 16),
        }  # fmt: skip


def _saves(inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> tuple[Any, ...]:
    """The output, or else the sum, takes the place of x and the update."""
    (x, update, gate, weight, bias, rho, settings), (y, total, scales) = inputs, outputs
    kept = y if settings.from_output else x if update is None else total
    update_dtype, centered = None if update is None else update.dtype, bias is not None
    return kept, scales, destination(x), update_dtype, gate, weight, centered, rho, settings


def _gradients(
    x: Tensor, scales: Tensor | None, new_dx: Destination, update_dtype: torch.dtype | None,
    gate: Tensor | None, weight: Tensor | None, centered: bool, rho: Tensor | None,
    settings: _Settings, dy: Tensor, dtotal: Tensor | None, dscales: None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    (tokens, width), constants = x.shape, settings.constants(x, gate, weight)
    # As many as the registers hold at once, or twice that: a last, partial wave would run alone.
    most = max(1, card(x.device).multiprocessors * (6 if rho is None else 4) // settings.groups)
    programs = min(tile_count(tokens, constants["ROWS"]), most)
    dx = new_dx()
    dupdate = None if update_dtype is None else x.new_empty(x.shape, dtype=update_dtype)
    dgate = None if gate is None else destination(gate)()
    dweight = x.new_empty(programs, width, dtype=torch.float32)
    dbias = torch.empty_like(dweight) if centered else None
    drho = None if rho is None else torch.empty_like(dweight)
    # Mamba-2's norm gains from loading rows ahead, and the residual stream's does not.
    ahead = gate is not None and settings.from_output and constants["TILE"] == 2048
    launch(
        _normalize_back, (programs, settings.groups),
        x, scales, gate, weight, rho, dy.contiguous(), dense(dtotal),
        dx, dupdate, dgate, dweight, dbias, drho, tokens, settings.multiplier, settings.eps,
        dx.stride(0), token_stride(dgate), STAGES=3 if ahead else 1, **constants,
    )  # fmt: skip
    parts = None if weight is None else dweight.view(-1, len(weight)), dbias, drho
    return dx, dupdate, dgate, *(None if part is None else sum_rows(part) for part in parts)


@differentiable(_gradients, _saves)
def _norm(
    x: Tensor, update: Tensor | None, gate: Tensor | None, weight: Tensor | None,
    bias: Tensor | None, rho: Tensor | None, settings: _Settings,
) -> tuple[Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    """y; ρ ⊙ (x + multiplier · update), unless that is x; and the scales, if they are kept."""
    y = x.new_empty(x.shape, dtype=settings.dtype)
    total = None if update is None and rho is None else x.new_empty(x.shape)
    tokens, constants = x.shape[0], settings.constants(x, gate, weight)
    scales = None
    if settings.from_output:
        scales = x.new_empty(tokens, settings.groups, dtype=torch.float32)
    launch(
        _normalize, (tile_count(tokens, constants["ROWS"]), settings.groups),
        x, update, gate, weight, bias, rho, y, total, scales, tokens,
        settings.multiplier, settings.eps, **constants,
    )  # fmt: skip
    return y, total, scales


def triton_add_norm(
    residual: Tensor, update: Tensor | None, multiplier: float, weight: Tensor, bias: Tensor | None,
    eps: float, rho: Tensor | None, writable: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    dtype, learning = compute_dtype(weight), torch.is_grad_enabled()
    from_output = learning and bias is None and dtype != torch.float16 and not writable
    if rho is not None and learning and not from_output:  # It keeps the plain sum.
        y, residual = triton_add_norm(residual, update, multiplier, weight, bias, eps, None, True)
        return y, residual * rho
    settings = _Settings(eps, dtype, 1, float(multiplier), from_output=from_output)
    y, total, _ = _norm(token_rows(residual), dense(update), None, weight, bias, rho, settings)
    return y, residual if total is None else total


def triton_rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, gate: Tensor | None, groups: int,
    late: bool = False, gain: float = 1.0,
) -> Tensor:  # fmt: skip
    if x.ndim == 3 and groups == 1:  # Heads, in columns of a projection: as groups, not a copy.
        rows, groups = token_rows(x.flatten(1)), x.shape[1]
    else:
        rows = token_rows(x.reshape(-1, x.shape[-1]))
    gate = None if gate is None else token_rows(gate.reshape(rows.shape))
    gated_first = gate is not None and not late
    from_output = gated_first and x.dtype != torch.float16 and torch.is_grad_enabled()
    settings = _Settings(eps, x.dtype, groups, late=late, gain=gain, from_output=from_output)
    return _norm(rows, None, gate, dense(weight), None, None, settings)[0].view(x.shape)


@triton.jit(do_not_specialize=["count"])
def _difference(
    maps, lambda_q, lambda_k, gain, out, count, lambda_init, eps,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """λ, the difference of two maps and its norm in one pass."""
    channels = tl.arange(0, triton.next_power_of_2(WIDTH))
    live = channels < WIDTH
    scale = tl.load(gain + channels, live, 0.0).to(tl.float32) * (1 - lambda_init)
    # The two vectors of each of λq and λk lie end to end, and are as long as a map is wide.
    products = tl.load(lambda_q + channels, live, 0.0).to(tl.float32)
    products *= tl.load(lambda_k + channels, live, 0.0).to(tl.float32)
    added = tl.exp(tl.sum(tl.where(channels < WIDTH // 2, products, 0.0)))
    removed = tl.exp(tl.sum(tl.where(channels < WIDTH // 2, 0.0, products)))

    await_inputs(OVERLAP)
    heads = tl.program_id(0).to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]
    inside = (heads < count) & live[None, :]
    cells = maps + (heads + heads // GROUP * GROUP) * WIDTH + channels[None, :]
    first = tl.load(cells, inside, 0.0).to(tl.float32)
    second = tl.load(cells + GROUP * WIDTH, inside, 0.0).to(tl.float32)
    x = first - (added - removed + lambda_init) * second
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None] * scale[None, :]
    tl.store(out + heads * WIDTH + channels[None, :], x, inside)


def _difference_shape(maps: Tensor, *_: object) -> Tensor:
    rows, groups, _two, group, width = maps.shape
    return maps.new_empty(rows, groups * group, width)


@operator("normed_difference", _difference_shape)
def triton_difference(
    maps: Tensor, lambda_q: Tensor, lambda_k: Tensor, lambda_init: float, gain: Tensor, eps: float
) -> Tensor:
    out = _difference_shape(maps)
    count = out.shape[0] * out.shape[1]
    launch(
        _difference, (tile_count(count, _PAIRS),), maps, lambda_q, lambda_k, gain, out, count,
        lambda_init, eps, GROUP=maps.shape[3], WIDTH=maps.shape[4], HEADS=_PAIRS, num_warps=1,
    )  # fmt: skip
    return out
