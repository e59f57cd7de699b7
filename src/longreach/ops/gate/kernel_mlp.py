"""A SwiGLU layer that learns on Hopper, with its gate in the epilogues of two products.

    (g, u) = x W_inᵀ;  h = SiLU(g) ⊙ u;  out = h W_outᵀ

The product that makes g and u also writes h, and the one that makes h's gradient turns it into
those of g and u. cuBLAS does the other four. These two multiply more slowly than it does, so they
gain only in narrow models, where the gate's own pass is a large share of the time.

Each kernel takes descriptors, after a tensor `on` that only tells the launch its device.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import compute_dtype
from longreach.ops.gpu import card, launch, sigmoid, tile_count
from longreach.ops.gpu.descriptors import Descriptor, describable, describe
from longreach.ops.product import weight_gradient

_WIDTHS = range(256, 1024 + 1, 8)
_LEAST_TOKENS = 4096  # to fill the card with tiles
_TILE = tl.constexpr(128)  # tokens, and channels of h
_HALF = tl.constexpr(64)  # The epilogue takes half a tile at a time, which leaves room for stages.
_DEPTH = tl.constexpr(64)


@triton.jit
def _halves(tile):
    return tl.split(tile.reshape(_TILE, 2, tile.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def _load(both, half: tl.constexpr, row, column):
    return both.load([half, row, column]).reshape(_TILE, _HALF).to(tl.float32)


@triton.jit
def _store(both, half: tl.constexpr, row, column, values):
    both.store([half, row, column], values.to(both.dtype).reshape(1, _TILE, _HALF))


@triton.jit(do_not_specialize=["tiles"])
def project_and_gate(
    on, x, weight, projected, hidden, tiles, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr
):
    """One program on each multiprocessor, which loads its next tile during an epilogue."""
    across: tl.constexpr = (OUTPUTS - 1) // _TILE.value + 1
    # The epilogue counts for itself, or Triton could not overlap it with the next tile's loads.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = tile // across * _TILE, tile % across * _TILE
        total = tl.zeros([_TILE, 2 * _TILE], tl.float32)
        for k in range(0, INPUTS, _DEPTH):
            both = weight.load([0, column, k]).reshape(2 * _TILE, _DEPTH)
            total = tl.dot(x.load([row, k]), both.T, total)
        finished += tl.num_programs(0)
        row, column = finished // across * _TILE, finished % across * _TILE
        gates, values = _halves(total)
        gs, us = _halves(gates), _halves(values)
        for i in tl.static_range(2):
            g, u, low = gs[i], us[i], column + i * _HALF
            _store(projected, 0, row, low, g)
            _store(projected, 1, row, low, u)
            hidden.store([row, low], (u * g * sigmoid(g)).to(hidden.dtype))


@triton.jit
def gate_gradients(
    on, dout, weight, projected, dprojected, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr
):
    """Two programs fit a multiprocessor, so one multiplies while the other waits for g and u."""
    across: tl.constexpr = (OUTPUTS - 1) // _TILE.value + 1
    row, column = tl.program_id(0) // across * _TILE, tl.program_id(0) % across * _TILE
    total = tl.zeros([_TILE, _TILE], tl.float32)
    for k in range(0, INPUTS, _DEPTH):
        total = tl.dot(dout.load([row, k]), weight.load([k, column]), total)
    dhs = _halves(total)
    for i in tl.static_range(2):
        low = column + i * _HALF
        g, u = _load(projected, 0, row, low), _load(projected, 1, row, low)
        opening = sigmoid(g)
        opened = dhs[i] * opening
        _store(dprojected, 0, row, low, opened * u * (1.0 + g * (1.0 - opening)))
        _store(dprojected, 1, row, low, opened * g)


def suits(x: Tensor, w_in: Tensor, w_out: Tensor) -> bool:
    """Whether the kernels can take these, and are faster than cuBLAS and a gate."""
    return (
        x.ndim == 2 and x.shape[0] >= _LEAST_TOKENS and x.shape[1] in _WIDTHS
        and x.itemsize == 2 and x.dtype == compute_dtype(w_in) and w_in.dtype == w_out.dtype
        and w_out.shape[0] == x.shape[1] and w_out.shape[1] % 8 == 0
        and all(t.is_contiguous() for t in (x, w_in, w_out)) and describable(x, w_in, w_out)
    )  # fmt: skip


def _by_halves(projected: Tensor) -> Descriptor:
    """g and u, or their gradients, as (2, T, hidden)."""
    tokens, both = projected.shape
    tile = 1, _TILE.value, _HALF.value
    return Descriptor(projected, (2, tokens, both // 2), (both // 2, both, 1), tile)


def _tiles(hidden: Tensor) -> int:
    return tile_count(hidden.shape[0], _TILE.value) * tile_count(hidden.shape[1], _TILE.value)


def _project(x: Tensor, w_in: Tensor) -> tuple[Tensor, Tensor]:
    (tokens, width), size, tile, depth = x.shape, w_in.shape[0] // 2, _TILE.value, _DEPTH.value
    projected, hidden = x.new_empty(tokens, 2 * size), x.new_empty(tokens, size)
    launch(
        project_and_gate, (min(_tiles(hidden), card(x.device).multiprocessors),),
        x, describe(x, (tile, depth)), describe(w_in.view(2, size, width), (2, tile, depth)),
        _by_halves(projected), describe(hidden, (tile, _HALF.value)), _tiles(hidden), width, size,
        num_warps=8, num_stages=4,
    )  # fmt: skip
    return projected, hidden


def _projection_gradient(dout: Tensor, w_out: Tensor, projected: Tensor, hidden: Tensor) -> Tensor:
    dprojected, tile, depth = torch.empty_like(projected), _TILE.value, _DEPTH.value
    launch(
        gate_gradients, (_tiles(hidden),),
        dout, describe(dout, (tile, depth)), describe(w_out, (depth, tile)),
        _by_halves(projected), _by_halves(dprojected), *w_out.shape,
        num_warps=4, num_stages=3, maxnreg=255,
    )  # fmt: skip
    return dprojected


class GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
        ctx.dtype, w_in, w_out = w_in.dtype, w_in.to(x.dtype), w_out.to(x.dtype)
        projected, hidden = _project(x, w_in)
        ctx.save_for_backward(x, w_in, w_out, projected, hidden)
        return F.linear(hidden, w_out)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, w_in, w_out, projected, hidden = ctx.saved_tensors
        if not (dout.is_contiguous() and describable(dout)):
            dout = dout.clone(memory_format=torch.contiguous_format)
        dprojected = _projection_gradient(dout, w_out, projected, hidden)
        dw_in = weight_gradient(dprojected, x, ctx.dtype)
        return dprojected @ w_in, dw_in, weight_gradient(dout, hidden, ctx.dtype)
