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


Summary = tuple[Tensor, Tensor]
"""What each segment adds to a state, or to a state's gradient, and how much it decays one."""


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

    @staticmethod
    @abstractmethod
    def segment_length(x: Tensor, longest: int) -> int:
        """The length to cut at; 0 leaves sequences whole."""

    @abstractmethod
    def walk(
        self, initial: Tensor | None, *, outputs: Tensor | None = None,
        final: Tensor | None = None, decays: Tensor | None = None,
    ) -> None:  # fmt: skip
        """Walk every segment, and write whichever results have a tensor to go in."""

    @abstractmethod
    def record(self, initial: Tensor | None, dy: Tensor, summary: Summary | None) -> Tensor:
        """The states from which `gradients` starts. Also fills a `summary` of the way back."""

    @abstractmethod
    def gradients(
        self, records: Tensor, dy: Tensor, dfinal: Tensor | None, dinitial: Tensor | None
    ) -> list[Tensor]:
        """Those of x, dt, A, B, C, D and dt_bias, given that of each segment's final state."""

    def states(self, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.x.new_empty(count, *self.state_shape, dtype=dtype)

    def forward(self, state: Tensor | None, final: bool) -> tuple[Tensor, Tensor, Tensor]:
        """y, the final states if asked for, and the states entering segments if there are any."""
        y = self.x.new_empty(self.x.shape)
        if self.by_sequence is None:
            last = self.states(self.count if final else 0)
            self.walk(state, outputs=y, final=last if final else None)
            return y, last, self.states(0)
        added, decays = self._summary()
        self.walk(None, final=added, decays=decays)
        entering, last = triton_carry(added, decays, state, self.by_sequence, False)
        self.walk(entering, outputs=y)
        return y, last if final else self.states(0), entering

    def backward(
        self, state: Tensor | None, entering: Tensor, dy: Tensor, dfinal: Tensor | None
    ) -> list[Tensor]:
        """The inputs' gradients, and last the state's, which is empty if there is no state."""
        dy = token_rows(dy)
        if self.by_sequence is None:
            records = self.record(state, dy, None)
            dstate = self.states(0 if state is None else self.count)
            return [*self.gradients(records, dy, dfinal, None if state is None else dstate), dstate]
        summary = self._summary()
        records = self.record(entering, dy, summary)
        leaving, dstate = triton_carry(*summary, dfinal, self.by_sequence, True)
        gradients = self.gradients(records, dy, leaving, None)
        return [*gradients, self.states(0) if state is None else dstate]

    def _summary(self) -> Summary:
        return self.states(self.count), self.A.new_empty(self.count, *self.A.shape)


def _state_shape(x: Tensor, A: Tensor, B: Tensor) -> tuple[int, ...]:
    return *x.shape[1:], (B if A.ndim == 1 else A).shape[-1]


def scan_operator(name: str, scan: Any) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    """The `forward` of a `SegmentedScan` class, as a differentiable operator. The class is built
    from the arguments below, less `state` and `final`. C is None if B holds both."""

    def backward_shapes(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, *rest: Any) -> list[Tensor]:
        C, _, _, state = rest[:4]
        like = x, dt, A, B, A[:0] if C is None else C, *[A if A.ndim == 1 else A[:, 0]] * 2
        dstate = A.new_empty(0 if state is None else state.shape[0], *_state_shape(x, A, B))
        return [*(tensor.new_empty(tensor.shape) for tensor in like), dstate]

    @operator(f"{name}_backward", backward_shapes)
    def backward(
        x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor | None, D: Tensor | None,
        dt_bias: Tensor | None, state: Tensor | None, cu_seqlens: Tensor, longest: int,
        softplus: bool, final: bool,
        entering: Tensor, dy: Tensor, dfinal: Tensor | None, dentering: Tensor | None,
    ) -> list[Tensor]:  # fmt: skip
        call = scan(x, dt, A, B, C, D, dt_bias, cu_seqlens, longest, softplus)
        return call.backward(state, entering, dy, dfinal if final else None)

    def shapes(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        cu_seqlens, longest, _, final = rest[4:]
        count, length = cu_seqlens.shape[0] - 1, scan.segment_length(x, longest)
        counts = count if final else 0, count + (x.shape[0] - 1) // length if length else 0
        return x.new_empty(x.shape), *(A.new_empty(n, *_state_shape(x, A, B)) for n in counts)

    @operator(name, shapes, backward=backward, saves=lambda inputs, outputs: (*inputs, outputs[2]))
    def forward(
        x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor | None, D: Tensor | None,
        dt_bias: Tensor | None, state: Tensor | None, cu_seqlens: Tensor, longest: int,
        softplus: bool, final: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        call = scan(x, dt, A, B, C, D, dt_bias, cu_seqlens, longest, softplus)
        return call.forward(state, final)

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
