"""The queue in which a keep-window's most recent keys wait, oldest first.

A cached step puts each sequence's waiting keys before its new ones. To the contest, all of these
are new, and follow a history that is shorter by the queue.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.state.step import History, Sequences, Step


def through_queue(
    k: Tensor, v: Tensor, gates: Tensor, storage: Mapping[str, Tensor], step: Step
) -> tuple[Tensor, Tensor, Tensor, Sequences, History]:
    """Keys, values and gates (Hg, n) for the contest, and their layout. The queue moves on."""
    assert step.history is not None
    size, slots = storage["recent_keys"].shape[1], step.history.slots
    joined, waiting, sequences, history = step.derive(("queue", size), lambda: _plan(step, size))
    found = []
    for name, new in (("keys", k), ("values", v), ("gates", gates.T)):
        queue = storage[f"recent_{name}"]
        source = torch.cat([queue[slots].flatten(0, 1).to(new.dtype), new])
        found.append(source[joined])
        if history.keeps != "none":
            queue[slots] = source[waiting].to(queue.dtype)
    return found[0], found[1], found[2].T, sequences, history


def _plan(step: Step, size: int) -> tuple[Tensor, Tensor, Sequences, History]:
    """Where the contest's keys and the next queues lie, among all queues and then all new keys."""
    history, sequences, count = step.history, step.sequences, step.sequences.count
    assert history is not None
    starts, device = sequences.cu_seqlens, step.positions.device
    filled, last = history.lengths.clamp(max=size), count * size + step.tokens - 1

    def place(owner: Tensor, offset: Tensor) -> Tensor:
        new = count * size + starts[owner] + offset - filled[owner]
        return torch.where(offset < filled[owner], owner * size + offset, new).clamp(max=last)

    lengths = (starts.diff() + filled).where(starts.diff() > 0, 0)
    joined = Sequences(F.pad(lengths.cumsum(0), (1, 0)).int(), sequences.longest + size)
    leaving = (filled + history.keep - size).clamp(min=0)
    owner, offset = torch.arange(count, device=device)[:, None], torch.arange(size, device=device)
    moved = place(owner, leaving[:, None] + offset)
    waiting = moved.where(offset < (filled + history.keep)[:, None], owner * size + offset)
    shorter = replace(history, lengths=history.lengths - filled, keep=leaving)
    return place(*joined.locate(last + 1)), waiting, joined, shorter
