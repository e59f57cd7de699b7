"""The delta rule's sequential kernels. A program walks one head of one sequence, a chunk at a time,
with some value channels of the state in registers. In the terms of `chunked`:

    forward     N = T β (V − γ KS)          backward    R = Tᵀ (Pᵀ dO + ρ K dS)
                O = γ QS + PN                           dS ← γ_last dS + Qᵀ γ dO − Kᵀ γβR
                S ← γ_last S + Kᵀ ρN

Everything is computed transposed, with value channels as rows. The state and each product's result
are then left operands, which Hopper reads from registers, while every right operand comes straight
from memory and can be fetched chunks ahead. No product's result is ever transposed into another,
which Triton can miscompile. The loops name their own stages, since the launch's would fetch only
the products' operands ahead, and leave each chunk to wait for its decays.
"""

import triton
import triton.language as tl

from longreach.ops.scans.delta.kernel_solve import load_scales, load_square
from longreach.ops.scans.kernel_chunks import load_tile


@triton.jit
def _program(
    cu_seqlens, H: tl.constexpr, V: tl.constexpr, TILE_V: tl.constexpr, SPAN: tl.constexpr,
    SINGLE: tl.constexpr,
):  # fmt: skip
    """Its sequence, head and value channels, and the sequence's start, end and first chunk."""
    tiles: tl.constexpr = (V + TILE_V - 1) // TILE_V
    sequence, head = tl.program_id(0) // (H * tiles), tl.program_id(0) // tiles % H
    p = tl.program_id(0) % tiles * TILE_V + tl.arange(0, TILE_V)
    start, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
    number = sequence if SINGLE else sequence + start // SPAN
    return sequence.to(tl.int64), head, p, start, end, number.to(tl.int64)


@triton.jit
def _store_transposed(base, tile, p, length, H: tl.constexpr, V: tl.constexpr, Q: tl.constexpr):
    i = tl.arange(0, Q)[None, :]
    tl.store(base + i * (H * V) + p[:, None], tile, (i < length) & (p[:, None] < V))


@triton.jit(do_not_specialize=["cu_seqlens"])
def walk_forward(
    q, k, v, inverses, scores, scales, cu_seqlens,
    initial, outputs, final, entering, records, writes,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    Q: tl.constexpr, SPAN: tl.constexpr, SINGLE: tl.constexpr, BLOCK: tl.constexpr,
    TILE_V: tl.constexpr, TILE_K: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Writes whichever is not None of O, the final state, the state entering each block, that
    entering each chunk (`records`), and N (`writes`)."""
    sequence, head, p, start, end, number = _program(cu_seqlens, H, V, TILE_V, SPAN, SINGLE)
    i, n = tl.arange(0, Q), tl.arange(0, TILE_K)
    cell, in_state = n[None, :] * V + p[:, None], (n[None, :] < K) & (p[:, None] < V)
    group = head // (H // G) * K

    # V is added by a product with this: only a product's operands wait in shared memory, and V
    # would otherwise wait in registers, of which there are none to spare.
    identity = tl.where(i[:, None] == i[None, :], 1.0, 0.0).to(OPERAND)
    S = tl.zeros((TILE_V, TILE_K), tl.float32)
    if initial is not None:
        S = tl.load(initial + (sequence * H + head) * (K * V) + cell, in_state, 0.0)
    for chunk in tl.range(tl.cdiv(end - start, SPAN), num_stages=STAGES):
        first = (start + chunk * SPAN).to(tl.int64)
        length = tl.minimum(end - start - chunk * SPAN, SPAN)
        entry, row = (number + chunk) * H + head, (first * H + head) * V
        read, write, strength, across = load_scales(scales, entry, Q)
        keys = load_tile(k + first * K_STRIDE + group, i, n, length, K_STRIDE, K).to(OPERAND)
        values = load_tile(v + first * V_STRIDE + head * V, i, p, length, V_STRIDE, V).to(OPERAND)
        T = load_square(inverses, entry, Q)
        rounded = S.to(OPERAND)
        if records is not None:
            tl.store(records + entry * (K * V) + cell, rounded, in_state)
        if entering is not None:
            block = (first // BLOCK * H + head) * (K * V)
            tl.store(entering + block + cell, S, in_state & (first % BLOCK == 0))

        error = tl.dot(rounded, tl.trans(keys), input_precision=PRECISION) * -read[None, :]
        error = tl.dot(tl.trans(values), identity, error, input_precision=PRECISION)
        N = tl.dot((error * strength[None, :]).to(OPERAND), tl.trans(T), input_precision=PRECISION)
        if writes is not None:
            _store_transposed(writes + row, N, p, length, H, V, Q)
        if outputs is not None:
            queries = load_tile(q + first * Q_STRIDE + group, i, n, length, Q_STRIDE, K).to(OPERAND)
            P = load_square(scores, entry, Q)
            o = tl.dot(rounded, tl.trans(queries), input_precision=PRECISION) * read[None, :]
            o = tl.dot(N.to(OPERAND), tl.trans(P), o, input_precision=PRECISION)
            _store_transposed(outputs + row, o, p, length, H, V, Q)
        written = (N * write[None, :]).to(OPERAND)
        S = tl.dot(written, keys, S * across, input_precision=PRECISION)
    if final is not None:
        tl.store(final + (sequence * H + head) * (K * V) + cell, S, in_state)


@triton.jit(do_not_specialize=["cu_seqlens"])
def walk_backward(
    q, k, do, inverses, scores, scales, cu_seqlens,
    dfinal, dentering, dinitial, records, residuals,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, DO_STRIDE: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    Q: tl.constexpr, SPAN: tl.constexpr, SINGLE: tl.constexpr, BLOCK: tl.constexpr,
    TILE_V: tl.constexpr, TILE_K: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Writes R (`residuals`), and whichever is not None of the gradients of the initial state and
    of the state leaving each chunk (`records`)."""
    sequence, head, p, start, end, number = _program(cu_seqlens, H, V, TILE_V, SPAN, SINGLE)
    i, n = tl.arange(0, Q), tl.arange(0, TILE_K)
    cell, in_state = n[None, :] * V + p[:, None], (n[None, :] < K) & (p[:, None] < V)
    group = head // (H // G) * K

    dS = tl.zeros((TILE_V, TILE_K), tl.float32)
    if dfinal is not None:
        dS = tl.load(dfinal + (sequence * H + head) * (K * V) + cell, in_state, 0.0)
    chunks = tl.cdiv(end - start, SPAN)
    for step in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - step
        first = (start + chunk * SPAN).to(tl.int64)
        length = tl.minimum(end - start - chunk * SPAN, SPAN)
        entry = (number + chunk) * H + head
        read, write, strength, across = load_scales(scales, entry, Q)
        keys = load_tile(k + first * K_STRIDE + group, i, n, length, K_STRIDE, K).to(OPERAND)
        queries = load_tile(q + first * Q_STRIDE + group, i, n, length, Q_STRIDE, K).to(OPERAND)
        dO = load_tile(do + first * DO_STRIDE + head * V, i, p, length, DO_STRIDE, V)
        dO = tl.trans(dO.to(OPERAND))
        T, P = load_square(inverses, entry, Q), load_square(scores, entry, Q)
        rounded = dS.to(OPERAND)
        if records is not None:
            tl.store(records + entry * (K * V) + cell, rounded, in_state)

        dN = tl.dot(rounded, tl.trans(keys), input_precision=PRECISION) * write[None, :]
        dN = tl.dot(dO, P, dN, input_precision=PRECISION)
        R = tl.dot(dN.to(OPERAND), T, input_precision=PRECISION)
        _store_transposed(residuals + (first * H + head) * V, R, p, length, H, V, Q)
        by_query = (dO * read[None, :]).to(OPERAND)
        dS = tl.dot(by_query, queries, dS * across, input_precision=PRECISION)
        by_recall = (R * -(read * strength)[None, :]).to(OPERAND)
        dS = tl.dot(by_recall, keys, dS, input_precision=PRECISION)
        if dentering is not None:
            block = (first // BLOCK * H + head) * (K * V)
            dS += tl.load(dentering + block + cell, in_state & (first % BLOCK == 0), 0.0)
    if dinitial is not None:
        tl.store(dinitial + (sequence * H + head) * (K * V) + cell, dS, in_state)
