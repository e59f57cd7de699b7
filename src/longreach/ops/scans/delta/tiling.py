"""The chunks and tiles of the delta rule's kernels, for each type, head size and card."""

from typing import Any, NamedTuple

import torch

from longreach.ops.gpu import Card, padded
from longreach.ops.gpu.cards import AMPERE_MEMORY, HOPPER_MEMORY
from longreach.ops.scans.kernel_chunks import operand_type

# Narrower heads are padded to this, which gives all their tiles one layout in shared memory. Where
# two layouts share an address, Triton 3.6's ptxas can point Hopper's products at the wrong place.
_NARROWEST = 64


class Tile(NamedTuple):
    """The most key and value channels that a program takes at once, and its tiles in flight."""

    keys: int
    values: int
    warps: int = 4
    stages: int = 1

    def options(self, key_dim: int, value_dim: int) -> dict[str, int]:
        return {
            "TILE_K": min(self.keys, padded(key_dim, _NARROWEST)),
            "TILE_V": min(self.values, padded(value_dim, _NARROWEST)),
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


class Tiling(NamedTuple):
    """Each kernel's tile. `record` is the forward walk of a backward pass."""

    solve: Tile
    forward: Tile
    record: Tile
    backward: Tile
    within: Tile
    across: Tile


def chunk_rows(dtype: torch.dtype, key_dim: int, longest: int, card: Card) -> int:
    """The rows of a chunk's tiles: fewer where no sequence, or no block, is longer."""
    if dtype == torch.bfloat16:
        most = 64 if key_dim <= 128 or card.shared_memory >= AMPERE_MEMORY else 32
    else:
        most = 32 if key_dim <= 128 else 16
    return next(rows for rows in (16, 32, 64) if rows == most or longest <= rows)


def tiling(
    dtype: torch.dtype, key_dim: int, value_dim: int, rows: int, walks: int, by_block: bool,
    card: Card,
) -> Tiling:  # fmt: skip
    """`walks` is how many heads' walks of the longest sequence the work amounts to, or 0 if every
    sequence is one chunk, and so has nothing to fetch ahead."""
    if dtype != torch.bfloat16:
        walk, square = Tile(128, 32, 8) if key_dim <= 128 else Tile(256, 16, 8), Tile(32, 32)
        return Tiling(square, walk, walk, walk, square, square)
    ampere, hopper = card.shared_memory >= AMPERE_MEMORY, card.shared_memory >= HOPPER_MEMORY
    busy = value_dim % 128 == 0 and 2 * walks * (value_dim // 128) > card.multiprocessors
    warps = 4 if hopper else 8  # Older cards hold both operands of a product in registers.
    if key_dim > 128:
        walk = Tile(256, 32, 8, 2 if ampere else 1)
    elif by_block:  # The gradients of the blocks' states are fetched too, in fp32.
        walk = Tile(128, 64, warps, 2 if ampere else 1)
    elif hopper and busy:  # Two warpgroups share a head's keys, queries, T and P.
        walk = Tile(128, 128, 8, 3)
    else:
        walk = Tile(128, 64, warps, 3 if hopper else 2)
    if walks == 0:
        walk = walk._replace(stages=1)
    # Fetching ahead is safe in `across_chunks` only if all its products have 64 rows, and never
    # in `within_chunks`. `kernel_gradients` says why.
    across = Tile(64, 64, 4, 2 if walks and rows == 64 else 1)
    return Tiling(Tile(128, 128), walk, walk, walk, Tile(128, 64), across)


def step_options(
    dtype: torch.dtype, key_dim: int, value_dim: int, longest: int, whole_head: bool
) -> dict[str, Any]:
    """The tile of a cached step, whose programs must hold a `whole_head` to normalise it."""
    if longest <= 1:  # One token takes no products.
        values = padded(value_dim) if whole_head else min(padded(value_dim), 32)
        return {"TILE_V": values, "num_warps": 8 if values * key_dim > 8192 else 4}
    keys = _NARROWEST * 2 // operand_type(dtype).itemsize  # The layout goes by a row's bytes.
    values = padded(value_dim, keys) if whole_head else keys
    return {
        "Q": padded(longest), "TILE_K": keys, "TILE_V": values,
        "num_warps": 8 if values > 64 else 4, "num_stages": 1,
    }  # fmt: skip
