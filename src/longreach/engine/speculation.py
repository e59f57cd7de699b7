"""Speculative decoding: guess at the next tokens, and verify the guesses in one pass.

Every position is sampled with its own key, drafted or not, and a draft is accepted if it is that
sample. So drafts change how many passes an output takes, and never the output.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import median
from time import perf_counter

from numpy import ndarray

from longreach.engine.budget import CacheBudget
from longreach.engine.decoders import Decoder, Outcomes, PassShape, Scores, decoder_for
from longreach.engine.request import Request, Totals
from longreach.engine.runner import Runner
from longreach.errors import LongreachError
from longreach.network import Network
from longreach.state import Cache, CachedSequence

# Beyond this many tokens a pass is bound by arithmetic, and wrong drafts are no longer free.
_FREE_TOKENS = 320
# The length of a match, and roughly the chance that one more token of it is right.
_NGRAMS = ((2, 0.3), (3, 0.5), (6, 0.75), (12, 0.9), (24, 0.97))
_LOOK_EVERY = 4  # plain passes
# Starting must promise this many passes: it drains the pipeline, and ends with a wasted wide pass.
_START_GAIN = 0.5


def check_draft(network: Network, draft: object, limit: int) -> None:
    if decoder_for(network.spec) is not Decoder:
        raise LongreachError("speculative decoding is for autoregressive models")
    if draft == "ngram":
        return
    if not isinstance(draft, Network):
        raise LongreachError(f"draft must be 'ngram' or a model, got {draft!r:.60}")
    if decoder_for(draft.spec) is not Decoder or draft.device != network.device:
        raise LongreachError("a draft model must be autoregressive, and on its target's device")
    if draft.spec.vocab_size < limit:
        raise LongreachError(
            f"the draft model has {draft.spec.vocab_size} token ids, and its target {limit}"
        )


class Ledger:
    """What drafting has gained, in plain passes, by the clock. It may go on only while in credit.

    Plain passes earn a little, which pays for trying again, and bounds what drafting can lose. A
    draft model's prefill is a debt, which falls due only when drafting stops: until then it may
    yet pay off.
    """

    _TIMED = 5  # passes of each kind, whose median counts
    _RETIMED = 1024  # passes of one kind in a row, after which the other's times are stale
    _DISTURBED = 2  # passes that may still wait for a GPU to finish other work
    _ALLOWANCE, _OPENING, _MOST = 0.015, 4.0, 32.0
    _USUAL_COST = 1.7

    def __init__(self) -> None:
        self.credit, self._debt = self._OPENING, 0.0
        self._seconds: dict[tuple[bool, int], deque[float]] = defaultdict(
            lambda: deque(maxlen=self._TIMED)
        )
        self._timing: deque[float] | None = None  # where the running pass's time goes
        self._began = 0.0
        self._unit = 0.0  # a plain pass's seconds, if the running one includes a prefill
        self._untimed = 0  # coming passes
        self._drafting, self._in_a_row = False, 0

    def lap(self) -> None:
        """A pass lasts until the next is planned."""
        now = perf_counter()
        if self._unit:  # The limit forgives a prefill that had to compile.
            self._debt = min(self._debt + max(0, (now - self._began) / self._unit - 1), self._MOST)
        if self._timing is not None:
            self._timing.append(now - self._began)
        self._timing, self._began, self._unit = None, now, 0.0

    def interrupt(self) -> None:
        """Other work or a pause has come between passes, and must not count as their time."""
        self._timing, self._unit, self._untimed = None, 0.0, self._DISTURBED

    def borrow(self, size: int) -> None:
        """The running pass includes a draft model's prefill."""
        self._unit = median(self._seconds[False, size.bit_length()] or [0.0])

    def begin(self, drafting: bool, size: int) -> None:
        self._timing = None if self._untimed else self._seconds[drafting, size.bit_length()]
        self._untimed = max(0, self._untimed - 1)
        self._in_a_row = self._in_a_row + 1 if drafting == self._drafting else 1
        self._drafting = drafting
        if self._in_a_row % self._RETIMED == 0:  # An unluckily long time must not last for ever.
            self._seconds[not drafting, size.bit_length()].clear()
        if not drafting:
            self.add(self._ALLOWANCE)

    def add(self, passes: float) -> None:
        self.credit += passes
        repaid = self._debt if self.credit <= 0 else min(self._debt, self.credit - self._MOST)
        if repaid > 0:
            self.credit, self._debt = self.credit - repaid, self._debt - repaid
        self.credit = min(self.credit, self._MOST)

    def settle(self, tokens: float, size: int) -> None:
        """Count a pass that gave each request that many tokens. A guessed cost earns nothing."""
        gain = tokens - self.cost(size)
        self.add(gain if self._measured(size) else min(gain, 0))

    def cost(self, size: int) -> float:
        """Of a pass with drafts, for a batch of about this size."""
        plain, drafting = (self._seconds[kind, size.bit_length()] for kind in (False, True))
        return median(drafting) / median(plain) if self._measured(size) else self._USUAL_COST

    def must_time_plain(self, size: int) -> bool:
        return len(self._seconds[False, size.bit_length()]) < self._TIMED

    def _measured(self, size: int) -> bool:
        return not self.must_time_plain(size) and len(self._seconds[True, size.bit_length()]) >= 3


class SpeculativeDecoder(Decoder):
    """Verifies up to `drafts` tokens a pass. It finds where the last few tokens last occurred, and
    guesses that what followed comes again.

    While that promises too little, it plans ahead as a plain decoder does, and keeps looking.
    """

    def __init__(self, cache: Cache, drafts: int, totals: Totals) -> None:
        super().__init__(cache, drafts + 1, 2 * drafts + 1)
        self._ledger, self._planned = Ledger(), 0
        self._totals = totals
        # One character a token, so that the search is `str.rfind`.
        self._texts: dict[int, str] = {}

    def start(self, request: Request, slot: int) -> None:
        super().start(request, slot)
        self.interrupt()  # The engine may have been idle.

    def forget(self, request: Request) -> None:
        super().forget(request)
        self._texts.pop(request.id, None)

    def interrupt(self) -> None:
        self._ledger.interrupt()

    def propose(self, requests: Sequence[Request], count: int) -> list[list[int]]:
        """Up to `count` tokens to follow each request's."""
        return [self._continuation(request, count)[0] for request in requests]

    def plan(self) -> ndarray:
        ledger, size = self._ledger, len(self.requests)
        ledger.lap()
        self._planned += 1
        if self.plans_ahead:  # A pass may be pending, so this one cannot have drafts yet.
            self.plans_ahead = bool(self._planned % _LOOK_EVERY) or not self._pays(_START_GAIN)
            ledger.begin(False, size)
            return super().plan()
        requests, pays = list(self.requests.values()), self._pays(0)
        feeds = [request.tokens[request.sequence.length :].tolist() for request in requests]
        accepted = [len(ids) for ids in feeds]
        if not pays and max(accepted) == 1:
            self.table["ids"][self.slots], self.plans_ahead = feeds, True
            ledger.begin(False, size)
            return super().plan()
        if pays:
            proposals = self.propose(requests, self.rows - 1)
            for ids, request, drafts in zip(feeds, requests, proposals, strict=True):
                ids += drafts[: request.takes_drafts * (request.end - len(request.tokens) - 1)]
        batch = self.batch(list(self.requests), feeds, accepted)
        batch["first"] -= 1
        if (batch["count"] > batch["keep"]).any():
            ledger.begin(True, size)
        return batch

    def drafts(self, batch: ndarray) -> dict[int, list[int]]:
        rows = (batch["count"] > batch["keep"]).nonzero()[0].tolist()
        return {r: batch["ids"][r, batch["keep"][r] : batch["count"][r]].tolist() for r in rows}

    def batch(self, slots: list[int], feeds: list[list[int]], keep: list[int]) -> ndarray:
        """A batch that samples after the tokens that it keeps."""
        batch = self._take(slots)
        batch["routine"] = False
        batch["ids"] = [ids + [0] * (self.width - len(ids)) for ids in feeds]
        batch["count"], batch["keep"], batch["first"] = [len(ids) for ids in feeds], keep, keep
        return batch

    def shapes(self, size: int) -> list[PassShape]:
        return [*super().shapes(size), PassShape((self.width,) * size, self.rows, "some")]

    def read(self, batch: ndarray, tokens: ndarray, scores: Scores) -> Outcomes:
        columns = (batch["id"], batch["ids"], batch["keep"], batch["count"], tokens)
        outcomes = []
        for id_, fed, keep, count, samples in zip(*(c.tolist() for c in columns), strict=True):
            right = 0
            while keep + right < count and fed[keep + right] == samples[right]:
                right += 1
            self._totals.drafted_tokens += count - keep
            self._totals.accepted_tokens += right
            outcomes.append((samples[: right + 1], scores.get(id_, ()), None))
        if batch["count"].max(initial=0) > 1:
            gained = sum(len(own) for own, _, _ in outcomes) / len(batch)
            self._ledger.settle(gained, len(batch))
        return outcomes

    def _pays(self, margin: float) -> bool:
        ledger, size = self._ledger, len(self.requests)
        if size * self.width > _FREE_TOKENS or ledger.must_time_plain(size):
            return False
        return self._promises(margin)

    def _promises(self, margin: float) -> bool:
        """Whether drafts should gain more than `margin` passes, and more than has been lost."""
        chances = [self._continuation(request, 0)[1] for request in self.requests.values()]
        tokens = sum(chance**place for chance in chances for place in range(self.rows))
        gain = tokens / len(chances) - self._ledger.cost(len(chances))
        return gain > max(margin, -self._ledger.credit)

    def _continuation(self, request: Request, count: int) -> tuple[list[int], float]:
        """What followed the longest match, and the chance of each token after a right one."""
        tokens, text = request.tokens, self._texts.get(request.id, "")
        text += "".join(chr(token % 0x110000) for token in tokens[len(text) :])
        self._texts[request.id] = text
        end, best = len(text) - 1, 0.0
        for length, chance in _NGRAMS:
            if (at := text.rfind(text[-length:], 0, end)) < 0:
                break
            end, best = at + length, chance
        # A match near the end is a loop, which goes round again.
        return (tokens[end : end + count].tolist() * count)[:count] if best else [], best


class DraftModelDecoder(SpeculativeDecoder):
    """Asks a smaller model, which samples with the request's own keys and so tends to agree.

    It commits only accepted tokens. Each of its passes reads the drafts so far from the device and
    adds one, so the host waits once for all of them.
    """

    plans_ahead = False

    def __init__(
        self, cache: Cache, draft: Network, budget: CacheBudget, limit: int, totals: Totals
    ) -> None:
        super().__init__(cache, budget.draft_tokens, totals)
        # It learns of each pass's last token one pass later, so it can be one more behind.
        self._own = SpeculativeDecoder(budget.cache(draft), budget.draft_tokens + 1, totals)
        self._runner = Runner(draft, self._own, budget, limit)
        self._chunk_tokens = budget.chunk_tokens
        self._sequences: dict[Request, CachedSequence] = {}

    def forget(self, request: Request) -> None:
        super().forget(request)
        if sequence := self._sequences.pop(request, None):
            self._own.cache.release(sequence)
            del self._own.requests[sequence.slot]

    def propose(self, requests: Sequence[Request], count: int) -> list[list[int]]:
        ready = self._catch_up([request for request in requests if self._has_room(request)], count)
        if not ready:
            return [[] for _ in requests]
        slots = [self._sequences[request].slot for request in ready]
        for drafted in range(count):
            pending = [self._missing(request) for request in ready]
            feeds = [[*ids, *range(~0, ~drafted, -1)] for ids in pending]
            batch = self._own.batch(slots, feeds, [len(ids) - 1 for ids in pending])
            output = self._runner.launch(batch)
        drafts = dict(zip(ready, output.wait()[0][:, :count].tolist(), strict=True))
        return [drafts.get(request, []) for request in requests]

    def warm_up(self) -> None:
        self._runner.capture_all()

    def _promises(self, margin: float) -> bool:
        return self._ledger.credit > 0 and self._ledger.cost(len(self.requests)) < self.rows

    def _missing(self, request: Request) -> list[int]:
        return request.tokens[self._sequences[request].length :].tolist()

    def _has_room(self, request: Request) -> bool:
        """Requests that share a prefix may fit the target's cache and not this one."""
        cache = self._own.cache
        if request not in self._sequences:
            sequence = self._sequences[request] = cache.open()
            self._own.start(request, sequence.slot)
            self._own.table["logprobs"] = -1
        sequence = self._sequences[request]
        tokens = len(request.tokens) - sequence.length
        if fits := cache.pages_needed(sequence, tokens) <= len(cache.free_pages):
            cache.reserve(sequence, tokens)
        return fits

    def _catch_up(self, requests: Sequence[Request], count: int) -> list[Request]:
        """Prefill one chunk for those far behind. Returns those that a pass can bring level."""
        room, sequences, chunks = self._chunk_tokens, [], []
        for request in requests:
            if room and len(tokens := self._missing(request)) > count + 2:
                sequences.append(self._sequences[request])
                chunks.append(tokens[:-1][:room])
                room -= len(chunks[-1])
        if chunks:
            self._ledger.borrow(len(self.requests))
            self._runner.prefill(sequences, chunks, [0] * len(chunks))
        return [request for request in requests if len(self._missing(request)) <= count + 2]
