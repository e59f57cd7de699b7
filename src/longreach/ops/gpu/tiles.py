"""Sizes and layouts for a launch. Triton's own helpers take microseconds a call on the host."""

import torch
from torch import Tensor


def token_rows(tensor: Tensor) -> Tensor:
    """A (T, C) or (T, H, P) tensor with each token's values contiguous, copied only if need be.

    Kernels take the stride between tokens as a constant, step between tiles in 64 bits, and within
    a tile in 32, which a stride of 2^20 cannot overflow.
    """
    stride, *inner = tensor.stride()
    if stride <= 2**20 and inner == ([1] if tensor.ndim == 2 else [tensor.shape[2], 1]):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def token_stride(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.stride(0)


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def tile_count(size: int, tile: int) -> int:
    return -(-size // tile)


def padded(width: int, least: int = 16) -> int:
    """The power of two that covers `width`. A product needs tiles of at least 16."""
    return max(least, 1 << (width - 1).bit_length())


def chunk_capacity(tokens: int, cu_seqlens: Tensor, size: int) -> int:
    """An upper bound on the chunks of `size` tokens that the sequences fall into.

    Chunk c of sequence s has the number `cu_seqlens[s] // size + s + c`. That needs no scan and
    no knowledge of the lengths on the host, at the price of one empty chunk a sequence at most.
    """
    return tokens // size + cu_seqlens.shape[0] - 1
