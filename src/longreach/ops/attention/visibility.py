"""Which keys each query sees, as ranges of packed indices, and the tiles that hold them.

Both are derived once a step, for all layers.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.state.step import Rows, Step

TILE = 64


@dataclass(frozen=True)
class Visibility:
    """Query i sees keys `first[i]:last[i]` before its block, and its block, `start[i]:end[i]`.

    The two ranges meet, except that a noised block looks back into the clean stream. `sinks` is a
    third range, if there is one: the sinks that the window has left behind.
    """

    first: Tensor
    last: Tensor
    start: Tensor
    end: Tensor
    sinks: tuple[Tensor, ...] = ()

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        def within(low: Tensor, high: Tensor) -> Tensor:
            return (low[query] <= key) & (key < high[query])

        seen = within(self.first, self.last) | within(self.start, self.end)
        return seen | within(*self.sinks) if self.sinks else seen


def visibility(
    step: Step, rows: Rows | None, window: int | None, sinks: int, own_block: bool = True
) -> Visibility:
    """The visibility among a step's own tokens, for `rows` or for every token.

    Without `own_block`, a query's block counts among the earlier keys, where it can expire.
    """

    def compute() -> Visibility:
        start, end = step.block_spans()
        last = start % (step.tokens // 2) if step.two_streams else start
        earlier = step.positions - step.positions % step.block_size
        first = last - (earlier if window is None else earlier.clamp(max=window - 1))
        bounds = [first, last, start, end] if own_block else [first, end, end, end]
        if window and sinks:
            bounds += [last - earlier, first.minimum(last - earlier + sinks)]
        ranges = torch.stack(bounds) if rows is None else torch.stack(bounds)[:, rows.index]
        first, last, start, end, *behind = (part.int() for part in ranges)
        return Visibility(first, last, start, end, tuple(behind))

    return step.derive(f"visibility {rows is None} {window} {sinks} {own_block}", compute)


def tile_map(seen: Visibility, keys: int, size: int) -> tuple[Tensor, Tensor]:
    """For square tiles of queries and keys: which may hold a visible pair, and which hold only
    visible pairs."""
    queries = seen.first.shape[0]
    padded = torch.arange(-(-queries // size) * size, device=seen.first.device)
    query = padded.clamp(max=queries - 1).view(-1, size)
    first, last, start, end = (t[query] for t in (seen.first, seen.last, seen.start, seen.end))
    left = torch.arange(0, keys, size, device=first.device)
    right = left + size

    def overlaps(low: Tensor, high: Tensor) -> Tensor:
        return (low.amin(1, keepdim=True) < right) & (left < high.amax(1, keepdim=True))

    touched = overlaps(first, last) | overlaps(start, end)
    if seen.sinks:  # Those of a tile's later sequences lie between its windows, touched already.
        low, high = (t[query] for t in seen.sinks)
        touched |= overlaps(low, high * (low == low.amin(1, keepdim=True)))
    full = (first.amax(1, keepdim=True) <= left) & (right <= last.amin(1, keepdim=True))
    return touched, full


class Schedule(NamedTuple):
    """What the flash kernels visit. `ranges` is a `Visibility`, (4 or 6, R) padded to whole tiles.

    `by_query` has a row for each tile of queries and `by_key` one for each tile of keys. A row
    begins with two runs of the opposite tiles that need no mask, each as its first tile and its
    length (a clean key tile has a run in each stream). The count of the tiles that do need a mask
    follows, and then their list.
    """

    ranges: Tensor
    by_query: Tensor
    by_key: Tensor


def schedule(
    step: Step, rows: Rows | None, window: int | None, sinks: int, own_block: bool = True
) -> Schedule:
    def compute() -> Schedule:
        seen = visibility(step, rows, window, sinks, own_block)
        touched, full = tile_map(seen, step.tokens, TILE)
        ranges = torch.stack([seen.first, seen.last, seen.start, seen.end, *seen.sinks])
        padded = F.pad(ranges, (0, -ranges.shape[1] % TILE))
        return Schedule(padded, _listed(touched, full), _listed(touched.T, full.T))

    return step.derive(f"schedule {rows is None} {window} {sinks} {own_block}", compute)


def _listed(touched: Tensor, full: Tensor) -> Tensor:
    run = (full & ~F.pad(full, (1, 0))[:, :-1]).cumsum(1) * full
    masked = (touched & (run != 1) & (run != 2)).int()
    runs = [(run == number).int() for number in (1, 2)]
    head = [figure for tiles in runs for figure in (tiles.argmax(1), tiles.sum(1))]
    order = masked.argsort(dim=1, descending=True, stable=True)
    return torch.cat([torch.stack([*head, masked.sum(1)], dim=1), order], dim=1).int().contiguous()
