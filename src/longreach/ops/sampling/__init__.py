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
from longreach.ops.sampling.portable import portable_sample

GOLDEN = 0x9E3779B97F4A7C15
"""2⁶⁴ divided by the golden ratio: SplitMix64's increment."""


def scramble(bits: ndarray) -> ndarray:
    """SplitMix64's output function, on an array of uint64. It makes keys of seeds and counters."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31


def sample(
    logits: Tensor,
    keys: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    mask: Tensor | None = None,
    bias: tuple[Tensor, ...] = (),
) -> tuple[Tensor, Tensor]:
    """One token for each row of logits (R, V), and its probability under the plain softmax.

    The next tensors are (R,): int64 keys, and settings that are off at temperature 1, top_k 0,
    top_p 1 and min_p 0. Temperature 0 is greedy. The filters apply in that order, and keep every
    token that ties with their last. The probability is NaN if a row has a NaN or +∞.

    Before all that, `bias` (rows, ids, values) is added to the logits, and `mask` (R, ⌈V / 32⌉)
    forbids each id i for which bit i % 32 of the int32 at i // 32 is clear, as llguidance has it.
    """
    if bias:
        (rows, ids, values), flat = bias, upcast(logits).flatten()
        logits = flat.index_add(0, rows * logits.shape[1] + ids, values.to(flat)).view_as(logits)
    if mask is not None:
        places = torch.arange(8, dtype=torch.uint8, device=mask.device)
        allowed = (mask.view(torch.uint8)[:, :, None] >> places & 1).view(torch.bool).flatten(1)
        logits = logits.where(allowed[:, : logits.shape[1]], -torch.inf)
    if pick(logits) == "triton":
        from longreach.ops.sampling.kernel import triton_sample

        return triton_sample(logits, keys, temperature, top_k, top_p, min_p)
    return portable_sample(logits, keys, temperature, top_k, top_p, min_p)
