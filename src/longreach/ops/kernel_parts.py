"""Pieces that several Triton kernels share."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(1.4426950408889634)


def token_rows(tensor: Tensor) -> Tensor:
    """A (T, C) or (T, H, P) tensor with each token's values contiguous, copied only if need be.

    Kernels take the stride between tokens as a constant, step between tiles in 64 bits, and within
    a tile in 32, which a stride of 2^20 cannot overflow.
    """
    stride, *inner = tensor.stride()
    if stride <= 2**20 and inner == ([1] if tensor.ndim == 2 else [tensor.shape[2], 1]):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def tile_count(size: int, tile: int) -> int:
    return -(-size // tile)


def padded(width: int, least: int = 16) -> int:
    """The tile that covers `width`."""
    return max(least, 1 << (width - 1).bit_length())


def chunk_capacity(tokens: int, bounds: Tensor, size: int) -> int:
    """An upper bound on the chunks of `size` tokens that the sequences fall into.

    Chunk c of sequence s has the number `bounds[s] // size + s + c`. That needs no prefix sum and
    no knowledge of the lengths on the host, at the price of one empty chunk a sequence at most.
    """
    return tokens // size + bounds.shape[0] - 1


@cache
def has_large_shared_memory(device: torch.device) -> bool:
    """Whether a block may use the 160 KiB or more of data-centre cards, not 99 KiB."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[1] == 0


@triton.jit
def find_chunk(bounds, count, chunk, SIZE: tl.constexpr):
    """The sequence of a numbered chunk, that sequence's start and end, and the chunk's start."""
    low = chunk * 0
    high = low + count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(bounds + middle) // SIZE + middle <= chunk
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    start = tl.load(bounds + low)
    return low, start, tl.load(bounds + low + 1), start + (chunk - start // SIZE - low) * SIZE


@triton.jit
def softplus(x):
    """max(x, 0) + log1p(e), e = exp(−|x|), with a polynomial that keeps tiny results accurate."""
    e = tl.exp2(-LOG2_E * tl.abs(x))
    p = 0.078232234 + e * (-0.0294716824 + e * 0.00521729617)
    p = -0.248472283 + e * (0.191146135 + e * (-0.13670959 + e * p))
    return tl.maximum(x, 0.0) + e * (1.0 + e * (-0.49999596 + e * (0.333201048 + e * p)))


@triton.jit
def sigmoid(x):
    """By the fast reciprocal square root: a division costs several times as much."""
    root = tl.rsqrt(1.0 + tl.exp2(-LOG2_E * x))
    return root * root
