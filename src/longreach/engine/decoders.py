"""How a request advances: what it feeds to the next pass, and what it makes of the result.

    decode      [last token]                      keep 1
    verify      [accepted tokens | drafts]        keep the accepted
    denoise     [noisy block]                     keep 0
    commit      [finished block | masked block]   keep the finished

Where a decoder can plan a pass without the result of the last, it names tokens that the device
still holds, and the device never waits for the host.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from longreach.engine.batch import Feed
from longreach.engine.events import Logprob
from longreach.engine.flight import Result
from longreach.engine.request import Request
from longreach.engine.unmasking import quota


class Progress(NamedTuple):
    """Tokens that became final, and the unfinished block if there is one."""

    tokens: list[int]
    logprobs: list[Logprob]
    block: list[int | None] | None = None


class Decoder(ABC):
    plans_ahead = True

    def __init__(self, request: Request) -> None:
        self.request = request

    @abstractmethod
    def plan(self, drafts: Sequence[int]) -> Feed | None:
        """The next feed, or None if the passes launched so far will finish the request."""

    @abstractmethod
    def absorb(self, feed: Feed, result: Result) -> Progress:
        """Take the result of a feed. Results come in the order that they were planned."""

    def _feed(self, ids: list[int], keep: int, first: int, step: int = 0, quota: int = 0) -> Feed:
        request = self.request
        return Feed(request.sequence, ids, keep, first, request.sampling, request.seed, step, quota)


class TokenDecoder(Decoder):
    """Every position is sampled with its own key, drafted or not, and a draft is accepted if it
    is that sample. So drafts change how many passes an output takes, and never the output."""

    def plan(self, drafts: Sequence[int]) -> Feed | None:
        request = self.request
        committed = request.sequence.length
        if committed + 1 >= request.end:
            return None
        pending = request.tokens[committed:] or [~0]
        return self._feed([*pending, *drafts], len(pending), len(pending) - 1)

    def absorb(self, feed: Feed, result: Result) -> Progress:
        drafts, accepted = feed.ids[feed.keep :], 0
        while accepted < len(drafts) and drafts[accepted] == result.tokens[accepted]:
            accepted += 1
        return Progress(result.tokens[: accepted + 1], result.logprobs[: accepted + 1])


class BlockDecoder(Decoder):
    """Denoises a block at a time. The first starts with what prefill left of the prompt."""

    def __init__(self, request: Request, size: int, mask: int) -> None:
        super().__init__(request)
        self._size, self._mask = size, mask
        self._steps = request.sampling.steps or max(1, size // 2)
        # Only a result can tell how many positions passed a threshold.
        self.plans_ahead = request.sampling.unmasking != "threshold"
        self._step = 0
        self._masked = self._masked_at_start = size - len(request.prompt) % size
        self._revealed: dict[int, Logprob] = {}

    def plan(self, drafts: Sequence[int]) -> Feed | None:
        request, size = self.request, self._size
        start, keep = request.sequence.length, 0
        ids = [~index for index in range(size)]
        if self._step == 0:
            ids = request.tokens[start:] + [self._mask] * self._masked
        elif self._masked == 0:
            if start + size >= request.end:
                return None
            ids, keep = ids + [self._mask] * size, size
            self._step, self._masked, self._masked_at_start = 0, size, size
        count = quota(self._masked_at_start, self._steps, self._step) if self.plans_ahead else 1
        feed = self._feed(ids, keep, keep, self._step, count)
        self._step, self._masked = self._step + 1, self._masked - count
        return feed

    def absorb(self, feed: Feed, result: Result) -> Progress:
        given = len(self.request.tokens) % self._size
        block = [None if token == self._mask else token for token in result.tokens[given:]]
        if not self.plans_ahead:
            self._masked = block.count(None)
        for index, logprob in enumerate(result.logprobs[given:]):
            if block[index] is not None:
                self._revealed.setdefault(index, logprob)
        if None in block:
            return Progress([], [], block)
        revealed, self._revealed = self._revealed, {}
        return Progress(result.tokens[given:], [revealed[index] for index in sorted(revealed)])
