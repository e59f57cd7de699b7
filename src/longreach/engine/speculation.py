"""Speculative decoding: guess at the next tokens, and verify the guesses in one pass.

Every position is sampled with its own key, drafted or not, and a draft is accepted if it is that
sample. So drafts change how many passes an output takes, and never the output.
"""

from collections.abc import Sequence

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
_NGRAMS = (4, 3, 2)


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


class SpeculativeDecoder(Decoder):
    """Verifies up to `drafts` tokens a pass. It finds where the last few tokens last occurred, and
    guesses that what followed comes again."""

    plans_ahead = False

    def __init__(self, cache: Cache, drafts: int, totals: Totals) -> None:
        super().__init__(cache, drafts + 1, 2 * drafts + 1)
        self._totals = totals
        # One character a token, so that the search is `str.rfind`.
        self._texts: dict[int, str] = {}

    def forget(self, request: Request) -> None:
        super().forget(request)
        self._texts.pop(request.id, None)

    def propose(self, requests: Sequence[Request], count: int) -> list[list[int]]:
        """Up to `count` tokens to follow each request's."""
        return [self._continuation(request, count) for request in requests]

    def plan(self) -> ndarray:
        requests = list(self.requests.values())
        feeds = [request.tokens[request.sequence.length :] for request in requests]
        accepted = [len(ids) for ids in feeds]
        if len(requests) * self.width <= _FREE_TOKENS:
            proposals = self.propose(requests, self.rows - 1)
            for ids, request, drafts in zip(feeds, requests, proposals, strict=True):
                ids += drafts[: request.end - len(request.tokens) - 1]
        batch = self.batch(list(self.requests), feeds, accepted)
        batch["first"] -= 1
        return batch

    def batch(self, slots: list[int], feeds: list[list[int]], keep: list[int]) -> ndarray:
        """A batch that samples after the tokens that it keeps."""
        batch = self.table.take(slots)
        batch["ids"] = [ids + [0] * (self.width - len(ids)) for ids in feeds]
        batch["count"], batch["keep"], batch["first"] = [len(ids) for ids in feeds], keep, keep
        return batch

    def shapes(self, size: int) -> list[PassShape]:
        return [*super().shapes(size), PassShape((self.width,) * size, self.rows, "some")]

    def read(self, batch: ndarray, tokens: ndarray, scores: Scores) -> Outcomes:
        columns = (batch["ids"], batch["keep"], batch["count"], tokens)
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for row, (fed, keep, count, samples) in enumerate(rows):
            right = 0
            while keep + right < count and fed[keep + right] == samples[right]:
                right += 1
            self._totals.drafted_tokens += count - keep
            self._totals.accepted_tokens += right
            yield samples[: right + 1], scores.get(row, ()), None

    def _continuation(self, request: Request, count: int) -> list[int]:
        tokens, text = request.tokens, self._texts.get(request.id, "")
        text += "".join(chr(token % 0x110000) for token in tokens[len(text) :])
        self._texts[request.id] = text
        for length in _NGRAMS:
            at = text.rfind(text[-length:], 0, len(text) - 1)
            if at >= 0:
                # A match near the end is a loop, which goes round again.
                return (tokens[at + length : at + length + count] * count)[:count]
        return []


class DraftModelDecoder(SpeculativeDecoder):
    """Asks a smaller model, which samples with the request's own keys and so tends to agree.

    It commits only accepted tokens. Each of its passes reads the drafts so far from the device and
    adds one, so the host waits once for all of them.
    """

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

    def _missing(self, request: Request) -> list[int]:
        return request.tokens[self._sequences[request].length :]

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
            self._runner.prefill(sequences, chunks, [0] * len(chunks))
        return [request for request in requests if len(self._missing(request)) <= count + 2]
