"""What a request's own past does to its logits: penalties, biases, `min_tokens` and grammars.

These need the last pass's tokens, which the host learns while the next pass is already running.
So such a pass stops before its head. Meanwhile the host lists the changed logits, and llguidance's
threads fill the masks; the head and the sampler follow when both are done.
"""

import os
from array import array
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from functools import cached_property, partial
from threading import Event
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from longreach.engine.decoders import Decoder
from longreach.engine.grammar import Compiled
from longreach.engine.request import Request, Sampling
from longreach.ops.backend import upcast
from longreach.ops.sampling import penalise
from longreach.state.cache import upload

if TYPE_CHECKING:
    from llguidance import LLExecutor

# Finite, so that a stop token is still taken if a grammar allows nothing else.
_HELD_BACK = -1e30

_MOST_THREADS = 8

Rows = Mapping[int, Request]
PendingMasks = Future[Tensor]
Adjust = Callable[[Tensor], Tensor]


def constrain(request: Request, grammar: Compiled | None, limit: int) -> None:
    """Give a new request its grammar's matcher, and any penalties on the ids below `limit`."""
    if grammar:
        request.matcher, request.lane = grammar.start()
        request.takes_drafts = grammar.rolls_back
    sampling = request.sampling
    counts = sampling.presence_penalty or sampling.frequency_penalty
    if counts or sampling.logit_bias or sampling.repetition_penalty != 1:
        request.penalties = Penalties(sampling, request.prompt[request.resumed :], limit)


class Constraints:
    """Of a decoder's batches, which sample ids below `limit` in at most `most` rows."""

    def __init__(self, decoder: Decoder, limit: int, most: int) -> None:
        self._decoder, self._limit = decoder, limit
        self._masks = Masks(limit, most, decoder.cache.device)

    def apply_to(self, batch: ndarray) -> bool:
        return bool(batch["lane"].any() or batch["penalised"].any() or batch["early"].any())

    def prepare(self, batch: ndarray, each: int) -> tuple[Adjust | None, PendingMasks | None]:
        """What changes a pass's logits, once the tokens before it are known. A request has `each`
        rows of them."""
        decoder, slots, adjust, masks = self._decoder, batch["slot"], None, None
        running = decoder.running(batch)
        drafts = {row * each: own for row, own in decoder.drafts(batch).items()}
        if len(rows := (running & (batch["lane"] > 0)).nonzero()[0]):
            rows = rows[batch["lane"][rows].argsort(kind="stable")]
            masks = self._masks.start(rows * each, decoder.matchers[slots[rows]].tolist(), drafts)

        def by_row(column: str) -> Rows:
            rows = (batch[column] & running).nonzero()[0]
            requests = map(decoder.requests.__getitem__, slots[rows].tolist())
            return dict(zip((rows * each).tolist(), requests, strict=True))

        if (running & (batch["penalised"] | batch["early"])).any():
            size = decoder.cache.spec.block_size
            adjust = _adjustment(by_row("penalised"), by_row("early"), drafts, self._limit, size)
        return adjust, masks

    def parse(
        self, batch: ndarray, routine: ndarray, first: ndarray, since: dict[Request, int]
    ) -> None:
        """Give grammars a pass's tokens: the `first` of `routine` rows, and those of the other
        requests from `since` on. A request that this ends joins those."""
        for request, start in since.items():
            for at in range(start, len(request.tokens)) if request.matcher else ():
                if _consume([request.matcher], [request.tokens[at]]):
                    request.end, request.finish = at + 1, "stop"
                    break
        rows = (routine & (batch["lane"] > 0)).nonzero()[0]
        slots = batch["slot"][rows]
        for index in _consume(self._decoder.matchers[slots].tolist(), first[rows].tolist()):
            request = self._decoder.requests[slots[index]]
            request.end, request.finish = len(request.tokens), "stop"
            since[request] = request.end - 1


class Penalties:
    """The flat `entries` (id, scale, shift) of the logits that a request changes."""

    def __init__(self, sampling: Sampling, prompt: ndarray, limit: int) -> None:
        self._scale = sampling.repetition_penalty
        self._presence, self._frequency = sampling.presence_penalty, sampling.frequency_penalty
        seen = np.unique(prompt[prompt < limit]).tolist() if self._scale != 1 else []
        self._places = {token: 3 * index for index, token in enumerate(seen)}
        self.entries = array("f", [value for token in seen for value in (token, self._scale, 0)])
        self._written: set[int] = set()
        for token, bias in sampling.logit_bias:
            self.entries[self._place(token) + 2] += bias

    def add(self, token: int) -> None:
        """Count a token of the output."""
        if self._scale != 1 or self._presence or self._frequency:
            place, entries = self._place(token), self.entries
            entries[place + 1] = self._scale
            entries[place + 2] -= self._frequency + self._presence * (token not in self._written)
            self._written.add(token)

    def after(self, token: int) -> Self:
        """A copy that has counted a draft."""
        new = copy(self)
        new.entries, new._places = copy(self.entries), copy(self._places)
        new._written = copy(self._written)
        new.add(token)
        return new

    def _place(self, token: int) -> int:
        if token not in self._places:
            self._places[token] = len(self.entries)
            self.entries.extend((token, 1, 0))
        return self._places[token]


class Masks:
    """Makes the masks of a pass, in parallel. The matchers of a lane should be neighbours.

    They reach the device in one buffer: first `most` rows of logits, padded with -1, then the bits.
    """

    def __init__(self, limit: int, most: int, device: torch.device) -> None:
        self._words, self._most, self._pinned = mask_words(limit), most, device.type == "cuda"
        self._thread = ThreadPoolExecutor(1, "longreach-masks")

    @cached_property
    def _executor(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(min(_MOST_THREADS, os.cpu_count() or 1))

    def start(
        self, rows: ndarray, matchers: list[Any], drafts: Mapping[int, list[int]]
    ) -> PendingMasks:
        """The masks for the matchers' `rows` of logits, and for the rows after their drafts."""
        plain: list[Any] = list(zip(matchers, range(len(rows)), strict=True))
        drafted: list[Any] = []
        if drafts:
            every: list[int] = []
            plain = []
            for first, matcher in zip(rows.tolist(), matchers, strict=True):
                if own := drafts.get(first, []):
                    drafted.append((matcher, len(every), own))
                else:
                    plain.append((matcher, len(every)))
                every += range(first, first + len(own) + 1)
            rows = np.array(every)
        size = self._most + len(rows) * self._words
        buffer = torch.empty(size, dtype=torch.int32, pin_memory=self._pinned)
        values = buffer.numpy()
        # The masks after a draft that the grammar forbids are not written, and allow everything.
        values[: size if drafted else self._most] = -1
        values[: len(rows)] = rows
        executor, started = self._executor, Event()
        target = values[self._most :].ctypes.data, 4 * self._words, len(rows)

        def fill() -> Tensor:
            started.set()
            if plain:
                executor.unsafe_compute_mask_ptr(plain, *target)
            if drafted:
                executor.unsafe_compute_mask_ptr_with_draft_token(drafted, *target)
            return buffer

        masks = self._thread.submit(fill)
        started.wait()  # Or the thread would wait milliseconds for the GIL.
        return masks


def _consume(matchers: list[Any], tokens: list[int]) -> list[int]:
    """Give each matcher a token, and return the indices of those that this ended.

    That takes a microsecond or two, which is less than handing it to another thread.
    """
    pairs = enumerate(zip(matchers, tokens, strict=True))
    return [at for at, (one, token) in pairs if not one.consume_token(token) or one.is_stopped()]


def mask_words(limit: int) -> int:
    """A mask has a bit for each id below `limit`, and one for llguidance's own end token."""
    return limit // 32 + 1


def _adjustment(
    penalised: Rows, early: Rows, drafts: Mapping[int, list[int]], limit: int, block_size: int
) -> Adjust:
    """The function that changes a pass's logits, for requests with penalties and those short of
    `min_tokens`. All are keyed by a request's first row."""
    changed: dict[int, array[float]] = {}
    for first, request in penalised.items():
        penalties = cast(Penalties, request.penalties)
        for token in request.tokens[request.counted :]:
            penalties.add(token)
        request.counted = len(request.tokens)
        # The places of a block do not see each other.
        for row in range(first, first + block_size):
            changed[row] = penalties.entries
        for row, token in enumerate(drafts.get(first, ()), first + 1):
            changed[row] = (penalties := penalties.after(token)).entries
    held_back = []
    for first, request in early.items():
        length, places = len(request.tokens), block_size + len(drafts.get(first, ()))
        left = request.start + request.sampling.min_tokens - length + length % block_size
        for row in range(first, first + min(left, places)):
            held_back += [(row, token) for token in request.stop_ids if token < limit]
    rows = np.repeat(list(changed), np.fromiter(map(len, changed.values()), np.int64) // 3)
    entries = np.frombuffer(bytearray().join(changed.values()), np.float32).reshape(-1, 3)
    return partial(_adjust, rows, entries, np.array(held_back))


def _adjust(rows: ndarray, entries: ndarray, held_back: ndarray, logits: Tensor) -> Tensor:
    device = logits.device
    if len(rows):
        ids, scale, shift = upload(entries, device).T
        logits = penalise(logits, upload(rows, device), ids.long(), scale, shift)
    if len(held_back):
        logits = upcast(logits)
        logits.index_put_(tuple(upload(held_back, device).T), logits.new_full((), _HELD_BACK))
    return logits
