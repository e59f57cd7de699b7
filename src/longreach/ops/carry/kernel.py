"""The carry in Triton: a program holds a slice of one sequence's state and walks its pieces."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.gpu import dense, launch, tile_count
from longreach.ops.operators import operator

_TILE = 512


@triton.jit
def _carry(
    added, decay, state, cu_seqlens, entering, final,
    SIZE: tl.constexpr, REPEAT: tl.constexpr, REVERSE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0).to(tl.int64)
    index = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = index < SIZE
    start, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
    S = tl.zeros([TILE], tl.float32)
    if state is not None:
        S = tl.load(state + sequence * SIZE + index, inside)
    for step in tl.range(end - start, num_stages=3):
        piece = (end - 1 - step if REVERSE else start + step).to(tl.int64)
        kept = tl.load(decay + piece * (SIZE // REPEAT) + index // REPEAT, inside)
        new = tl.load(added + piece * SIZE + index, inside)
        tl.store(entering + piece * SIZE + index, S, inside)
        S = kept * S + new
    tl.store(final + sequence * SIZE + index, S, inside)


def _outputs(
    added: Tensor, decay: Tensor, state: Tensor | None, cu_seqlens: Tensor, reverse: bool
) -> tuple[Tensor, Tensor]:
    return added.new_empty(added.shape), added.new_empty(cu_seqlens.shape[0] - 1, *added.shape[1:])


def _saves(inputs: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> tuple[Any, ...]:
    _, decay, _, cu_seqlens, reverse = inputs
    return decay, cu_seqlens, reverse, outputs[0]


def _gradients(
    decay: Tensor, cu_seqlens: Tensor, reverse: bool, entering: Tensor,
    dentering: Tensor, dfinal: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients obey the same recurrence, in the other direction."""
    dadded, dstate = triton_carry(dentering, decay, dfinal, cu_seqlens, not reverse)
    return dadded, (dadded * entering).view(*decay.shape, -1).sum(-1), dstate


@operator("carry", _outputs, backward=_gradients, saves=_saves)
def triton_carry(
    added: Tensor, decay: Tensor, state: Tensor | None, cu_seqlens: Tensor, reverse: bool
) -> tuple[Tensor, Tensor]:
    entering, final = _outputs(added, decay, state, cu_seqlens, reverse)
    size = math.prod(added.shape[1:])
    launch(
        _carry, (len(final), tile_count(size, _TILE)),
        added.contiguous(), decay.contiguous(), dense(state), cu_seqlens, entering, final,
        SIZE=size, REPEAT=added.numel() // decay.numel(), REVERSE=reverse, TILE=_TILE,
    )  # fmt: skip
    return entering, final
