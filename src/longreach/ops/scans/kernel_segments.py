"""What the two scans' launches share: walking long sequences as segments, in parallel.

A first walk of each segment from a zero state finds what it adds and how much it decays. A carry
over those gives the state entering each segment, and the real walks can then start together. The
backward pass does the same with the state's gradient.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from longreach.ops.carry.kernel import triton_carry
from longreach.ops.gpu import token_rows
from longreach.ops.scans.splitting import cut, segment_count


class Summary(NamedTuple):
    """What each segment adds to a state, or to a state's gradient, and how much it decays one."""

    added: Tensor
    decays: Tensor


class SegmentedScan(ABC):
    """One call's tensors and the launches on them. A `length` of 0 leaves sequences whole."""

    by_sequence: Tensor | None

    def __init__(
        self, x: Tensor, A: Tensor, state_shape: tuple[int, ...], cu_seqlens: Tensor, length: int
    ) -> None:
        self.x, self.A, self.state_shape = token_rows(x), A.contiguous(), state_shape
        self.cu_seqlens, self.by_sequence = (
            cut(cu_seqlens, len(x), length) if length else (cu_seqlens, None)
        )
        self.count = self.cu_seqlens.shape[0] - 1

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
        """The inputs' gradients, given that of each segment's final state."""

    def states(self, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.x.new_empty(count, *self.state_shape, dtype=dtype)

    def forward(self, state: Tensor | None, final: bool) -> tuple[Tensor, Tensor, Tensor]:
        """y, the final states if asked for, and the states entering segments if there are any."""
        y = self.x.new_empty(self.x.shape)
        if self.by_sequence is None:
            last = self.states(self.count if final else 0)
            self.walk(state, outputs=y, final=last if final else None)
            return y, last, self.states(0)
        summary = self._summary()
        self.walk(None, final=summary.added, decays=summary.decays)
        entering, last = triton_carry(*summary, state, self.by_sequence, False)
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
        return Summary(self.states(self.count), self.A.new_empty(self.count, *self.A.shape))


def inputs_and_entering(
    inputs: tuple[object, ...], outputs: tuple[Tensor, ...]
) -> tuple[object, ...]:
    """What `SegmentedScan.backward` needs of the forward pass."""
    return *inputs, outputs[2]


def forward_shapes(
    x: Tensor, state_shape: tuple[int, ...], cu_seqlens: Tensor, length: int, final: bool
) -> tuple[Tensor, ...]:
    """Empty tensors like the results of `SegmentedScan.forward`."""
    count = cu_seqlens.shape[0] - 1
    counts = (count if final else 0, segment_count(x.shape[0], count, length) if length else 0)
    return x.new_empty(x.shape), *(
        x.new_empty(n, *state_shape, dtype=torch.float32) for n in counts
    )
