"""The carry in Triton: a program holds a slice of one sequence's state and walks its pieces."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.kernel_parts import dense, tile_count

_TILE = 512


@triton.jit
def _carry(
    added, decay, state, bounds, entering, final,
    SIZE: tl.constexpr, REPEAT: tl.constexpr, REVERSE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0).to(tl.int64)
    index = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = index < SIZE
    start, end = tl.load(bounds + sequence), tl.load(bounds + sequence + 1)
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


def _outputs(added: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    return added.new_empty(added.shape), added.new_empty(len(bounds) - 1, *added.shape[1:])


@torch.library.custom_op("longreach::carry", mutates_args=())
def triton_carry(
    added: Tensor, decay: Tensor, state: Tensor | None, bounds: Tensor, reverse: bool
) -> tuple[Tensor, Tensor]:
    entering, final = _outputs(added, bounds)
    size = added[0].numel()
    with torch.cuda.device_of(added):
        _carry[len(final), tile_count(size, _TILE)](
            dense(added), dense(decay), dense(state), bounds, entering, final,
            size, added.numel() // decay.numel(), reverse, _TILE,
        )  # fmt: skip
    return entering, final


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, decay, state, bounds, ctx.reverse = inputs
    ctx.has_state = state is not None
    ctx.save_for_backward(decay, bounds, output[0])


def _backward(ctx: Any, dentering: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients obey the same recurrence, in the other direction."""
    decay, bounds, entering = ctx.saved_tensors
    dadded, dstate = triton_carry(dentering, decay, dfinal, bounds, not ctx.reverse)
    ddecay = (dadded * entering).view(*decay.shape, -1).sum(-1)
    return dadded, ddecay, dstate if ctx.has_state else None, None, None


triton_carry.register_fake(lambda added, decay, state, bounds, reverse: _outputs(added, bounds))
triton_carry.register_autograd(_backward, setup_context=_save)
