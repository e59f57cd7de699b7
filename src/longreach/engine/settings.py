"""What a request asks for, and what an engine may use."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from longreach.spec.schema import Record


class Sampling(Record):
    """One request's settings. `Sampling.parse(mapping)` names a fault in a `LongreachError`.

    Temperature 0 is greedy, and `top_k` 0 keeps every token. `logprobs` and `prompt_logprobs` ask
    for each token's log-probability with that many of the likeliest alternatives. `steps` (a block;
    by default half its size), `unmasking` and `threshold` are for diffusion models.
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

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return () if stop is None else (stop,) if isinstance(stop, str) else stop


class Options(Record):
    """An engine's limits. None leaves the choice to the engine.

    `memory` is the cache's budget in bytes; `max_batch` and `snapshots` shrink to fit it.
    `max_context` bounds a request's prompt and output together. A step prefills at most
    `chunk_tokens`. `graphs` allows CUDA graphs, and on a CPU recorded passes.
    """

    max_batch: PositiveInt = 32
    max_context: PositiveInt | None = None
    memory: PositiveInt | None = None
    chunk_tokens: PositiveInt | None = None
    snapshots: NonNegativeInt = 64
    draft_tokens: int = Field(4, ge=1, le=31)
    graphs: bool = True
