"""What the Triton kernels share. This imports Triton, so only their own modules import it."""

from longreach.ops.gpu.cards import Card, card
from longreach.ops.gpu.kernel_parts import LOG2_E, find_chunk, sigmoid, softplus
from longreach.ops.gpu.kernel_sums import sum_rows
from longreach.ops.gpu.launching import await_inputs, launch
from longreach.ops.gpu.tiles import (
    chunk_capacity,
    dense,
    padded,
    tile_count,
    token_rows,
    token_stride,
)

__all__ = [
    "LOG2_E",
    "Card",
    "await_inputs",
    "card",
    "chunk_capacity",
    "dense",
    "find_chunk",
    "launch",
    "padded",
    "sigmoid",
    "softplus",
    "sum_rows",
    "tile_count",
    "token_rows",
    "token_stride",
]
