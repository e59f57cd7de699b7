"""The queue of `recent` in two launches: join it to the new keys, then refill it from the result.

A program copies some rows of one sequence and head. Rows move towards the queue's front, so doing
both at once would overwrite what another program has yet to read.
"""

import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gated_attention.kernel import sequence_tile
from longreach.ops.gpu import await_inputs, launch, padded, tile_count
from longreach.ops.operators import operator

_ROWS = 32


@triton.jit
def _either(first, second, in_first, in_second):
    """In the type of `second`."""
    other = tl.load(second, in_second)
    return tl.where(in_first, tl.load(first, in_first).to(other.dtype), other)


@triton.jit(do_not_specialize=["total", "tiles", "gate_stride"])
def _join(
    k, v, gates, queued_k, queued_v, queued_gates, all_k, all_v, all_gates,
    cu_seqlens, joined, slots, total, tiles, k_stride, v_stride, gate_stride,
    SIZE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    sequence, tile, start, count = sequence_tile(joined, tiles)
    head, offset = tl.program_id(1), (tile * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    token = tl.load(cu_seqlens + sequence + 1) - count + offset
    real, row = offset < count, start + offset
    waiting = real & (token < tl.load(cu_seqlens + sequence))
    place = (tl.load(slots + sequence).to(tl.int64) * SIZE + offset) * HEADS + head
    new = real & ~waiting
    gate = _either(queued_gates + place, gates + token * gate_stride + head, waiting, new)
    tl.store(all_gates + head.to(tl.int64) * total + row, gate, real)

    channel = tl.arange(0, PADDED)[None, :]
    waiting, new = waiting[:, None] & (channel < DIM), new[:, None] & (channel < DIM)
    queued, column = place[:, None] * DIM + channel, head * DIM + channel
    keys = _either(queued_k + queued, k + token[:, None] * k_stride + column, waiting, new)
    values = _either(queued_v + queued, v + token[:, None] * v_stride + column, waiting, new)
    tl.store(all_k + row[:, None] * HEADS * DIM + column, keys, waiting | new)
    tl.store(all_v + row[:, None] * HEADS * DIM + column, values, waiting | new)


@triton.jit(do_not_specialize=["total"])
def _refill(
    queued_k, queued_v, queued_gates, all_k, all_v, all_gates, joined, slots, lengths, keeps, total,
    SIZE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    sequence, tile, start, _ = sequence_tile(joined, (SIZE + ROWS - 1) // ROWS)
    head, offset = tl.program_id(1), (tile * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    keep = tl.load(keeps + sequence)
    end = tl.minimum(tl.load(lengths + sequence), SIZE) + keep
    row, moved = start + tl.maximum(end - SIZE, 0) + offset, offset < tl.minimum(end, SIZE)
    moved &= keep > 0
    place = (tl.load(slots + sequence).to(tl.int64) * SIZE + offset) * HEADS + head
    gate = tl.load(all_gates + head.to(tl.int64) * total + row, moved)
    tl.store(queued_gates + place, gate, moved)

    channel = tl.arange(0, PADDED)[None, :]
    source, target = (row[:, None] * HEADS + head) * DIM + channel, place[:, None] * DIM + channel
    moved = moved[:, None] & (channel < DIM)
    tl.store(queued_k + target, tl.load(all_k + source, moved), moved)
    tl.store(queued_v + target, tl.load(all_v + source, moved), moved)


def _joined(
    k: Tensor, v: Tensor, gates: Tensor, queued_k: Tensor, _v: Tensor, _gates: Tensor,
    slots: Tensor, *_: object,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    total, heads, dim = len(slots) * queued_k.shape[1] + len(k), *k.shape[1:]
    keys, values = k.new_empty(total, heads, dim), v.new_empty(total, heads, dim)
    return keys, values, gates.new_empty(heads, total)


@operator("advance_queue", _joined, mutates=("queued_k", "queued_v", "queued_gates"))
def advance_queue(
    k: Tensor, v: Tensor, gates: Tensor, queued_k: Tensor, queued_v: Tensor, queued_gates: Tensor,
    slots: Tensor, lengths: Tensor, keep: Tensor, cu_seqlens: Tensor, joined: Tensor,
    longest: int, commits: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """`gates` are (T, Hg). `joined` bounds the results' sequences, and `longest` is of those."""
    k, v, gates = (t if t[:1].is_contiguous() else t.contiguous() for t in (k, v, gates))
    queues = queued_k, queued_v, queued_gates
    results = _joined(k, v, gates, *queues, slots)
    (_, size, heads, dim), total = queued_k.shape, len(results[0])
    shapes = {"SIZE": size, "HEADS": heads, "DIM": dim, "PADDED": padded(dim), "ROWS": _ROWS}
    tiles = tile_count(longest, _ROWS)
    launch(
        _join, (len(slots) * tiles, heads), k, v, gates, *queues, *results,
        cu_seqlens, joined, slots, total, tiles, k.stride(0), v.stride(0), gates.stride(0),
        **shapes,
    )  # fmt: skip
    if commits:
        launch(
            _refill, (len(slots) * tile_count(size, _ROWS), heads), *queues, *results,
            joined, slots, lengths, keep, total, **shapes,
        )  # fmt: skip
    return results
