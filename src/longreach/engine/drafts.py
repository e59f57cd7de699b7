"""Guesses at the next tokens, for speculative decoding. A wrong guess costs only time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from longreach.engine.batch import Feed
from longreach.engine.request import Request
from longreach.engine.runner import Runner
from longreach.state import CachedSequence


class Drafter(ABC):
    @abstractmethod
    def propose(self, requests: Sequence[Request], count: int) -> list[list[int]]:
        """Up to `count` tokens to follow each request's."""

    @abstractmethod
    def forget(self, request: Request) -> None:
        """Free whatever was kept for a request."""

    def warm_up(self) -> None:  # noqa: B027
        """Do ahead of time what would delay the first requests."""


class NgramDrafter(Drafter):
    """Finds where the last few tokens last occurred, and guesses that what followed comes again."""

    _LENGTHS = (4, 3, 2)

    def __init__(self) -> None:
        # One character a token, so that the search is `str.rfind`.
        self._texts: dict[int, str] = {}

    def propose(self, requests: Sequence[Request], count: int) -> list[list[int]]:
        return [self._continuation(request, count) for request in requests]

    def forget(self, request: Request) -> None:
        self._texts.pop(request.id, None)

    def _continuation(self, request: Request, count: int) -> list[int]:
        tokens, text = request.tokens, self._texts.get(request.id, "")
        text += "".join(chr(token % 0x110000) for token in tokens[len(text) :])
        self._texts[request.id] = text
        for length in self._LENGTHS:
            at = text.rfind(text[-length:], 0, len(text) - 1)
            if at >= 0:
                # A match near the end is a loop, which goes round again.
                return (tokens[at + length : at + length + count] * count)[:count]
        return []


class ModelDrafter(Drafter):
    """A smaller model that samples with the request's own keys, and so tends to agree.

    It commits only accepted tokens. Each of its passes reads the drafts so far from the device and
    adds one, so the host waits once for all of them.
    """

    def __init__(self, runner: Runner, chunk_tokens: int) -> None:
        self._runner, self._chunk_tokens = runner, chunk_tokens
        self._sequences: dict[int, CachedSequence] = {}

    def propose(self, requests: Sequence[Request], count: int) -> list[list[int]]:
        ready = self._catch_up([request for request in requests if self._has_room(request)], count)
        if not ready:
            return [[] for _ in requests]
        for drafted in range(count):
            flight = self._runner.launch([self._feed(request, drafted) for request in ready])
        drafts = {
            r.id: result.tokens[:count] for r, result in zip(ready, flight.wait(), strict=True)
        }
        return [drafts.get(request.id, []) for request in requests]

    def forget(self, request: Request) -> None:
        if sequence := self._sequences.pop(request.id, None):
            self._runner.cache.release(sequence)

    def warm_up(self) -> None:
        self._runner.capture_all()

    def _has_room(self, request: Request) -> bool:
        """Requests that share a prefix may fit the target's cache and not this one."""
        cache = self._runner.cache
        if request.id not in self._sequences:
            if cache.pages_needed(CachedSequence(0), request.end) > len(cache.free_pages):
                return False
            self._sequences[request.id] = sequence = cache.open()
            cache.reserve(sequence, request.end)
            self._runner.attach(sequence)
        return True

    def _catch_up(self, requests: Sequence[Request], count: int) -> list[Request]:
        """Prefill one chunk for those far behind. Returns those that a pass can bring level."""

        def missing(request: Request) -> list[int]:
            return request.tokens[self._sequences[request.id].length : -1]

        room, sequences, chunks = self._chunk_tokens, [], []
        for request in requests:
            if room and len(tokens := missing(request)) > count + 1:
                sequences.append(self._sequences[request.id])
                chunks.append(tokens[:room])
                room -= len(chunks[-1])
        if chunks:
            self._runner.prefill(sequences, chunks)
        return [request for request in requests if len(missing(request)) <= count + 1]

    def _feed(self, request: Request, drafted: int) -> Feed:
        sequence = self._sequences[request.id]
        pending = request.tokens[sequence.length :]
        ids, last = pending + [~index for index in range(drafted)], len(pending) - 1
        sampling = request.sampling
        if sampling.logprobs is not None:
            sampling = sampling.model_copy(update={"logprobs": None})
        return Feed(sequence, ids, last, last, sampling, request.seed)
