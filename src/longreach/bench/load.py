"""A bounded load of streamed completions, and its throughput and latencies. Needs no torch."""

import asyncio
import json
import random
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from longreach.errors import LongreachError

try:
    import httpx
except ModuleNotFoundError:
    raise LongreachError("bench serve needs httpx: pip install 'longreach[serve]'") from None


@dataclass(frozen=True)
class Load:
    """`concurrency` clients send `requests` in all, each as soon as its last one is answered."""

    requests: int
    concurrency: int
    prompt_tokens: int
    max_tokens: int
    timeout: float

    def prompts(self) -> Iterator[list[int]]:
        """Fresh random ids, so that no prompt finds a saved prefix, even from an earlier run."""
        return (random.choices(range(256), k=self.prompt_tokens) for _ in range(self.requests))


@dataclass(frozen=True)
class _Answer:
    first_token: float
    whole: float
    tokens: int


def send(load: Load, url: str, api_key: str | None) -> dict[str, Any]:
    """Run the load against the server at `url`."""
    try:
        return asyncio.run(asyncio.wait_for(_send(load, url, api_key), load.timeout))
    except TimeoutError:
        raise LongreachError(f"the load was not served within {load.timeout:g} seconds") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise LongreachError(f"cannot use the server at {url}: {error!r}") from None


async def _send(load: Load, url: str, api_key: str | None) -> dict[str, Any]:
    base = url.rstrip("/").removesuffix("/v1")
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    options: dict[str, Any] = {"timeout": None, "trust_env": False, "headers": headers}
    prompts, answers, refusals = load.prompts(), [], []

    async def client(session: httpx.AsyncClient) -> None:
        for prompt in prompts:
            try:
                answers.append(await _complete(session, prompt, load.max_tokens))
            except LongreachError as refusal:
                refusals.append(refusal)

    async with AsyncExitStack() as stack:
        # A pool for each: one shared pool takes time in proportion to its size on every request.
        options |= {"base_url": base, "verify": httpx.create_ssl_context()}
        sessions = [
            await stack.enter_async_context(httpx.AsyncClient(**options))
            for _ in range(load.concurrency)
        ]
        # One untimed request each connects the clients, and has both ends load what they need.
        first = zip(sessions, replace(load, requests=load.concurrency).prompts(), strict=True)
        opening = (_complete(session, ids, min(2, load.max_tokens)) for session, ids in first)
        await asyncio.gather(*opening, return_exceptions=True)
        began = time.perf_counter()
        await asyncio.gather(*map(client, sessions))
        seconds = time.perf_counter() - began
    if not answers:
        raise refusals[0]
    between = [(a.whole - a.first_token) / max(a.tokens - 1, 1) for a in answers]
    return {
        "requests": len(answers),
        "failed": len(refusals),
        "seconds": seconds,
        "requests_per_second": len(answers) / seconds,
        "tokens_per_second": sum(answer.tokens for answer in answers) / seconds,
        "first_token_ms": _spread([answer.first_token for answer in answers]),
        "per_token_ms": _spread(between),
        "request_ms": _spread([answer.whole for answer in answers]),
    }


async def _complete(session: httpx.AsyncClient, prompt: list[int], max_tokens: int) -> _Answer:
    body = {
        "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True,
        "stream": True, "stream_options": {"include_usage": True},
    }  # fmt: skip
    began, first, last = time.perf_counter(), 0.0, ""
    async with session.stream("POST", "/v1/completions", json=body) as response:
        if response.status_code != 200:
            answer = (await response.aread()).decode(errors="replace")
            raise LongreachError(f"the server answered {response.status_code}: {answer:.300}")
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                first, last = first or time.perf_counter(), line
    usage = json.loads(last.removeprefix("data: ") or "{}").get("usage")
    if not usage:
        raise LongreachError(f"a stream ended without its usage: {last:.300}")
    return _Answer(first - began, time.perf_counter() - began, usage["completion_tokens"])


def _spread(seconds: list[float]) -> dict[str, float]:
    median, high = 1e3 * np.percentile(seconds, [50, 99])
    return {"median": float(median), "p99": float(high)}
