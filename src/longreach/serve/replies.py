"""The engine's events in OpenAI's shapes."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from longreach.engine import Completion, Event, Logprob
from longreach.engine.transcript import MessageText
from longreach.serve.errors import ApiError
from longreach.serve.planning import Order
from longreach.text import Spelling, TextStream, Tokenizer

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # JSON has no infinity


class Reply(ABC):
    """Formats one request's progress, given as the new events of each choice."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(
        self, name: str, orders: Sequence[Order], n: int, tokenizer: Tokenizer, spelling: Spelling
    ) -> None:
        self.orders, self.tokenizer, self.spelling = orders, tokenizer, spelling
        self._n, self._generated = n, 0
        identity = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "created": int(time.time()), "model": name}
        self._cached: dict[int, int] = {}

    def whole(self, events: Mapping[int, Sequence[Event]]) -> Json:
        choices = [self._choice(index, events[index], False) for index in sorted(events)]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def chunks(self, events: Mapping[int, Sequence[Event]]) -> list[Json]:
        head = self._head | {"object": self.chunk_kind}
        return [head | {"choices": [self._choice(i, new, True)]} for i, new in events.items()]

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": [], "usage": self._usage()}

    @abstractmethod
    def content(self, index: int, part: Completion, first: bool, streamed: bool) -> Json:
        """The fields of a choice that differ between the two kinds."""

    def _choice(self, index: int, events: Sequence[Event], streamed: bool) -> Json:
        if events[-1].error:
            raise ApiError(500, f"generation failed: {events[-1].error}")
        part, first = Completion.of(events), index not in self._cached
        self._cached[index] = part.cached_tokens
        self._generated += len(part.token_ids)
        content = self.content(index, part, first, streamed)
        return {"index": index, **content, "finish_reason": part.finish}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = range(0, len(self.orders), self._n)
        prompt = sum(len(self.orders[index].ids) for index in firsts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached[i] for i in firsts)},
        }


class TextReply(Reply):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, *arguments: Any, echo: bool) -> None:
        super().__init__(*arguments)
        self._echo = echo
        self._offsets: dict[int, tuple[TextStream, int]] = {}

    def content(self, index: int, part: Completion, first: bool, streamed: bool) -> Json:
        order, echoed = self.orders[index], first and self._echo
        text = order.prompt + part.text if echoed else part.text
        if order.sampling.logprobs is None:
            return {"text": text, "logprobs": None}
        entries = [*part.prompt_logprobs, *part.logprobs]
        unscored = order.ids[:1] if echoed else []  # nothing predicts a prompt's first token
        tokens = unscored + [entry.token_id for entry in entries]
        blank = [None] * len(unscored)
        logprobs = {
            "tokens": [self.spelling.text(token) for token in tokens],
            "token_logprobs": blank + [max(entry.value, _IMPOSSIBLE) for entry in entries],
            "top_logprobs": blank + [self._alternatives(entry) for entry in entries],
            "text_offset": self._text_offsets(index, tokens),
        }
        return {"text": text, "logprobs": logprobs}

    def _alternatives(self, entry: Logprob) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two that read alike, the likelier stays."""
        found: dict[str, float] = {}
        for token, value in (*entry.top, (entry.token_id, entry.value)):
            found.setdefault(self.spelling.text(token), max(value, _IMPOSSIBLE))
        return found

    def _text_offsets(self, index: int, tokens: Sequence[int]) -> list[int]:
        """Where each token starts, in characters from the start of the prompt."""
        order = self.orders[index]
        if index not in self._offsets:
            ids, text = ([], "") if self._echo else (order.ids, order.prompt)
            self._offsets[index] = TextStream(self.tokenizer, ids), len(text)
        stream, at = self._offsets[index]
        offsets = []
        for token in tokens:
            offsets.append(at)
            at += len(stream.push([token]))
        self._offsets[index] = stream, at
        return offsets


class ChatReply(Reply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._messages = [MessageText(self.tokenizer) for _ in self.orders]

    def content(self, index: int, part: Completion, first: bool, streamed: bool) -> Json:
        text = self._messages[index].add(part.text, part.token_ids)
        message = {"role": "assistant", "refusal": None} if first else {}
        logprobs = None
        if self.orders[index].sampling.logprobs is not None:
            scored = [
                self._scored(entry.token_id, entry.value)
                | {"top_logprobs": [self._scored(*pair) for pair in entry.top]}
                for entry in part.logprobs
            ]
            logprobs = {"content": scored, "refusal": None}
        key = "delta" if streamed else "message"
        return {key: message | {"content": text}, "logprobs": logprobs}

    def _scored(self, token: int, value: float) -> Json:
        return {
            "token": self.spelling.text(token),
            "logprob": max(value, _IMPOSSIBLE),
            "bytes": list(self.spelling.bytes(token)),
        }
