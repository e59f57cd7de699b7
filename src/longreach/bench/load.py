"""A bounded load of streamed completions, and its throughput and latencies. Needs no torch.

Each client is a thread with a plain `http.client` connection. Richer clients spend milliseconds
on a request, which in a burst would count against the server.
"""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from math import ceil
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from longreach.errors import LongreachError

_CONNECTIONS = {"http": HTTPConnection, "https": HTTPSConnection}
_FIELDS = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "active": {"type": "boolean"},
}
_RECORD = {
    "type": "object",
    "properties": _FIELDS,
    "required": list(_FIELDS),
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Load:
    """`concurrency` clients send `requests` in all, each as soon as its last one is answered.

    The `schema_share` of them, evenly spread, ask for JSON that fits a schema.
    """

    requests: int
    concurrency: int
    prompt_tokens: int
    max_tokens: int
    timeout: float
    schema_share: float = 0.0

    def prompt(self) -> list[int]:
        """Fresh random ids, so that no prompt finds a saved prefix, even from an earlier run."""
        return list(random.randbytes(self.prompt_tokens))

    def schema(self, request: int) -> dict[str, Any] | None:
        """A list of records, too long to end before `max_tokens`."""
        if ceil((request + 1) * self.schema_share) == ceil(request * self.schema_share):
            return None
        return {"type": "array", "items": _RECORD, "minItems": self.max_tokens // 8 + 1}


class _Answer(NamedTuple):
    """Seconds to the first token and to the end, and the number of tokens."""

    first_token: float
    whole: float
    tokens: int


class _Clients:
    def __init__(self, load: Load, url: str, api_key: str | None) -> None:
        address = urlsplit(url)
        if address.scheme not in _CONNECTIONS:
            raise LongreachError(f"the URL must begin with http:// or https://, got {url!r}")
        self._load, self._unsent = load, iter(range(load.requests))
        self._route = address.path.rstrip("/").removesuffix("/v1") + "/v1/completions"
        self._headers = {"content-type": "application/json"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"
        self._deadline = time.perf_counter() + load.timeout
        self.connections = [
            _CONNECTIONS[address.scheme](address.netloc, timeout=load.timeout)
            for _ in range(load.concurrency)
        ]
        self.answers: list[_Answer] = []
        self.refusals: list[str] = []

    def connect(self, connection: HTTPConnection) -> None:
        """One short request, which has both ends load what they need."""
        self._complete(connection, 0, min(2, self._load.max_tokens))

    def work(self, connection: HTTPConnection) -> None:
        with closing(connection):
            for request in self._unsent:
                outcome = self._complete(connection, request, self._load.max_tokens)
                if isinstance(outcome, _Answer):
                    self.answers.append(outcome)
                else:
                    self.refusals.append(outcome)

    def close(self) -> None:
        """Have every client give up at its next line."""
        self._deadline = 0.0

    def _complete(self, connection: HTTPConnection, request: int, max_tokens: int) -> _Answer | str:
        """The answer's timings, or why there was no answer."""
        body = {
            "prompt": self._load.prompt(), "max_tokens": max_tokens, "temperature": 0,
            "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True},
        }  # fmt: skip
        if schema := self._load.schema(request):
            named = {"name": "records", "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        began, first, last = self._now(), 0.0, b""
        connection.request("POST", self._route, json.dumps(body).encode(), self._headers)
        response = connection.getresponse()
        if response.status != 200:
            text = response.read().decode(errors="replace")
            return f"the server answered {response.status}: {text:.300}"
        for line in response:
            now = self._now()
            if line.startswith(b"data: {"):
                first, last = first or now, line.removeprefix(b"data: ")
        if usage := json.loads(last or "{}").get("usage"):
            return _Answer(first - began, self._now() - began, usage["completion_tokens"])
        return f"a stream ended without its usage: {last.decode(errors='replace'):.300}"

    def _now(self) -> float:
        if (now := time.perf_counter()) > self._deadline:
            raise TimeoutError
        return now


def send(load: Load, url: str, api_key: str | None) -> dict[str, Any]:
    """Run the load against the server at `url`."""
    try:
        clients = _Clients(load, url, api_key)
        with ThreadPoolExecutor(load.concurrency) as threads, closing(clients):
            list(threads.map(clients.connect, clients.connections))
            began, worked = time.perf_counter(), time.process_time()
            list(threads.map(clients.work, clients.connections))
            seconds, worked = time.perf_counter() - began, time.process_time() - worked
    except TimeoutError:
        raise LongreachError(f"the load was not served within {load.timeout:g} seconds") from None
    except (OSError, HTTPException, ValueError) as error:
        raise LongreachError(f"cannot use the server at {url}: {error}") from None
    if not (answers := clients.answers):
        raise LongreachError(clients.refusals[0])
    between = [(a.whole - a.first_token) / max(a.tokens - 1, 1) for a in answers]
    return {
        "requests": len(answers),
        "failed": len(clients.refusals),
        "seconds": seconds,
        "requests_per_second": len(answers) / seconds,
        "tokens_per_second": sum(answer.tokens for answer in answers) / seconds,
        "clients_core_share": worked / seconds,
        "first_token_ms": _spread([answer.first_token for answer in answers]),
        "per_token_ms": _spread(between),
        "request_ms": _spread([answer.whole for answer in answers]),
    }


def _spread(seconds: list[float]) -> dict[str, float]:
    median, high = 1e3 * np.percentile(seconds, [50, 99])
    return {"median": float(median), "p99": float(high)}
