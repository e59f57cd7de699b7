"""The tiles that the flash kernels visit, derived once a step for all layers."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.attention.visibility import tile_map, visibility
from longreach.state.step import Rows, Step

TILE = 64


class Schedule(NamedTuple):
    """`ranges` is each query's first, last, start and end, (4, R) padded to whole tiles.

    `by_query` has a row for each tile of queries and `by_key` one for each tile of keys. A row
    begins with two runs of the opposite tiles that need no mask, each as its first tile and its
    length (a clean key tile has a run in each stream). The count of the tiles that do need a mask
    follows, and then their list.
    """

    ranges: Tensor
    by_query: Tensor
    by_key: Tensor


def schedule(step: Step, rows: Rows | None, window: int | None, own_block: bool = True) -> Schedule:
    def compute() -> Schedule:
        seen = visibility(step, rows, window, own_block)
        touched, full = tile_map(seen, step.tokens, TILE)
        ranges = torch.stack([seen.first, seen.last, seen.start, seen.end])
        padded = F.pad(ranges, (0, -ranges.shape[1] % TILE))
        return Schedule(padded, _listed(touched, full), _listed(touched.T, full.T))

    return step.derive(f"schedule {rows is None} {window} {own_block}", compute)


def _listed(touched: Tensor, full: Tensor) -> Tensor:
    run = (full & ~F.pad(full, (1, 0))[:, :-1]).cumsum(1) * full
    masked = (touched & (run != 1) & (run != 2)).int()
    runs = [(run == number).int() for number in (1, 2)]
    head = [figure for tiles in runs for figure in (tiles.argmax(1), tiles.sum(1))]
    order = masked.argsort(dim=1, descending=True, stable=True)
    return torch.cat([torch.stack([*head, masked.sum(1)], dim=1), order], dim=1).int().contiguous()
