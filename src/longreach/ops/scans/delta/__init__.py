"""The gated delta rule over packed sequences, and Gated DeltaNet's cached step.

nₜ = βₜ (vₜ − exp(gₜ) Sₜ₋₁ᵀ kₜ)      q, k: (T, G, K);  v, o: (T, H, V);  g, β: (T, H)
Sₜ = exp(gₜ) Sₜ₋₁ + kₜ nₜᵀ           S: (H, K, V)
oₜ = Sₜᵀ qₜ

Consecutive value heads share a key head.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from longreach.ops.backend import pick, upcast, warn_slow
from longreach.ops.recurrence import Inputs, Recurrence, States, slot_layout
from longreach.ops.scans.delta.chunked import chunked_delta_rule
from longreach.ops.scans.delta.reference import reference_delta_rule
from longreach.state.step import Sequences, Step

L2_EPS = 1e-6
_WIDEST_KEY = 256  # A kernel holds all key channels of a state, since each write reads them all.
# To normalise a head, one program has to hold all its channels, for all the step's tokens.
_FUSED_NORM_CHANNELS, _FUSED_NORM_TOKENS = 128, 32


class DeltaRule(Recurrence):
    """Of the inputs q, k, v, g and β.

    A block multiplies the state by a matrix, so the states entering blocks come from the walk that
    gives the clean stream's outputs.
    """

    def scan(self, inputs: Inputs, state: States, sequences: Sequences) -> tuple[Tensor, Tensor]:
        return _scan(inputs, state, sequences, True, 0)[:2]

    def outputs(self, inputs: Inputs, state: States, sequences: Sequences) -> Tensor:
        return _scan(inputs, state, sequences, False, 0)[0]

    def clean_stream(
        self, inputs: Inputs, sequences: Sequences, blocks: Sequences
    ) -> tuple[Tensor, Tensor]:
        o, _, entering = _scan(inputs, None, sequences, False, blocks.longest)
        return entering, o


def _scan(
    inputs: Inputs, state: Tensor | None, sequences: Sequences, final: bool, block_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """o, the final states, and the states entering blocks, of which a size of 0 asks for none."""
    q, k, v, g, beta = inputs
    backend = pick(v)
    if backend == "triton" and v.shape[0]:
        if k.shape[2] <= _WIDEST_KEY:
            from longreach.ops.scans.delta.kernel import triton_delta_rule

            state = None if state is None else state.float()
            layout = sequences.cu_seqlens, sequences.longest, final, block_size
            return triton_delta_rule(q.to(v.dtype), k.to(v.dtype), v, g, beta, state, *layout)[:3]
        warn_slow(f"using slow portable code for the delta rule: keep keys within {_WIDEST_KEY}")
    with torch.autocast(v.device.type, enabled=False):
        wide, heads = upcast(v), v.shape[1]
        q, k, g, beta = (tensor.to(wide.dtype) for tensor in (q, k, g, beta))
        if k.shape[1] < heads:
            q, k = (tensor.repeat_interleave(heads // k.shape[1], dim=1) for tensor in (q, k))
        shape = sequences.count, heads, k.shape[2], v.shape[2]
        state = wide.new_zeros(()).expand(shape) if state is None else state.to(wide.dtype)
        if v.shape[0] == 0:
            return v, state.clone(), state[:0]
        scan = reference_delta_rule if backend == "reference" else chunked_delta_rule
        o, state, entering = scan(q, k, wide, g, beta, state, sequences, block_size)
        return o.to(v.dtype), state, entering


def deltanet_in_place(
    qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, directions: Sequence[Sequence[Tensor]],
    beta_max: float, head_eps: float | None, states: Tensor, step: Step,
) -> tuple[Tensor | None, Tensor]:  # fmt: skip
    """A cached step of `layers.gated_deltanet` after its convolution, given each direction's A_log,
    dt_bias and gain. Activations are (T, directions, channels).

    Returns RMSNorm(o) ⊙ SiLU(z) of each head, if a `head_eps` asks for it and the kernel can hold a
    whole head, and o.
    """
    A_logs, dt_biases, gains = map(list, zip(*directions, strict=True))
    layout, longest = (*slot_layout(step), step.block_size), step.sequences.longest
    arguments = qkv, a, b, A_logs, dt_biases, beta_max, states, *layout, L2_EPS
    if pick(qkv) != "triton":
        from longreach.ops.scans.delta.cpu import cpu_step

        return None, cpu_step(*arguments)
    from longreach.ops.scans.delta.kernel_cached import triton_step

    if head_eps and states.shape[3] <= _FUSED_NORM_CHANNELS and longest <= _FUSED_NORM_TOKENS:
        return triton_step(*arguments, longest, z, gains, head_eps)
    return None, triton_step(*arguments, longest, None, [], 0.0)[1]
