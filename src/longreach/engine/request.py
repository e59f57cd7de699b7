"""A request: what it asks for, what the engine holds of it, and what it gets back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from longreach.spec.schema import Record
from longreach.state import CachedSequence, State
from longreach.text import TextStream, Tokenizer

Finish = Literal["stop", "length", "error"]


class Sampling(Record):
    """One request's settings. `Sampling.parse(mapping)` names a fault in a `LongreachError`.

    Temperature 0 is greedy, and `top_k` 0 keeps every token. `logprobs` and `prompt_logprobs` ask
    for each token's log-probability with that many of the likeliest alternatives. `steps` (a block;
    by default half its size), `unmasking` and `threshold` are for diffusion models.
    `logit_bias` maps token ids to what is added to their logits.
    """

    max_tokens: NonNegativeInt = 128
    temperature: NonNegativeFloat = Field(1.0, le=1e6)
    top_k: NonNegativeInt = 0
    top_p: float = Field(1.0, gt=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = None
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    stop_token_ids: tuple[NonNegativeInt, ...] = ()
    ignore_eos: bool = False
    logprobs: NonNegativeInt | None = None
    prompt_logprobs: NonNegativeInt | None = None
    steps: PositiveInt | None = None
    unmasking: Literal["confidence", "random", "threshold"] = "confidence"
    threshold: float = Field(0.9, gt=0, le=1)
    logit_bias: tuple[tuple[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]], ...] = ()

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _as_pairs(cls, bias: Any) -> Any:
        return () if bias is None else tuple(bias.items()) if isinstance(bias, Mapping) else bias

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return () if stop is None else (stop,) if isinstance(stop, str) else stop


class Logprob(NamedTuple):
    """A token's log-probability before biases and temperature, and the likeliest (id, value)s."""

    token_id: int
    value: float
    top: tuple[tuple[int, float], ...]


@dataclass
class Event:
    """A request's progress in one step. Its last event has `finish`, and `error` if that is why.

    Tokens and text are final. Text lags behind tokens while it could be half a character or the
    start of a stop string. `prompt_logprobs` comes once, for all prompt tokens but the first.
    `cached_tokens` counts prompt tokens that needed no prefill. A watched diffusion request also
    gets `block` after every step: the new tokens of its unfinished block, None where masked.
    """

    request: int
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    finish: Finish | None = None
    error: str | None = None
    cached_tokens: int = 0
    block: list[int | None] | None = None


@dataclass(frozen=True)
class Completion:
    """All of one request's output. A stop token is left out, and so is a stop string's text."""

    text: str
    token_ids: list[int]
    finish: Finish | None
    logprobs: list[Logprob]
    prompt_logprobs: list[Logprob]
    cached_tokens: int

    @classmethod
    def of(cls, events: Sequence[Event]) -> Self:
        return cls(
            "".join(event.text for event in events),
            [token for event in events for token in event.token_ids],
            events[-1].finish,
            [entry for event in events for entry in event.logprobs],
            [entry for event in events for entry in event.prompt_logprobs],
            events[-1].cached_tokens,
        )


@dataclass
class Totals:
    """Counts since the engine began. A pass is one call of the network for a decoding batch."""

    passes: int = 0
    prefilled_tokens: int = 0
    generated_tokens: int = 0
    prefix_hits: int = 0
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0


@dataclass(kw_only=True)
class Statistics(Totals):
    """The totals, and the load now. Slots and pages in use are those of running requests; pages
    that only snapshots hold are `pages_cached`, and are given up on demand."""

    waiting: int
    running: int
    slots: int
    slots_used: int
    pages: int
    pages_used: int
    pages_cached: int
    snapshots: int
    graphs: int


class Detokenizer:
    """Gives events their text, once no stop string can begin in it. It needs nothing but the
    events of one request, in order."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._stream = TextStream(tokenizer, prompt, stops)
        self._stops, self._held = self._stream.stops, ""

    def add_text(self, event: Event) -> None:
        """A stop string makes the event the last, and drops the tokens that follow it."""
        for count, token in enumerate(event.token_ids, 1):
            if self._add(self._stream.push([token])):
                del event.token_ids[count:], event.logprobs[count:]
                event.text, event.finish = self._stream.unmarked(self._held), "stop"
                return
        if event.finish and self._add(self._stream.flush()):
            event.finish = "stop"
        final = self._undecided() if self._stops and not event.finish else len(self._held)
        event.text, self._held = self._stream.unmarked(self._held[:final]), self._held[final:]

    def _add(self, piece: str) -> bool:
        """Hold `piece`. If it completes a stop string, cut the text there and say so."""
        self._held += piece
        found = [at for stop in self._stops if (at := self._held.find(stop)) >= 0]
        if found:
            self._held = self._held[: min(found)]
        return bool(found)

    def _undecided(self) -> int:
        """Where the held text could still grow into a stop string."""
        held = self._held
        for start in range(len(held)):
            if any(stop.startswith(held[start:]) for stop in self._stops):
                return start
        return len(held)


@dataclass(eq=False)
class Request:
    """`tokens` is the prompt and every token known since, of which `sequence` holds a prefix.

    Prefill commits the first `prefill_end` tokens, and pauses at each of `cuts` for a snapshot.
    The rest of the prompt, its last token or its unfinished block, opens the first decoding pass.
    After a preemption the output so far is part of the `prompt`, and is prefilled with it.
    A request that continues an `origin` has zeros for that state's `resumed` tokens, which are
    unknown; so it neither uses nor leaves snapshots, and cannot be preempted.
    """

    id: int
    prompt: np.ndarray
    sampling: Sampling
    seed: int
    stop_ids: set[int]
    detokenizer: Detokenizer | None
    watch: bool
    cuts: set[int]
    origin: State | None
    resumed: int
    preempted: bool = False
    cached_tokens: int = 0
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    prefill_end: int = field(init=False)
    sequence: CachedSequence = field(init=False)

    def __post_init__(self) -> None:
        self.tokens: list[int] = self.prompt.tolist()
        self.end = len(self.prompt) + self.sampling.max_tokens
        self.scores_prompt = self.sampling.prompt_logprobs is not None

    @property
    def to_prefill(self) -> int:
        return max(0, self.prefill_end - self.sequence.length)

    def extend(
        self, tokens: list[int], logprobs: Sequence[Logprob], block: list[int | None] | None
    ) -> Event | None:
        """Take tokens that became final. Returns the event that reports them, if there is news."""
        room, block = self.end - len(self.tokens), block if self.watch else None
        self.tokens += tokens
        finish: Finish | None = None
        if len(tokens) >= room:
            tokens, finish = tokens[:room], "length"
        if not self.stop_ids.isdisjoint(tokens):
            tokens, finish = list(takewhile(lambda t: t not in self.stop_ids, tokens)), "stop"
        if not (tokens or finish or block or self.prompt_logprobs):
            return None
        event = Event(self.id, tokens, finish=finish, cached_tokens=self.cached_tokens, block=block)
        event.logprobs += logprobs[: len(tokens)]
        event.prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, []
        if self.detokenizer:
            self.detokenizer.add_text(event)
        return event
