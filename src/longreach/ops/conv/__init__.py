"""The short causal convolution, a recurrence whose state is its last K − 1 inputs, the tail.

    yₜ = SiLU(Σₖ weight[:, k] ⊙ xₜ₋₍K₋₁₎₊ₖ + bias)      x: (T, C); weight: (C, K)

The bias and the SiLU are optional.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import pick, upcast
from longreach.ops.compiled import loops_suit
from longreach.ops.recurrence import Inputs, Recurrence, States, fits_in_place, slot_layout
from longreach.state.step import Sequences, Step


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, tail: Tensor | None, sequences: Sequences,
    silu: bool = True,
) -> Tensor:  # fmt: skip
    """`tail` (S, K − 1, C) holds the inputs before each sequence; None means zeros."""
    backend = pick(x)
    if backend == "triton" and x.shape[0]:
        from longreach.ops.conv.kernel import triton_conv

        return triton_conv(x, weight, bias, tail, sequences.cu_seqlens, silu)
    if tail is None:
        tail = x.new_zeros(sequences.count, weight.shape[1] - 1, x.shape[1])
    if loops_suit(x, weight, bias, tail):
        from longreach.ops.conv.cpu import cpu_conv

        return cpu_conv(x, weight, bias, tail, sequences.cu_seqlens, silu)
    convolve = _reference_conv if backend == "reference" else _portable_conv
    y = convolve(x, weight, bias, tail, sequences)
    return F.silu(y) if silu else y


@dataclass(frozen=True)
class Convolution(Recurrence):
    weight: Tensor
    bias: Tensor | None
    silu: bool

    def outputs(self, inputs: Inputs, state: States, sequences: Sequences) -> Tensor:
        return causal_conv(inputs[0], self.weight, self.bias, state, sequences, self.silu)

    def scan(self, inputs: Inputs, state: States, sequences: Sequences) -> tuple[Tensor, Tensor]:
        tail = self._tail(inputs[0], sequences.cu_seqlens[:-1], sequences.cu_seqlens[1:], state)
        return self.outputs(inputs, state, sequences), tail

    def step_in_place(self, inputs: Inputs, held: States, step: Step) -> Tensor | None:
        if not fits_in_place(step, x := inputs[0], self.weight, held):
            return None
        x = x if x.stride(1) == 1 else x.contiguous()
        return convolve_in_place(x[:, None], [self], held, step)[:, 0]

    def block_states(self, inputs: Inputs, sequences: Sequences, blocks: Sequences) -> Tensor:
        ends = blocks.cu_seqlens[:-1]
        starts = sequences.cu_seqlens[torch.bucketize(ends, sequences.cu_seqlens[1:-1], right=True)]
        return self._tail(inputs[0], starts, ends, None)

    def _tail(self, x: Tensor, starts: Tensor, ends: Tensor, tail: Tensor | None) -> Tensor:
        """The K − 1 rows before each of `ends`; those before `starts` are `tail`'s, or zero."""
        reach = self.weight.shape[1] - 1
        index = ends[:, None].long() + torch.arange(-reach, 0, device=x.device)
        offset = index - starts[:, None]
        rows = x[index.clamp(min=0)]
        if tail is None:
            return torch.where(offset[..., None] >= 0, rows, 0)
        older = torch.take_along_dim(tail, (offset + reach).clamp(max=reach - 1)[..., None], dim=1)
        return torch.where(offset[..., None] >= 0, rows, older.to(x.dtype))


def taps(directions: Sequence[Convolution]) -> tuple[list[Tensor], list[Tensor]]:
    """The weights and, if there are any, the biases, as a kernel takes them."""
    return [c.weight for c in directions], [c.bias for c in directions if c.bias is not None]


def convolve_in_place(
    x: Tensor, directions: Sequence[Convolution], tails: Tensor, step: Step
) -> Tensor:
    """The cached step of x (T, directions, C). A second direction runs backward in each block."""
    layout, size = slot_layout(step), step.block_size
    if pick(x) == "triton":
        from longreach.ops.conv.kernel import triton_step

        silu, longest = directions[0].silu, step.sequences.longest
        return triton_step(x, *taps(directions), silu, tails, *layout, size, longest)
    from longreach.ops.conv.cpu import advance

    y = x.new_empty(x.shape)
    for d, conv in enumerate(directions):
        advance(x[:, d], conv.weight, conv.bias, conv.silu, y[:, d], tails, *layout, d * size)
    return y


def _reference_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, tail: Tensor, sequences: Sequences
) -> Tensor:
    outputs = []
    for before, (start, end) in zip(tail, sequences.spans(), strict=True):
        inputs = upcast(torch.cat([before, x[start:end]]))
        taps = [inputs[k : k + end - start] * tap for k, tap in enumerate(weight.T)]
        outputs.append(torch.stack(taps).sum(0))
    y = torch.cat(outputs)
    return (y if bias is None else y + bias).to(x.dtype)


def _portable_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, tail: Tensor, sequences: Sequences
) -> Tensor:
    """In plain torch: all sequences in one row, each after its tail."""
    (tokens, channels), (count, reach, _) = x.shape, tail.shape
    if tokens == 0:
        return x
    tail = tail.to(x.dtype)
    if sequences.uniform:
        rows = torch.cat([tail, x.unflatten(0, (count, -1))], dim=1)
        return _depthwise(rows, weight, bias).flatten(0, 1)
    owner, _ = sequences.locate(tokens)
    window = torch.arange(tokens, device=x.device) + owner * reach
    first = sequences.cu_seqlens[:-1] + torch.arange(count, device=x.device) * reach
    tails = (first[:, None] + torch.arange(reach, device=x.device)).flatten()
    row = x.new_empty(tokens + count * reach, channels)
    row = row.index_copy_(0, window + reach, x).index_copy_(0, tails, tail.flatten(0, 1))
    return _depthwise(row[None], weight, bias)[0].index_select(0, window)


def _depthwise(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolves (b, L, C) along L, as shifted products summed in at least fp32."""
    wide, length = upcast(rows), rows.shape[1] - weight.shape[1] + 1
    y = wide.new_zeros(()) if bias is None else bias
    for k, tap in enumerate(weight.T.contiguous()):
        y = y + wide[:, k : k + length] * tap
    return y.to(rows.dtype)
