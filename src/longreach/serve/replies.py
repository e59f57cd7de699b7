"""A request's choices, and their events in OpenAI's shapes."""

import asyncio
import json
import logging
import random
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from longreach.engine import Detokenizer, Event, Logprob, Sampling
from longreach.serve.parsing import MessageParser
from longreach.serve.protocol import ApiError, ChatBody, Generation, Json
from longreach.text import MessageText, Spelling, TextStream

_IMPOSSIBLE = -9999.0  # JSON has no infinity
# A stream's chunks leave at most this often, but for a choice's first and last.
_CHUNK_SECONDS = 0.05
_IDS = random.Random()  # `secrets` would give up the interpreter's lock for a system call


class Part(NamedTuple):
    """What a choice has made since its last part. `fields` are those that its kind adds."""

    fields: Json
    scores: list[Logprob]
    first: bool
    finish: str | None


@dataclass(eq=False)
class Choice(ABC):
    """One sequence for the engine, and all that must be remembered to write its output in parts.

    The engine's thread only reads what it submits. Text is made on the event loop.
    `ids` is an array, as every stream would wait while the garbage collector walked a list.
    """

    ids: Sequence[int]
    sampling: Sampling
    detokenizer: Detokenizer
    spelling: Spelling
    boundaries: tuple[int, ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        self.last_token_at: float | None = None
        self.finish: str | None = None
        self.generated = self.cached = 0
        self._text, self._first = "", True
        self._scores: list[Logprob] = []

    def receive(self, event: Event) -> None:
        self.detokenizer.add_text(event)
        self.finish, self.cached = event.finish, event.cached_tokens
        self.generated += len(event.token_ids)
        self._scores += event.prompt_logprobs + event.logprobs
        self._read(event)

    def take(self, streamed: bool) -> Part:
        part = Part(self._fields(streamed), self._scores, self._first, self.finish)
        self._text, self._scores, self._first = "", [], False
        return part

    def _read(self, event: Event) -> None:
        self._text += event.text

    @abstractmethod
    def _fields(self, streamed: bool) -> Json: ...

    @abstractmethod
    def logprobs(self, part: Part) -> Json:
        """Touches nothing that `receive` does, so it may run in another thread."""


@dataclass(eq=False)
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

    def _fields(self, streamed: bool) -> Json:
        return {"text": self.prompt + self._text if self._first and self.echo else self._text}

    def logprobs(self, part: Part) -> Json:
        assert self.stream
        # Nothing predicts a prompt's first token.
        unscored = [self.ids[0]] if part.first and self.echo else []
        tokens = unscored + [entry.token_id for entry in part.scores]
        blank = [None] * len(unscored)
        offsets = []  # where each token starts, in characters from the start of the prompt
        for token in tokens:
            if self.starts:
                offsets.append(self.starts.popleft())
                continue
            offsets.append(self.offset)
            self.offset += len(self.stream.push([token]))
        return {
            "tokens": [self.spelling.text(token) for token in tokens],
            "token_logprobs": blank + [max(entry.value, _IMPOSSIBLE) for entry in part.scores],
            "top_logprobs": blank + [self._alternatives(entry) for entry in part.scores],
            "text_offset": offsets,
        }

    def _alternatives(self, entry: Logprob) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two that read alike, the likelier stays."""
        found: dict[str, float] = {}
        for token, value in (*entry.top, (entry.token_id, entry.value)):
            found.setdefault(self.spelling.text(token), max(value, _IMPOSSIBLE))
        return found


@dataclass(eq=False)
class ChatChoice(Choice):
    """Without a `parser`, the whole reply is content."""

    message: MessageText
    parser: MessageParser | None

    def _read(self, event: Event) -> None:
        text, parser = self.message.add(event.text, event.token_ids), self.parser
        if parser is None:
            self._text += text
            return
        parser.feed(text, last=self.finish is not None)
        if parser.full or (parser.calls and self.finish == "stop"):
            self.finish = "tool_calls"

    def _fields(self, streamed: bool) -> Json:
        new: Json = self.parser.take() if self.parser else {"content": self._text}
        if streamed:
            return {"delta": new}
        for call in new.get("tool_calls", ()):
            del call["index"]
        content = None if "tool_calls" in new else ""
        return {"message": {"role": "assistant", "content": content, "refusal": None} | new}

    def logprobs(self, part: Part) -> Json:
        scored = [
            self._scored(entry.token_id, entry.value)
            | {"top_logprobs": [self._scored(*pair) for pair in entry.top]}
            for entry in part.scores
        ]
        return {"content": scored, "refusal": None}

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

    def __init__(
        self, body: Generation, choices: Sequence[Choice], name: str, arrived: float
    ) -> None:
        self.choices, self.arrived, self.streamed = choices, arrived, body.stream
        self.unfinished, self.scored = len(choices), choices[0].sampling.logprobs is not None
        self._n, self._error = body.n, ""
        self._usage_chunk = body.stream and body.stream_options.get("include_usage")
        self._unopened = body.stream and isinstance(body, ChatBody)
        self._changed: set[int] = set()
        self._due, self._next_chunk = asyncio.Event(), 0.0
        prefix, whole, chunk = body.reply_names
        self._head = (
            f'{{"id": "{prefix}-{_IDS.getrandbits(128):032x}", "created": {int(time.time())}, '
            f'"model": {json.dumps(name)}, "object": "{chunk if body.stream else whole}", '
        )

    def deliver(self, index: int, event: Event, now: float) -> None:
        choice = self.choices[index]
        urgent = not choice.generated or now >= self._next_chunk
        try:
            choice.receive(event)
        except Exception as error:  # The other requests' events must still be delivered.
            logging.getLogger("longreach").exception("a reply could not be read")
            event.error = f"{type(error).__name__}: {error}"
        if event.error:
            self._error = event.error
            self._due.set()
            return
        self._changed.add(index)
        self.unfinished -= choice.finish is not None
        if not self.unfinished or (self.streamed and (urgent or choice.finish)):
            self._next_chunk = now + _CHUNK_SECONDS
            self._due.set()

    async def take(self) -> dict[int, Part]:
        """What is new, by choice. A stream waits for any, and a whole reply for all."""
        await self._due.wait()
        self._due.clear()
        if self._error:
            raise ApiError(500, f"generation failed: {self._error}")
        changed, self._changed = sorted(self._changed), set()
        return {index: self.choices[index].take(self.streamed) for index in changed}

    def whole(self, parts: dict[int, Part]) -> str:
        return self._object([self._choice(*pair) for pair in parts.items()], self._usage())

    def chunks(self, parts: dict[int, Part], last: bool) -> list[str]:
        choices = [self._choice(*pair) for pair in parts.items()]
        if self._unopened:
            # OpenAI's client wants the choices opened in order, by chunks that hold nothing else.
            role = {"delta": {"role": "assistant", "content": "", "refusal": None}}
            opening, self._unopened = Part(role, [], True, None), False
            choices[:0] = [self._choice(index, opening) for index in range(len(self.choices))]
        chunks = [self._object([choice], None) for choice in choices]
        return [*chunks, self._object([], self._usage())] if last and self._usage_chunk else chunks

    def _choice(self, index: int, part: Part) -> str:
        logprobs = self.choices[index].logprobs(part) if self.scored else None
        return json.dumps(
            {"index": index, **part.fields, "logprobs": logprobs, "finish_reason": part.finish}
        )

    def _object(self, choices: list[str], usage: Json | None) -> str:
        tail = ', "usage": null' if self._usage_chunk else ""
        tail = f', "usage": {json.dumps(usage)}' if usage else tail
        return f'{self._head}"choices": [{", ".join(choices)}]{tail}}}'

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = self.choices[:: self._n]
        prompt = sum(len(choice.ids) for choice in firsts)
        generated = sum(choice.generated for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached for choice in firsts)},
        }
