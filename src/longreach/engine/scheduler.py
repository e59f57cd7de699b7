"""Decides who runs: admission within the budget, chunks of prefill, and where snapshots fall.

A request is admitted with every page that it could come to need, so nothing that runs can run out
of memory or be preempted. Admission is first come, first served.
"""

import numpy as np

from longreach.engine.budget import Budget
from longreach.engine.prefixes import Match, PrefixStore, common_length
from longreach.engine.request import Request
from longreach.state import Cache
from longreach.state.cache import PAGE_SIZE, pages_for

# A long prompt is often a document and then a question. Snapshots this far before its end bound
# what another question has to repeat by a small multiple of the first one's length.
_TAILS = (32, 128, 512, 2048)
# Snapshots at the ends of chunks divide a prompt into at most this many spans. With one after every
# chunk, a long prompt would evict those of all others.
_MOST_SPANS = 8
# A request waits for a prefill in progress if that saves it this many tokens.
_WORTH_WAITING = 256


class Scheduler:
    def __init__(self, cache: Cache, budget: Budget) -> None:
        self._cache, self._budget = cache, budget
        self.prefixes = PrefixStore(cache, budget.snapshots)
        self.waiting: dict[int, Request] = {}
        self.running: dict[int, Request] = {}
        self._changed = False  # whether a request that had to wait might now be admitted

    def add(self, request: Request) -> None:
        self.waiting[request.id] = request
        self._changed = True

    def admit(self) -> list[Request]:
        """Give waiting requests their slots and pages, for as long as there is room."""
        admitted: list[Request] = []
        if not self._changed:
            return admitted
        self._changed = False
        for request in list(self.waiting.values()):
            if len(self.running) == self._budget.max_batch:
                break
            match = Match()
            if self._shares(request) and request.sampling.prompt_logprobs is None:
                match = self.prefixes.match(request.prompt[: request.prefill_end])
                if self._follows_another(request, match):
                    continue
            if not self._place(request, match):
                break
            self.running[request.id] = self.waiting.pop(request.id)
            admitted.append(request)
        return admitted

    def chunks(self) -> list[tuple[Request, int]]:
        """The requests to prefill in this step, and by how much. Short prompts go first."""
        room, chunks = self._budget.chunk_tokens, []
        unfinished = (request for request in self.running.values() if request.to_prefill)
        for request in sorted(unfinished, key=lambda request: request.to_prefill):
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

    def remove(self, request: Request, reusable: bool) -> None:
        """Free what a request holds. A `reusable` state leaves a snapshot for the next turn."""
        self._changed = True
        if self.waiting.pop(request.id, None):
            return
        sequence = self.running.pop(request.id).sequence
        if reusable and self._shares(request):
            self._cache.trim(sequence)
            self.prefixes.remember(np.array(request.tokens[: sequence.length]), sequence)
        self._cache.release(sequence)

    def _shares(self, request: Request) -> bool:
        return self.prefixes.capacity > 0 and not request.resumed

    def _place(self, request: Request, match: Match) -> bool:
        cache = self._cache
        total = request.end + -request.end % cache.spec.block_size
        needed = pages_for(total) - match.length // PAGE_SIZE if cache.paged else 0
        if not self.prefixes.free_pages(needed, spare=match.snapshot):
            # With nothing running, only the snapshot's own pages can be in the way.
            alone = match.snapshot is not None and not self.running
            return alone and self._place(request, Match())
        if match.snapshot:
            self.prefixes.touch(match.snapshot)
            request.sequence = cache.fork(match.snapshot.sequence, match.length)
        else:
            request.sequence = cache.open()
        cache.reserve(request.sequence, total - match.length)
        request.cached_tokens = match.length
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
        for other in self.running.values():
            if other.to_prefill and self._shares(other):
                common = common_length(other.prompt[: other.prefill_end], request.prompt)
                common = min(common, request.prefill_end)
                common -= common % self._cache.spec.block_size
                worth = common in other.cuts or common >= match.length + _WORTH_WAITING
                if worth and common > max(other.sequence.length, match.length):
                    other.cuts.add(common)
                    return True
        return False
