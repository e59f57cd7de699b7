"""The short causal convolution in front of a Mamba scan, with its SiLU."""

from torch import Tensor

from longreach.ops.backend import pick
from longreach.ops.compiled import loops_suit
from longreach.ops.conv.portable import portable_conv
from longreach.ops.conv.reference import reference_conv
from longreach.state.step import Sequences


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, tail: Tensor | None, sequences: Sequences
) -> Tensor:
    """SiLU(Σₖ weight[:, k] ⊙ xₜ₋₍K₋₁₎₊ₖ + bias), for x (T, C) and weight (C, K).

    `tail` (S, K − 1, C) holds the inputs before each sequence; None means zeros.
    """
    backend = pick(x)
    if backend == "triton" and x.shape[0]:
        from longreach.ops.conv.kernel import triton_conv

        return triton_conv(x, weight, bias, tail, sequences.cu_seqlens)
    if tail is None:
        tail = x.new_zeros(sequences.count, weight.shape[1] - 1, x.shape[1])
    if loops_suit(x, weight, bias, tail):
        from longreach.ops.conv.cpu import cpu_conv

        return cpu_conv(x, weight, bias, tail, sequences.cu_seqlens)
    convolve = reference_conv if backend == "reference" else portable_conv
    return convolve(x, weight, bias, tail, sequences)
