"""What the two scans' launches share: walking long sequences as segments, in parallel.

A first walk of each segment from a zero state finds what it adds and how much it decays. A carry
over those gives the state entering each segment, and the real walks can then start together. The
backward pass does the same with the state's gradient.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from longreach.ops.carry.kernel import triton_carry
from longreach.ops.gpu import token_rows
from longreach.ops.scans.splitting import cut, segment_count


class SegmentedScan(ABC):
    """One call's tensors and the launches on them. A `length` of 0 leaves sequences whole."""

    by_sequence: Tensor | None

    def __init__(
        self, x: Tensor, A: Tensor, state_shape: tuple[int, ...], bounds: Tensor, length: int
    ) -> None:
        self.x, self.A, self.state_shape = token_rows(x), A.contiguous(), state_shape
        self.bounds, self.by_sequence = cut(bounds, len(x), length) if length else (bounds, None)
        self.count = self.bounds.shape[0] - 1

    @abstractmethod
    def walk(
        self, values: Tensor, reverse: bool, initial: Tensor | None, *,
        outputs: Tensor | None = None, final: Tensor | None = None,
        records: Tensor | None = None, decays: Tensor | None = None,
    ) -> None:  # fmt: skip
        """Walk every segment, and write whichever results have a tensor to go in."""

    @abstractmethod
    def gradients(
        self, initial: Tensor | None, dy: Tensor, dfinal: Tensor | None, dinitial: Tensor | None
    ) -> list[Tensor]:
        """The inputs' gradients, given each segment's initial state and final gradient."""

    def states(self, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.x.new_empty(count, *self.state_shape, dtype=dtype)

    def forward(self, state: Tensor | None, final: bool) -> tuple[Tensor, Tensor, Tensor]:
        """y, the final states if asked for, and the states entering segments if there are any."""
        y = self.x.new_empty(self.x.shape)
        if self.by_sequence is None:
            last = self.states(self.count if final else 0)
            self.walk(self.x, False, state, outputs=y, final=last if final else None)
            return y, last, self.states(0)
        entering, last = self._carry(self.x, False, state)
        self.walk(self.x, False, entering, outputs=y)
        return y, last if final else self.states(0), entering

    def backward(
        self, state: Tensor | None, entering: Tensor, dy: Tensor, dfinal: Tensor | None
    ) -> list[Tensor]:
        """The inputs' gradients, and last the state's, which is empty if there is no state."""
        dy = token_rows(dy)
        if self.by_sequence is None:
            dstate = self.states(0 if state is None else self.count)
            return [*self.gradients(state, dy, dfinal, None if state is None else dstate), dstate]
        leaving, dstate = self._carry(dy, True, dfinal)
        gradients = self.gradients(entering, dy, leaving, None)
        return [*gradients, self.states(0) if state is None else dstate]

    def _carry(self, values: Tensor, reverse: bool, state: Tensor | None) -> tuple[Tensor, Tensor]:
        added, decays = self.states(self.count), self.A.new_empty(self.count, *self.A.shape)
        self.walk(values, reverse, None, final=added, decays=decays)
        return triton_carry(added, decays, state, self.by_sequence, reverse)


def inputs_and_entering(
    inputs: tuple[object, ...], outputs: tuple[Tensor, ...]
) -> tuple[object, ...]:
    """What `SegmentedScan.backward` needs of the forward pass."""
    return *inputs, outputs[2]


def forward_shapes(
    x: Tensor, state_shape: tuple[int, ...], bounds: Tensor, length: int, final: bool
) -> tuple[Tensor, ...]:
    """Empty tensors like the results of `SegmentedScan.forward`."""
    count = bounds.shape[0] - 1
    counts = (count if final else 0, segment_count(x.shape[0], count, length) if length else 0)
    return x.new_empty(x.shape), *(
        x.new_empty(n, *state_shape, dtype=torch.float32) for n in counts
    )
