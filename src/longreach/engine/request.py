"""A request: what it asks for, what the engine holds of it, and what it gets back."""

import json
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from longreach.spec.schema import Record
from longreach.state import CachedSequence, State
from longreach.text import TextStream

if TYPE_CHECKING:
    from longreach.engine.constraints import Penalties

Finish = Literal["stop", "length", "error"]


class Sampling(Record):
    """One request's settings. `Sampling.parse(mapping)` names a fault in a `LongreachError`.

    Temperature 0 is greedy, and `top_k` 0 keeps every token. `logprobs` and `prompt_logprobs` ask
    for each token's log-probability with that many of the likeliest alternatives. `steps` (a block;
    by default half its size), `unmasking` and `threshold` are for diffusion models.
    `logit_bias` maps token ids to what is added to their logits. The output fits a `json_schema`,
    given as a mapping or as text, or a `grammar` in Lark. Only requests with the same `cache_salt`
    share prefixes.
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
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=1e-6, le=1e6)
    min_tokens: NonNegativeInt = 0
    json_schema: str | None = None
    grammar: str | None = Field(None, min_length=1)
    cache_salt: str | None = Field(None, min_length=1)

    @model_validator(mode="after")
    def _one_grammar(self) -> Self:
        if self.json_schema and self.grammar:
            raise ValueError("give json_schema or grammar, not both")
        return self

    @field_validator("json_schema", mode="before")
    @classmethod
    def _as_text(cls, schema: Any) -> str | None:
        if schema is None:
            return None
        try:
            parsed = json.loads(schema) if isinstance(schema, str) else schema
            if isinstance(parsed, Mapping):
                return json.dumps(dict(parsed), allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"it is not JSON: {error}") from None
        raise ValueError(f"a schema is a JSON object, got {parsed!r:.60}")

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _as_pairs(cls, bias: Any) -> Any:
        return () if bias is None else tuple(bias.items()) if isinstance(bias, Mapping) else bias

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return () if stop is None else (stop,) if isinstance(stop, str) else stop


class Logprob(NamedTuple):
    """A token's log-probability as the model gave it, and the likeliest (id, value)s."""

    token_id: int
    value: float
    top: tuple[tuple[int, float], ...]


@dataclass
class Event:
    """A request's progress since its last event. The last has `finish`, and `error` if that is why.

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
    snapshots_on_host: int
    graphs: int


class Detokenizer:
    """Gives events their text, once no stop string can begin in it. It needs nothing but the
    events of one request, in order. Stop strings count only after `min_tokens`."""

    def __init__(self, stream: TextStream, min_tokens: int = 0) -> None:
        self._stream, self._stops = stream, stream.stops
        self._unchecked, self._held = min_tokens, ""
        self._initials = frozenset(stop[0] for stop in stream.stops)

    def add_text(self, event: Event) -> None:
        """A stop string makes the event the last, and drops the tokens that follow it."""
        stream, tokens = self._stream, event.token_ids
        if not self._stops:
            event.text = stream.push(tokens) + (stream.flush() if event.finish else "")
            return
        early, self._unchecked = self._unchecked, max(0, self._unchecked - len(tokens))
        text, stopped = stream.push(tokens[:early]), False
        for count, token in enumerate(tokens[early:], early + 1):
            if stopped := self._add(stream.push([token])):
                del tokens[count:], event.logprobs[count:]
                break
        if stopped or (event.finish and self._add(stream.flush())):
            event.finish, event.error = "stop", None
        final = len(self._held) if event.finish else self._undecided()
        event.text, self._held = stream.unmarked(text + self._held[:final]), self._held[final:]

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
        for start in () if self._initials.isdisjoint(held) else range(len(held)):
            if any(stop.startswith(held[start:]) for stop in self._stops):
                return start
        return len(held)


@dataclass(eq=False, slots=True)
class Request:
    """`tokens` is the prompt and every token known since, of which `sequence` holds a prefix.

    Prefill commits the first `prefill_end` tokens, and pauses at each of `cuts` for a snapshot.
    The rest of the prompt, its last token or its unfinished block, opens the first decoding pass.
    The output is `tokens[start:end]`. Events have carried `tokens` up to `reported`, and
    `penalties` have read them up to `counted`. A grammar's `matcher`, of some `lane`, reads all.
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
    penalties: "Penalties | None" = None
    matcher: Any = None
    lane: int = 0
    takes_drafts: bool = True
    preempted: bool = False
    finish: Finish | None = None
    error: str | None = None
    block: list[int | None] | None = None
    logprobs: list[Logprob] = field(default_factory=list)
    cached_tokens: int = 0
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    prefill_end: int = field(init=False)
    key: bytes = field(init=False)  # of the tokens to prefill, among snapshots
    main_cut: int = field(init=False)
    sequence: CachedSequence = field(init=False)
    tokens: "array[int]" = field(init=False)
    start: int = field(init=False)
    end: int = field(init=False)
    reported: int = field(init=False)
    counted: int = field(init=False)
    scores_prompt: bool = field(init=False)

    def __post_init__(self) -> None:
        # A list takes five times the memory, and decoding waits while the collector walks it.
        self.tokens = array("q", self.prompt.tobytes())
        self.start = self.reported = self.counted = len(self.prompt)
        self.end = self.start + self.sampling.max_tokens
        self.scores_prompt = self.sampling.prompt_logprobs is not None

    @property
    def to_prefill(self) -> int:
        return max(0, self.prefill_end - self.sequence.length)

    def check_end(self, since: int) -> None:
        """Finish at a stop token among the tokens from `since` on, or at the limit."""
        for at in range(since, min(len(self.tokens), self.end)):
            if self.tokens[at] in self.stop_ids:
                self.end, self.finish = at, "stop"
                return
        if len(self.tokens) >= self.end:
            self.finish = self.finish or "length"

    def event(self) -> Event | None:
        """What has happened since the last event, if anything has."""
        tokens = self.tokens[self.reported : self.end].tolist()
        scored = self.prompt_logprobs and not self.scores_prompt
        if not (tokens or self.finish or self.block or scored):
            return None
        event = Event(
            self.id, tokens, "", [], [], self.finish, self.error, self.cached_tokens, self.block
        )
        self.reported, self.block = self.reported + len(tokens), None
        if self.logprobs or self.prompt_logprobs:
            event.logprobs, self.logprobs = self.logprobs[: len(tokens)], []
            event.prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, []
        if self.detokenizer:
            self.detokenizer.add_text(event)
        return event
