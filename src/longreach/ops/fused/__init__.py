"""The Mambas' cached steps, fused, and in place on the cache's slots.

The general path gathers each sequence's state, scans, and scatters it back, in some thirty
operations a layer. These take a layer's raw parameters, run both directions of a bidirectional
mixer at once, and store the state reached at `keep`. They have no gradients, and their reference is
the general path.

Activations are (T, directions, channels). Parameters are lists with one entry for each direction.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from longreach.ops.backend import pick
from longreach.ops.compiled import loops_suit
from longreach.state.step import Step

LONGEST = 64
"""A GPU kernel holds a sequence's new tokens in one tile. Longer steps go to the chunked scans."""


class Convolutions(NamedTuple):
    """Each direction's weight (C, K) and, if there are any, bias; and the slots' tails."""

    weights: list[Tensor]
    biases: list[Tensor]
    tails: Tensor


class Scans(NamedTuple):
    """Each direction's parameters, and the slots' states."""

    dt_bias: list[Tensor]
    A_log: list[Tensor]
    D: list[Tensor]
    states: Tensor


def suits(weight: Tensor, step: Step) -> bool:
    """Whether a layer that owns `weight` can take this step fused."""
    if step.history is None or torch.is_grad_enabled():
        return False
    return step.sequences.longest <= LONGEST if pick(weight) == "triton" else loops_suit(weight)


def convolve(x: Tensor, convolutions: Convolutions, step: Step) -> Tensor:
    """The causal convolution and its SiLU."""
    return _backend(x).convolve(x, *convolutions, *_layout(step), step.sequences.longest)


def mamba(
    u: Tensor, z: Tensor, selections: Sequence[Sequence[Tensor]], scans: Scans, step: Step
) -> tuple[Tensor, Tensor]:
    """Mamba-1's scan of the convolved u with each direction's (δ, B, C), and its gate z.

    Returns the gated output and the memory.
    """
    delta, B, C = map(list, zip(*selections, strict=True))
    return _backend(u).mamba(u, z, delta, B, C, *scans, *_layout(step))


def mamba2(
    projected: Tensor,
    convolutions: Convolutions,
    scans: Scans,
    dt_limits: tuple[float, float],
    gains: list[Tensor],
    norm_groups: int,
    eps: float,
    step: Step,
) -> tuple[Tensor, Tensor]:
    """All of Mamba-2 between its projections. Returns the normalised output and the memory."""
    return _backend(projected).mamba2(
        projected, gains, *convolutions, *scans, *dt_limits, norm_groups, eps,
        *_layout(step), step.sequences.longest,
    )  # fmt: skip


def _layout(step: Step) -> tuple[Tensor, Tensor, Tensor, int]:
    assert step.history is not None
    return step.sequences.cu_seqlens, step.history.slots, step.history.keep, step.block_size


def _backend(x: Tensor) -> ModuleType:
    if pick(x) == "triton":
        from longreach.ops.fused import kernels

        return kernels
    from longreach.ops.fused import cpu

    return cpu
