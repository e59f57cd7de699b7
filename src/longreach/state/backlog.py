"""Tokens that are committed, but not yet added to their Mamba-2 states.

    Sₜ = exp(aₜ) Sₜ₋₁ + uₜ Bₜᵀ        S: (H, P, N); u: (H, P); B: (G, N); a: (H,)

A large batch spends its pass on reading and writing S, and a token's u, B and a are a hundredth of
its size. So a pass may store only those, and write S at every `PERIOD`-th token. Passes in between
repeat the waiting updates in registers, which gives the same bits. Whatever else reads a slot has
the cache `settle` it first, so no snapshot, saved state or other kind of step meets a backlog.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from longreach.spec.mamba import Mamba2
from longreach.spec.model import ModelSpec, Parallel

PERIOD = 4
_LEAST_BYTES = 2**24  # Of a layer's states in a pass. Fewer do not repay another kernel.


class Stack(NamedTuple):
    """Layers of one shape: their `states`, how many elements after the first's each begins, and
    their `updates` (layers, slots, PERIOD − 1, u | B | a)."""

    states: list[Tensor]
    offsets: Tensor
    updates: Tensor
    groups: int


class Backlog:
    """The `counts` of tokens that wait in each slot, and the `updates` of each state tensor.

    `apply` adds a stack's updates to its states, given rows of a slot and its count.
    """

    def __init__(
        self, spec: ModelSpec, storage: Sequence[Mapping[str, Tensor]], slots: int,
        apply: Callable[[Stack, ndarray], None],
    ) -> None:  # fmt: skip
        self.counts, self._apply = np.zeros(slots, np.int32), apply
        self.least_batch = least_batch(spec)
        self.updates: dict[Tensor, Tensor] = {}
        self._stacks = []
        alike = defaultdict(list)
        for index, name, mixer in _mixers(spec):
            states = storage[index][name]
            alike[states.shape, mixer.groups, _width(mixer)].append(states)
        for (_, groups, width), layers in alike.items():
            first = layers[0]
            offsets = [(held.data_ptr() - first.data_ptr()) // first.itemsize for held in layers]
            updates = first.new_zeros(len(layers), slots, PERIOD - 1, width)
            self.updates.update(zip(layers, updates, strict=True))
            self._stacks.append(
                Stack(layers, torch.tensor(offsets, device=first.device), updates, groups)
            )

    def advance(self, slots: ndarray) -> None:
        """Note that a pass gave each of these slots a token."""
        self.counts[slots] = (self.counts[slots] + 1) % PERIOD

    def settle(self, slots: ndarray) -> None:
        if len(behind := slots[self.counts[slots] > 0]):
            for stack in self._stacks:
                self._apply(stack, np.stack([behind, self.counts[behind]], 1))
            self.counts[behind] = 0


def least_batch(spec: ModelSpec) -> float:
    """The smallest batch that gains from a backlog. Without such states it is infinite."""
    sizes = [4 * mixer.scan_width * mixer.state for *_, mixer in _mixers(spec)]
    return _LEAST_BYTES / fmean(sizes) if sizes and spec.block_size == 1 else np.inf


def backlog_bytes(spec: ModelSpec) -> int:
    """Of one slot."""
    return sum(4 * (PERIOD - 1) * _width(mixer) for *_, mixer in _mixers(spec))


def _width(mixer: Mamba2) -> int:
    width = mixer.scan_width + mixer.groups * mixer.state + mixer.heads
    return width + -width % 4  # Rows stay aligned to 16 bytes.


def _mixers(spec: ModelSpec) -> list[tuple[int, str, Mamba2]]:
    """Each with its block, and the name of its state there."""
    found: list[tuple[int, str, object]] = []
    for index, block in enumerate(spec.blocks):
        if isinstance(block.mixer, Parallel):
            found += [(index, f"{n}.ssm", mixer) for n, mixer in enumerate(block.mixer.mixers)]
        else:
            found.append((index, "ssm", block.mixer))
    return [(index, name, mixer) for index, name, mixer in found if type(mixer) is Mamba2]
