"""What the two scans' launches share: cutting a long scan into segments that run in parallel, and
a wide state into slices.

A first walk of each segment from a zero state finds what it adds and how much it decays. A carry
over those gives the state entering each segment, and the real walks can then start together. The
backward pass does the same with the state's gradient.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longreach.ops.backend import upcast
from longreach.ops.gpu import dense, launch, tile_count, token_rows
from longreach.ops.operators import operator

SHORTEST_SEGMENT = 512
_TILE = 512  # cells of a state that one program carries


@triton.jit
def _carry(
    added, decay, state, cu_seqlens, entering, final,
    SIZE: tl.constexpr, REPEAT: tl.constexpr, REVERSE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A program holds a slice of one sequence's state, and walks its pieces."""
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


def segment_length(tokens: int, longest: int, parallel: int, finer: int = 1) -> int:
    """The length to cut at, so that about `parallel` segments share the work; 0 for no cuts.

    A kernel walks each sequence in order, so a few long ones leave most of the card idle. Cutting
    costs a first pass for the state at each cut, and pays once it halves the longest walk.
    Further cuts then cost nothing, so a kernel that gains from more programs can have `finer` ones.
    """

    def share(segments: int) -> int:
        return -(-tokens // (segments * SHORTEST_SEGMENT)) * SHORTEST_SEGMENT

    return share(finer * parallel) if 0 < 2 * share(parallel) <= longest else 0


def _cut(cu_seqlens: Tensor, tokens: int, length: int) -> tuple[Tensor, Tensor]:
    """Cut at every multiple of `length` too. Returns the bounds of the segments, some perhaps
    empty, among tokens, and those of the sequences among segments."""
    cuts = torch.arange(length, tokens, length, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    sequences = torch.arange(len(cu_seqlens), dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    by_sequence = sequences + (cu_seqlens // length).clamp_(max=len(cuts))
    return torch.cat([cu_seqlens, cuts]).sort().values, by_sequence


class Boundary:
    """The gradients of the states at the ends of a scan's segments.

    If there is a `summary`, the scan first fills it with what each segment adds to that gradient
    and how much it decays one. It then starts from `dfinal()`, and fills any `dinitial`.
    """

    def __init__(self, scan: "SegmentedScan", dfinal: Tensor | None, has_state: bool) -> None:
        self._dfinal, self._by_sequence, whole = dfinal, scan.by_sequence, scan.by_sequence is None
        self.has_dfinal = dfinal is not None or not whole
        self.summary = None if whole else scan.summary()
        self.dstate = self.dinitial = scan.states(scan.count) if has_state and whole else None

    def dfinal(self) -> Tensor | None:
        if self.summary is None or self._by_sequence is None:
            return self._dfinal
        leaving, self.dstate = triton_carry(*self.summary, self._dfinal, self._by_sequence, True)
        return leaving


class SegmentedScan(ABC):
    """One call's tensors and the launches on them."""

    by_sequence: Tensor | None

    def __init__(self, x: Tensor, A: Tensor, B: Tensor, cu_seqlens: Tensor, longest: int) -> None:
        self.x, self.A, self.state_shape = token_rows(x), A.contiguous(), _state_shape(x, A, B)
        length = self.segment_length(x, longest)
        self.cu_seqlens, self.by_sequence = (
            _cut(cu_seqlens, len(x), length) if length else (cu_seqlens, None)
        )
        self.count = self.cu_seqlens.shape[0] - 1
        self.kept = self.states(0)

    @staticmethod
    @abstractmethod
    def segment_length(x: Tensor, longest: int) -> int:
        """The length to cut at; 0 leaves sequences whole."""

    @abstractmethod
    def walk(
        self, initial: Tensor | None, *, outputs: Tensor | None = None,
        final: Tensor | None = None, decays: Tensor | None = None, keep: bool = False,
    ) -> None:  # fmt: skip
        """Walk every segment, and write whichever results have a tensor to go in. With `keep`,
        leave in `kept` what spares `gradients` a walk."""

    @abstractmethod
    def gradients(
        self, initial: Tensor | None, y: Tensor | None, dy: Tensor, boundary: Boundary
    ) -> list[Tensor | None]:
        """Those of x, dt, A, B, C, D, dt_bias and the gate. y is given only with a gate."""

    def states(self, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.x.new_empty(count, *self.state_shape, dtype=dtype)

    def summary(self) -> tuple[Tensor, Tensor]:
        """Room for what each segment adds to a state, and for how much it decays one."""
        return self.states(self.count), self.A.new_empty(self.count, *self.A.shape)

    def forward(self, state: Tensor | None, final: bool, keep: bool) -> tuple[Tensor, ...]:
        """y, the final states if asked for, the states entering any segments, and `kept`."""
        y = self.x.new_empty(self.x.shape)
        if self.by_sequence is None:
            last = self.states(self.count if final else 0)
            self.walk(state, outputs=y, final=last if final else None, keep=keep)
            return y, last, self.states(0), self.kept
        added, decays = self.summary()
        self.walk(None, final=added, decays=decays)
        entering, last = triton_carry(added, decays, state, self.by_sequence, False)
        self.walk(entering, outputs=y, keep=keep)
        return y, last if final else self.states(0), entering, self.kept


def _state_shape(x: Tensor, A: Tensor, B: Tensor) -> tuple[int, ...]:
    return *x.shape[1:], (B if A.ndim == 1 else A).shape[-1]


def scan_operator(name: str, scan: Any) -> Callable[..., tuple[Tensor, Tensor, Tensor, Tensor]]:
    """A `SegmentedScan` class as a differentiable operator. The class is built from the arguments
    below, less `state`, `final` and `keep`. C is None if B holds both. Compiled code keeps nothing.
    """

    def backward_shapes(*inputs: Any) -> list[Tensor]:
        return [inputs[2].new_empty(0) if t is None else t.new_empty(t.shape) for t in inputs[:9]]

    @operator(f"{name}_backward", backward_shapes)
    def backward(
        x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor | None, D: Tensor | None,
        dt_bias: Tensor | None, gate: Tensor | None, state: Tensor | None, cu_seqlens: Tensor,
        longest: int, softplus: bool, final: bool, y: Tensor | None, entering: Tensor, kept: Tensor,
        dy: Tensor, dfinal: Tensor | None, dentering: Tensor | None, dkept: Tensor | None,
    ) -> list[Tensor]:  # fmt: skip
        inputs = x, dt, A, B, C, D, dt_bias, gate
        call = scan(*inputs, cu_seqlens, longest, softplus)
        call.kept, boundary = kept, Boundary(call, dfinal if final else None, state is not None)
        found = call.gradients(entering if len(entering) else state, y, token_rows(dy), boundary)
        pairs = zip((*inputs, state), (*found, boundary.dstate), strict=True)
        return [A.new_empty(0) if tensor is None or d is None else d for tensor, d in pairs]

    def saves(inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> tuple[Any, ...]:
        return *inputs[:-1], None if inputs[7] is None else outputs[0], *outputs[2:]

    def shapes(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        cu_seqlens, longest, _, final, _ = rest[5:]
        count, length = cu_seqlens.shape[0] - 1, scan.segment_length(x, longest)
        counts = count if final else 0, count + (x.shape[0] - 1) // length if length else 0, 0
        return x.new_empty(x.shape), *(A.new_empty(n, *_state_shape(x, A, B)) for n in counts)

    @operator(name, shapes, backward=backward, saves=saves)
    def forward(
        x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor | None, D: Tensor | None,
        dt_bias: Tensor | None, gate: Tensor | None, state: Tensor | None, cu_seqlens: Tensor,
        longest: int, softplus: bool, final: bool, keep: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
        call = scan(x, dt, A, B, C, D, dt_bias, gate, cu_seqlens, longest, softplus)
        return call.forward(state, final, keep)

    return forward


def over_state_slices(
    scan: Callable[..., Sequence[Tensor]], skip: Tensor | None, widest: int, *wide: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`scan(skip, *wide)` on slices of the last axis of `wide`, which is that of the state.

    The slices evolve apart and their outputs add, so only the first gets the skip.
    """
    state_dim = next(tensor.shape[-1] for tensor in wide if tensor is not None)
    if state_dim <= widest:
        output, state, *_ = scan(skip, *wide)
        return output, state
    parts = [
        scan(None if n else skip, *(None if t is None else t[..., n : n + widest] for t in wide))
        for n in range(0, state_dim, widest)
    ]
    outputs, states, *_ = zip(*parts, strict=True)
    return upcast(torch.stack(outputs)).sum(0).to(outputs[0].dtype), torch.cat(states, dim=-1)
