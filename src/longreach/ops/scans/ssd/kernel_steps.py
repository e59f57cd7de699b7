"""SSD's step sizes: from Δ to the running log-decay of each chunk, and their gradients back.

Both are laid out (chunks, H, Q) and padded with Δ = 0, so the large kernels read them as short
contiguous vectors, with no masks, softplus or cumulative sum of their own.
"""

import triton
import triton.language as tl

from longreach.ops.gpu import LOG2_E, find_chunk, sigmoid, softplus

# One step keeps at least 2^-64 of the state. That is nothing, and it bounds the running sum, whose
# differences would otherwise lose the small steps that follow a huge one.
LEAST_LOG_DECAY = tl.constexpr(-64.0)


@triton.jit(do_not_specialize=["count"])
def prepare_steps(
    raw, A, cu_seqlens, count, spans, dts, logs,
    H: tl.constexpr, Q: tl.constexpr, HEADS: tl.constexpr, SOFTPLUS: tl.constexpr,
):  # fmt: skip
    """Also writes each chunk's first token and length to `spans`."""
    chunk = tl.program_id(0)
    _, _, end, first = find_chunk(cu_seqlens, count, chunk, Q)
    tl.store(spans + 2 * chunk, first)
    tl.store(spans + 2 * chunk + 1, tl.minimum(end - first, Q))
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    row = tl.arange(0, Q)[None, :]
    inside = (head < H) & (first + row < end)
    dt = tl.load(raw + (first + row).to(tl.int64) * H + head, inside, 0.0).to(tl.float32)
    if SOFTPLUS:
        dt = tl.where(inside, softplus(dt), 0.0)
    log = tl.maximum(dt * tl.load(A + head, head < H, 0.0) * LOG2_E, LEAST_LOG_DECAY)
    place = (chunk.to(tl.int64) * H + head) * Q + row
    tl.store(dts + place, dt, head < H)
    tl.store(logs + place, tl.cumsum(log.to(logs.dtype.element_ty), 1), head < H)


@triton.jit
def step_gradients(
    raw, A, spans, dts, inner, outer, draw, totals,
    H: tl.constexpr, Q: tl.constexpr, HEADS: tl.constexpr, TILES: tl.constexpr,
    SOFTPLUS: tl.constexpr,
):  # fmt: skip
    """Joins the terms that `within_chunks` and `across_chunks` wrote into dΔ, dA and dD.

    Step t's decay acts on every path from before t to t or later. Each term below is a sum over
    such paths only, so nothing large has to cancel in half precision.
    """
    chunk = tl.program_id(0).to(tl.int64)
    first, length = tl.load(spans + 2 * chunk), tl.load(spans + 2 * chunk + 1)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    row = tl.arange(0, Q)[None, :]
    entry = chunk * H + head
    live = (head < H) & (length > 0)
    dt = tl.load(dts + entry * Q + row, live, 0.0)
    earlier_dt = tl.load(dts + entry * Q + row - 1, live & (row > 0), 0.0)
    ending = tl.load(inner + entry * 3 * Q + row, live, 0.0)
    ddt = tl.load(inner + (entry * 3 + 1) * Q + row, live, 0.0)
    skip = tl.load(inner + (entry * 3 + 2) * Q + row, live, 0.0)
    leaving = tl.zeros([HEADS, Q], tl.float32)
    passing = tl.zeros([HEADS, Q], tl.float32)
    for tile in tl.static_range(TILES):
        terms = outer + (entry * TILES + tile) * 3 * Q + row
        ending += tl.load(terms, live, 0.0)
        ddt += tl.load(terms + Q, live, 0.0)
        leaving += earlier_dt * tl.load(terms + Q - 1, live & (row > 0), 0.0)
        passing += tl.load(terms + 2 * Q, live, 0.0)
    dlog = tl.cumsum(ending, 1, reverse=True) + tl.cumsum(leaving, 1)
    dlog += tl.sum(passing, 1, keep_dims=True)
    a = tl.load(A + head, head < H, 0.0)
    dlog = tl.where(dt * a * LOG2_E > LEAST_LOG_DECAY, dlog, 0.0)
    ddt += dlog * a
    inside = (head < H) & (row < length)
    token = (first + row).to(tl.int64) * H + head
    if SOFTPLUS:
        ddt *= sigmoid(tl.load(raw + token, inside, 0.0).to(tl.float32))
    tl.store(draw + token, ddt, inside)
    tl.store(totals + chunk * 2 * H + head, tl.sum(dlog * dt, 1, keep_dims=True), head < H)
    tl.store(totals + (chunk * 2 + 1) * H + head, tl.sum(skip, 1, keep_dims=True), head < H)
