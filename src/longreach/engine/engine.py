"""The engine: continuous batching of requests over one network.

A step admits what fits, prefills a chunk, launches the next pass, and then processes the output of
the last one, so that on a GPU the host's work hides behind the device's. Most rows of that output
are settled on arrays. Events and text are made only when they are taken.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from itertools import count, filterfalse
from math import isfinite
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from longreach.engine.budget import CacheBudget, Options
from longreach.engine.constraints import Constraints, constrain
from longreach.engine.decoders import decoder_for
from longreach.engine.grammar import Grammars
from longreach.engine.request import Detokenizer, Event, Request, Sampling, Statistics, Totals
from longreach.engine.runner import PendingOutput, Runner
from longreach.engine.scheduler import Scheduler
from longreach.engine.speculation import DraftModelDecoder, SpeculativeDecoder, check_draft
from longreach.errors import LongreachError
from longreach.network import Network
from longreach.state import State
from longreach.state.weights import Weights
from longreach.text import MissingTokenizer, TextStream, Tokenizer

_log = logging.getLogger("longreach")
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
        # Only ids below this are generated: never the mask token, nor one that has no text.
        limit = self.spec.output_vocab_size
        self._limit = limit = min(limit, tokenizer.size) if tokenizer else limit
        if draft is not None:
            check_draft(network, draft, limit)
        networks = [network, draft] if isinstance(draft, Network) else [network]
        self.budget = budget = CacheBudget.plan(networks, chosen)
        self._totals, self._ids = Totals(), count()
        with self._computing():
            self.cache = cache = budget.cache(network)
            self._decoder = decoder_for(self.spec)(cache)
            if isinstance(draft, Network):
                self._decoder = DraftModelDecoder(cache, draft, budget, limit, self._totals)
            elif draft:
                self._decoder = SpeculativeDecoder(cache, budget.draft_tokens, self._totals)
            self._runner = Runner(network, self._decoder, budget, limit)
        self._scheduler = Scheduler(self._decoder, budget)
        self._runs_ahead = self._device.type == "cuda"
        self._pending: PendingOutput | None = None
        self._news: dict[int, Request] = {}  # the requests whose next event should not wait
        self._constraints = Constraints(self._decoder, limit, self._runner.maskable_rows)
        self._text = None if isinstance(tokenizer, MissingTokenizer) else tokenizer
        self._grammars = Grammars(self._text, limit)
        self._ends = np.zeros(self.spec.vocab_size, bool)
        if tokenizer:
            self._ends[[token for token in tokenizer.stop_ids if token < limit]] = True

    @property
    def max_context(self) -> int:
        """The most tokens that a request's prompt and output may have together."""
        return self.budget.max_context

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.waiting or self._scheduler.running or self._news)

    def check(self, prompt: Sequence[int], sampling: Sampling, resumed: int = 0) -> None:
        """Raise a `LongreachError` if the request does not suit this model and its limits.

        This compiles its grammar, which `submit` then finds ready.
        """
        try:
            ids = np.asarray(prompt)
        except (TypeError, ValueError):
            ids = np.asarray(None)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise LongreachError(f"a prompt is a list of token ids, got {prompt!r:.60}")
        for extreme in (ids.min(), ids.max()) if ids.size else ():
            if not 0 <= extreme < self.spec.vocab_size:
                raise LongreachError(
                    f"token id {extreme} is outside the vocabulary of {self.spec.vocab_size}"
                )
        if resumed + len(ids) + sampling.max_tokens > self.max_context:
            raise LongreachError(
                f"{resumed + len(ids):,} prompt tokens and max_tokens {sampling.max_tokens:,} "
                f"exceed the context limit of {self.max_context:,}"
            )
        for token, _ in sampling.logit_bias:
            if token >= self._limit:
                raise LongreachError(
                    f"logit_bias has the id {token}, but only ids below {self._limit} are generated"
                )
        if sampling.min_tokens > sampling.max_tokens:
            raise LongreachError(
                f"min_tokens is {sampling.min_tokens:,}, above max_tokens, {sampling.max_tokens:,}"
            )
        if sampling.stop and not self._text:
            raise LongreachError("stop strings need a tokenizer")
        self._decoder.check(ids, sampling)
        self._grammars.compile(sampling.json_schema, sampling.grammar)

    def submit(
        self,
        prompt: Sequence[int],
        sampling: Sampling | None = None,
        *,
        state: State | None = None,
        boundaries: Iterable[int] = (),
        watch: bool = False,
        text: bool = True,
    ) -> int:
        """Queue a request, and return the id that its events will carry.

        The prompt continues a `state` of one sequence, which is copied at admission. `boundaries`
        are lengths of prefixes that later prompts may share, such as a document's or a turn's.
        `watch` asks for an event after every denoising step. Without `text`, events have only
        tokens, and looking for stop strings is left to the caller.
        """
        sampling, tokenizer = sampling or Sampling(), self.tokenizer
        resumed = self._resumable(state) if state else 0
        self.check(prompt, sampling, resumed)
        ids, detokenizer = np.pad(np.array(prompt, np.int64), (resumed, 0)), None
        if self._text and text:
            stream = TextStream(self._text, ids.tolist(), sampling.stop)
            detokenizer = Detokenizer(stream, sampling.min_tokens)
        grammar = self._grammars.compile(sampling.json_schema, sampling.grammar)
        ends = tokenizer.stop_ids if tokenizer and (grammar or not sampling.ignore_eos) else ()
        request = Request(
            id=next(self._ids),
            prompt=ids,
            sampling=sampling,
            seed=int(torch.randint(2**62, ())) if sampling.seed is None else sampling.seed % 2**64,
            stop_ids={*sampling.stop_token_ids, *ends},
            detokenizer=detokenizer,
            watch=watch,
            cuts=set(map(int, boundaries)),
            origin=state,
            resumed=resumed,
        )
        constrain(request, grammar, self._limit)
        self._scheduler.add(request)
        return request.id

    def cancel(self, request: int) -> bool:
        """Free what a request holds; it gets no more events. False if it had already ended."""
        found = self._scheduler.waiting.get(request) or self._scheduler.running.get(request)
        if found:
            with self._computing():
                self._scheduler.remove(found, reusable=True)
        self._news.pop(request, None)
        return found is not None

    def step(self) -> list[Event]:
        """Admit what fits, prefill one chunk, and advance every prefilled request by one pass."""
        self.advance()
        return self.take()

    def advance(self) -> None:
        """A step whose tokens wait to be taken."""
        with self._computing():
            self._admit_and_prefill()
            with self._failing(self._decoder.requests.values()):
                self._decode()

    def take(self, everything: bool = True) -> list[Event]:
        """One event for each request, with all that has happened since its last.

        Without `everything`, only for those that have their first token, have ended, are watched,
        or may have reached a stop string. Call this after every `advance`.
        """
        return list(self._events(everything))

    def prefill_all(self) -> None:
        """Prefill every request that fits, and decode none. Events wait for the next `step`."""
        with self._computing():
            while self._admit_and_prefill():
                pass

    def drain(self, everything: bool = True) -> Iterator[Event]:
        """Step until nothing is left; `everything` is as in `take`. A request that fails raises."""
        while self.busy:
            self.advance()
            for event in self._events(everything):
                if event.error:
                    raise LongreachError(event.error)
                yield event

    def warm_up(self) -> None:
        """Compile the kernels and capture every graph, so that no request waits for either."""
        if self.busy:
            raise LongreachError("warm_up needs an idle engine")
        with self._computing():
            self._runner.capture_all()
            self._decoder.warm_up()
        totals = asdict(self._totals)
        # Chunks of every kind: short and long, alone and packed, first and later. GPU kernels have
        # variants by powers of two. A CPU has one for short steps and one for long.
        lengths = [self.spec.block_size, self.spec.block_size + 16]
        if self._device.type == "cuda":
            lengths = [2**power for power in range(self.budget.chunk_tokens.bit_length() + 1)]
        sampling = self._decoder.warm_up_sampling
        longest = self.max_context - sampling.max_tokens
        for length in lengths if longest > 0 else ():
            alone = [0] * min(length + 1, longest), sampling
            beside = [1] * min(length // 2 + 2, longest), sampling.replace(logit_bias={0: 1})
            for requests in ([alone], [alone, beside]):
                for request in requests:
                    self.submit(*request)
                list(self.drain())
                self.clear_prefixes()
        vars(self._totals).update(totals)

    def clear_prefixes(self) -> None:
        """Drop every snapshot."""
        self._scheduler.prefixes.clear()

    def statistics(self) -> Statistics:
        scheduler, cache = self._scheduler, self.cache
        pages, spare = cache.page_count - cache.paged, cache.spare_pages()
        return Statistics(
            **asdict(self._totals),
            waiting=len(scheduler.waiting),
            running=len(scheduler.running),
            slots=self.budget.max_batch,
            slots_used=cache.slot_count - 1 - len(cache.free_slots),
            pages=pages,
            pages_used=pages - spare,
            pages_cached=spare - len(cache.free_pages),
            snapshots=len(scheduler.prefixes),
            snapshots_on_host=scheduler.prefixes.on_host,
            graphs=self._runner.graph_count,
        )

    def _events(self, everything: bool) -> Iterator[Event]:
        """Each is made when it is asked for: a thousand at once would keep the collector busy."""
        news, running, totals = self._news, self._scheduler.running, self._totals
        for id_ in [*news, *filterfalse(news.__contains__, running if everything else ())]:
            request = news.pop(id_, None) or running.get(id_)
            if request and (event := request.event()):
                totals.generated_tokens += len(event.token_ids)
                if event.finish:  # A stop string may have ended it only now.
                    self.cancel(id_)
                yield event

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
        if not request.preempted:
            request.cached_tokens = request.sequence.length
            self._totals.prefix_hits += request.cached_tokens > 0
            self._totals.cached_tokens += request.cached_tokens
        if origin := request.origin:
            if origin.lengths != [request.resumed]:
                self._fail(request, "the state advanced while its request waited; submit a fork")
                return
            held = origin.cache.read(origin.sequences[0])
            self.cache.write(request.sequence, request.resumed, held)
            request.origin = None
        self._start_if_prefilled(request)

    def _prefill(self, chunks: Sequence[tuple[Request, int]]) -> None:
        self._decoder.interrupt()
        sequences = [request.sequence for request, _ in chunks]
        ids = [r.tokens[r.sequence.length : r.sequence.length + size] for r, size in chunks]
        hidden = self._runner.prefill(sequences, ids, [r.scores_prompt * n for r, n in chunks])
        for index, (request, size) in enumerate(chunks):
            self._totals.prefilled_tokens += size
            if request.scores_prompt and not self._score_prompt(request, hidden[index]):
                self._fail(request, _NOT_FINITE)
                continue
            self._scheduler.prefilled(request)
            self._start_if_prefilled(request)

    def _score_prompt(self, request: Request, rows: Tensor) -> bool:
        """Score the token that follows each of the `rows` just prefilled. False if not finite."""
        top, end = request.sampling.prompt_logprobs or 0, request.sequence.length + 1
        scored = self._runner.score(rows, request.prompt[end - len(rows) : end], top)
        request.prompt_logprobs += scored
        return all(isfinite(entry.value) for entry in scored)

    def _start_if_prefilled(self, request: Request) -> None:
        if not request.to_prefill:
            request.scores_prompt = False
            self._scheduler.start_decoding(request)
            self._settle(request, len(request.tokens))

    def _decode(self) -> None:
        decoder, last, launched, self._pending = self._decoder, self._pending, None, None
        while not self._scheduler.make_room():
            if last:  # It may end some requests, and holds tokens that a preempted one needs.
                self._process(last)
                last = None
            else:
                preempted = self._scheduler.preempt()
                self._news[preempted.id] = preempted
                self._totals.preemptions += 1
        if last:
            last.sample()
        if decoder.requests and len(batch := decoder.plan()):
            constrained = self._constraints.apply_to(batch)
            launched = self._runner.launch(batch, with_head=not constrained)
            self._totals.passes += 1
        if last:
            self._process(last)
        if launched and constrained:
            launched.adjust, launched.masks = self._constraints.prepare(batch, launched.rows)
        if self._runs_ahead and decoder.plans_ahead:
            self._pending = launched
        elif launched:
            self._process(launched)

    def _process(self, output: PendingOutput) -> None:
        (tokens, finite, scores), batch = output.wait(), output.batch
        requests, slots, first = self._decoder.requests, batch["slot"], tokens[:, 0]
        running = self._decoder.running(batch)
        routine = running & finite & batch["routine"] & ~self._ends[first]
        for slot, token in zip(slots[routine].tolist(), first[routine].tolist(), strict=True):
            requests[slot].tokens.append(token)
        since: dict[Request, int] = {}
        if len(rows := (running ^ routine).nonzero()[0]):
            outcomes = self._decoder.read(batch[rows], tokens[rows], scores)
            for row, (new, logprobs, block) in zip(rows.tolist(), outcomes, strict=True):
                request = requests[slots[row]]
                since[request] = len(request.tokens)
                if finite[row]:
                    request.tokens.extend(new)
                    request.logprobs += logprobs[: len(new)]
                    request.block = block if request.watch else None
                else:
                    request.finish, request.error = "error", _NOT_FINITE
        if batch["lane"].any():
            self._constraints.parse(batch, routine, first, since)
        for request, start in since.items():
            self._settle(request, start)

    def _settle(self, request: Request, since: int) -> None:
        """Act on a request's tokens from `since` on."""
        if request.matcher and request.matcher.is_error():
            request.end, request.finish = since, "error"
            request.error = f"the grammar failed: {request.matcher.get_error()}"
        request.check_end(since)
        watched = request.block or (request.sampling.stop and request.detokenizer)
        first = request.reported == request.start < len(request.tokens)
        if request.finish or watched or first or request.prompt_logprobs:
            self._news[request.id] = request
        if request.finish:
            self._scheduler.remove(request, reusable=not request.error)

    def _fail(self, request: Request, message: str) -> None:
        request.finish, request.error, request.prompt_logprobs = "error", message, []
        self._news[request.id] = request
        self._scheduler.remove(request, reusable=False)

    @contextmanager
    def _failing(self, requests: Iterable[Request]) -> Iterator[None]:
        """An exception ends the requests whose states it may have spoiled, and no others."""
        try:
            yield
        except BaseException as error:
            for request in list(requests):
                if request.id in self._scheduler.running:
                    self._fail(request, f"{type(error).__name__}: {error}")
            if not isinstance(error, Exception):
                raise
            _log.exception("a step failed")
            # Some faults leave a GPU unusable. This raises them again, so that a server exits.
            torch.get_device_module(self._device).synchronize()

    @contextmanager
    def _computing(self) -> Iterator[None]:
        device, casting = self._device, torch.is_autocast_enabled(self._device.type)
        with (
            # Not inference mode: what is cached on first use must stay fit for training.
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False) if casting else nullcontext(),
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        ):
            yield
