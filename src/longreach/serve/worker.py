"""The thread that owns the engine, and what Prometheus reads of it.

The engine never waits for a client. Its thread hands all choices' new tokens to the event loop
together, where they become text and pile up until the client's task takes them.
"""

import asyncio
import gc
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate
from queue import Empty, SimpleQueue

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from longreach.engine import Engine, Event, Statistics
from longreach.errors import LongreachError
from longreach.serve.replies import Choice, Reply

Delivery = tuple[Reply, int, Event]

_SECONDS = [step * 10.0**power for power in range(-4, 3) for step in (1, 2, 5)]
# The metric's name, then the engine's statistic and what it means.
_GAUGES = {
    "queue_depth": ("waiting", "Sequences that wait for a slot or for pages."),
    "slots": ("slots", "Sequences that can run at once."),
    "slots_used": ("slots_used", "Slots that running sequences hold."),
    "pages": ("pages", "Pages of keys and values."),
    "pages_used": ("pages_used", "Pages that running sequences hold."),
    "pages_cached": ("pages_cached", "Pages that only saved prefixes hold; freed on demand."),
    "prefix_snapshots": ("snapshots", "Saved prefixes."),
}
_COUNTERS = {
    "prefix_hits": ("prefix_hits", "Sequences that began from a saved prefix."),
    "cached_tokens": ("cached_tokens", "Prompt tokens that needed no prefill."),
    "prefilled_tokens": ("prefilled_tokens", "Prompt tokens that were prefilled."),
    "generated_tokens": ("generated_tokens", "Tokens generated."),
    "preemptions": ("preemptions", "Times that a sequence was set aside for lack of pages."),
}
# A choice's first and last tokens are handed over at once, and the others at intervals. A write to
# a socket keeps the interpreter's lock from the engine, so more choices mean longer intervals.
_HANDOVER_SECONDS, _HANDOVER_SECONDS_A_CHOICE = 0.01, 0.0005
_STATISTICS_SECONDS = 0.25
# Requests that arrive in a burst share one chunk of prefill, and so one reading of the weights.
# They wait until arrivals pause, or until the first of them has waited long enough.
_PAUSE_SECONDS, _GATHER_SECONDS = 0.002, 0.05


class _Latencies:
    """A histogram that takes many equal values at once, which Prometheus's own cannot."""

    def __init__(self, name: str, meaning: str) -> None:
        self._name, self._meaning = f"longreach_{name}_seconds", meaning
        self._counts, self._sum = [0] * (len(_SECONDS) + 1), 0.0

    def observe(self, seconds: float, tokens: int) -> None:
        """`tokens` took that long together."""
        self._counts[bisect_left(_SECONDS, seconds / tokens)] += tokens
        self._sum += seconds

    def metric(self) -> Metric:
        buckets = zip([*map(str, _SECONDS), "+Inf"], accumulate(self._counts), strict=True)
        return HistogramMetricFamily(self._name, self._meaning, list(buckets), self._sum)


class Metrics:
    def __init__(self, statistics: Callable[[], Statistics]) -> None:
        self._statistics = statistics
        self.registry = registry = CollectorRegistry()
        self.responses = Counter(
            "longreach_responses",
            "Generation requests by HTTP status; 499 if the client left.",
            ["status"],
            registry=registry,
        )
        self.first_token = _Latencies(
            "time_to_first_token", "From a request's arrival to a choice's first token."
        )
        self.between_tokens = _Latencies(
            "time_between_tokens", "Between a choice's tokens, averaged over each handover."
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        yield from (self.first_token.metric(), self.between_tokens.metric())
        statistics = self._statistics()
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, meaning) in table.items():
                yield family(f"longreach_{name}", meaning, getattr(statistics, field))


class Worker:
    """`run` is the engine's thread. `generating` and `stop` are for the event loop's."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.ready = engine, False
        self.statistics = engine.statistics()
        self.metrics = Metrics(lambda: self.statistics)
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._choices: dict[int, tuple[Reply, int]] = {}  # by the engine's request
        self._requests: dict[Choice, int] = {}
        self._outbox: list[Delivery] = []
        self._gathered: list[Reply] = []
        self._first_arrival = self._gather_until = 0.0
        self._next_handover = self._next_statistics = 0.0

    @contextmanager
    def generating(self, reply: Reply) -> Iterator[None]:
        """Submit a reply's choices, and cancel those that are unfinished when the block ends."""
        self._commands.put(partial(self._gather, reply))
        try:
            yield
        finally:
            if reply.unfinished:
                self._commands.put(partial(self._abandon, reply))

    def stop(self) -> None:
        self._commands.put(None)

    def run(self, loop: asyncio.AbstractEventLoop, announce: Callable[[], None]) -> None:
        """Warm up, then serve until told to stop. If that fails, so does every open reply."""
        try:
            self.engine.warm_up()
            # A full collection would stop every stream for 0.2 s, to walk the imported libraries.
            gc.freeze()
            self.ready = True
            announce()
            while self._run_commands():
                if time.monotonic() >= self._gather_until:
                    self._submit_gathered()
                self.engine.advance()
                self._hand_over(loop)
        finally:
            gc.unfreeze()  # Or the engine, and its cache, could never be freed.
            self.ready = False
            self._submit_gathered()
            stopped = Event(-1, finish="error", error="the engine has stopped")
            self._outbox += [(*choice, stopped) for choice in self._choices.values()]
            loop.call_soon_threadsafe(self._deliver, self._outbox, time.monotonic())

    def _run_commands(self) -> bool:
        """Carry out the waiting commands, or if idle wait for one. False means stop."""
        with suppress(Empty):
            while True:
                idle, now = not self.engine.busy, time.monotonic()
                if idle or now >= self._next_statistics:
                    self.statistics = self.engine.statistics()
                    self._next_statistics = now + _STATISTICS_SECONDS
                timeout = max(self._gather_until - now, 0) if self._gathered else None
                command = self._commands.get(block=idle, timeout=timeout)
                if command is None:
                    return False
                command()
        return True

    def _gather(self, reply: Reply) -> None:
        now = time.monotonic()
        if not self._gathered:
            self._first_arrival = now
        self._gathered.append(reply)
        self._gather_until = min(now + _PAUSE_SECONDS, self._first_arrival + _GATHER_SECONDS)

    def _submit_gathered(self) -> None:
        while self._gathered:
            self._submit(self._gathered.pop(0))

    def _submit(self, reply: Reply) -> None:
        for index, choice in enumerate(reply.choices):
            try:
                request = self.engine.submit(
                    choice.ids, choice.sampling, boundaries=choice.boundaries, text=False
                )
            except LongreachError as error:
                failure = Event(-1, finish="error", error=str(error))
                self._outbox.append((reply, index, failure))
            else:
                self._choices[request], self._requests[choice] = (reply, index), request

    def _abandon(self, reply: Reply) -> None:
        if reply in self._gathered:
            self._gathered.remove(reply)
        for choice in reply.choices:
            self._cancel(choice)

    def _cancel(self, choice: Choice) -> None:
        if (request := self._requests.pop(choice, None)) is not None:
            self.engine.cancel(request)
            del self._choices[request]

    def _hand_over(self, loop: asyncio.AbstractEventLoop) -> None:
        now = time.monotonic()
        if everything := now >= self._next_handover:
            interval = _HANDOVER_SECONDS_A_CHOICE * len(self._choices)
            self._next_handover = now + max(interval, _HANDOVER_SECONDS)
        for event in self.engine.take(everything):
            reply, index = self._choices[event.request]
            self._outbox.append((reply, index, event))
            if event.finish:
                del self._choices[event.request], self._requests[reply.choices[index]]
        if self._outbox:
            loop.call_soon_threadsafe(self._deliver, self._outbox, now)
            self._outbox = []

    def _deliver(self, outbox: Sequence[Delivery], now: float) -> None:
        """On the event loop. A choice may end here, at a stop string or after its one call."""
        for reply, index, event in outbox:
            choice, running = reply.choices[index], event.finish is None
            if choice.finish:
                continue
            if tokens := len(event.token_ids):
                if choice.last_token_at is None:
                    self.metrics.first_token.observe(now - reply.arrived, 1)
                else:
                    self.metrics.between_tokens.observe(now - choice.last_token_at, tokens)
                choice.last_token_at = now
            reply.deliver(index, event, now)
            if running and choice.finish:
                self._commands.put(partial(self._cancel, choice))
