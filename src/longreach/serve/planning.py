"""Turns a request's body into the engine's requests."""

from dataclasses import dataclass

from longreach.api import Model
from longreach.engine import Engine, Sampling
from longreach.serve.bodies import Body, ChatBody, CompletionBody
from longreach.serve.errors import ApiError
from longreach.serve.limits import Limits

_COMPLETION_TOKENS = 16  # OpenAI's default
_SHORTEST_SHARED_TURN = 256


@dataclass(frozen=True)
class Order:
    """One choice to generate. `prompt` is the text that it continues, if the reply needs that."""

    ids: list[int]
    sampling: Sampling
    prompt: str = ""
    boundaries: tuple[int, ...] = ()


class Planner:
    """Touches nothing that the engine's thread changes, so it may run in any thread."""

    def __init__(self, model: Model, engine: Engine, limits: Limits) -> None:
        self._model, self._engine, self._limits = model, engine, limits
        self._tokenizer = model.tokenizer
        # More than fit in the batch and the queue together could never be admitted.
        self._max_choices = min(limits.max_choices, engine.budget.max_batch + limits.max_queue)

    def orders(self, body: CompletionBody | ChatBody) -> list[Order]:
        """`n` orders for each prompt."""
        count = body.n * (len(body.prompt) if isinstance(body, CompletionBody) else 1)
        if count > self._max_choices:
            message = f"{count} choices exceed the limit of {self._max_choices} a request"
            raise ApiError(400, message, "n")
        if isinstance(body, ChatBody):
            return self._chat(body)
        return [order for prompt in body.prompt for order in self._completion(body, prompt)]

    def _completion(self, body: CompletionBody, prompt: str | list[int]) -> list[Order]:
        ids = self._tokenizer.encode_prompt(prompt) if isinstance(prompt, str) else prompt
        scored = {
            "logprobs": body.logprobs,
            "prompt_logprobs": body.logprobs if body.echo else None,
        }
        samplings = self._samplings(body, ids, _COMPLETION_TOKENS, stop=body.stop, **scored)
        text = ""
        if body.echo or body.logprobs is not None:
            text = prompt if isinstance(prompt, str) else self._tokenizer.decode(ids)
        return [Order(ids, sampling, text) for sampling in samplings]

    def _chat(self, body: ChatBody) -> list[Order]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        tokenizer = self._tokenizer
        ids = tokenizer.encode_chat(body.messages)
        samplings = self._samplings(
            body,
            ids,
            self._limits.reply_tokens,
            stop=[*body.stop, *tokenizer.chat_stops],
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        )
        # Other conversations share the first turn, and a new question all but the last.
        ends = [at for at, token in enumerate(ids, 1) if token in tokenizer.stop_ids]
        shared = tuple(at for at in ends[:1] + ends[-2:-1] if at >= _SHORTEST_SHARED_TURN)
        return [Order(ids, sampling, boundaries=shared) for sampling in samplings]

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
