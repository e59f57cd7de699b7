"""Mamba-1's selective scan over packed sequences, and its cached step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from longreach.ops.backend import pick
from longreach.ops.recurrence import Inputs, States, slot_layout
from longreach.ops.scans import StateSpace
from longreach.ops.scans.reference import reference_selective_scan
from longreach.state.step import Sequences, Step


@dataclass(frozen=True)
class SelectiveScan(StateSpace):
    """x and δ are (T, D), B and C (T, N), and a state is (D, N), as A is."""

    dt_bias: Tensor | None = None

    def scan(
        self, inputs: Inputs, state: States, sequences: Sequences, final: bool = True
    ) -> tuple[Tensor, Tensor]:
        u, dt, B, C = inputs
        if pick(u) != "triton" or not u.shape[0]:
            return self._without_triton(reference_selective_scan, inputs, state, sequences)
        from longreach.ops.scans.selective.kernel import triton_selective_scan

        return triton_selective_scan(
            u, dt, self.A, B, C, self.D, self.dt_bias, state, sequences, self.softplus, final
        )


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
