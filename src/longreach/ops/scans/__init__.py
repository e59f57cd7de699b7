"""The scans. Each has a folder, whose recurrence owns its kernels and its cached steps.

Mamba-2's (`ssd`) and Mamba-1's (`selective`) share the form below, and `reference`, `cpu` and
`kernel_segments`. Gated DeltaNet's is `delta`. `batched` has the public functions.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import pick, upcast
from longreach.ops.recurrence import Inputs, LinearRecurrence, States, fits_in_place, slot_layout
from longreach.state.step import Sequences, Step


@dataclass(frozen=True)
class StateSpace(LinearRecurrence):
    """Sₜ = exp(Δₜ A) ⊙ Sₜ₋₁ + (Δₜ ⊙ xₜ) Bₜᵀ and yₜ = Sₜ Cₜ + D ⊙ xₜ, of the inputs x, δ, B and C.

    Δ is δ plus any `dt_bias`, summed in fp32, and then perhaps its softplus.
    """

    A: Tensor
    D: Tensor | None
    softplus: bool = False
    dt_bias: Tensor | None = None

    @abstractmethod
    def scan(
        self, inputs: Inputs, state: States, sequences: Sequences, final: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Without `final`, the state returned may be empty."""

    def outputs(self, inputs: Inputs, state: States, sequences: Sequences) -> Tensor:
        return self.scan(inputs, state, sequences, final=False)[0]

    def step_in_place(self, inputs: Inputs, held: States, step: Step) -> Tensor | None:
        (x, dt, B, C), A, D = inputs, self.A, self.D
        if pick(x) == "triton" or not fits_in_place(step, *inputs, A, D, held):
            return None
        from longreach.ops.scans.cpu import advance

        y, steps = x.new_empty(x.shape), (self.dt_bias, self.softplus, (0, math.inf))
        advance(x, dt, A, B, C, D, *steps, y, held, *slot_layout(step), 0)
        return y

    def block_decays(self, inputs: Inputs, size: int) -> Tensor:
        elapsed = self.steps(upcast(inputs[1])).unflatten(0, (-1, size)).sum(1)
        return torch.exp((elapsed if self.A.ndim == 1 else elapsed[..., None]) * self.A)

    def steps(self, delta: Tensor) -> Tensor:
        """Δ."""
        dt = delta if self.dt_bias is None else delta + self.dt_bias
        return F.softplus(dt) if self.softplus else dt

    def _without_triton(
        self, plain: Callable[..., tuple[Tensor, Tensor]], inputs: Inputs, state: States,
        sequences: Sequences,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """In at least fp32: as the CPU's loops, or else by `plain`, which takes Δ and lacks D."""
        with torch.autocast(inputs[0].device.type, enabled=False):
            x = upcast(inputs[0])
            dt, B, C, A = (tensor.to(x.dtype) for tensor in (*inputs[1:], self.A))
            D, bias = (None if t is None else t.to(x.dtype) for t in (self.D, self.dt_bias))
            shape = sequences.count, *x.shape[1:], B.shape[-1]
            state = x.new_zeros(shape) if state is None else state.to(x.dtype)
            if pick(x) == "portable" and x.is_cpu and x.dtype == torch.float32:
                from longreach.ops.scans.cpu import cpu_scan

                cu_seqlens = sequences.cu_seqlens
                y, state = cpu_scan(x, dt, A, B, C, D, bias, state, cu_seqlens, self.softplus)
            else:
                y, state = plain(x, self.steps(dt), A, B, C, state, sequences)
                y = y if D is None else torch.addcmul(y, x, D[:, None] if A.ndim == 1 else D)
            return y.to(inputs[0].dtype), state
