"""Decides who runs: admission, chunks of prefill, pages, preemption, and where snapshots fall.

Admission is first come, first served, and gives a request the pages for its prompt. It takes more
as it grows. When none are left, the latest request to arrive goes back to the head of the queue.
Nobody is overtaken for ever: half of each chunk is the oldest prefill's, and a request that was set
aside lets others pass only while an older one runs.
"""

from bisect import bisect_left, insort

import numpy as np

from longreach.engine.budget import CacheBudget
from longreach.engine.decoders import Decoder
from longreach.engine.prefixes import Match, PrefixStore, common_tokens, key_of, shortened
from longreach.engine.request import Request
from longreach.state.cache import PAGE_SIZE, pages_for

# A long prompt is often a document and then a question. Snapshots this far before its end bound
# what another question has to repeat by a small multiple of the first one's length.
_TAILS = (32, 128, 512, 2048)
# Snapshots at the ends of chunks divide a prompt into at most this many spans. With one after every
# chunk, a long prompt would evict those of all others.
_MOST_SPANS = 8
# A request waits for a prefill in progress if that saves it this many tokens.
_WORTH_WAITING = 256
# A boundary this near a prompt's end is that of its last message. What follows opens the reply, and
# a template may write that differently once the reply is history.
_OPENING = 64


class Scheduler:
    """A running request is `prefilling`, or else with the decoder."""

    def __init__(self, decoder: Decoder, budget: CacheBudget) -> None:
        self._cache, self._decoder, self._budget = decoder.cache, decoder, budget
        self.prefixes = PrefixStore(decoder.cache, budget)
        self.waiting: dict[int, Request] = {}
        self.running: dict[int, Request] = {}
        self.prefilling: dict[int, Request] = {}
        self._prefilling_keys: list[tuple[bytes, int]] = []  # sorted, with the requests' ids
        self._changed = False  # whether a request that had to wait might now be admitted

    def add(self, request: Request) -> None:
        request.prefill_end = self._decoder.prefill_end(len(request.prompt))
        request.key = key_of(request.prompt[: request.prefill_end], request.sampling.cache_salt)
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
                match = self.prefixes.match(request.key)
                if self._follows_another(request, match):
                    continue
            if not self._place(request, match, growing):
                if request.preempted and min(self.running, default=request.id) < request.id:
                    continue
                break
            if self._shares(request):
                insort(self._prefilling_keys, (request.key, request.id))
            self.running[request.id] = self.prefilling[request.id] = self.waiting.pop(request.id)
            admitted.append(request)
            growing += _may_grow(request)
        return admitted

    def chunks(self) -> list[tuple[Request, int]]:
        """The requests to prefill in this step, and by how much. Short prompts go first."""
        if not self.prefilling:
            return []
        room, chunks, block = self._budget.chunk_tokens, [], self._cache.spec.block_size
        oldest = next(iter(self.prefilling.values()))
        reserved = min(_until_pause(oldest), max(block, room // 2 // block * block))
        for request in sorted(self.prefilling.values(), key=lambda request: request.to_prefill):
            reserved *= request is not oldest
            if room > reserved:
                chunks.append((request, min(room - reserved, _until_pause(request))))
                room -= chunks[-1][1]
        return chunks

    def prefilled(self, request: Request) -> None:
        """Note that a chunk of the request has run."""
        length = request.sequence.length
        if length in request.cuts:
            key = shortened(request.key, length)
            self.prefixes.remember(key, request.sequence, request.main_cut)
            self._changed = True

    def start_decoding(self, request: Request) -> None:
        self._end_prefill(request)
        self._decoder.start(request, request.sequence.slot)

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

    def preempt(self) -> Request:
        """Set the latest request aside. No pass may be pending, so that its tokens are known."""
        request = self.running[max(id_ for id_, r in self.running.items() if not r.resumed)]
        self.remove(request, reusable=False)
        request.prompt, request.preempted = np.array(request.tokens, np.int64), True
        if request.scores_prompt:
            request.prompt_logprobs = []
        self.add(request)
        self.waiting = dict(sorted(self.waiting.items()))
        return request

    def remove(self, request: Request, reusable: bool) -> None:
        """Free what a request holds. A `reusable` state leaves a snapshot for the next turn."""
        self._changed = True
        if self.waiting.pop(request.id, None):
            return
        sequence = self.running.pop(request.id).sequence
        self._end_prefill(request)
        self._decoder.forget(request)
        if reusable and self._shares(request):
            key = key_of(request.tokens[: sequence.length], request.sampling.cache_salt)
            self.prefixes.remember(key, sequence, request.main_cut)
        self._cache.release(sequence)

    def _end_prefill(self, request: Request) -> None:
        if self.prefilling.pop(request.id, None) and self._shares(request):
            del self._prefilling_keys[bisect_left(self._prefilling_keys, (request.key, request.id))]

    def _shares(self, request: Request) -> bool:
        return self.prefixes.capacity > 0 and not request.resumed

    def _place(self, request: Request, match: Match, headroom: int) -> bool:
        cache, first_pass = self._cache, request.prefill_end + self._decoder.rows
        total = request.end if request.resumed else min(first_pass, request.end)
        needed = pages_for(total) - match.length // PAGE_SIZE + headroom if cache.paged else 0
        if not self.prefixes.free_pages(needed, match.snapshot):
            # With nothing running, only the snapshot's own pages can be in the way.
            alone = match.snapshot is not None and not self.running
            return alone and self._place(request, Match(), 0)
        request.sequence = self.prefixes.resume(match)
        cache.reserve(request.sequence, total - match.length)
        end = request.prefill_end
        last = max((cut for cut in request.cuts if end - _OPENING <= cut <= end), default=end)
        request.main_cut = last - last % cache.spec.block_size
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
        at = bisect_left(self._prefilling_keys, (request.key,))
        for key, id_ in self._prefilling_keys[max(0, at - 1) : at + 1]:
            other, common = self.prefilling[id_], common_tokens(key, request.key)
            common -= common % self._cache.spec.block_size
            worth = common in other.cuts or common >= match.length + _WORTH_WAITING
            if worth and common > max(other.sequence.length, match.length):
                other.cuts.add(common)
                return True
        return False


def _until_pause(request: Request) -> int:
    done = request.sequence.length
    return min([request.to_prefill, *(cut - done for cut in request.cuts if cut > done)])


def _may_grow(request: Request) -> bool:
    return request.end > len(request.sequence.pages) * PAGE_SIZE
