"""Recurrences, and how caching and block diffusion's two streams are built from any of them.

    (y, final states) = scan(inputs, initial states, sequences)      inputs, y: (T, ...)

A scan knows only initial states, final states and the boundaries of sequences. `run_cached` and
`run_two_streams` get everything else by choosing those, unless the recurrence has a faster way.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from longreach.errors import LongreachError
from longreach.ops.backend import pick, warn_slow
from longreach.ops.compiled import loops_suit
from longreach.state.step import Sequences, Step

Inputs = Sequence[Tensor]
States = Any
"""A tensor with a row for each sequence, or a tuple of such. As an initial state, None is zeros."""

SHORT = 64
"""An in-place GPU kernel holds a sequence's new tokens in one tile, of at most this many."""


def each(function: Callable[..., Any], *states: States) -> States:
    """`function` of some tensors, or of the matching members of some tuples."""
    if isinstance(states[0], tuple | list):
        return tuple(function(*members) for members in zip(*states, strict=True))
    return function(*states)


class Recurrence(ABC):
    """Only `scan` is required; the other methods exist to be made faster."""

    @abstractmethod
    def scan(self, inputs: Inputs, state: States, sequences: Sequences) -> tuple[Tensor, States]:
        """Outputs for every token, and each sequence's final state."""

    def outputs(self, inputs: Inputs, state: States, sequences: Sequences) -> Tensor:
        return self.scan(inputs, state, sequences)[0]

    def step_in_place(self, inputs: Inputs, held: States, step: Step) -> Tensor | None:
        """The outputs of a cached step, in one pass that starts from the slots `held` and leaves
        there the states reached at `keep`; or None, to leave the step to `scan`."""
        return None

    def block_states(self, inputs: Inputs, sequences: Sequences, blocks: Sequences) -> States:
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
                entering.append(each(torch.zeros_like, following) if state is None else state)
                state = following
        return each(lambda *rows: torch.cat(rows), *entering)

    def clean_stream(
        self, inputs: Inputs, sequences: Sequences, blocks: Sequences
    ) -> tuple[States, Tensor]:
        """`block_states` and `outputs`, which one pass of a kernel may give together."""
        return self.block_states(inputs, sequences, blocks), self.outputs(inputs, None, sequences)


class LinearRecurrence(Recurrence):
    """A block multiplies the state by a decay and adds to it, so all blocks can run at once."""

    @abstractmethod
    def block_decays(self, inputs: Inputs, size: int) -> States:
        """What each block of `size` tokens multiplies the state by, over its leading axes."""

    def block_states(self, inputs: Inputs, sequences: Sequences, blocks: Sequences) -> States:
        size = blocks.longest
        added, decays = self.scan(inputs, None, blocks)[1], self.block_decays(inputs, size)
        if isinstance(added, Tensor) != isinstance(decays, Tensor):
            raise LongreachError(f"{type(self).__name__}.block_decays needs one tensor a state")
        pieces = Sequences(sequences.cu_seqlens // size, sequences.longest // size)
        return each(lambda new, decay: carry(new, decay, None, pieces)[0], added, decays)


def carry(
    added: Tensor, decay: Tensor, state: Tensor | None, pieces: Sequences
) -> tuple[Tensor, Tensor]:
    """S ← decay[k] · S + added[k], over the pieces k that each sequence was cut into.

    `added` is (K, ...), and `decay` has its leading axes. Returns the state entering each piece,
    and each sequence's last state.
    """
    if pick(added) == "triton":
        from longreach.ops.scans.kernel_segments import triton_carry

        return triton_carry(added, decay, state, pieces.cu_seqlens, False)
    # Pieces are few, so this reference is also the CPU's path.
    if state is None:
        state = added.new_zeros(pieces.count, *added.shape[1:])
    decay = decay.reshape(*decay.shape, *[1] * (added.ndim - decay.ndim))
    steps = list(zip(added, decay, strict=True))
    entering, finals = [], []
    for S, (start, end) in zip(state, pieces.spans(), strict=True):
        for added_k, decay_k in steps[start:end]:
            entering.append(S)
            S = torch.addcmul(added_k, decay_k, S)
        finals.append(S)
    return torch.stack(entering), torch.stack(finals)


def fits_in_place(step: Step, first: Tensor, *others: Tensor | None) -> bool:
    """Whether the in-place kernels, which have no gradients, can take this step and its tensors."""
    if step.history is None or torch.is_grad_enabled():
        return False
    short = step.sequences.longest <= SHORT
    return short if pick(first) == "triton" else loops_suit(first, *others)


def slot_layout(step: Step) -> tuple[Tensor, Tensor, Tensor]:
    """`cu_seqlens`, `slots` and `keep`, as those kernels take them."""
    assert step.history is not None
    return step.sequences.cu_seqlens, step.history.slots, step.history.keep


def run_cached(recurrence: Recurrence, inputs: Inputs, held: States, step: Step) -> Tensor:
    """Every token's output from the states in `held`, which advance by the kept tokens alone."""
    if (y := recurrence.step_in_place(inputs, held, step)) is not None:
        return y
    sequences, history = step.sequences, step.history
    assert history is not None
    slots = history.slots.long()
    initial = each(lambda rows: rows.index_select(0, slots), held)
    if history.keeps == "none":
        return recurrence.outputs(inputs, initial, sequences)
    if history.keeps == "all" or sequences.longest == 1:
        y, state = recurrence.scan(inputs, initial, sequences)
    else:
        y = recurrence.outputs(inputs, initial, sequences)
        # Cut each sequence in two at `keep`; the first parts end in the states to store.
        starts = sequences.cu_seqlens[:-1]
        cuts = torch.stack([starts, starts + history.keep], dim=1).flatten()
        parts = Sequences(torch.cat([cuts, sequences.cu_seqlens[-1:]]), sequences.longest)
        twice = each(lambda rows: rows.repeat_interleave(2, dim=0), initial)
        state = each(lambda rows: rows[::2], recurrence.scan(inputs, twice, parts)[1])
    found, needed = (each(lambda rows: tuple(rows.shape), states) for states in (state, initial))
    if found != needed:
        raise LongreachError(
            f"{type(recurrence).__name__}.scan returned states of shape {found}, but the "
            f"sequences and the declared Slot need {needed}"
        )

    def store(rows: Tensor, new: Tensor) -> None:
        if history.keeps == "some" and sequences.longest == 1:  # Each keeps all or nothing.
            kept = history.keep.bool().view(-1, *[1] * (new.ndim - 1))
            new = torch.where(kept, new, rows.index_select(0, slots))
        rows.index_copy_(0, slots, new.to(rows.dtype))

    each(store, held, state)
    return y


def run_two_streams(recurrence: Recurrence, inputs: Inputs, step: Step) -> Tensor:
    """Scan the clean stream, and each noised block from the clean state that enters its block."""
    clean, noised = zip(*(tensor.chunk(2) for tensor in inputs), strict=True)
    size = step.block_size
    blocks = Sequences.equal(step.tokens // (2 * size), size, step.positions.device)
    entering, y = recurrence.clean_stream(clean, step.sequences, blocks)
    return torch.cat([y, recurrence.outputs(noised, entering, blocks)])
