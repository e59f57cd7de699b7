"""The fused steps on a GPU: their operators, tiles and launches.

The kernels read the slots and the step's layout before they wait for their inputs, which is safe
because a layer's projection always runs between them and whatever wrote those.
"""

import torch
import triton.language as tl
from torch import Tensor

from longreach.ops.fused.kernel_conv import convolve_step
from longreach.ops.fused.kernel_mamba import selective_step
from longreach.ops.fused.kernel_mamba2 import chunk_step, norm_step, token_step
from longreach.ops.gpu import launch, padded, tile_count
from longreach.ops.operators import operator

# For each tile of tokens: the channels of a convolving program, and the channels and warps of one
# that scans for Mamba-2.
_CONVOLVED = {1: 128, 16: 64, 32: 32, 64: 32}
_SCANNED = {1: (16, 4), 16: (32, 2), 32: (32, 2), 64: (32, 4)}
_SELECTED = 64
_TAIL_CHANNELS = 512


def _tile(longest: int) -> int:
    return next(tokens for tokens in _CONVOLVED if longest <= tokens)


@operator("convolve_step", lambda x, *_: x.new_empty(x.shape), mutates=("tails",))
def convolve(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], tails: Tensor,
    cu_seqlens: Tensor, slots: Tensor, keep: Tensor, block_size: int, longest: int,
) -> Tensor:  # fmt: skip
    (width, taps), tokens = weights[0].shape, _tile(longest)
    out, channels = x.new_empty(x.shape), _CONVOLVED[tokens]
    launch(
        convolve_step, (tile_count(width, channels), len(slots), len(weights)),
        x, out, tuple(weights), tuple(biases) or None, tails, cu_seqlens, slots, keep,
        *x.stride()[:2], WIDTH=width, TAPS=taps, BLOCK=block_size, TOKENS=tokens, CHANNELS=channels,
    )  # fmt: skip
    return out


def _mamba_outputs(u: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return u.new_empty(u.shape), u.new_empty(u.shape)


@operator("mamba_step", _mamba_outputs, mutates=("states",))
def mamba(
    u: Tensor, z: Tensor, delta: list[Tensor], B: list[Tensor], C: list[Tensor],
    dt_bias: list[Tensor], A_log: list[Tensor], D: list[Tensor], states: Tensor,
    cu_seqlens: Tensor, slots: Tensor, keep: Tensor, block_size: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    gated, memory = _mamba_outputs(u)
    _, width, state = states.shape
    launch(
        selective_step, (tile_count(width, _SELECTED), len(slots), len(D)),
        u, z, tuple(delta), tuple(B), tuple(C), gated, memory,
        tuple(dt_bias), tuple(A_log), tuple(D), states, cu_seqlens, slots, keep,
        *z.stride()[:2], B[0].stride(0), C[0].stride(0),
        WIDTH=width, STATE=state, BLOCK=block_size, CHANNELS=_SELECTED,
    )  # fmt: skip
    return gated, memory


def _mamba2_outputs(projected: Tensor, gains: list[Tensor], *_: object) -> tuple[Tensor, Tensor]:
    shape = (*projected.shape[:2], len(gains[0]))
    return projected.new_empty(shape), projected.new_empty(shape)


@operator("mamba2_step", _mamba2_outputs, mutates=("tails", "states"))
def mamba2(
    projected: Tensor, gains: list[Tensor],
    weights: list[Tensor], biases: list[Tensor], tails: Tensor,
    dt_bias: list[Tensor], A_log: list[Tensor], D: list[Tensor], states: Tensor,
    dt_min: float, dt_max: float, norm_groups: int, eps: float,
    cu_seqlens: Tensor, slots: Tensor, keep: Tensor, block_size: int, longest: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    count, (heads, head_dim, state), (width, taps) = len(slots), states.shape[1:], weights[0].shape
    inner, directions, layout = heads * head_dim, len(D), (cu_seqlens, slots, keep)
    inputs = projected[..., inner : inner + width]
    out, memory = _mamba2_outputs(projected, gains)
    gated = torch.empty_like(out, dtype=torch.float32)
    tokens = _tile(max(longest, directions))  # The one-token kernel has only one direction.
    channels, warps = _SCANNED[tokens]
    channels = min(channels, padded(head_dim))
    programs = heads * tile_count(head_dim, channels)
    sizes = {"HEADS": heads, "HEAD_DIM": head_dim, "STATE": state, "CHANNELS": channels}
    sizes["GROUPS"] = (width - inner) // (2 * state)
    if tokens == 1:
        launch(
            token_step, (programs, count), projected, gated, memory,
            weights[0], biases[0] if biases else None, tails, dt_bias[0], A_log[0], D[0], states,
            *layout, projected.stride(0), dt_min, dt_max, TAPS=taps, **sizes, num_warps=warps,
        )  # fmt: skip
    else:
        convolved = convolve(inputs, weights, biases, tails, *layout, block_size, tokens)
        launch(
            chunk_step, (programs, count, directions), projected, convolved, gated, memory,
            tuple(dt_bias), tuple(A_log), tuple(D), states, *layout, *projected.stride()[:2],
            dt_min, dt_max, BLOCK=block_size, TOKENS=tokens, **sizes, num_warps=warps,
            STATES=min(64, padded(state)),
            # A state may be too large for fp16.
            OPERAND=tl.bfloat16 if projected.dtype == torch.bfloat16 else tl.float32,
            PRECISION="tf32x3" if projected.dtype == torch.float32 else "tf32",
        )  # fmt: skip
    runs, run = len(projected) * directions * norm_groups, inner // norm_groups
    advancing = count * tile_count(width, _TAIL_CHANNELS) if tokens == 1 else 0
    launch(
        norm_step, (runs + advancing,), gated, out, tuple(gains), inputs, tails, *layout,
        runs, projected.stride(0), eps, RUN=run, GROUPS=norm_groups, WIDTH=width, TAPS=taps,
        CHANNELS=_TAIL_CHANNELS, num_warps=4 if run <= 2048 else 8,
    )  # fmt: skip
    return out, memory
