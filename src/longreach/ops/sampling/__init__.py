"""Sampling by the Gumbel-max rule, with noise that is a pure function of a key and a token id.

    token = argmax_i (logit_i / T − log E_i)        E_i ~ Exponential(1), from hash(key, i)

A row's token therefore depends on its own logits, settings and key, and on nothing else: not on
its neighbours, nor on how many draws came before. Two models that share a key tend to agree, which
is what lets speculative decoding keep the very tokens that plain decoding would give.
"""

import torch
from numpy import ndarray
from torch import Tensor

from longreach.ops.backend import pick, upcast
from longreach.ops.compiled import loops_suit
from longreach.ops.sampling.portable import portable_sample

GOLDEN = 0x9E3779B97F4A7C15
"""2⁶⁴ divided by the golden ratio: SplitMix64's increment."""


def scramble(bits: ndarray) -> ndarray:
    """SplitMix64's output function, on an array of uint64. It makes keys of seeds and counters."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31


def sample(
    logits: Tensor, keys: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> tuple[Tensor, Tensor]:
    """One token for each row of logits (R, V), and its probability under the plain softmax.

    The next tensors are (R,): int64 keys, and settings that are off at temperature 1, top_k 0,
    top_p 1 and min_p 0. Temperature 0 is greedy. The filters apply in that order, and keep every
    token that ties with their last. The probability is NaN if a row has a NaN or +∞.
    """
    if pick(logits) == "triton":
        from longreach.ops.sampling.kernel import triton_sample

        return triton_sample(logits, keys, temperature, top_k, top_p, min_p)
    if loops_suit(logits, temperature, top_p, min_p):
        from longreach.ops.sampling.cpu import cpu_sample

        return cpu_sample(logits, keys, temperature, top_k, top_p, min_p)
    return portable_sample(logits, keys, temperature, top_k, top_p, min_p)


def penalise(logits: Tensor, rows: Tensor, ids: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """The logits in at least fp32, and if they were so already changed in place. At each of the
    distinct places (rows, ids), x becomes x / scale + shift, or if negative x · scale + shift."""
    logits = upcast(logits)
    x = logits[rows, ids]
    return logits.index_put_((rows, ids), torch.where(x < 0, x * scale, x / scale) + shift)


def forbid(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    """In each of the `rows`, set logit i to −∞ if bit i % 32 of its int32 mask's word i // 32 is
    clear, as llguidance has it. The mask of a negative row is skipped."""
    if pick(logits) == "triton":
        from longreach.ops.sampling.kernel import triton_forbid

        triton_forbid(logits, rows, masks)
    else:
        rows, masks = rows[rows >= 0].long(), masks[: len(rows)][rows >= 0]
        places = torch.arange(8, dtype=torch.uint8, device=masks.device)
        allowed = (masks.view(torch.uint8)[:, :, None] >> places & 1).view(torch.bool).flatten(1)
        logits[rows] = logits[rows].where(allowed[:, : logits.shape[1]], -torch.inf)
