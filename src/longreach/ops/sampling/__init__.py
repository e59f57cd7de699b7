"""Sampling by the Gumbel-max rule, with noise that is a pure function of a key and a token id.

    token = argmax_i (logit_i / T − log E_i)        E_i ~ Exponential(1), from hash(key, i)

A row's token therefore depends on its own logits, settings and key, and on nothing else: not on
its neighbours, nor on how many draws came before. Two models that share a key tend to agree, which
is what lets speculative decoding keep the very tokens that plain decoding would give.
"""

from torch import Tensor

from longreach.ops.backend import pick
from longreach.ops.sampling.portable import portable_sample

__all__ = ["sample"]


def sample(
    logits: Tensor, keys: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> tuple[Tensor, Tensor]:
    """One token for each row of logits (R, V), and its probability under the plain softmax.

    The other tensors are (R,): int64 keys, and settings that are off at temperature 1, top_k 0,
    top_p 1 and min_p 0. Temperature 0 is greedy. The filters apply in that order, and keep every
    token that ties with their last. The probability is NaN if a row has a NaN or +∞.
    """
    if pick(logits) == "triton":
        from longreach.ops.sampling.kernel import triton_sample

        return triton_sample(logits, keys, temperature, top_k, top_p, min_p)
    return portable_sample(logits, keys, temperature, top_k, top_p, min_p)
