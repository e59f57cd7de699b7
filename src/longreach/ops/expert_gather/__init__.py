"""One-neuron experts, read straight from their tables, with no (T, K, width) tensor.

out[t] = Σₖ weights[t, k] · activation(x[t] · U[e]) · V[e],    e = picks[t, k]
"""

from torch import Tensor

from longreach.ops.backend import pick
from longreach.ops.compiled import loops_suit
from longreach.ops.expert_gather.portable import portable_mix
from longreach.ops.expert_gather.reference import Activation, reference_mix


def mix_experts(
    x: Tensor, down: Tensor, up: Tensor, picks: Tensor, weights: Tensor, activation: Activation
) -> Tensor:
    """x (T, width); the tables U = `down` and V = `up` (E, width); picks and weights (T, K)."""
    backend = pick(x)
    if backend == "triton":
        from longreach.ops.expert_gather.kernel import triton_mix

        return triton_mix(x, down, up, picks, weights, activation == "gelu")[0]
    if loops_suit(x, down, up, weights):
        from longreach.ops.expert_gather.cpu import cpu_mix

        return cpu_mix(x, down, up, picks, weights, activation)
    mix = reference_mix if backend == "reference" else portable_mix
    return mix(x, down, up, picks, weights, activation)
