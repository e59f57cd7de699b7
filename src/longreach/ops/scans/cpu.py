"""Both scans on a CPU, in fp32. For each head, with a state S of (P, N):

    Sₜ = exp(Δₜ A) ⊙ Sₜ₋₁ + (Δₜ ⊙ xₜ) Bₜᵀ        x, Δ, y: (T, H, P);  A: (H, P, N)
    yₜ = Sₜ Cₜ + D ⊙ xₜ                          B, C: (T, G, N);  D: (H, P)

Mamba-1 is one head. In Mamba-2, Δ and A are `per_head`, so a token needs a single exponential.

A task walks the tokens with sixteen channels of the state, which stay in the first-level cache as
tiles: `h[k, j]` holds channel j's state from entry 16k on. Channels and entries past the end are
zeros throughout.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from longreach.ops.compiled.arrays import Floats, Ints, Tile, Tiles, new_tile, prefetch, totals
from longreach.ops.compiled.launching import called, inlined, loop
from longreach.ops.compiled.maths import exp, sigmoid, softplus
from longreach.ops.compiled.vectors import LANES, Vector, splat, vectors_in, where
from longreach.ops.operators import operator

SPAN = LANES
"""The tokens whose inputs are read together. The backward pass keeps one state for each span."""
RUN = 8
"""The vectors of channels that one task of the backward pass takes, and sums dB and dC over."""
_ROWS = 4  # The channels that share their loads of B and C.


@called
def _load(source: Floats, first: int, tiles: Tiles) -> None:
    """Sixteen rows of a (P, N) tensor, from `first` on."""
    for j in range(LANES):
        for n in range(0, source.shape[1], LANES):
            tiles[n // LANES, j] = source[first + j, n:] if first + j < len(source) else splat(0)


@called
def _store(tiles: Tiles, target: Floats, first: int) -> None:
    for j in range(LANES):
        if first + j < len(target):
            for n in range(0, target.shape[1], LANES):
                target[first + j, n:] = tiles[n // LANES, j]


@called
def _clear(tiles: Tiles, count: int) -> None:
    for k in range(count):
        for j in range(LANES):
            tiles[k, j] = 0


@inlined
def _biased(dt: Floats, first: int, offset: Vector, per_head: bool) -> Vector:
    return splat(dt[0] + offset[0]) if per_head else dt[first:] + offset


@inlined
def _advance(
    h: Tiles, rates: Tiles, steps: Tile, written: Tile, i: int, B: Floats, C: Floats
) -> Vector:
    """Moves the state on by a span's token i, and returns what C reads from each channel."""
    sums = new_tile()
    for j in range(LANES):
        sums[j] = 0
    for n in range(0, len(B), LANES):
        b, c, k = B[n:], C[n:], n // LANES
        for j in range(LANES):
            h[k, j] = exp(steps[i, j] * rates[k, j]) * h[k, j] + written[i, j] * b
            sums[j] += h[k, j] * c
    return totals(sums)


@inlined
def _advance_pair(
    h: Tiles, tiles: int, shared: Tile, written: Tile, i: int, pair: Tiles
) -> tuple[Vector, Vector]:
    """The same with one decay for all, and for tokens i and i + 1, whose B and C are in `pair`.

    With no exponentials to wait for, loading and storing the state would be half of a token's work.
    """
    running, earlier, later = new_tile(), new_tile(), new_tile()
    for rows in range(0, LANES, _ROWS):
        for r in range(2 * _ROWS):
            running[r] = 0
        for k in range(tiles):
            b, c, next_b, next_c = pair[k, 0], pair[k, 1], pair[k, 2], pair[k, 3]
            for r in range(_ROWS):
                state = shared[i, 0] * h[k, rows + r] + written[i, rows + r] * b
                running[r] += state * c
                state = shared[i + 1, 0] * state + written[i + 1, rows + r] * next_b
                running[_ROWS + r] += state * next_c
                h[k, rows + r] = state
        for r in range(_ROWS):
            earlier[rows + r], later[rows + r] = running[r], running[_ROWS + r]
    return totals(earlier), totals(later)


@inlined
def _advance_once(
    state: Floats, first: int, decay: Vector, written: Tile, B: Floats, C: Floats, kept: bool
) -> Vector:
    """A lone token with one decay, on the state where it lies: copying it would take longer."""
    sums = new_tile()
    for j in range(LANES):
        read = splat(0)
        for n in range(0, len(B) if first + j < len(state) else 0, LANES):
            prefetch((state,), (first + j + LANES, n))
            moved = decay * state[first + j, n:] + written[0, j] * B[n:]
            read += moved * C[n:]
            if kept:
                state[first + j, n:] = moved
        sums[j] = read
    return totals(sums)


@loop
def _forward(
    block: int, s: int,
    x: Floats, dt: Floats, A: Floats, B: Floats, C: Floats, D: Floats, dt_bias: Floats,
    per_head: bool, dt_softplus: bool, dt_min: float, dt_max: float,
    y: Floats, states: Floats, cu_seqlens: Ints, slots: Ints, keep: Ints, reverse_block: int,
    h: Tiles, rates: Tiles, pair: Tiles,
) -> None:  # fmt: skip
    """Starts from the sequence's slot, and leaves there the state reached at `keep`.

    With a `reverse_block`, each block of that length is instead scanned backwards from zeros.
    """
    blocks, tiles = -(-x.shape[2] // LANES), -(-B.shape[2] // LANES)
    head, first = block // blocks, block % blocks * LANES
    group, length = head // (x.shape[1] // B.shape[1]), cu_seqlens[s + 1] - cu_seqlens[s]
    origin = cu_seqlens[s + 1] - 1 if reverse_block else cu_seqlens[s]
    direction = -1 if reverse_block else 1
    state, skip, offset = states[slots[s], head, ...], D[head, first:], dt_bias[head, first:]
    xs, steps, written, shared, reads = new_tile(), new_tile(), new_tile(), new_tile(), new_tile()
    lone = per_head and length == 1 and not reverse_block
    if not lone:
        _load(state, first, h)
    if not per_head:
        _load(A[head, ...], first, rates)
    done = 0
    while done < length:
        # A span ends early where the state has to be cleared or stored.
        if reverse_block:
            left = (length - done - 1) % reverse_block + 1
            if done == 0 or left == reverse_block:
                _clear(h, tiles)
        else:
            left = (keep[s] if done < keep[s] < length else length) - done
        count, start = min(SPAN, left), origin + direction * done
        # What does not depend on the state comes first, so that no token waits for another's.
        for i in range(count):
            t = start + direction * i
            xs[i], step = x[t, head, first:], _biased(dt[t, head, ...], first, offset, per_head)
            if dt_softplus:
                step = softplus(step)
                step = where(step < dt_min, dt_min, where(step > dt_max, dt_max, step))
            steps[i], written[i] = step, step * xs[i]
            if per_head:
                shared[i] = exp(step * A[head, 0, 0])
        if count % 2:  # A token that changes nothing completes the last pair.
            shared[count], written[count] = 1, 0
        for i in range(count):
            t = start + direction * i
            # Tokens lie too far apart for the CPU to fetch the next span's unasked.
            prefetch((x, dt, y), (t + direction * SPAN, head, first))
            if not per_head:
                reads[i] = _advance(h, rates, steps, written, i, B[t, group, ...], C[t, group, ...])
            elif lone:
                b, c = B[t, group, ...], C[t, group, ...]
                reads[0] = _advance_once(state, first, shared[0], written, b, c, keep[s] > 0)
            elif i % 2 == 0:
                u = t + direction if i + 1 < count else t
                for k in range(tiles):
                    n = k * LANES
                    pair[k, 0], pair[k, 1] = B[t, group, n:], C[t, group, n:]
                    pair[k, 2], pair[k, 3] = B[u, group, n:], C[u, group, n:]
                reads[i], reads[i + 1] = _advance_pair(h, tiles, shared, written, i, pair)
            y[t, head, first:] = reads[i] + skip * xs[i]
        done += count
        if done == keep[s] and not (reverse_block or lone):
            _store(h, state, first)


class _Span(NamedTuple):
    """The backward pass's view of up to `SPAN` tokens. In each tile, a token is one vector."""

    start: int
    length: int
    steps: Tile  # Δ
    written: Tile  # Δ ⊙ x
    shared: Tile  # exp(Δ A), if it is per head
    dy: Tile
    dwritten: Tile
    dsteps: Tile  # through the decays alone


@called
def _retrace(
    span: _Span, per_head: bool, mark: Tile, rates: Tile, B: Floats, group: int, n: int,
    trail: Tiles, decays: Tiles,
) -> None:  # fmt: skip
    """Walks one tile of the state from `mark` over a span. `trail[i]` is that before token i."""
    for j in range(LANES):
        trail[0, j] = mark[j]
    for i in range(span.length):
        b = B[span.start + i, group, n:]
        if per_head:
            decay = span.shared[i]
            for j in range(LANES):
                trail[i + 1, j] = decay * trail[i, j] + span.written[i, j] * b
        else:
            for j in range(LANES):
                decay = decays[i, j] = exp(span.steps[i, j] * rates[j])
                trail[i + 1, j] = decay * trail[i, j] + span.written[i, j] * b


@called
def _unwind(
    span: _Span, per_head: bool, dh: Tile, rate: float, rates: Tile, drates: Tile,
    B: Floats, C: Floats, group: int, n: int, dB: Floats, dC: Floats, trail: Tiles, decays: Tiles,
) -> None:  # fmt: skip
    """Takes one tile's gradient `dh` back along its trail, and adds its share to the others."""
    dwritten, dsteps = new_tile(), new_tile()
    for i in range(span.length - 1, -1, -1):
        t = span.start + i
        b, c, db, dc = B[t, group, n:], C[t, group, n:], splat(0), splat(0)
        if per_head:
            decay, ddecay = span.shared[i], splat(0)
            for j in range(LANES):
                g = dh[j] + span.dy[i, j] * c
                db, dc = db + g * span.written[i, j], dc + span.dy[i, j] * trail[i + 1, j]
                ddecay += g * trail[i, j]
                dwritten[j], dh[j] = g * b, g * decay
            drates[0] += ddecay * decay * span.steps[i]
            span.dsteps[i] += ddecay * decay * rate
        else:
            for j in range(LANES):
                g = dh[j] + span.dy[i, j] * c
                db, dc = db + g * span.written[i, j], dc + span.dy[i, j] * trail[i + 1, j]
                dwritten[j], dh[j] = g * b, g * decays[i, j]
                dexponent = dh[j] * trail[i, j]
                drates[j] += dexponent * span.steps[i, j]
                dsteps[j] = dexponent * rates[j]
            span.dsteps[i] += totals(dsteps)
        span.dwritten[i] += totals(dwritten)
        dB[t, n:] += db
        dC[t, n:] += dc


@loop
def _backward(
    run: int, s: int,
    x: Floats, dt: Floats, A: Floats, B: Floats, C: Floats, D: Floats, dt_bias: Floats,
    per_head: bool, dt_softplus: bool, states: Floats, cu_seqlens: Ints, dy: Floats,
    dx: Floats, ddt: Floats, dA: Floats, dB: Floats, dC: Floats, dD: Floats, dstates: Floats,
    marks: Tiles, rates: Tiles, drates: Tiles, dh: Tiles, trail: Tiles, decays: Tiles,
) -> None:  # fmt: skip
    """Takes `dstates` from the sequence's end to its start, and writes the gradients on the way.

    The caller sums dA and dD over sequences, and dB and dC, which start as zeros, over a group's
    runs. With `per_head`, only the sums of ddt and dA over a head's entries mean anything.
    """
    blocks, tiles = -(-x.shape[2] // LANES), -(-B.shape[2] // LANES)
    in_group, runs = blocks * x.shape[1] // B.shape[1], len(dB) // B.shape[1]
    group, spans = run // runs, -(-(cu_seqlens[s + 1] - cu_seqlens[s]) // SPAN)
    xs, raw, steps, written, shared = new_tile(), new_tile(), new_tile(), new_tile(), new_tile()
    dys, dwritten, dsteps = new_tile(), new_tile(), new_tile()
    for member in range(run % runs * RUN, min(run % runs * RUN + RUN, in_group)):
        block = group * in_group + member
        head, first = block // blocks, block % blocks * LANES
        skip, offset, rate, dskip = D[head, first:], dt_bias[head, first:], A[head, 0, 0], splat(0)
        _load(states[s, head, ...], first, marks)
        _load(dstates[s, head, ...], first, dh)
        _clear(drates, tiles)
        if not per_head:
            _load(A[head, ...], first, rates)
        # Out to the last span, marking the state at the start of each, and then back.
        for turn in range(1 - spans, spans):
            index, returning = spans - 1 - abs(turn), turn >= 0
            start = cu_seqlens[s] + index * SPAN
            length = min(SPAN, cu_seqlens[s + 1] - start)
            for i in range(length):
                xs[i] = x[start + i, head, first:]
                raw[i] = _biased(dt[start + i, head, ...], first, offset, per_head)
                if returning:
                    dys[i] = dy[start + i, head, first:]
                    prefetch((dx, ddt), (start + i, head, first))
            for i in range(length):
                steps[i] = softplus(raw[i]) if dt_softplus else raw[i]
                written[i], dwritten[i], dsteps[i] = steps[i] * xs[i], 0, 0
                if per_head:
                    shared[i] = exp(steps[i] * rate)
            span = _Span(start, length, steps, written, shared, dys, dwritten, dsteps)
            for k in range(tiles):
                mark, n = index * tiles + k, k * LANES
                _retrace(span, per_head, marks[mark], rates[k], B, group, n, trail, decays)
                if returning:
                    _unwind(
                        span, per_head, dh[k], rate, rates[k], drates[0 if per_head else k],
                        B, C, group, n, dB[run, ...], dC[run, ...], trail, decays,
                    )  # fmt: skip
                else:
                    for j in range(LANES):
                        marks[mark + tiles, j] = trail[SPAN, j]
            for i in range(length if returning else 0):
                dstep = dsteps[i] + dwritten[i] * xs[i]
                ddt[start + i, head, first:] = dstep * sigmoid(raw[i]) if dt_softplus else dstep
                dx[start + i, head, first:] = dwritten[i] * steps[i] + dys[i] * skip
                dskip += dys[i] * xs[i]
        dD[s, head, first:] = dskip
        _store(drates, dA[s, head, ...], first)
        _store(dh, dstates[s, head, ...], first)


def advance(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
    dt_bias: Tensor | None, softplus: bool, dt_limits: tuple[float, float],
    y: Tensor, states: Tensor, cu_seqlens: Tensor, slots: Tensor, keep: Tensor, reverse_block: int,
) -> None:  # fmt: skip
    """Fills y, and moves each sequence's slot of `states` on by its first `keep` tokens."""
    inputs, per_head = _by_head(x, dt, A, B, C, D, dt_bias), A.ndim == 1
    y, states = (y, states) if per_head else (y[:, None], states[:, None])
    _, heads, head_dim, size = states.shape
    _forward(
        (heads * vectors_in(head_dim), len(slots)), *inputs, per_head, softplus, *dt_limits,
        y, states, cu_seqlens, slots, keep, reverse_block, *[vectors_in(size)] * 3,
    )  # fmt: skip


def _by_head(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *vectors: Tensor | None
) -> list[Tensor | None]:
    """The loops' common form of Mamba-2's arguments, whose A is a vector, or of Mamba-1's."""
    if A.ndim == 2:
        rows = [None if vector is None else vector[None] for vector in vectors]
        return [x[:, None], dt[:, None], A[None], B[:, None], C[:, None], *rows]
    rows = [None if vector is None else vector[:, None].expand(x.shape[1:]) for vector in vectors]
    return [x, dt[..., None].expand(x.shape), A[:, None, None], B, C, *rows]


def _gradient_shapes(x: Tensor, *others: Tensor) -> list[Tensor]:
    dt, A, B, C, _, _, state = others[:7]
    shapes = x.shape, dt.shape, A.shape, B.shape, C.shape, dt.shape[1:], dt.shape[1:], state.shape
    return [x.new_empty(shape) for shape in shapes]


@operator("cpu_scan_backward", _gradient_shapes)
def _gradients(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
    dt_bias: Tensor | None, state: Tensor, cu_seqlens: Tensor, softplus: bool,
    dy: Tensor, dfinal: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    inputs, per_head = _by_head(x, dt, A, B, C, D, dt_bias), A.ndim == 1
    dstate = state.new_zeros(state.shape) if dfinal is None else _copied(dfinal)
    states, dstates, dy = (t if per_head else t[:, None] for t in (state, dstate, dy))
    (count, heads, head_dim, size), groups = states.shape, B.shape[1] if per_head else 1
    runs = -(-heads // groups * vectors_in(head_dim) // RUN)
    tiles, spans = vectors_in(size), int(cu_seqlens.diff().max()) // SPAN + 1
    # A head's ddt and dA are spread over whole vectors.
    dx = x.new_empty(dy.shape)
    ddt = x.new_empty(len(x), heads, vectors_in(head_dim) * LANES if per_head else head_dim)
    dA = x.new_empty(count, heads, head_dim, LANES if per_head else size)
    dD = x.new_empty(count, heads, head_dim)
    dB, dC = x.new_zeros(2, groups * runs, len(x), size)
    _backward(
        (groups * runs, count), *inputs, per_head, softplus, states, cu_seqlens, dy,
        dx, ddt, dA, dB, dC, dD, dstates,
        spans * tiles, tiles, tiles, tiles, SPAN + 1, SPAN,
    )  # fmt: skip
    dB, dC = (t.unflatten(0, (groups, runs)).sum(1).transpose(0, 1).contiguous() for t in (dB, dC))
    if per_head:
        ddt = ddt.sum(2)
        return [dx, ddt, dA.sum((0, 2, 3)), dB, dC, dD.sum((0, 2)), ddt.sum(0), dstate]
    dx, ddt, dB, dC = (t[:, 0] for t in (dx, ddt, dB, dC))
    return [dx, ddt, dA.sum((0, 1)), dB, dC, dD.sum((0, 1)), ddt.sum(0), dstate]


def _output_shapes(x: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(others[6].shape)


@operator("cpu_scan", _output_shapes, backward=_gradients)
def cpu_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
    dt_bias: Tensor | None, state: Tensor, cu_seqlens: Tensor, softplus: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    y, final = x.new_empty(x.shape), _copied(state)
    slots = torch.arange(len(state), dtype=torch.int32, device=x.device)
    layout = cu_seqlens, slots, cu_seqlens.diff(), 0
    advance(x, dt, A, B, C, D, dt_bias, softplus, (0, math.inf), y, final, *layout)
    return y, final


def _copied(state: Tensor) -> Tensor:
    return state.clone(memory_format=torch.contiguous_format)


@loop
def _negative_exp(part: int, _: int, x: Floats, y: Floats) -> None:
    y[part * LANES :] = -exp(x[part * LANES :])


def rates(A_log: Tensor) -> Tensor:
    """A = −exp(A_log). As a loop, a replay runs it without coming back to Python."""
    A = A_log.new_empty(A_log.shape, dtype=torch.float32)
    _negative_exp((vectors_in(A.numel()), 1), A_log.reshape(-1), A.view(-1))
    return A
