"""Decides who runs: admission, chunks of prefill, pages, preemption, and where snapshots fall.

Admission is first come, first served, and gives a request the pages for its prompt. It takes more
as it grows. When none are left, the latest request to arrive goes back to the head of the queue.

A recurrent state cannot be cut back to an earlier token, so a prefix is reusable only where a
snapshot was taken. A snapshot is a forked sequence: a slot of its own, and shared pages.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from longreach.engine.budget import CacheBudget
from longreach.engine.decoders import Decoder
from longreach.engine.request import Request
from longreach.state.cache import PAGE_SIZE, Cache, CachedSequence, pages_for

# A long prompt is often a document and then a question. Snapshots this far before its end bound
# what another question has to repeat by a small multiple of the first one's length.
_TAILS = (32, 128, 512, 2048)
# Snapshots at the ends of chunks divide a prompt into at most this many spans. With one after every
# chunk, a long prompt would evict those of all others.
_MOST_SPANS = 8
# A request waits for a prefill in progress if that saves it this many tokens.
_WORTH_WAITING = 256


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


class Scheduler:
    """A running request is `prefilling`, or else with the decoder."""

    def __init__(self, decoder: Decoder, budget: CacheBudget) -> None:
        self._cache, self._decoder, self._budget = decoder.cache, decoder, budget
        self.prefixes = PrefixStore(decoder.cache, budget.snapshots)
        self.waiting: dict[int, Request] = {}
        self.running: dict[int, Request] = {}
        self.prefilling: dict[int, Request] = {}
        self._changed = False  # whether a request that had to wait might now be admitted

    def add(self, request: Request) -> None:
        request.prefill_end = self._decoder.prefill_end(len(request.prompt))
        self.waiting[request.id] = request
        self._changed = True

    def admit(self) -> list[Request]:
        """Give waiting requests their slots and pages, for as long as there is room."""
        admitted: list[Request] = []
        if not (self._changed and self.waiting):
            return admitted
        # A page is left for each request that may yet grow, lest a new one be preempted at once.
        self._changed, growing = False, sum(map(_may_grow, self.running.values()))
        for request in list(self.waiting.values()):
            if len(self.running) == self._budget.max_batch:
                break
            match = Match()
            if self._shares(request) and not request.scores_prompt:
                match = self.prefixes.match(request.prompt[: request.prefill_end])
                if self._follows_another(request, match):
                    continue
            if not self._place(request, match, growing):
                break
            self.running[request.id] = self.prefilling[request.id] = self.waiting.pop(request.id)
            admitted.append(request)
            growing += _may_grow(request)
        return admitted

    def chunks(self) -> list[tuple[Request, int]]:
        """The requests to prefill in this step, and by how much. Short prompts go first."""
        room, chunks = self._budget.chunk_tokens, []
        for request in sorted(self.prefilling.values(), key=lambda request: request.to_prefill):
            if room:
                done = request.sequence.length
                count = min(room, request.to_prefill, *(c - done for c in request.cuts if c > done))
                chunks.append((request, count))
                room -= count
        return chunks

    def prefilled(self, request: Request) -> None:
        """Note that a chunk of the request has run."""
        length = request.sequence.length
        if length in request.cuts:
            self.prefixes.remember(request.prompt[:length], request.sequence)
            self._changed = True

    def start_decoding(self, request: Request) -> None:
        self._decoder.start(request, self.prefilling.pop(request.id).sequence.slot)

    def make_room(self) -> bool:
        """Give each decoding request the pages that its next pass could fill, if it can."""
        cache, decoder, slots = self._cache, self._decoder, self._decoder.slots
        for slot in slots[-cache.lengths[slots] % PAGE_SIZE < decoder.rows].tolist():
            request = decoder.requests[slot]
            tokens = min(decoder.rows, request.end - request.sequence.length)
            if not self.prefixes.free_pages(cache.pages_needed(request.sequence, tokens)):
                return False
            cache.reserve(request.sequence, tokens)
        return True

    def preempt(self) -> None:
        """Set the latest request aside. No pass may be pending, so that its tokens are known."""
        request = self.running[max(id_ for id_, r in self.running.items() if not r.resumed)]
        self.remove(request, reusable=False)
        request.prompt, request.prompt_logprobs = np.array(request.tokens, np.int64), []
        request.preempted = True
        self.add(request)
        self.waiting = dict(sorted(self.waiting.items()))

    def remove(self, request: Request, reusable: bool) -> None:
        """Free what a request holds. A `reusable` state leaves a snapshot for the next turn."""
        self._changed = True
        if self.waiting.pop(request.id, None):
            return
        sequence = self.running.pop(request.id).sequence
        self.prefilling.pop(request.id, None)
        self._decoder.forget(request)
        if reusable and self._shares(request):
            self._cache.trim(sequence)
            self.prefixes.remember(np.array(request.tokens[: sequence.length]), sequence)
        self._cache.release(sequence)

    def _shares(self, request: Request) -> bool:
        return self.prefixes.capacity > 0 and not request.resumed

    def _place(self, request: Request, match: Match, headroom: int) -> bool:
        cache, first_pass = self._cache, request.prefill_end + self._decoder.rows
        total = request.end if request.resumed else min(first_pass, request.end)
        needed = pages_for(total) - match.length // PAGE_SIZE + headroom if cache.paged else 0
        if not self.prefixes.free_pages(needed, spare=match.snapshot):
            # With nothing running, only the snapshot's own pages can be in the way.
            alone = match.snapshot is not None and not self.running
            return alone and self._place(request, Match(), 0)
        if match.snapshot:
            self.prefixes.touch(match.snapshot)
            request.sequence = cache.fork(match.snapshot.sequence, match.length)
        else:
            request.sequence = cache.open()
        cache.reserve(request.sequence, total - match.length)
        request.cuts = self._cuts(request, match) if self._shares(request) else set()
        return True

    def _cuts(self, request: Request, match: Match) -> set[int]:
        """The lengths at which the request's prefill pauses for a snapshot."""
        end, chunk = request.prefill_end, self._budget.chunk_tokens
        if self.prefixes.divisible:
            return {end}
        spacing = chunk * (1 + end // (chunk * _MOST_SPANS))
        cuts = {*request.cuts, *range(spacing, end, spacing), end}
        cuts.update(end - tail for tail in _TAILS if 8 * tail <= end - match.length)
        if match.common >= match.length + PAGE_SIZE:
            cuts.add(match.common)  # where an earlier prompt parted from this one
        return {cut - cut % self._cache.spec.block_size for cut in cuts if cut <= end}

    def _follows_another(self, request: Request, match: Match) -> bool:
        """Whether a running prefill is about to reach a prefix of this prompt, and will save it."""
        for other in self.prefilling.values():
            if self._shares(other):
                common = common_length(other.prompt[: other.prefill_end], request.prompt)
                common = min(common, request.prefill_end)
                common -= common % self._cache.spec.block_size
                worth = common in other.cuts or common >= match.length + _WORTH_WAITING
                if worth and common > max(other.sequence.length, match.length):
                    other.cuts.add(common)
                    return True
        return False


def _may_grow(request: Request) -> bool:
    return request.end > len(request.sequence.pages) * PAGE_SIZE
