"""Which keys each query sees, as ranges of packed indices."""

from dataclasses import dataclass

import torch
from torch import Tensor

from longreach.state.step import Rows, Step


@dataclass(frozen=True)
class Visibility:
    """Query i sees keys `first[i]:last[i]` before its block, and its block, `start[i]:end[i]`.

    The two ranges meet, except that a noised block looks back into the clean stream.
    """

    first: Tensor
    last: Tensor
    start: Tensor
    end: Tensor

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        earlier = (self.first[query] <= key) & (key < self.last[query])
        return earlier | ((self.start[query] <= key) & (key < self.end[query]))


def visibility(
    step: Step, rows: Rows | None, window: int | None, own_block: bool = True
) -> Visibility:
    """The visibility among a step's own tokens, for `rows` or for every token.

    Without `own_block`, a query's block counts among the earlier keys, where it can expire.
    """

    def compute() -> Visibility:
        start, end = step.block_spans()
        last = start % (step.tokens // 2) if step.two_streams else start
        earlier = step.positions - step.positions % step.block_size
        first = last - (earlier if window is None else earlier.clamp(max=window - 1))
        ranges = torch.stack([first, last, start, end] if own_block else [first, end, end, end])
        ranges = ranges if rows is None else ranges[:, rows.index]
        return Visibility(*(part.int() for part in ranges))

    return step.derive(f"visibility {rows is None} {window} {own_block}", compute)


def tile_map(seen: Visibility, keys: int, size: int) -> tuple[Tensor, Tensor]:
    """For square tiles of queries and keys: which may hold a visible pair, and which hold only
    visible pairs."""
    queries = seen.first.shape[0]
    padded = torch.arange(-(-queries // size) * size, device=seen.first.device)
    ranges = (seen.first, seen.last, seen.start, seen.end)
    first, last, start, end = (t[padded.clamp(max=queries - 1)].view(-1, size) for t in ranges)
    left = torch.arange(0, keys, size, device=first.device)
    right = left + size

    def overlaps(low: Tensor, high: Tensor) -> Tensor:
        return (low.amin(1, keepdim=True) < right) & (left < high.amax(1, keepdim=True))

    touched = overlaps(first, last) | overlaps(start, end)
    full = (first.amax(1, keepdim=True) <= left) & (right <= last.amin(1, keepdim=True))
    return touched, full
