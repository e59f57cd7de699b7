"""What a request's own past does to its logits: penalties, biases, `min_tokens` and grammars.

These need the last pass's tokens, which the host learns while the next pass is already running.
So such a pass stops before its head. Meanwhile the host lists the changed logits, and llguidance's
threads fill the masks; the head and the sampler follow when both are done.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from functools import cached_property, partial
from threading import Event
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from longreach.engine.request import Request, Sampling
from longreach.ops.backend import upcast
from longreach.ops.sampling import forbid, penalise
from longreach.state.cache import upload

if TYPE_CHECKING:
    from llguidance import LLExecutor

# Finite, so that a stop token is still taken if a grammar allows nothing else.
_HELD_BACK = -1e30


class Penalties:
    """The `entries` (id, scale, shift) of the logits that a request changes, for `penalise`."""

    def __init__(self, sampling: Sampling, prompt: ndarray, limit: int) -> None:
        self._scale = sampling.repetition_penalty
        self._presence, self._frequency = sampling.presence_penalty, sampling.frequency_penalty
        seen = np.unique(prompt[prompt < limit]).tolist() if self._scale != 1 else []
        self._places = {token: place for place, token in enumerate(seen)}
        self._table = np.zeros((len(seen) + 64, 3), np.float32)
        self._table[: len(seen), 0], self._table[: len(seen), 1] = seen, self._scale
        self._written: set[int] = set()
        for token, bias in sampling.logit_bias:
            self._entry(token)[2] += bias

    @property
    def entries(self) -> ndarray:
        return self._table[: len(self._places)]

    def add(self, token: int) -> None:
        """Count a token of the output."""
        if self._scale != 1 or self._presence or self._frequency:
            entry = self._entry(token)
            entry[1] = self._scale
            entry[2] -= self._frequency + self._presence * (token not in self._written)
            self._written.add(token)

    def after(self, token: int) -> Self:
        """A copy that has counted a draft."""
        new = copy(self)
        new._table, new._places, new._written = map(copy, (new._table, new._places, new._written))  # type: ignore[assignment]
        new.add(token)
        return new

    def _entry(self, token: int) -> ndarray:
        if token not in self._places:
            place = self._places[token] = len(self._places)
            if place == len(self._table):
                self._table = np.pad(self._table, ((0, place), (0, 0)))
            self._table[place] = token, 1, 0
        return self._table[self._places[token]]


class Constraints:
    """Call `prepare` for a pass, and `advance` once its requests have their new tokens."""

    def __init__(self, limit: int, block_size: int, device: torch.device) -> None:
        self._limit, self._block_size, self._device = limit, block_size, device
        self._guided: list[Request] = []
        self._thread = ThreadPoolExecutor(1, "longreach-masks")

    @cached_property
    def _executor(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor()

    def prepare(
        self, requests: Mapping[int, Request], drafts: Mapping[int, list[int]]
    ) -> Callable[[Tensor], Tensor]:
        """The function that changes a pass's logits. Both are keyed by a request's first row."""
        guided = {row: request for row, request in requests.items() if request.matcher}
        self._guided = list(guided.values())
        masks = self._start_masks(guided, drafts) if guided else None
        rows, entries, held_back = [], [], []
        for first, request in requests.items():
            if not (request.penalties or request.sampling.min_tokens):
                continue
            length, own = len(request.tokens), drafts.get(first, ())
            early = request.start + request.sampling.min_tokens - length + length % self._block_size
            for offset, penalties in enumerate(self._penalties(request, own)):
                if penalties:
                    rows.append(first + offset)
                    entries.append(penalties.entries)
                if offset < early:
                    held_back += [(first + offset, t) for t in request.stop_ids if t < self._limit]
        changed = np.repeat(rows, list(map(len, entries))), np.concatenate(entries or [[]])
        return partial(self._apply, *changed, np.array(held_back), masks)

    def advance(self) -> list[Request]:
        """Give grammars their new tokens. Returns the requests that this ended."""
        ended, behind, self._guided = [], self._guided, []
        while behind := [r for r in behind if r.parsed < len(r.tokens) and not r.finish]:
            self._executor.consume_token_par([(r.matcher, r.tokens[r.parsed]) for r in behind])
            for request in behind:
                request.parsed += 1
                if request.matcher.is_stopped():
                    request.end, request.finish = request.parsed, "stop"
                    ended.append(request)
        return ended

    def _penalties(self, request: Request, drafts: Sequence[int]) -> Iterator[Penalties | None]:
        """For each place that the request samples. The places of a block do not see each other."""
        if penalties := request.penalties:
            for token in request.tokens[request.counted :]:
                penalties.add(token)
            request.counted = len(request.tokens)
        yield from [penalties] * self._block_size
        for token in drafts:
            yield (penalties := penalties and penalties.after(token))

    def _start_masks(
        self, requests: Mapping[int, Request], drafts: Mapping[int, list[int]]
    ) -> "Future[tuple[ndarray, Tensor]]":
        rows: list[int] = []
        plain: list[Any] = []
        drafted: list[Any] = []
        for first, request in requests.items():
            if own := drafts.get(first):
                drafted.append((request.matcher, len(rows), own))
                rows += range(first, first + len(own) + 1)
            else:
                plain.append((request.matcher, len(rows)))
                rows.append(first)
        shape, pinned = (len(rows), self._limit // 32 + 1), self._device.type == "cuda"
        words, started = torch.empty(shape, dtype=torch.int32, pin_memory=pinned), Event()
        if drafted:
            words.fill_(-1)  # The rows after a draft that the grammar forbids are left as they are.
        executor, target = self._executor, (words.data_ptr(), 4 * shape[1], shape[0])

        def fill() -> tuple[ndarray, Tensor]:
            started.set()
            if plain:
                executor.unsafe_compute_mask_ptr(plain, *target)
            if drafted:
                executor.unsafe_compute_mask_ptr_with_draft_token(drafted, *target)
            return np.array(rows), words

        masks = self._thread.submit(fill)
        started.wait()  # Or the thread would wait milliseconds for the GIL.
        return masks

    def _apply(
        self,
        rows: ndarray,
        entries: ndarray,
        held_back: ndarray,
        masks: "Future[tuple[ndarray, Tensor]] | None",
        logits: Tensor,
    ) -> Tensor:
        device = self._device
        if len(rows):
            ids, scale, shift = upload(entries, device).T
            logits = penalise(logits, upload(rows, device), ids.long(), scale, shift)
        if len(held_back):
            logits = upcast(logits)
            logits.index_put_(tuple(upload(held_back, device).T), logits.new_full((), _HELD_BACK))
        if masks:
            rows, words = masks.result()
            forbid(logits, upload(rows, device), words.to(device, non_blocking=True))
        return logits
