"""What a client may send, and the shape of a refusal. Needs neither torch nor the `serve` extra."""

import json
import secrets
from array import array
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import ConfigDict, Field, field_validator

from longreach.errors import LongreachError
from longreach.spec.schema import Place, Record, dotted

Json = dict[str, Any]

_KINDS = {401: "authentication_error", 429: "rate_limit_error"}
# Fields of OpenAI's API, and of other servers', that never change the answer.
_IGNORED = {
    "id_slot", "keep_alive", "metadata", "parallel_tool_calls", "prediction", "prompt_cache_key",
    "prompt_cache_options", "prompt_cache_retention", "request_id", "safety_identifier",
    "service_tier", "store", "timings_per_token", "user",
}  # fmt: skip
# Fields that would, on a route that lacks them, with the values at which they do not.
_UNSUPPORTED: dict[str, list[Any]] = {
    "audio": [],
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "modalities": [["text"]],
    "moderation": [],
    "priority": [0],
    "reasoning_effort": ["none"],
    "repeat_penalty": [1],
    "return_token_ids": [False],
    "skip_special_tokens": [True],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "typical_p": [1],
    "use_beam_search": [False],
    "verbosity": ["medium"],
    "web_search_options": [],
}
_SAMPLING = (
    "temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty",
    "repetition_penalty", "min_tokens", "stop_token_ids", "ignore_eos", "cache_salt", "steps",
    "unmasking", "threshold",
)  # fmt: skip
_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
# Strings, lists and objects in one body. Each takes many times its bytes once it is parsed.
_MOST_PARTS = 2**18

Alternatives = Annotated[int, Field(ge=0, le=20)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Positive = Annotated[int, Field(ge=1, lt=2**63)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class Limits(NamedTuple):
    """A prompt's limit is not here: it is the engine's `max_context`.

    `max_queue` counts sequences beyond those that the engine's batch holds, and `max_choices`
    those of one request. `reply_tokens` bounds a chat reply whose request sets no length. A client
    has `client_timeout` seconds to send a request's head, as many for its body, and may stop
    reading for as long. Open requests get `drain_timeout` seconds at a shutdown.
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


def context_overflow(context: int, asked: str, param: str | None) -> ApiError:
    """LiteLLM knows this error by its first words, and LangChain by the code in its message."""
    limit = f"This model's maximum context length is {context} tokens"
    code = "context_length_exceeded"
    return ApiError(400, f"{limit}; {asked} exceed the context limit ({code})", param, code)


class Body(Record):
    """A request's JSON. Null counts as not given."""

    model_config = ConfigDict(strict=True)

    model: str | None = None

    @classmethod
    def read(cls, raw: bytes, context: int, prompts: int) -> Self:
        """`raw` may hold that many `prompts` of token ids, each of `context` tokens."""
        _refuse_sprawl(raw, context, prompts)
        try:
            data = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        if not isinstance(data, dict):
            raise ApiError(400, "the body must be a JSON object")
        fields = cls.model_fields
        if cls is CompletionBody and data.get("prompt", "") is None:
            data["prompt"] = ""  # OpenAI's spelling of the start of a document
        data = {key: value for key, value in data.items() if value is not None}
        for name in data.keys() - fields.keys():
            if name in _IGNORED:
                del data[name]
            elif name in _UNSUPPORTED and data.pop(name) not in _UNSUPPORTED[name]:
                raise ApiError(400, f"{name} is not supported", name, "unsupported_parameter")
        faults: list[str] = []

        def locate(place: Place) -> str:
            faults.append(dotted(place)[:200])
            return faults[0]

        try:
            return cls.parse(data, locate)
        except LongreachError as error:
            raise ApiError(400, str(error), faults[0] or None) from None


def _refuse_sprawl(raw: bytes, context: int, prompts: int) -> None:
    """Count a body's values, which is far quicker than parsing them."""
    if len(raw) <= _MOST_PARTS:
        return
    plain = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (parts := plain.count(b'"') // 2) <= _MOST_PARTS:
        plain = b"".join(plain.split(b'"')[::2])
        parts += plain.count(b"[") + plain.count(b"{")
    if parts > _MOST_PARTS:
        raise ApiError(400, f"the body has more than {_MOST_PARTS:,} strings, lists and objects")
    if (values := plain.count(b",")) > _MOST_PARTS + context * min(prompts, plain.count(b"[")):
        raise context_overflow(context, f"the body's {values} numbers", None)


class Generation(Body):
    """What completions and chats share. None leaves a setting to the model's defaults."""

    # What the reply calls itself: the start of its id, and its `object` whole and in chunks.
    reply_names: ClassVar[tuple[str, str, str]]

    n: Positive = 1
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[
        Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field(default_factory=dict)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(max_length=1024)]] = Field(default_factory=list, max_length=64)
    response_format: Json | None = None
    stream: bool = False
    stream_options: dict[str, bool | None] = Field(default_factory=dict)
    # Beyond OpenAI's API.
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    min_tokens: Count | None = None
    stop_token_ids: list[Count] | None = Field(None, max_length=1024)
    ignore_eos: bool | None = None
    cache_salt: str | None = Field(None, max_length=1024)
    cache_prompt: bool = True
    steps: Positive | None = None
    unmasking: Literal["confidence", "random", "threshold"] | None = None
    threshold: float | None = Field(None, gt=0, le=1)

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        stop = [stop] if isinstance(stop, str) else stop
        return [text for text in stop if text != ""] if isinstance(stop, list) else stop

    @property
    def token_limit(self) -> int | None:
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens disagree", "max_tokens")
        return next(iter(limits), None)

    @property
    def answer_schema(self) -> Json | None:
        """The JSON schema that `response_format` asks for."""
        match self.response_format:
            case None | {"type": "text"}:
                return None
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return schema
            case {"type": "json_object", "schema": dict(schema)}:  # llama.cpp's spelling
                return schema
            case {"type": "json_object"}:
                return {"type": "object"}
        message = (
            "response_format must have the type text or json_object, or the type json_schema and "
            "an object at json_schema.schema"
        )
        raise ApiError(400, message, "response_format")

    def sampling(self) -> Json:
        """The settings that were given, in the engine's terms."""
        settings = {name: v for name in _SAMPLING if (v := getattr(self, name)) is not None}
        if self.logit_bias:
            settings["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        if not self.cache_prompt:
            settings["cache_salt"] = secrets.token_hex()
        if self.top_k == -1:
            settings["top_k"] = 0
        if self.top_p == 0:
            settings |= {"top_p": 1.0, "top_k": 1}
        if self.threshold is not None:
            settings.setdefault("unmasking", "threshold")
        return settings


class CompletionBody(Generation):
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

        batch = [prompt] if is_one(prompt) else prompt
        if not (isinstance(batch, list) and batch and all(map(is_one, batch))):
            raise LongreachError(
                "must be text, a list of token ids, or a list of either; none empty"
            )
        try:
            return [one if isinstance(one, str) else array("q", one) for one in batch]
        except OverflowError:
            raise LongreachError("a token id is outside the vocabulary") from None


class MessagesBody(Body):
    """All that decides a chat's prompt. Tools stay as sent, since templates quote them."""

    messages: list[Json] = Field(min_length=1)
    tools: list[Json] = Field(default_factory=list, max_length=512)
    tool_choice: Any = "auto"
    reasoning_effort: str | None = Field(None, max_length=32)
    # Beyond OpenAI's API.
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    @field_validator("messages")
    @classmethod
    def _known_keys(cls, messages: list[Json]) -> list[Json]:
        kept = []
        for index, message in enumerate(messages):
            for key in ("function_call", "audio"):
                if message.get(key):
                    raise LongreachError(f"{key} is not supported, and message {index} has it")
            given = {
                "content": message.get("refusal"),
                "reasoning_content": message.get("reasoning"),
            }
            given |= {key: message[key] for key in _MESSAGE_KEYS if message.get(key) is not None}
            for key in ("name", "tool_call_id", "reasoning_content"):
                if not isinstance(given.get(key) or "", str):
                    raise LongreachError(f"the {key} in message {index} must be text")
            kept.append({key: value for key, value in given.items() if value is not None})
        return kept


class ChatBody(Generation, MessagesBody):
    reply_names = ("chatcmpl", "chat.completion", "chat.completion.chunk")

    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    separate_reasoning: bool | None = None


class TokenizeBody(MessagesBody):
    messages: list[Json] = Field(default_factory=list)
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[Count] = Field(fail_fast=True)
