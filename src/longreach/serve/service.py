"""One model as the routes see it: its name, its queue, and how a body becomes choices."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath

from longreach.api import Model
from longreach.engine import Engine, Sampling
from longreach.serve.protocol import ApiError, Body, ChatBody, CompletionBody, Limits
from longreach.serve.replies import ChatChoice, Choice, Json, Reply, TextChoice
from longreach.serve.worker import Worker
from longreach.text import MessageText, Spelling, TextStream

_COMPLETION_TOKENS = 16  # OpenAI's default
_SHORTEST_SHARED_TURN = 256


class Service:
    def __init__(self, model: Model, engine: Engine, name: str, limits: Limits) -> None:
        self.name, self.limits, self.worker = name, limits, Worker(engine)
        self._model, self._engine = model, engine
        self._tokenizer, self._spelling = model.tokenizer, Spelling(model.tokenizer)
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

    def prepare(self, kind: type[CompletionBody | ChatBody], raw: bytes, arrived: float) -> Reply:
        """Check and tokenise a body, for `n` choices a prompt.

        This touches nothing that the engine's thread changes, so it may run in any thread.
        """
        body = kind.read(raw)
        self.require_name(body.model or self.name)
        count = body.n * (len(body.prompt) if isinstance(body, CompletionBody) else 1)
        if count > self._max_choices:
            message = f"{count} choices exceed the limit of {self._max_choices} a request"
            raise ApiError(400, message, "n")
        choices = self._chat(body) if isinstance(body, ChatBody) else self._completions(body)
        return Reply(body, list(choices), self.name, arrived)

    def _completions(self, body: CompletionBody) -> Iterator[Choice]:
        tokenizer, echo, scored = self._tokenizer, body.echo, body.logprobs is not None
        for prompt in body.prompt:
            ids = tokenizer.encode_prompt(prompt) if isinstance(prompt, str) else prompt
            samplings = self._samplings(
                body,
                ids,
                _COMPLETION_TOKENS,
                stop=body.stop,
                logprobs=body.logprobs,
                prompt_logprobs=body.logprobs if echo else None,
            )
            text = ""
            if echo or scored:
                text = prompt if isinstance(prompt, str) else tokenizer.decode(ids)
            # An echo lists the prompt's tokens too. They are found in a text, or else decoded.
            starts = tokenizer.prompt_offsets(text) if echo and scored and text is prompt else []
            before, offset = ([], 0) if echo and not starts else (ids, len(text))
            for sampling in samplings:
                stream = TextStream(tokenizer, before) if scored else None
                yield TextChoice(
                    ids, sampling, self._spelling, text, echo, stream, offset, deque(starts)
                )

    def _chat(self, body: ChatBody) -> Iterator[Choice]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        tokenizer = self._tokenizer
        ids = tokenizer.encode_chat(body.messages)
        samplings = self._samplings(
            body,
            ids,
            self.limits.reply_tokens,
            stop=[*body.stop, *tokenizer.chat_stops],
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        )
        # Other conversations share the first turn, and a new question all but the last.
        ends = [at for at, token in enumerate(ids, 1) if token in tokenizer.stop_ids]
        shared = tuple(at for at in ends[:1] + ends[-2:-1] if at >= _SHORTEST_SHARED_TURN)
        for sampling in samplings:
            message = MessageText(tokenizer)
            yield ChatChoice(ids, sampling, self._spelling, message, boundaries=shared)

    def _samplings(
        self, body: Body, ids: list[int], default_tokens: int, **settings: object
    ) -> list[Sampling]:
        context, tokens = self._engine.max_context, body.token_limit
        if tokens is None:
            tokens = max(1, min(default_tokens, context - len(ids)))
        if len(ids) + tokens > context:
            raise ApiError(
                400,
                f"{len(ids):,} prompt tokens and {tokens:,} to generate exceed the context limit "
                f"of {context:,} tokens",
                "messages" if isinstance(body, ChatBody) else "prompt",
                "context_length_exceeded",
            )
        sampling = self._model.sampling(**body.sampling(), **settings, max_tokens=tokens)
        self._engine.check(ids, sampling)
        if body.seed is None:
            return [sampling] * body.n
        return [sampling.replace(seed=body.seed + choice) for choice in range(body.n)]
