"""The engine: continuous batching of requests over one network."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from itertools import count
from math import isfinite
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from longreach.engine.batch import Feed
from longreach.engine.budget import Budget
from longreach.engine.checks import check_draft, check_request, sampled_ids
from longreach.engine.decoders import BlockDecoder, Decoder, Progress, TokenDecoder
from longreach.engine.drafts import Drafter, ModelDrafter, NgramDrafter
from longreach.engine.events import Event, Statistics, Totals
from longreach.engine.flight import Flight
from longreach.engine.rehearsal import rehearsal
from longreach.engine.request import Request
from longreach.engine.runner import Runner
from longreach.engine.scheduler import Scheduler
from longreach.engine.settings import Options, Sampling
from longreach.errors import LongreachError
from longreach.network import Network
from longreach.state import Cache, State
from longreach.state.weights import Weights
from longreach.text import Tokenizer

_log = logging.getLogger("longreach")
# Beyond this many tokens a pass is bound by arithmetic, and wrong drafts are no longer free.
_FREE_TOKENS = 320
_NOT_FINITE = "the model's logits are not finite; check its weights, or use a wider dtype"


class Engine:
    """Submit requests, then call `step` while `busy`. The keywords are those of `Options`.

    Without a tokenizer, events have no text and any id but the mask token can be sampled. `draft`
    turns on speculative decoding. The weights must not change while an engine lives, and only
    `check` may be called from a second thread.
    """

    def __init__(
        self,
        network: Network,
        tokenizer: Tokenizer | None = None,
        draft: Literal["ngram"] | Network | None = None,
        **options: Any,
    ) -> None:
        self.spec, self.tokenizer, self._device = network.spec, tokenizer, network.device
        chosen = Options.parse(options)
        self._weights = Weights(dict(network.named_parameters()))
        limit = sampled_ids(self.spec, tokenizer)
        check_draft(network, draft, limit)
        networks = [network, draft] if isinstance(draft, Network) else [network]
        self.budget = budget = Budget.plan(networks, chosen)
        self._draft_tokens = chosen.draft_tokens if draft else 0
        self._drafter: Drafter | None = NgramDrafter() if draft == "ngram" else None
        with self._computing():
            self._runner = Runner(network, budget, limit, self._draft_tokens, chosen.graphs)
            if isinstance(draft, Network):
                # It learns of each pass's last token one pass later, so it can be one more behind.
                runner = Runner(draft, budget, limit, self._draft_tokens + 1, chosen.graphs)
                self._drafter = ModelDrafter(runner, budget.chunk_tokens)
        # Launching a pass before the last one's tokens are read keeps a GPU from waiting.
        self._runs_ahead = self._device.type == "cuda" and not draft
        self._scheduler = Scheduler(self.cache, self.budget)
        self._decoders: dict[int, Decoder] = {}
        self._flying: tuple[Flight, list[tuple[Decoder, Feed]]] | None = None
        self._events: list[Event] = []
        self._totals, self._ids = Totals(), count()

    @property
    def cache(self) -> Cache:
        return self._runner.cache

    @property
    def max_context(self) -> int:
        """The most tokens that a request's prompt and output may have together."""
        return self.budget.max_context

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.waiting or self._scheduler.running or self._events)

    def check(self, prompt: Sequence[int], sampling: Sampling) -> None:
        """Raise a `LongreachError` if the request does not suit this model and its limits."""
        check_request(self.spec, self.max_context, prompt, sampling)

    def submit(
        self,
        prompt: Sequence[int],
        sampling: Sampling | None = None,
        *,
        state: State | None = None,
        boundaries: Iterable[int] = (),
        watch: bool = False,
    ) -> int:
        """Queue a request, and return the id that its events will carry.

        The prompt continues a `state` of one sequence, which is copied at admission. `boundaries`
        are lengths of prefixes that later prompts may share, such as a document's or a turn's.
        `watch` asks for an event after every denoising step.
        """
        sampling = sampling or Sampling()
        resumed = self._resumable(state) if state else 0
        check_request(self.spec, self.max_context, prompt, sampling, resumed)
        ids = np.pad(np.array(prompt, np.int64), (resumed, 0))
        seed = int(torch.randint(2**62, ())) if sampling.seed is None else sampling.seed % 2**64
        open_tokens = 1 if self.spec.objective == "ar" else len(prompt) % self.spec.block_size
        request = Request(
            id=next(self._ids),
            prompt=ids,
            sampling=sampling,
            seed=seed,
            watch=watch,
            tokenizer=self.tokenizer,
            prefill_end=len(ids) - open_tokens,
            cuts=set(map(int, boundaries)),
            origin=state,
            resumed=resumed,
        )
        self._scheduler.add(request)
        return request.id

    def cancel(self, request: int) -> bool:
        """Free what a request holds; it gets no more events. False if it had already ended."""
        found = self._scheduler.waiting.get(request) or self._scheduler.running.get(request)
        if found:
            with self._computing():
                self._remove(found, reusable=True)
        self._events = [event for event in self._events if event.request != request]
        return found is not None

    def step(self) -> list[Event]:
        """Admit what fits, prefill one chunk, and advance every prefilled request by one pass."""
        with self._computing():
            self._admit_and_prefill()
            with self._failing([decoder.request for decoder in self._decoders.values()]):
                self._decode()
        events, self._events = self._events, []
        return events

    def prefill_all(self) -> None:
        """Prefill every request that fits, and decode none. Events wait for the next `step`."""
        with self._computing():
            while self._admit_and_prefill():
                pass

    def drain(self) -> Iterator[Event]:
        """Step until nothing is left. A request that fails raises."""
        while self.busy:
            for event in self.step():
                if event.error:
                    raise LongreachError(event.error)
                yield event

    def warm_up(self) -> None:
        """Compile the kernels and capture every graph, so that no request waits for either."""
        if self.busy:
            raise LongreachError("warm_up needs an idle engine")
        with self._computing():
            self._runner.capture_all()
            if self._drafter:
                self._drafter.warm_up()
        totals, self._totals = self._totals, Totals()
        for requests in rehearsal(self.spec, self.budget, self._device):
            for prompt, sampling in requests:
                self.submit(prompt, sampling)
            list(self.drain())
            self.clear_prefixes()
        self._totals = totals

    def clear_prefixes(self) -> None:
        """Drop every snapshot."""
        self._scheduler.prefixes.clear()

    def statistics(self) -> Statistics:
        scheduler, cache = self._scheduler, self.cache
        snapshots = [snapshot.sequence for snapshot in scheduler.prefixes.snapshots]
        pages, cached = cache.page_count - cache.paged, cache.held_only_by(snapshots)
        return Statistics(
            **asdict(self._totals),
            waiting=len(scheduler.waiting),
            running=len(scheduler.running),
            slots=self.budget.max_batch,
            slots_used=cache.slot_count - 1 - len(cache.free_slots) - len(snapshots),
            pages=pages,
            pages_used=pages - len(cache.free_pages) - cached,
            pages_cached=cached,
            snapshots=len(snapshots),
            graphs=self._runner.graph_count,
        )

    def _resumable(self, state: State) -> int:
        """The length of a state that a request may continue."""
        if state.batch_size != 1:
            raise LongreachError("a request continues one sequence; take it with state.select")
        state.bind(self.spec, self.cache.dtype, self._device, self._weights)
        return state.lengths[0]

    def _admit_and_prefill(self) -> bool:
        """Whether there was a chunk to prefill."""
        for request in self._scheduler.admit():
            with self._failing([request]):
                self._open(request)
        if chunks := self._scheduler.chunks():
            with self._failing([request for request, _ in chunks]):
                self._prefill(chunks)
        return bool(chunks)

    def _open(self, request: Request) -> None:
        self._runner.attach(request.sequence)
        if origin := request.origin:
            if origin.lengths != [request.resumed]:
                self._fail(request, "the state advanced while its request waited; submit a fork")
                return
            held = origin.cache.read(origin.sequences[0])
            self.cache.write(request.sequence, request.resumed, held)
            request.origin = None
        self._totals.prefix_hits += request.cached_tokens > 0
        self._totals.cached_tokens += request.cached_tokens
        self._start_if_prefilled(request)

    def _prefill(self, chunks: Sequence[tuple[Request, int]]) -> None:
        sequences = [request.sequence for request, _ in chunks]
        ids = [r.tokens[r.sequence.length : r.sequence.length + size] for r, size in chunks]
        wanted = [0 if r.sampling.prompt_logprobs is None else size for r, size in chunks]
        if any(wanted):
            hidden = self._runner.prefill_with_rows(sequences, ids, wanted)
            for (request, _), rows in zip(chunks, hidden, strict=True):
                self._score_prompt(request, rows)
        else:
            self._runner.prefill(sequences, ids)
        for request, size in chunks:
            self._totals.prefilled_tokens += size
            if request.id in self._scheduler.running:
                self._scheduler.prefilled(request)
                self._start_if_prefilled(request)

    def _score_prompt(self, request: Request, rows: Tensor) -> None:
        """Score the token that follows each of the `rows` just prefilled, if the request asks."""
        top, end = request.sampling.prompt_logprobs, request.sequence.length + 1
        if top is None:
            return
        following = torch.from_numpy(request.prompt[end - len(rows) : end])
        scored = self._runner.score(rows, following, top).read()
        request.prompt_logprobs += scored
        if not all(isfinite(entry.value) for entry in scored):
            self._fail(request, _NOT_FINITE)

    def _start_if_prefilled(self, request: Request) -> None:
        if request.to_prefill:
            return
        mask = self.spec.mask_token_id
        self._decoders[request.id] = (
            TokenDecoder(request)
            if mask is None
            else BlockDecoder(request, self.spec.block_size, mask)
        )
        self._report(request, Progress([], []))

    def _decode(self) -> None:
        decoders = list(self._decoders.values())
        planned = zip(decoders, self._drafts([d.request for d in decoders]), strict=True)
        feeds = [(decoder, feed) for decoder, drafts in planned if (feed := decoder.plan(drafts))]
        earlier, self._flying = self._flying, None
        launched = (self._runner.launch([feed for _, feed in feeds]), feeds) if feeds else None
        self._totals.passes += bool(feeds)
        if earlier:
            self._land(*earlier)
        if self._runs_ahead and all(decoder.plans_ahead for decoder in decoders):
            self._flying = launched
        elif launched:
            self._land(*launched)

    def _drafts(self, requests: Sequence[Request]) -> list[list[int]]:
        most = self._draft_tokens
        if self._drafter is None or len(requests) * (2 * most + 1) > _FREE_TOKENS:
            return [[] for _ in requests]
        proposals = zip(requests, self._drafter.propose(requests, most), strict=True)
        return [drafts[: request.end - len(request.tokens) - 1] for request, drafts in proposals]

    def _land(self, flight: Flight, feeds: Sequence[tuple[Decoder, Feed]]) -> None:
        for (decoder, feed), result in zip(feeds, flight.wait(), strict=True):
            request = decoder.request
            if request.id not in self._decoders:
                continue
            if not result.finite:
                self._fail(request, _NOT_FINITE)
                continue
            progress = decoder.absorb(feed, result)
            if self._drafter:
                self._totals.drafted_tokens += len(feed.ids) - feed.keep
                self._totals.accepted_tokens += len(progress.tokens) - 1
            self._report(request, progress)

    def _report(self, request: Request, progress: Progress) -> None:
        request.tokens += progress.tokens
        taken, text, finish = request.transcript.extend(progress.tokens)
        self._totals.generated_tokens += taken
        block = progress.block if request.watch else None
        if taken or finish or block or request.prompt_logprobs:
            event = Event(
                request=request.id,
                token_ids=progress.tokens[:taken],
                text=text,
                logprobs=progress.logprobs[:taken],
                prompt_logprobs=request.prompt_logprobs,
                finish=finish,
                cached_tokens=request.cached_tokens,
                block=block,
            )
            self._events.append(event)
            request.prompt_logprobs = []
        if finish:
            self._remove(request, reusable=True)

    def _fail(self, request: Request, message: str) -> None:
        self._events.append(Event(request.id, finish="error", error=message))
        self._remove(request, reusable=False)

    def _remove(self, request: Request, reusable: bool) -> None:
        self._scheduler.remove(request, reusable)
        self._decoders.pop(request.id, None)
        if self._drafter:
            self._drafter.forget(request)

    @contextmanager
    def _failing(self, requests: Sequence[Request]) -> Iterator[None]:
        """An exception ends the requests whose states it may have spoiled, and no others."""
        try:
            yield
        except BaseException as error:
            for request in requests:
                if request.id in self._scheduler.running:
                    self._fail(request, f"{type(error).__name__}: {error}")
            if not isinstance(error, Exception):
                raise
            _log.exception("a step failed")
            # Some faults leave a GPU unusable. This raises them again, so that a server exits.
            torch.get_device_module(self._device).synchronize()

    @contextmanager
    def _computing(self) -> Iterator[None]:
        device = self._device
        with (
            # Not inference mode: what is cached on first use must stay fit for training.
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        ):
            yield
