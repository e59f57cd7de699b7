"""Recurrences, and how caching and block diffusion's two streams are built from any of them.

    (y, final states) = scan(inputs, initial states, sequences)      inputs, y: (T, ...)

A scan knows only initial states, final states and the boundaries of sequences. The functions at the
end of this file get everything else by choosing those.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from longreach.errors import LongreachError
from longreach.ops.backend import warn_slow
from longreach.ops.carry import carry
from longreach.state.step import History, Sequences, Step

Inputs = Sequence[Tensor]


class Recurrence(ABC):
    """Only `scan` is required; the other methods exist to be made faster."""

    @abstractmethod
    def scan(
        self, inputs: Inputs, state: Tensor | None, sequences: Sequences
    ) -> tuple[Tensor, Tensor]:
        """Outputs for every token, and each sequence's final state. A state of None is zeros."""

    def outputs(self, inputs: Inputs, state: Tensor | None, sequences: Sequences) -> Tensor:
        return self.scan(inputs, state, sequences)[0]

    def block_states(self, inputs: Inputs, sequences: Sequences, blocks: Sequences) -> Tensor:
        """The state entering each of the equal `blocks` that the sequences are made of."""
        name = type(self).__name__
        warn_slow(f"{name} trains under diffusion a block at a time; define its block_states")
        size = blocks.longest
        one = Sequences.equal(1, size, blocks.cu_seqlens.device)
        pieces = list(zip(*(tensor.split(size) for tensor in inputs), strict=True))
        entering = []
        for start, end in sequences.spans():
            state = None
            for piece in pieces[start // size : end // size]:
                following = self.scan(piece, state, one)[1]
                entering.append(torch.zeros_like(following) if state is None else state)
                state = following
        return torch.cat(entering)


class LinearRecurrence(Recurrence):
    """A block multiplies the state by a decay and adds to it, so all blocks can run at once."""

    @abstractmethod
    def block_decays(self, inputs: Inputs, size: int) -> Tensor:
        """What each block of `size` tokens multiplies the state by, over its leading axes."""

    def block_states(self, inputs: Inputs, sequences: Sequences, blocks: Sequences) -> Tensor:
        size = blocks.longest
        added = self.scan(inputs, None, blocks)[1]
        pieces = Sequences(sequences.cu_seqlens // size, sequences.longest // size)
        return carry(added, self.block_decays(inputs, size), None, pieces)[0]


def run_cached(
    recurrence: Recurrence, inputs: Inputs, held: Tensor, sequences: Sequences, history: History
) -> Tensor:
    """Every token's output from the states in `held`, which advance by the kept tokens alone."""
    slots = history.slots.long()
    initial = held.index_select(0, slots)
    if history.keeps == "none":
        return recurrence.outputs(inputs, initial, sequences)
    if history.keeps == "all":
        y, state = recurrence.scan(inputs, initial, sequences)
    else:
        y = recurrence.outputs(inputs, initial, sequences)
        # Cut each sequence in two at `keep`; the first parts end in the states to store.
        starts = sequences.cu_seqlens[:-1]
        cuts = torch.stack([starts, starts + history.keep], dim=1).flatten()
        parts = Sequences(torch.cat([cuts, sequences.cu_seqlens[-1:]]), sequences.longest)
        state = recurrence.scan(inputs, initial.repeat_interleave(2, dim=0), parts)[1][::2]
    if state.shape != initial.shape:
        raise LongreachError(
            f"{type(recurrence).__name__}.scan returned states of shape {tuple(state.shape)}, but "
            f"the sequences and the declared Slot need {tuple(initial.shape)}"
        )
    held.index_copy_(0, slots, state.to(held.dtype))
    return y


def run_two_streams(recurrence: Recurrence, inputs: Inputs, step: Step) -> Tensor:
    """Scan the clean stream, and each noised block from the clean state that enters its block."""
    clean, noised = zip(*(tensor.chunk(2) for tensor in inputs), strict=True)
    size = step.block_size
    blocks = Sequences.equal(step.tokens // (2 * size), size, step.positions.device)
    entering = recurrence.block_states(clean, step.sequences, blocks)
    streams = [
        recurrence.outputs(clean, None, step.sequences),
        recurrence.outputs(noised, entering, blocks),
    ]
    return torch.cat(streams)
