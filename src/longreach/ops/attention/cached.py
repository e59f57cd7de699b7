"""Attention over cached keys and values together with a step's new ones.

New keys are read from the step, not from the cache, and only kept ones are ever written. So a
window's ring holds exactly W entries, whatever the step's length, and nothing is rolled back.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from longreach.ops.attention.sdpa import fused_attention
from longreach.ops.backend import pick
from longreach.ops.compiled import loops_suit
from longreach.state.step import History, Rows, Sequences, Step

_QUERY_TILE = 256
_FEW_QUERIES = 4  # With more, matrix products repay a copy of the cache.


@dataclass(frozen=True)
class KeyValues:
    """A step's keys and values, and where the earlier ones are cached, if the step has a history.

    The cache is pages (pages, page_size, heads, width), or with a window it is
    (slots, sinks + window, heads, width): the sinks, and then a ring that has any later position p
    at (p − sinks) % window.
    """

    keys: Tensor
    values: Tensor
    window: int | None = None
    cached_keys: Tensor | None = None
    cached_values: Tensor | None = None
    sinks: int = 0

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Keys and then values, each as the new tensor and the cache in its split of heads."""
        assert self.cached_keys is not None and self.cached_values is not None
        both = ((self.keys, self.cached_keys), (self.values, self.cached_values))
        return [(new, held.view(*held.shape[:2], *new.shape[1:])) for new, held in both]

    def address(self, history: History, owner: Tensor | int, at: Tensor) -> tuple[Tensor, Tensor]:
        """Where the cache holds position `at` of sequence `owner`."""
        assert self.cached_keys is not None
        size, sinks = self.cached_keys.shape[1], self.sinks
        entry = history.slots[owner] if self.window else history.pages[owner, at // size]
        place = at.where(at < sinks, sinks + (at - sinks) % (size - sinks)) if sinks else at % size
        return entry.long().expand(at.shape), place

    def table(self, history: History) -> Tensor:
        """Each sequence's entries of the cache: its slot, or its pages."""
        return history.slots[:, None] if self.window else history.pages


def cached_attention(
    q: Tensor, source: KeyValues, step: Step, rows: Rows | None, scale: float
) -> Tensor:
    """`attend` for a step with a history."""
    history = step.history
    assert history is not None
    positions = step.derive(
        ("query positions", rows is None),
        lambda: (step.positions if rows is None else step.positions[rows.index]).long(),
    )
    queries = step.sequences if rows is None else rows.sequences
    (k, held_k), (v, held_v) = source.pairs()
    layout = step.sequences.cu_seqlens, history.lengths, source.table(history)
    if queries.longest <= _FEW_QUERIES and _loops_suit(source, q):
        from longreach.ops.attention import cpu

        out, group = q.new_empty(*q.shape[:2], v.shape[-1]), q.shape[1] // v.shape[1]
        places = step.derive(
            ("query places", len(q)), lambda: (positions.int(), queries.locate(len(q))[0].int())
        )
        k, v = (new if new.stride(2) == 1 else new.contiguous() for new in (k, v))
        cpu.attend(
            (v.shape[1], len(q)), q, k, v, held_k, held_v, out, *places, *layout,
            source.window or 0, source.sinks, step.block_size, scale,
            group, group * -(-v.shape[-1] // 256),
        )  # fmt: skip
        return out
    if pick(q) != "triton" or q.requires_grad:
        return _by_sequence(q, source, step, positions, queries, scale)
    from longreach.ops.attention.kernel_paged import paged_attention

    most_keys = history.longest + step.sequences.longest
    if source.window:
        most_keys = min(most_keys, source.sinks + source.window + queries.longest + step.block_size)
    return paged_attention(
        q, k, v, held_k, held_v, positions, queries.cu_seqlens, *layout, bool(source.window),
        source.sinks, step.block_size, queries.longest, most_keys, scale,
    )  # fmt: skip


def _loops_suit(source: KeyValues, *others: Tensor) -> bool:
    """These loops have no gradients."""
    tensors = source.keys, source.values, source.cached_keys, source.cached_values
    alike = all(new.dtype == held.dtype for new, held in source.pairs())
    return not torch.is_grad_enabled() and alike and loops_suit(*tensors, *others)


def _by_sequence(
    q: Tensor, source: KeyValues, step: Step, positions: Tensor, asking: Sequences, scale: float
) -> Tensor:
    """One sequence and one tile of queries at a time. Keys are numbered without the `gap`
    between the sinks and the first query's window."""
    history, size, sinks = step.history, step.block_size, source.sinks
    assert history is not None
    block_starts = positions - positions % size
    spans = zip(step.sequences.spans(), asking.spans(), history.lengths.tolist(), strict=True)
    outputs = []
    for owner, ((start, end), (first, last), length) in enumerate(spans):
        if first == last:
            continue
        reach = source.window - 1 if source.window else length + end - start
        gap = max(0, length - reach - sinks)
        address = source.address(history, owner, _skipping(sinks, sinks + gap, length, q.device))
        k, v = (
            torch.cat([held[address].to(q.dtype), new[start:end]]) for new, held in source.pairs()
        )
        for tile in range(first, last, _QUERY_TILE):
            queries = slice(tile, min(tile + _QUERY_TILE, last))
            high = (block_starts[queries] + size - gap).clamp(max=len(k))
            low = (block_starts[queries] - reach - gap).clamp(min=0)
            oldest, newest = int(low[0]), int(high[-1])
            index = _skipping(sinks, oldest, newest, q.device)
            keys = index if sinks else slice(oldest, newest)
            mask = ((low[:, None] <= index) | (index < sinks)) & (index < high[:, None])
            outputs.append(
                fused_attention(q[None, queries], k[None, keys], v[None, keys], scale, mask)
            )
    return torch.cat(outputs, dim=1)[0]


def _skipping(sinks: int, oldest: int, end: int, device: torch.device) -> Tensor:
    """The numbers below `end`, without those from `sinks` up to `oldest`."""
    gap = max(0, oldest - sinks)
    index = torch.arange(gap, end, device=device)
    return index.where(index >= oldest, index - gap) if sinks else index


def commit(source: KeyValues, step: Step) -> None:
    """Write the kept keys and values to the cache. A ring must have been read by now."""
    history = step.history
    if history is None or history.keeps == "none":
        return
    table, ring = source.table(history), bool(source.window)
    layout = history.keep, step.sequences.cu_seqlens, history.lengths, table, ring, source.sinks
    if pick(source.keys) == "triton":
        from longreach.ops.attention.kernel_paged import paged_commit

        (k, held_k), (v, held_v) = source.pairs()
        paged_commit(k, v, held_k, held_v, *layout)
        return
    if _loops_suit(source):
        from longreach.ops.attention import cpu

        for new, held in source.pairs():
            cpu.commit((new.shape[1], len(table)), new, held, *layout)
        return
    owner, offset = step.sequences.locate(step.tokens)
    to_go = history.keep[owner] - offset
    lasting = (to_go <= (source.window or step.tokens)) | (step.positions < source.sinks)
    kept = (to_go > 0) & lasting
    address = source.address(history, owner[kept], step.positions[kept])
    for new, held in source.pairs():
        held[address] = new[kept].to(held.dtype)
