"""One model as the routes see it: its name, its queue, and how a body becomes choices."""

import time
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from typing import TypeVar

from longreach.api import Model
from longreach.engine import Detokenizer, Engine, Sampling
from longreach.errors import LongreachError
from longreach.serve.chats import Chats
from longreach.serve.parsing import MessageParser
from longreach.serve.protocol import (
    ApiError,
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    Generation,
    Json,
    Limits,
    TokenizeBody,
    context_overflow,
)
from longreach.serve.replies import ChatChoice, Choice, Reply, TextChoice
from longreach.serve.worker import Worker
from longreach.text import MessageText, TextStream, TooManyTokens

B = TypeVar("B", bound=Body)

_COMPLETION_TOKENS = 16  # OpenAI's default
# A client may count this many tokens even if the context is shorter, to find where to cut.
_COUNTED_TOKENS = 2**16


class Service:
    """Reading a body and answering it touch nothing that the engine's thread changes, so they may
    run in any thread."""

    def __init__(
        self,
        model: Model,
        engine: Engine,
        name: str,
        limits: Limits,
        separate_reasoning: bool = False,
    ) -> None:
        self.name, self.limits, self.worker = name, limits, Worker(engine)
        self._model, self._engine, self._context = model, engine, engine.max_context
        self._tokenizer, self._spelling = model.tokenizer, model.tokenizer.spelling
        # This fills the table of each token's bytes, which the first streams would wait for.
        self._tokenizer.decode(range(self._tokenizer.size))
        self.chats = Chats(model.tokenizer, separate_reasoning, model.spec.objective == "ar")
        self._free_places = engine.budget.max_batch + limits.max_queue
        # More than fit in the batch and the queue together could never be admitted.
        self._max_choices = min(limits.max_choices, self._free_places)
        self.card: Json = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "longreach",
            "max_model_len": engine.max_context,
        }

    def require_ready(self) -> None:
        if not self.worker.ready:
            raise ApiError(503, "the model is not ready: it is warming up or shutting down")

    def require_name(self, name: str) -> None:
        """The model answers to its name, and to that name's last part."""
        if name not in (self.name, PurePath(self.name).name):
            message = f"the model {name!r:.80} does not exist; this server has {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    @contextmanager
    def holding(self, places: int) -> Iterator[None]:
        """Hold places in the batch or the queue behind it, one for each sequence."""
        self.require_ready()
        if places > self._free_places:
            message = f"the queue is at its limit of {self.limits.max_queue} sequences; try again"
            raise ApiError(429, message, code="queue_full")
        self._free_places -= places
        try:
            yield
        finally:
            self._free_places += places

    def read(self, kind: type[B], raw: bytes) -> B:
        body = kind.read(raw, self._context, self._max_choices)
        self.require_name(body.model or self.name)
        return body

    def tokenize(self, body: TokenizeBody) -> Json:
        if bool(body.messages) == (body.prompt is not None):
            raise ApiError(400, "give either prompt or messages", "prompt")
        limit = max(self._context, _COUNTED_TOKENS)
        with self._within_context("messages" if body.messages else "prompt"):
            if body.prompt is None:
                ids = self.chats.prompt(body, limit).ids
            else:
                ids = self._tokenizer.encode_prompt(body.prompt, limit=limit)
                if not body.add_special_tokens:
                    ids = self._tokenizer.encode(body.prompt, special=True)
        names = list(map(self._spelling.text, ids)) if body.return_token_strs else None
        counts = {"count": len(ids), "max_model_len": self._context}
        return counts | {"tokens": ids, "token_strs": names}

    def detokenize(self, body: DetokenizeBody) -> Json:
        tokenizer = self._tokenizer
        if len(body.tokens) > max(self._context, _COUNTED_TOKENS):
            raise context_overflow(self._context, f"{len(body.tokens)} tokens", "tokens")
        if (last := max(body.tokens, default=0)) >= tokenizer.size:
            message = f"token id {last} is outside the vocabulary of {tokenizer.size}"
            raise ApiError(400, message, "tokens")
        stream = TextStream(tokenizer, spelled=tokenizer.specials.names)
        return {"prompt": stream.push(body.tokens) + stream.flush()}

    def prepare(
        self, body: CompletionBody | ChatBody, arrived: float, check_wanted: Callable[[], None]
    ) -> Reply:
        """Tokenise a body, for `n` choices a prompt. `check_wanted` raises if the client left."""
        prompts = len(body.prompt) if isinstance(body, CompletionBody) else 1
        if (count := body.n * prompts) > self._max_choices:
            message = f"{count} choices exceed the limit of {self._max_choices} a request"
            raise ApiError(400, message, "n")
        choices = []
        with self._within_context("messages" if isinstance(body, ChatBody) else "prompt"):
            for choice in self._chat(body) if isinstance(body, ChatBody) else self._texts(body):
                check_wanted()
                choices.append(choice)
        return Reply(body, choices, self.name, arrived)

    @contextmanager
    def _within_context(self, param: str) -> Iterator[None]:
        try:
            yield
        except TooManyTokens as error:
            asked = f"{error.tokens} or more prompt tokens"
            raise context_overflow(self._context, asked, param) from None

    def _texts(self, body: CompletionBody) -> Iterator[Choice]:
        tokenizer, echo, scored = self._tokenizer, body.echo, body.logprobs is not None
        schema = body.answer_schema
        for prompt in body.prompt:
            ids = prompt
            if isinstance(prompt, str):
                ids = array("q", tokenizer.encode_prompt(prompt, limit=self._context))
            sampling = self._sampling(
                body,
                ids,
                _COMPLETION_TOKENS,
                stop=body.stop,
                logprobs=body.logprobs,
                prompt_logprobs=body.logprobs if echo else None,
            )
            if schema is not None:
                sampling = self._constrained(ids, sampling, "response_format", json_schema=schema)
            text = ""
            if echo or scored:
                text = prompt if isinstance(prompt, str) else tokenizer.decode(ids)
            # An echo lists the prompt's tokens too. They are found in a text, or else decoded.
            starts = tokenizer.prompt_offsets(text) if echo and scored and text is prompt else []
            before, offset = ([], 0) if echo and not starts else (ids, len(text))
            for own in _seeded(sampling, body):
                stream = TextStream(tokenizer, before) if scored else None
                detokenizer = self._detokenizer(ids, own)
                yield TextChoice(
                    ids, own, detokenizer, self._spelling, text, echo, stream, offset, deque(starts)
                )

    def _chat(self, body: ChatBody) -> Iterator[Choice]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        tokenizer, prompt = self._tokenizer, self.chats.prompt(body, self._context)
        ids = array("q", prompt.ids)
        sampling = self._sampling(
            body,
            ids,
            self.limits.reply_tokens,
            # A forced reply has no content for a stop string to end.
            stop=[] if prompt.offer.required else [*body.stop, *tokenizer.chat_stops],
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        )
        expected, constraint = self.chats.expect(body, prompt)
        if constraint:
            field = "response_format" if body.answer_schema is not None else "tools"
            sampling = self._constrained(ids, sampling, field, **constraint)
        boundaries = self.chats.boundaries(prompt)
        for own in _seeded(sampling, body):
            yield ChatChoice(
                ids,
                own,
                self._detokenizer(ids, own, self.chats.spelled if expected else ()),
                self._spelling,
                MessageText(tokenizer),
                MessageParser(expected) if expected else None,
                boundaries=boundaries,
            )

    def _sampling(
        self, body: Generation, ids: Sequence[int], default_tokens: int, **settings: object
    ) -> Sampling:
        if (tokens := body.token_limit) is None:
            tokens = max(1, min(default_tokens, self._context - len(ids)), body.min_tokens or 0)
        if len(ids) + tokens > self._context:
            asked = f"{len(ids)} prompt tokens and {tokens} to generate"
            param = "messages" if isinstance(body, ChatBody) else "prompt"
            raise context_overflow(self._context, asked, param)
        sampling = self._model.sampling(**body.sampling(), **settings, max_tokens=tokens)
        self._engine.check(ids, sampling)
        return sampling

    def _detokenizer(
        self, ids: Sequence[int], sampling: Sampling, spelled: Collection[int] = ()
    ) -> Detokenizer:
        stream = TextStream(self._tokenizer, ids, sampling.stop, spelled)
        return Detokenizer(stream, sampling.min_tokens)

    def _constrained(
        self, ids: Sequence[int], sampling: Sampling, field: str, **constraint: object
    ) -> Sampling:
        """Compiles the grammar, and blames a fault on the `field` that asked for it."""
        try:
            sampling = sampling.replace(**constraint)
            self._engine.check(ids, sampling)
        except LongreachError as error:
            raise ApiError(400, f"{field}: {error!s:.1000}", field) from None
        return sampling


def _seeded(sampling: Sampling, body: Generation) -> list[Sampling]:
    if body.seed is None:
        return [sampling] * body.n
    return [sampling.replace(seed=body.seed + choice) for choice in range(body.n)]
