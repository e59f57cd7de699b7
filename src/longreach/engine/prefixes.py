"""Prefix reuse for recurrent state.

A recurrent state cannot be cut back to an earlier token, so a prefix is reusable only where a
snapshot was taken. A snapshot is a forked sequence: a slot of its own, and shared pages.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from longreach.state import Cache, CachedSequence


@dataclass(eq=False)
class Snapshot:
    tokens: np.ndarray
    sequence: CachedSequence


class Match(NamedTuple):
    """`snapshot` serves the first `length` tokens; some snapshot agrees on the first `common`."""

    snapshot: Snapshot | None = None
    length: int = 0
    common: int = 0


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


class PrefixStore:
    """At most `capacity` snapshots, least recently used first."""

    def __init__(self, cache: Cache, capacity: int) -> None:
        self._cache, self.capacity = cache, capacity
        # Keys and values alone can be cut back to any block.
        self.divisible = cache.spec.slot_bytes() == 0
        self.snapshots: list[Snapshot] = []

    def match(self, tokens: np.ndarray) -> Match:
        best, longest, furthest = None, 0, 0
        for snapshot in self.snapshots:
            # One token shows that most snapshots cannot do better than the best so far.
            reaches = longest < min(len(snapshot.tokens), len(tokens))
            if not reaches or snapshot.tokens[longest] != tokens[longest]:
                continue
            common = common_length(snapshot.tokens, tokens)
            common -= common % self._cache.spec.block_size
            furthest = max(furthest, common)
            if common > longest and (self.divisible or common == len(snapshot.tokens)):
                best, longest = snapshot, common
        return Match(best, longest, furthest)

    def touch(self, snapshot: Snapshot) -> None:
        self.snapshots.remove(snapshot)
        self.snapshots.append(snapshot)

    def remember(self, tokens: np.ndarray, sequence: CachedSequence) -> None:
        """Take a snapshot of `sequence`, which has committed `tokens`, if there can be room."""
        if not self.capacity or not len(tokens):
            return
        match = self.match(tokens)
        if match.snapshot and match.length == len(tokens):
            self.touch(match.snapshot)
            return
        if len(self.snapshots) == self.capacity:
            self._cache.release(self.snapshots.pop(0).sequence)
        if self.free_pages(self._cache.pages_to_fork(sequence.length)):
            self.snapshots.append(Snapshot(tokens, self._cache.fork(sequence)))

    def free_pages(self, count: int, spare: Snapshot | None = None) -> bool:
        """Evict all but `spare` until `count` pages are free; evict none if that is futile."""
        cache = self._cache
        if len(cache.free_pages) >= count:
            return True
        victims = [snapshot for snapshot in self.snapshots if snapshot is not spare]
        if len(cache.free_pages) + cache.held_only_by([v.sequence for v in victims]) < count:
            return False
        while len(cache.free_pages) < count:
            self.snapshots.remove(victims[0])
            cache.release(victims.pop(0).sequence)
        return True

    def clear(self) -> None:
        while self.snapshots:
            self._cache.release(self.snapshots.pop().sequence)
