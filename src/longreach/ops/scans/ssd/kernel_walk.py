"""SSD's sequential kernel: one program walks one head of one sequence, a chunk at a time.

With l the running log-decay in a chunk of Q tokens, and S the (P, N) state entering it:

    y_i = e^l_i · S C_i + Σ_{j≤i} (C_i · B_j) e^(l_i − l_j) Δ_j x_j
    S  ← e^l_Q · S + Σ_j e^(l_Q − l_j) Δ_j x_j B_jᵀ

The state stays in registers, so the forward pass moves only x and y. The gradients of x and of the
state obey the same two equations backward in time, with dy for x and with B and C exchanged. So
the kernel speaks of queries, keys and values, and serves both directions.

Outputs are computed transposed, (P, Q). The state is then the left operand of its product, which
Hopper reads from registers, and no product's result is ever transposed into another, which Triton
can miscompile.
"""

import triton
import triton.language as tl


@triton.jit
def load_tile(base, rows, columns, length, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    """Tokens `rows` and channels `columns`, which broadcast together; zero past the edges."""
    return tl.load(base + rows * STRIDE + columns, (rows < length) & (columns < WIDTH), 0.0)


@triton.jit
def decay(log):
    return tl.exp2(log.to(tl.float32))


@triton.jit
def walk(
    queries, keys, values, dts, logs, D, cu_seqlens, initial, outputs, final, records, decays,
    QUERY_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    Q: tl.constexpr, TILE_P: tl.constexpr, TILE_N: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr, REVERSE: tl.constexpr,
):  # fmt: skip
    """Writes whichever is not None of the outputs, the final state, the state entering each chunk
    (`records`) and the decay over the whole sequence."""
    tiles: tl.constexpr = (P + TILE_P - 1) // TILE_P
    sequence = tl.program_id(0) // (H * tiles)
    head = tl.program_id(0) // tiles % H
    start, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
    i = tl.arange(0, Q)
    p = tl.program_id(0) % tiles * TILE_P + tl.arange(0, TILE_P)
    n = tl.arange(0, TILE_N)
    cell = p[:, None] * N + n[None, :]
    in_state = (p[:, None] < P) & (n[None, :] < N)
    own = (sequence.to(tl.int64) * H + head) * (P * N)
    group = head // (H // G) * N

    S = tl.zeros(cell.shape, tl.float32)
    if initial is not None:
        S = tl.load(initial + own + cell, in_state, 0.0)
    skip = 0.0
    if D is not None:
        skip = tl.load(D + head)
    total = 0.0
    chunks = tl.cdiv(end - start, Q)
    for step in range(chunks):
        chunk = chunks - 1 - step if REVERSE else step
        length = end - start - chunk * Q
        first = (start + chunk * Q).to(tl.int64)
        entry = (start // Q + sequence + chunk).to(tl.int64) * H + head
        dt, log = tl.load(dts + entry * Q + i), tl.load(logs + entry * Q + i)
        last = tl.load(logs + entry * Q + Q - 1)
        rows = i[:, None]
        k = load_tile(keys + first * KEY_STRIDE + group, rows, n[None, :], length, KEY_STRIDE, N)
        v_base = values + first * VALUE_STRIDE + head * P
        v = load_tile(v_base, rows, p[None, :], length, VALUE_STRIDE, P)
        k, v, rounded = k.to(OPERAND), tl.trans(v.to(OPERAND)), S.to(OPERAND)
        read, write = decay(log), decay(last - log) * dt
        if REVERSE:
            read, write = write, read
        if records is not None:
            tl.store(records + entry * (P * N) + cell, rounded, in_state)
        if outputs is not None:
            q_base = queries + first * QUERY_STRIDE + group
            q = tl.trans(load_tile(q_base, rows, n[None, :], length, QUERY_STRIDE, N).to(OPERAND))
            scores = tl.dot(k, q, input_precision=PRECISION)  # (keys, queries)
            if REVERSE:
                scores *= decay(log[:, None] - log[None, :]) * dt[None, :]
                scores = tl.where(rows >= i[None, :], scores, 0.0)
            else:
                scores *= decay(log[None, :] - log[:, None]) * dt[:, None]
                scores = tl.where(rows <= i[None, :], scores, 0.0)
            if D is not None:
                scores = tl.where(rows == i[None, :], scores + skip, scores)
            y = tl.dot(rounded, q, input_precision=PRECISION) * read[None, :]
            y = tl.dot(v, scores.to(OPERAND), y, input_precision=PRECISION)
            place = outputs + (first * H + head) * P + i[None, :] * (H * P) + p[:, None]
            tl.store(place, y, (i[None, :] < length) & (p[:, None] < P))
        S = tl.dot((v * write[None, :]).to(OPERAND), k, S * decay(last), input_precision=PRECISION)
        total += last.to(tl.float32)
    if final is not None:
        tl.store(final + own + cell, S, in_state)
    if decays is not None:
        tl.store(decays + sequence.to(tl.int64) * H + head, tl.exp2(total))
