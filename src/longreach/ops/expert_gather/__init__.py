"""One-neuron experts, read straight from their tables, with no (T, K, width) tensor.

out[t] = Σₖ weights[t, k] · activation(x[t] · U[e]) · V[e],    e = picks[t, k]
"""

from typing import cast

from torch import Tensor

from longreach.ops.backend import pick
from longreach.ops.compiled import loops_suit
from longreach.ops.expert_gather.portable import portable_mix
from longreach.ops.expert_gather.reference import Activation, reference_mix
from longreach.ops.quantized import STEP, Matrix, Quantized, dense, dequantize, inference


def mix_experts(
    x: Tensor, down: Matrix, up: Matrix, picks: Tensor, weights: Tensor, activation: Activation
) -> Tensor:
    """x (T, width); the tables U = `down` and V = `up` (E, width); picks and weights (T, K)."""
    if isinstance(down, Quantized) and isinstance(up, Quantized):
        tables = down.values, down.scale, up.values, up.scale
        return _int8_mix(x, *tables, picks, weights, activation)
    down, up, backend = dense(down), dense(up), pick(x)
    if backend == "triton":
        from longreach.ops.expert_gather.kernel import triton_mix

        return triton_mix(x, down, up, picks, weights, activation == "gelu")[0]
    if loops_suit(x, down, up, weights):
        from longreach.ops.expert_gather.cpu import cpu_mix

        return cpu_mix(x, down, up, picks, weights, activation)
    mix = reference_mix if backend == "reference" else portable_mix
    return mix(x, down, up, picks, weights, activation)


@inference("int8_mix_experts", lambda x, *_: x.new_empty(x.shape))
def _int8_mix(
    x: Tensor, down: Tensor, down_scale: Tensor, up: Tensor, up_scale: Tensor, picks: Tensor,
    weights: Tensor, activation: str,
) -> Tensor:  # fmt: skip
    if pick(x) == "triton" and len(x):
        from longreach.ops.expert_gather.kernel_int8 import triton_mix

        return triton_mix(x, (down, down_scale, up, up_scale), picks, weights, activation == "gelu")
    if loops_suit(x, weights):
        from longreach.ops.expert_gather.cpu import cpu_mix

        steps = [STEP * scale[picks].float() for scale in (down_scale, up_scale)]
        return cpu_mix(x, down, up, picks, weights * steps[1], activation, steps[0])
    used, places = picks.unique(return_inverse=True)
    tables = dequantize(down, down_scale, used, x.dtype), dequantize(up, up_scale, used, x.dtype)
    return mix_experts(x, *tables, places, weights, cast(Activation, activation))
