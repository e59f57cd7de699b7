"""How paged attention divides its work: tiles from a table, and splits from a model of waves."""

from functools import lru_cache
from typing import NamedTuple

import torch

from longreach.ops.gpu import card

MOST_SPLITS = 64
_MOST_WAVES = 4
_START_UP = 3  # What starting and ending a program costs, in tiles of keys.


class Tiles(NamedTuple):
    """A program's rows and keys, and how many such programs are `resident` on a multiprocessor."""

    rows: int
    keys: int
    warps: int
    stages: int
    resident: int


# For decoding, for a block or a few drafts, and for prefill.
_ROOMY = (Tiles(16, 64, 4, 2, 3), Tiles(64, 64, 4, 3, 2), Tiles(128, 64, 8, 3, 1))
_TIGHT = (Tiles(16, 32, 4, 2, 2), Tiles(64, 32, 4, 2, 2))
_LEAST = (Tiles(16, 16, 4, 1, 2),)


def choose_tiles(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tiles:
    """Tiles for sequences of up to `rows` rows, and heads padded to `width` channels."""
    # Products in fp32 keep each operand in two parts.
    head_bytes = width * (8 if dtype == torch.float32 else 2)
    room = card(device).shared_memory // head_bytes
    table = _ROOMY if room >= 640 else _TIGHT if room >= 256 else _LEAST
    return next((tiles for tiles in table if rows <= tiles.rows), table[-1])


@lru_cache(256)
def choose_splits(
    programs: int, key_tiles: int, resident: int, ragged: bool, device: torch.device
) -> int:
    """Into how many programs to split each of `programs`, so that the last of them ends soonest.

    Programs run in waves. If their lengths may be `ragged`, long ones trail the last wave.
    """
    wave = resident * card(device).multiprocessors

    def duration(splits: int) -> float:
        waves = -(-programs * splits // wave)
        return (1.02 * waves - 0.02 + 0.25 * ragged) * (-(-key_tiles // splits) + _START_UP)

    most = min(MOST_SPLITS, key_tiles, _MOST_WAVES * wave // programs)
    return min(range(1, max(1, most) + 1), key=duration)
