"""The built-in recurrences: the short convolution, and the scans of Mamba-2 and Mamba-1."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.layers.recurrence import Inputs, LinearRecurrence, Recurrence
from longreach.ops.backend import upcast
from longreach.ops.conv import causal_conv
from longreach.ops.conv.tail import inputs_before
from longreach.ops.scans.selective import packed_selective_scan
from longreach.ops.scans.ssd import packed_ssd
from longreach.state.step import Sequences


@dataclass(frozen=True)
class Convolution(Recurrence):
    """The causal convolution and SiLU of one input (T, C). Its state is the last inputs."""

    weight: Tensor
    bias: Tensor | None

    def outputs(self, inputs: Inputs, state: Tensor | None, sequences: Sequences) -> Tensor:
        return causal_conv(inputs[0], self.weight, self.bias, state, sequences)

    def scan(
        self, inputs: Inputs, state: Tensor | None, sequences: Sequences
    ) -> tuple[Tensor, Tensor]:
        starts, ends, reach = (
            sequences.cu_seqlens[:-1],
            sequences.cu_seqlens[1:],
            self.weight.shape[1] - 1,
        )
        tail = inputs_before(inputs[0], starts, ends, reach, state)
        return self.outputs(inputs, state, sequences), tail

    def block_states(self, inputs: Inputs, sequences: Sequences, blocks: Sequences) -> Tensor:
        ends = blocks.cu_seqlens[:-1]
        starts = sequences.cu_seqlens[torch.bucketize(ends, sequences.cu_seqlens[1:-1], right=True)]
        return inputs_before(inputs[0], starts, ends, self.weight.shape[1] - 1)


@dataclass(frozen=True)
class SSD(LinearRecurrence):
    """Mamba-2's scan of the inputs x (T, H, P), Δ (T, H), B and C (T, G, N)."""

    A: Tensor
    D: Tensor | None

    def scan(
        self, inputs: Inputs, state: Tensor | None, sequences: Sequences, final: bool = True
    ) -> tuple[Tensor, Tensor]:
        x, dt, B, C = inputs
        return packed_ssd(x, dt, self.A, B, C, self.D, state, sequences, final=final)

    def outputs(self, inputs: Inputs, state: Tensor | None, sequences: Sequences) -> Tensor:
        return self.scan(inputs, state, sequences, final=False)[0]

    def block_decays(self, inputs: Inputs, size: int) -> Tensor:
        return torch.exp(upcast(inputs[1]).unflatten(0, (-1, size)).sum(1) * self.A)


@dataclass(frozen=True)
class SelectiveScan(LinearRecurrence):
    """Mamba-1's scan of the inputs u and δ (T, D), B and C (T, N); Δ = softplus(δ + dt_bias)."""

    A: Tensor
    D: Tensor
    dt_bias: Tensor

    def scan(
        self, inputs: Inputs, state: Tensor | None, sequences: Sequences, final: bool = True
    ) -> tuple[Tensor, Tensor]:
        u, dt, B, C = inputs
        return packed_selective_scan(
            u, dt, self.A, B, C, self.D, state, sequences,
            dt_bias=self.dt_bias, softplus=True, final=final,
        )  # fmt: skip

    def outputs(self, inputs: Inputs, state: Tensor | None, sequences: Sequences) -> Tensor:
        return self.scan(inputs, state, sequences, final=False)[0]

    def block_decays(self, inputs: Inputs, size: int) -> Tensor:
        dt = F.softplus(upcast(inputs[1]) + self.dt_bias)
        return torch.exp(dt.unflatten(0, (-1, size)).sum(1)[..., None] * self.A)
