"""Snapshots of the prefixes that later prompts may share, and which go when memory is short.

A recurrent state cannot be cut back to an earlier token, so a prefix is reusable only where a
snapshot was taken: a copy of the sequence's slot, and a share in its pages. Each conversation has
one *main* snapshot, from which its next turn can surely go on. The others, *spares*, go first.
"""

from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from random import Random
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longreach.engine.budget import CacheBudget
from longreach.state.cache import Cache, CachedSequence

_SALT_BYTES, _TOKEN_BYTES = 32, 4
_MOST_KEY_BYTES = 1 << 28


def key_of(tokens: Sequence[int] | np.ndarray, salt: str | None) -> bytes:
    """Among sorted keys, the one that shares the most tokens with another is its neighbour."""
    return sha256(ascii(salt).encode()).digest() + np.asarray(tokens, np.uint32).tobytes()


def shortened(key: bytes, tokens: int) -> bytes:
    return key[: _SALT_BYTES + _TOKEN_BYTES * tokens]


def common_tokens(first: bytes, second: bytes) -> int:
    count = min(len(first), len(second)) // _TOKEN_BYTES
    differs = np.frombuffer(first, np.uint32, count) != np.frombuffer(second, np.uint32, count)
    return max(0, (int(differs.argmax()) if differs.any() else count) - _SALT_BYTES // _TOKEN_BYTES)


@dataclass(eq=False)
class Snapshot:
    """`used` is when it was last made or hit, on a clock that counts admitted requests. A prompt
    that shares its first `own` tokens is taken for the same conversation."""

    key: bytes
    length: int
    pages: list[int]
    state: Tensor | None
    used: int
    own: int
    hits: int = 0


class Match(NamedTuple):
    """`snapshot` serves the first `length` tokens; some snapshot agrees on the first `common`."""

    snapshot: Snapshot | None = None
    length: int = 0
    common: int = 0


class PrefixStore:
    """The device holds the latest `budget.snapshots` states; older main ones move to the host."""

    def __init__(self, cache: Cache, budget: CacheBudget) -> None:
        self._cache, self._device_capacity = cache, budget.snapshots
        self.capacity = budget.snapshots + budget.host_snapshots
        # Keys and values alone can be cut back to any block.
        self.divisible = cache.spec.slot_bytes() == 0
        self._snapshots: dict[bytes, Snapshot] = {}
        self._keys: list[bytes] = []
        self._key_bytes = 0
        # Each with the least recently used first.
        self._main: OrderedDict[Snapshot, None] = OrderedDict()
        self._spare: OrderedDict[Snapshot, None] = OrderedDict()
        self._on_device: OrderedDict[Snapshot, None] = OrderedDict()
        self._clock, self._random = 0, Random(0)
        self._absences: deque[int] = deque(maxlen=16)  # of the conversations that last came back
        self._copies = torch.cuda.Stream(cache.device) if cache.device.type == "cuda" else None

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def on_host(self) -> int:
        return len(self) - len(self._on_device)

    def match(self, key: bytes) -> Match:
        at = bisect_left(self._keys, key)
        near = [(common_tokens(key, other), other) for other in self._keys[max(0, at - 1) : at + 1]]
        common, nearest = max(near, default=(0, b""))
        if not (common := common - common % self._cache.spec.block_size):
            return Match()
        if self.divisible:
            return Match(self._snapshots[nearest], common, common)
        best = next(self._prefixes_of(key), None)
        return Match(best, best.length if best else 0, common)

    def resume(self, match: Match) -> CachedSequence:
        """A new sequence with the matched tokens, if there are any."""
        self._clock += 1
        if not (snapshot := match.snapshot):
            return self._cache.open()
        if match.length >= snapshot.own:
            if not snapshot.hits:
                self._absences.append(self._clock - snapshot.used)
            snapshot.hits += 1
            # Keys and values that part from the new prompt are superseded by its own snapshot.
            self._touch(snapshot, main=match.length == snapshot.length)
        if self._copies and snapshot not in self._on_device:
            torch.cuda.current_stream().wait_stream(self._copies)
        return self._cache.resume(match.length, snapshot.pages, snapshot.state)

    def remember(self, key: bytes, sequence: CachedSequence, main_cut: int) -> None:
        """Take a snapshot of `sequence`, which has committed the tokens of `key`."""
        if not self.capacity or not sequence.length:
            return
        match, main = self.match(key), self.divisible or sequence.length == main_cut
        if match.snapshot and match.length == sequence.length:
            self._touch(match.snapshot, main or match.snapshot in self._main)
            return
        for earlier in list(self._prefixes_of(key)) if main else ():
            if self.divisible:
                self._evict(earlier)
            elif earlier.hits < 2:  # One that several prompts went on from is not a mere turn.
                self._main.pop(earlier, None)
                self._spare.setdefault(earlier)
        while self and (len(self) >= self.capacity or self._key_bytes > _MOST_KEY_BYTES):
            self._evict(self._victim())
        own = min(main_cut, sequence.length)
        snapshot = Snapshot(key, sequence.length, *self._cache.save(sequence), self._clock, own)
        insort(self._keys, key)
        self._snapshots[key], self._on_device[snapshot] = snapshot, None
        self._key_bytes += len(key)
        self._touch(snapshot, main)
        if len(self._on_device) > self._device_capacity:
            self._move_to_host(next(iter(self._on_device)))

    def free_pages(self, count: int, needed: Snapshot | None = None) -> bool:
        """Evict all but `needed` until `count` pages are free; evict none if that is futile."""
        cache = self._cache
        if len(cache.free_pages) >= count:
            return True
        if cache.spare_pages(needed.pages if needed else ()) < count:
            return False
        kind = self._main if needed in self._main else self._spare
        if needed:
            del kind[needed]
        while len(cache.free_pages) < count:
            self._evict(self._victim())
        if needed:
            kind[needed] = None
        return True

    def clear(self) -> None:
        for key in self._keys[::-1]:
            self._evict(self._snapshots[key])
        self._absences.clear()

    def _prefixes_of(self, key: bytes) -> Iterator[Snapshot]:
        """Longest first."""
        while at := bisect_right(self._keys, key):
            before = self._keys[at - 1]
            if key.startswith(before):
                yield self._snapshots[before]
                key = before[:-_TOKEN_BYTES]
            elif common := common_tokens(key, before):
                key = shortened(key, common)
            else:
                return

    def _victim(self) -> Snapshot:
        """When more conversations take turns than fit, the least recently used is the next to come
        back, and evicting it would leave nothing to reuse. So while the oldest is still expected,
        the newest goes. Otherwise any but the newest quarter does, at random."""
        main, spare = self._main, self._spare
        idle = self._clock - next(iter(main)).used if main else 0
        expected = len(self._absences) >= 4 and idle <= 1.25 * median(self._absences)
        if spare and (expected or len(spare) > len(main) // 8):
            return next(iter(spare))
        if expected:
            return next(reversed(main))
        return next(islice(main, self._random.randrange(max(1, 3 * len(main) // 4)), None))

    def _touch(self, snapshot: Snapshot, main: bool) -> None:
        snapshot.used = self._clock
        self._main.pop(snapshot, None)
        self._spare.pop(snapshot, None)
        (self._main if main else self._spare)[snapshot] = None
        if snapshot in self._on_device:
            self._on_device.move_to_end(snapshot)

    def _move_to_host(self, snapshot: Snapshot) -> None:
        """The copy goes to pinned memory, beside the passes. A spare one is not worth it."""
        if snapshot in self._spare:
            self._evict(snapshot)
            return
        del self._on_device[snapshot]
        if self._copies and (state := snapshot.state) is not None:
            self._copies.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._copies):
                snapshot.state = state.to("cpu", non_blocking=True)
            state.record_stream(self._copies)

    def _evict(self, snapshot: Snapshot) -> None:
        del self._snapshots[snapshot.key], self._keys[bisect_left(self._keys, snapshot.key)]
        for order in (self._main, self._spare, self._on_device):
            order.pop(snapshot, None)
        self._key_bytes -= len(snapshot.key)
        self._cache.discard(snapshot.pages)
