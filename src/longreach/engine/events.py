"""What the engine reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

Finish = Literal["stop", "length", "error"]


class Logprob(NamedTuple):
    """A token's log-probability before temperature and filters, and the likeliest (id, value)s."""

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
