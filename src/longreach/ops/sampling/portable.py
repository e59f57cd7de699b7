"""The sampler in plain torch. It draws the same noise as the kernels."""

import torch
from torch import Tensor

from longreach.ops.backend import upcast


def portable_sample(
    logits: Tensor, keys: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> tuple[Tensor, Tensor]:
    logits = scores = upcast(logits)
    if temperature.any():
        hot = (temperature > 0)[:, None]
        scaled = (logits - logits.amax(1, keepdim=True)) / temperature[:, None].where(hot, 1)
        if top_k.any() or (top_p < 1).any():
            scaled = scaled.masked_fill(scaled < _cutoffs(scaled, top_k, top_p), -torch.inf)
        scaled = scaled.masked_fill(scaled < min_p.log()[:, None], -torch.inf)
        scores = torch.where(hot, scaled + _gumbel(keys, logits.shape[1]), logits)
    tokens = scores.argmax(1)
    return tokens, logits.softmax(1).gather(1, tokens[:, None])[:, 0].float()


def _cutoffs(scaled: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The least score (R, 1) that each row's filters keep."""
    ranked, size = scaled.sort(1, descending=True).values, scaled.shape[1]
    last = (top_k.long() - 1).where(top_k > 0, size).clamp(max=size - 1)[:, None]
    mass = ranked.exp().masked_fill(ranked < ranked.gather(1, last), 0).cumsum(1)
    short = (mass < top_p[:, None] * mass[:, -1:]).sum(1, keepdim=True)
    return ranked.gather(1, torch.where(top_p[:, None] < 1, short.minimum(last), last))


def _gumbel(keys: Tensor, size: int) -> Tensor:
    ids = torch.arange(size, dtype=torch.int32, device=keys.device)
    low, high = keys.int()[:, None], (keys >> 32).int()[:, None]
    bits = _scramble(_scramble(ids ^ low) + high) & 0x7FFFFFFF
    # Winners come from uniforms near zero, where floats are dense enough for any vocabulary.
    uniform = ((bits.float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser, on int32: the masks make its shifts unsigned."""
    x = (x ^ (x >> 16 & 0xFFFF)) * (0x85EBCA6B - 2**32)
    x = (x ^ (x >> 13 & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return x ^ (x >> 16 & 0xFFFF)
