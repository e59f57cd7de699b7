"""The queue in which a keep-window's most recent keys wait, oldest first.

A cached step puts each sequence's waiting keys before its new ones. To the contest, all of these
are new, and follow a history that is shorter by the queue.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from longreach.ops.backend import pick
from longreach.state.step import History, Sequences, Step


def through_queue(
    k: Tensor, v: Tensor, gates: Tensor, storage: Mapping[str, Tensor], step: Step
) -> tuple[Tensor, Tensor, Tensor, Sequences, History]:
    """Keys, values and gates (Hg, n) for the contest, and their layout. The queue moves on."""
    history = step.history
    assert history is not None
    queues = [storage[f"recent_{name}"] for name in ("keys", "values", "gates")]
    size, slots, commits = queues[0].shape[1], history.slots, history.keeps != "none"
    joined, shorter = step.derive(("queue", size), lambda: _layout(step.sequences, history, size))
    if pick(k) == "triton":
        from longreach.ops.gated_attention.kernel_recent import advance_queue

        k, v, gates = advance_queue(
            k, v, gates.T, queues[0], queues[1], queues[2], slots, history.lengths, history.keep,
            step.sequences.cu_seqlens, joined.cu_seqlens, joined.longest, commits,
        )  # fmt: skip
        return k, v, gates, joined, shorter
    contest, waiting = step.derive(("places", size), lambda: _places(step, history, joined, size))
    found = []
    for queue, new in zip(queues, (k, v, gates.T), strict=True):
        source = torch.cat([queue[slots].flatten(0, 1).to(new.dtype), new])
        found.append(source[contest])
        if commits:
            queue[slots] = source[waiting].to(queue.dtype)
    return found[0], found[1], found[2].T, joined, shorter


def _layout(sequences: Sequences, history: History, size: int) -> tuple[Sequences, History]:
    """The contest's sequences and history. It keeps the keys that leave the queue."""
    filled, counts = history.lengths.clamp(max=size), sequences.cu_seqlens.diff()
    lengths = (counts + filled).where(counts > 0, 0)
    joined = Sequences(F.pad(lengths.cumsum(0), (1, 0)).int(), sequences.longest + size)
    leaving = (filled + history.keep - size).clamp(min=0)
    return joined, replace(history, lengths=history.lengths - filled, keep=leaving)


def _places(step: Step, history: History, joined: Sequences, size: int) -> tuple[Tensor, Tensor]:
    """Where the contest's keys and the next queues lie, among all queues and then all new keys."""
    starts, count, device = step.sequences.cu_seqlens, joined.count, step.positions.device
    filled, last = history.lengths.clamp(max=size), count * size + step.tokens - 1

    def place(owner: Tensor, offset: Tensor) -> Tensor:
        new = count * size + starts[owner] + offset - filled[owner]
        return torch.where(offset < filled[owner], owner * size + offset, new).clamp(max=last)

    end = (filled + history.keep)[:, None]
    owner, offset = torch.arange(count, device=device)[:, None], torch.arange(size, device=device)
    moved = place(owner, (end - size).clamp(min=0) + offset)
    return place(*joined.locate(last + 1)), moved.where(offset < end, owner * size + offset)
