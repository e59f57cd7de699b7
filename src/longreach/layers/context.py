"""What a layer sees of the step, of its own storage, and of earlier blocks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from longreach.layers.recurrence import Recurrence
from longreach.state.step import History, Rows, Sequences, Step


@dataclass(frozen=True)
class Context:
    """One block's view of a step.

    `rows` is set from the block on after which only the wanted tokens matter. `shared` holds
    exports by name. `reports` takes scalars for the training metrics; those whose name ends in
    `_loss` are also added to the loss.
    """

    step: Step
    storage: Mapping[str, Tensor] = field(default_factory=dict)
    rows: Rows | None = None
    shared: dict[str, Any] = field(default_factory=dict)
    reports: dict[str, Tensor] = field(default_factory=dict)

    def wanted(self, x: Tensor) -> Tensor:
        """The rows of `x` that still matter; `x` itself if it has no others."""
        if self.rows is None or x.shape[0] == self.rows.index.shape[0]:
            return x
        return x.index_select(0, self.rows.index)

    def recur(self, recurrence: Recurrence, slot: str, *inputs: Tensor) -> Tensor:
        """Run a recurrence over per-token `inputs`, with its state in this layer's `slot`.

        This is all that a recurrent mixer needs for packing, caching, `keep` and diffusion.
        """
        step = self.step
        if step.history is not None:
            return _continue(recurrence, inputs, self.storage[slot], step.sequences, step.history)
        if not step.two_streams:
            return recurrence.outputs(inputs, None, step.sequences)
        clean, noised = zip(*(tensor.chunk(2) for tensor in inputs), strict=True)
        size = step.block_size
        blocks = Sequences.equal(step.tokens // (2 * size), size, step.positions.device)
        entering = recurrence.block_states(clean, step.sequences, blocks)
        streams = [
            recurrence.outputs(clean, None, step.sequences),
            recurrence.outputs(noised, entering, blocks),
        ]
        return torch.cat(streams)


def _continue(
    recurrence: Recurrence,
    inputs: tuple[Tensor, ...],
    held: Tensor,
    sequences: Sequences,
    history: History,
) -> Tensor:
    slots = history.slots.long()
    state = held.index_select(0, slots)
    if history.keeps == "none":
        return recurrence.outputs(inputs, state, sequences)
    if history.keeps == "all":
        y, state = recurrence.scan(inputs, state, sequences)
    else:
        y = recurrence.outputs(inputs, state, sequences)
        # Cut each sequence in two at `keep`; the first parts end in the states to store.
        starts = sequences.bounds[:-1]
        cuts = torch.stack([starts, starts + history.keep], dim=1).flatten()
        parts = Sequences(torch.cat([cuts, sequences.bounds[-1:]]), sequences.longest)
        state = recurrence.scan(inputs, state.repeat_interleave(2, dim=0), parts)[1][::2]
    held.index_copy_(0, slots, state.to(held.dtype))
    return y
