"""Mamba-1's selective scan over packed sequences, and its cached step."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from longreach.ops.backend import pick
from longreach.ops.gate import silu_gate
from longreach.ops.recurrence import Inputs, States, slot_layout
from longreach.ops.scans import StateSpace
from longreach.ops.scans.reference import reference_selective_scan
from longreach.state.step import Sequences, Step


class SelectiveScan(StateSpace):
    """x and δ are (T, D), B and C (T, N), and a state is (D, N), as A is.

    With a fifth input z (T, D), the output is y ⊙ SiLU(z), which a GPU finds in the same pass.
    """

    def scan(
        self, inputs: Inputs, state: States, sequences: Sequences, final: bool = True
    ) -> tuple[Tensor, Tensor]:
        (u, dt, B, C), gate = inputs[:4], inputs[4] if len(inputs) > 4 else None
        kernels = pick(u) == "triton" and u.shape[0]
        # The gradient divides the gate out of the output, which would underflow in fp16.
        if gate is not None and not (kernels and u.dtype == gate.dtype != torch.float16):
            y, state = self.scan(inputs[:4], state, sequences, final)
            return silu_gate(y, gate), state
        if not kernels:
            return self._without_triton(reference_selective_scan, inputs, state, sequences)
        from longreach.ops.scans.selective.kernel import triton_selective_scan

        return triton_selective_scan(
            u, dt, self.A, B, C, self.D, self.dt_bias, gate, state, sequences, self.softplus, final
        )

    def step_in_place(self, inputs: Inputs, held: States, step: Step) -> Tensor | None:
        y = super().step_in_place(inputs[:4], held, step)
        return y if y is None or len(inputs) == 4 else silu_gate(y, inputs[4])


def mamba_in_place(
    u: Tensor, z: Tensor, directions: Sequence[Sequence[Tensor]], states: Tensor, step: Step
) -> tuple[Tensor, Tensor]:
    """The scan of u and its gate z in a cached step, given each direction's δ, B, C, dt_bias, A_log
    and D. Returns the gated output and the memory. These, u and z are (T, directions, D)."""
    layout, size = slot_layout(step), step.block_size
    if pick(u) == "triton":
        from longreach.ops.scans.selective.kernel_cached import mamba_step

        deltas, Bs, Cs, dt_biases, A_logs, Ds = map(list, zip(*directions, strict=True))
        return mamba_step(u, z, deltas, Bs, Cs, dt_biases, A_logs, Ds, states, *layout, size)
    from longreach.ops.gate.cpu import gate_into
    from longreach.ops.scans.cpu import advance, rates

    gated, memory = u.new_empty(u.shape), u.new_empty(u.shape)
    for d, (delta, B, C, dt_bias, A_log, D) in enumerate(directions):
        advance(
            u[:, d], delta, rates(A_log), B, C, D, dt_bias, True, (0, math.inf),
            memory[:, d], states, *layout, d * size,
        )  # fmt: skip
        gate_into(z[:, d], memory[:, d], gated[:, d])
    return gated, memory
