"""The thread that owns the engine, and the jobs that pass between it and the event loop.

The engine never waits for a client. Its events pile up in a job until the client's task takes
them, so a slow reader costs the others nothing.
"""

import asyncio
import gc
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue

from longreach.engine import Engine, Event
from longreach.errors import LongreachError
from longreach.serve.metrics import Metrics
from longreach.serve.planning import Order

# Tokens are handed over at most this often, but for a choice's first and last. Writing each one
# to its socket alone would keep the interpreter's lock from the engine.
_HANDOVER_SECONDS = 0.05
_STATISTICS_SECONDS = 0.25
# Requests that arrive in a burst share one chunk of prefill, and so one reading of the weights.
# They wait until arrivals pause, or until the first of them has waited long enough.
_PAUSE_SECONDS, _GATHER_SECONDS = 0.002, 0.05


class Job:
    """One HTTP request's choices. Only the event loop's thread may call its methods."""

    def __init__(self, orders: Sequence[Order], arrived: float) -> None:
        self.orders, self.arrived, self.unfinished = orders, arrived, len(orders)
        self._news: dict[int, list[Event]] = defaultdict(list)
        self._ready = asyncio.Event()

    def deliver(self, index: int, event: Event) -> None:
        self._news[index].append(event)
        self._ready.set()

    async def news(self) -> dict[int, list[Event]]:
        """Wait for events, and take all that there are, by choice."""
        await self._ready.wait()
        self._ready.clear()
        news, self._news = self._news, defaultdict(list)
        self.unfinished -= sum(events[-1].finish is not None for events in news.values())
        return news


@dataclass
class _Choice:
    job: Job
    index: int
    last_token: float | None = None


class Worker:
    """`run` is the engine's thread. `submit`, `cancel` and `stop` are for the event loop's."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.ready = engine, False
        self.statistics = engine.statistics()
        self.metrics = Metrics(lambda: self.statistics)
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._choices: dict[int, _Choice] = {}
        self._outbox: list[tuple[_Choice, Event]] = []
        self._gathered: list[Job] = []
        self._first_arrival = self._gather_until = 0.0
        self._next_handover = self._next_statistics = 0.0

    def submit(self, job: Job) -> None:
        self._commands.put(partial(self._gather, job))

    def cancel(self, job: Job) -> None:
        self._commands.put(partial(self._cancel, job))

    def stop(self) -> None:
        self._commands.put(None)

    def run(self, loop: asyncio.AbstractEventLoop, announce: Callable[[], None]) -> None:
        """Warm up, then serve until told to stop. If that fails, so does every open job."""
        try:
            self.engine.warm_up()
            # A full collection would stop every stream for 0.2 s, to walk the imported libraries.
            gc.freeze()
            self.ready = True
            announce()
            while self._run_commands():
                if time.monotonic() >= self._gather_until:
                    self._submit_gathered()
                for event in self.engine.step():
                    self._record(event)
                self._hand_over(loop)
        finally:
            self.ready = False
            self._submit_gathered()
            for request in list(self._choices):
                self._record(Event(request, finish="error", error="the engine has stopped"))
            loop.call_soon_threadsafe(_deliver, self._outbox)

    def _run_commands(self) -> bool:
        """Carry out the waiting commands, or if idle wait for one. False means stop."""
        with suppress(Empty):
            while True:
                idle, now = not (self.engine.busy or self._outbox), time.monotonic()
                if idle or now >= self._next_statistics:
                    self.statistics = self.engine.statistics()
                    self._next_statistics = now + _STATISTICS_SECONDS
                timeout = max(self._gather_until - now, 0) if self._gathered else None
                command = self._commands.get(block=idle, timeout=timeout)
                if command is None:
                    return False
                command()
        return True

    def _gather(self, job: Job) -> None:
        now = time.monotonic()
        if not self._gathered:
            self._first_arrival = now
        self._gathered.append(job)
        self._gather_until = min(now + _PAUSE_SECONDS, self._first_arrival + _GATHER_SECONDS)

    def _submit_gathered(self) -> None:
        while self._gathered:
            self._submit(self._gathered.pop(0))

    def _submit(self, job: Job) -> None:
        for index, order in enumerate(job.orders):
            try:
                request = self.engine.submit(order.ids, order.sampling, boundaries=order.boundaries)
            except LongreachError as error:
                failure = Event(-1, finish="error", error=str(error))
                self._outbox.append((_Choice(job, index), failure))
            else:
                self._choices[request] = _Choice(job, index)

    def _cancel(self, job: Job) -> None:
        if job in self._gathered:
            self._gathered.remove(job)
        for request in [request for request, choice in self._choices.items() if choice.job is job]:
            self.engine.cancel(request)
            del self._choices[request]

    def _record(self, event: Event) -> None:
        """Put an event in the outbox, and its latency in the metrics."""
        choice, now = self._choices[event.request], time.monotonic()
        self._outbox.append((choice, event))
        if event.finish or choice.last_token is None:
            self._next_handover = now
        if event.token_ids:
            if choice.last_token is None:
                self.metrics.first_token.observe(now - choice.job.arrived)
            else:
                self.metrics.between_tokens.observe(
                    (now - choice.last_token) / len(event.token_ids)
                )
            choice.last_token = now
        if event.finish:
            del self._choices[event.request]

    def _hand_over(self, loop: asyncio.AbstractEventLoop) -> None:
        now = time.monotonic()
        if self._outbox and (now >= self._next_handover or not self.engine.busy):
            loop.call_soon_threadsafe(_deliver, self._outbox)
            self._outbox, self._next_handover = [], now + _HANDOVER_SECONDS


def _deliver(outbox: Sequence[tuple[_Choice, Event]]) -> None:
    for choice, event in outbox:
        choice.job.deliver(choice.index, event)
