"""What a client may send, and the shape of a refusal. Needs neither torch nor the `serve` extra."""

import json
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator

from longreach.errors import LongreachError
from longreach.spec.schema import Place, Record, dotted

_KINDS = {401: "authentication_error", 429: "rate_limit_error"}
# Fields of OpenAI's API that never change the answer.
_IGNORED = {
    "metadata", "parallel_tool_calls", "prediction", "prompt_cache_key", "prompt_cache_options",
    "prompt_cache_retention", "safety_identifier", "service_tier", "store", "user",
}  # fmt: skip
# Fields that would, with the values at which they do not.
_UNSUPPORTED: dict[str, list[Any]] = {
    "audio": [],
    "best_of": [1],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "moderation": [],
    "presence_penalty": [0],
    "reasoning_effort": [],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "verbosity": ["medium"],
    "web_search_options": [],
}
_SAMPLING = {
    "temperature", "top_k", "top_p", "min_p", "ignore_eos", "steps", "unmasking", "threshold",
}  # fmt: skip

Alternatives = Annotated[int, Field(ge=0, le=20)]


class Limits(NamedTuple):
    """A prompt's limit is not here: it is the engine's `max_context`.

    `max_queue` counts sequences beyond those that the engine's batch holds, and `max_choices`
    those of one request. `reply_tokens` bounds a chat reply whose request sets no length. A client
    may take `client_timeout` seconds to send or take each piece of data, and open requests get
    `drain_timeout` seconds at a shutdown.
    """

    max_body_bytes: int = 16 * 2**20
    max_choices: int = 128
    max_queue: int = 1024
    reply_tokens: int = 1024
    client_timeout: float = 30.0
    drain_timeout: float = 60.0


class ApiError(Exception):
    """An HTTP `status` and its JSON `body`. `param` names the request's field that is at fault."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _KINDS.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Body(Record):
    """What both kinds share. None leaves a setting to the model's defaults."""

    model_config = ConfigDict(strict=True)
    # What the reply calls itself: the start of its id, and its `object` whole and in chunks.
    reply_names: ClassVar[tuple[str, str, str]]

    model: str | None = None
    n: PositiveInt = 1
    max_tokens: NonNegativeInt | None = None
    max_completion_tokens: NonNegativeInt | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=64)
    stream: bool = False
    stream_options: dict[str, bool | None] = Field(default_factory=dict)
    # Beyond OpenAI's API.
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    ignore_eos: bool | None = None
    steps: PositiveInt | None = None
    unmasking: Literal["confidence", "random", "threshold"] | None = None
    threshold: float | None = Field(None, gt=0, le=1)

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def read(cls, raw: bytes) -> Self:
        try:
            data = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        if not isinstance(data, dict):
            raise ApiError(400, "the body must be a JSON object")
        data = {key: v for key, v in data.items() if v is not None and key not in _IGNORED}
        for name, harmless in _UNSUPPORTED.items():
            if name in data and data.pop(name) not in harmless:
                raise ApiError(400, f"{name} is not supported", name, "unsupported_parameter")
        faults: list[str] = []

        def locate(place: Place) -> str:
            faults.append(dotted(place))
            return faults[0]

        try:
            return cls.parse(data, locate)
        except LongreachError as error:
            raise ApiError(400, str(error), faults[0] or None) from None

    @property
    def token_limit(self) -> int | None:
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens disagree", "max_tokens")
        return next(iter(limits), None)

    def sampling(self) -> dict[str, Any]:
        """The settings that were given, in the engine's terms."""
        settings = self.model_dump(include=_SAMPLING, exclude_none=True)
        if self.top_k == -1:
            settings["top_k"] = 0
        if self.top_p == 0:
            settings |= {"top_p": 1.0, "top_k": 1}
        if self.threshold is not None:
            settings.setdefault("unmasking", "threshold")
        return settings


class CompletionBody(Body):
    reply_names = ("cmpl", "text_completion", "text_completion")

    prompt: list[Any]
    echo: bool = False
    logprobs: Alternatives | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, prompt: object) -> list[Any]:
        def is_one(item: object) -> bool:
            return isinstance(item, str) or (
                isinstance(item, list) and set(map(type, item)) == {int}
            )

        if is_one(prompt):
            return [prompt]
        if isinstance(prompt, list) and prompt and all(map(is_one, prompt)):
            return prompt
        raise LongreachError("must be text, a list of token ids, or a list of either; none empty")


class ChatBody(Body):
    reply_names = ("chatcmpl", "chat.completion", "chat.completion.chunk")

    messages: list[dict[str, Any]] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Alternatives | None = None

    @field_validator("messages")
    @classmethod
    def _text_only(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Only the role, the content and a name reach the template."""
        for index, message in enumerate(messages):
            for key in ("tool_calls", "function_call", "audio"):
                if message.get(key):
                    raise LongreachError(f"{key} is not supported, and message {index} has it")
            if not isinstance(message.get("name") or "", str):
                raise LongreachError(f"the name in message {index} must be text")
        kept = ("role", "content", "name")
        return [{key: m[key] for key in kept if m.get(key) is not None} for m in messages]
