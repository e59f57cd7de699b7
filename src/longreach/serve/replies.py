"""A request's choices, and their events in OpenAI's shapes."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from longreach.engine import Completion, Event, Logprob, Sampling
from longreach.serve.protocol import ApiError, Body
from longreach.text import MessageText, Spelling, TextStream

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # JSON has no infinity


@dataclass
class Choice(ABC):
    """One sequence for the engine, and all that must be remembered to write its output in parts.

    The engine's thread only reads what it submits, and keeps `last_token_at`.
    """

    ids: list[int]
    sampling: Sampling
    spelling: Spelling
    boundaries: tuple[int, ...] = field(default=(), kw_only=True)
    last_token_at: float | None = field(default=None, init=False)

    @abstractmethod
    def write(self, part: Completion, first: bool, streamed: bool) -> Json:
        """The next part of the output, as the fields that differ between the two kinds."""


@dataclass
class TextChoice(Choice):
    """`prompt` is the text that it continues, if the reply needs that.

    With log-probabilities, `stream` decodes the listed tokens to count the characters in `offset`.
    The first of them need no decoding if `starts` says where in the prompt they are.
    """

    prompt: str
    echo: bool
    stream: TextStream | None
    offset: int
    starts: deque[int]

    def write(self, part: Completion, first: bool, streamed: bool) -> Json:
        echoed = first and self.echo
        text = self.prompt + part.text if echoed else part.text
        if self.stream is None:
            return {"text": text, "logprobs": None}
        entries = [*part.prompt_logprobs, *part.logprobs]
        unscored = self.ids[:1] if echoed else []  # nothing predicts a prompt's first token
        tokens = unscored + [entry.token_id for entry in entries]
        blank = [None] * len(unscored)
        offsets = []  # where each token starts, in characters from the start of the prompt
        for token in tokens:
            if self.starts:
                offsets.append(self.starts.popleft())
                continue
            offsets.append(self.offset)
            self.offset += len(self.stream.push([token]))
        logprobs = {
            "tokens": [self.spelling.text(token) for token in tokens],
            "token_logprobs": blank + [max(entry.value, _IMPOSSIBLE) for entry in entries],
            "top_logprobs": blank + [self._alternatives(entry) for entry in entries],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _alternatives(self, entry: Logprob) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two that read alike, the likelier stays."""
        found: dict[str, float] = {}
        for token, value in (*entry.top, (entry.token_id, entry.value)):
            found.setdefault(self.spelling.text(token), max(value, _IMPOSSIBLE))
        return found


@dataclass
class ChatChoice(Choice):
    message: MessageText

    def write(self, part: Completion, first: bool, streamed: bool) -> Json:
        message = {"role": "assistant", "refusal": None} if first else {}
        message["content"] = self.message.add(part.text, part.token_ids)
        logprobs = None
        if self.sampling.logprobs is not None:
            scored = [
                self._scored(entry.token_id, entry.value)
                | {"top_logprobs": [self._scored(*pair) for pair in entry.top]}
                for entry in part.logprobs
            ]
            logprobs = {"content": scored, "refusal": None}
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

    def _scored(self, token: int, value: float) -> Json:
        return {
            "token": self.spelling.text(token),
            "logprob": max(value, _IMPOSSIBLE),
            "bytes": list(self.spelling.bytes(token)),
        }


class Reply:
    """One request's answer in the making: it collects its choices' events, and formats them.

    Only the event loop's thread may deliver events and take them. Formatting may run in any.
    """

    def __init__(self, body: Body, choices: Sequence[Choice], name: str, arrived: float) -> None:
        self.body, self.choices, self.arrived = body, choices, arrived
        self.unfinished = len(choices)
        self._events: dict[int, list[Event]] = defaultdict(list)
        self._delivered = asyncio.Event()
        prefix, whole, chunk = body.reply_names
        head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
        self._head = head | {"object": chunk if body.stream else whole}
        self._generated = 0
        self._cached: dict[int, int] = {}

    def deliver(self, index: int, event: Event) -> None:
        self._events[index].append(event)
        self.unfinished -= event.finish is not None
        if self.body.stream or not self.unfinished:
            self._delivered.set()

    async def take(self) -> dict[int, list[Event]]:
        """The events not yet taken, by choice. A stream waits for any, a whole reply for all."""
        await self._delivered.wait()
        self._delivered.clear()
        events, self._events = self._events, defaultdict(list)
        return events

    def whole(self, events: Mapping[int, Sequence[Event]]) -> Json:
        choices = [self._choice(index, events[index]) for index in sorted(events)]
        return self._head | {"choices": choices, "usage": self._usage()}

    def chunks(self, events: Mapping[int, Sequence[Event]], last: bool) -> list[Json]:
        chunks = [self._head | {"choices": [self._choice(i, new)]} for i, new in events.items()]
        if not self.body.stream_options.get("include_usage"):
            return chunks
        usage = [self._head | {"choices": [], "usage": self._usage()}] if last else []
        return [chunk | {"usage": None} for chunk in chunks] + usage

    def _choice(self, index: int, events: Sequence[Event]) -> Json:
        if events[-1].error:
            raise ApiError(500, f"generation failed: {events[-1].error}")
        part, first = Completion.of(events), index not in self._cached
        self._cached[index] = part.cached_tokens
        self._generated += len(part.token_ids)
        fields = self.choices[index].write(part, first, self.body.stream)
        return {"index": index, **fields, "finish_reason": part.finish}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = range(0, len(self.choices), self.body.n)
        prompt = sum(len(self.choices[index].ids) for index in firsts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached[i] for i in firsts)},
        }
