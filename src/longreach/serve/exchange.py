"""A request with a body, from its first byte to the last of its answer."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from longreach.errors import LongreachError
from longreach.serve.protocol import (
    ApiError,
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    Generation,
    TokenizeBody,
)
from longreach.serve.replies import Reply
from longreach.serve.service import Service

T = TypeVar("T")

# A small body is read on the event loop. Large ones have threads of their own, so that no other
# request queues behind them, and share the memory of so many of the largest while they arrive.
_SMALL_BODY, _LARGE_BODY, _UPLOADS = 4096, 2**18, 32
_CLIENT_LEFT = 499  # nginx's status for it
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


def json_response(body: object, status: int = 200) -> Response:
    """ASCII only, since an error may quote a lone surrogate from the request."""
    headers = {"retry-after": "1"} if status in (429, 503) else {}
    headers |= {"connection": "close"} if status == 408 else {}
    return Response(json.dumps(body), status, headers, "application/json")


class Exchanges:
    """Those that are open, and what they share."""

    def __init__(self, service: Service) -> None:
        self.service, self.arriving_bytes = service, 0
        self.threads, self.slow_threads = ThreadPoolExecutor(4), ThreadPoolExecutor(2)
        self._open: set[_Exchange] = set()

    async def serve(self, kind: type[Body], scope: Scope, receive: Receive, send: Send) -> None:
        self._open.add(exchange := _Exchange(self, scope, receive, send))
        try:
            status = await exchange.run(kind)
        finally:
            self._open.remove(exchange)
        if issubclass(kind, Generation):
            self.service.worker.metrics.responses.labels(status).inc()

    def end_all(self, error: ApiError) -> None:
        for exchange in self._open:
            exchange.end(error)


class _Exchange:
    def __init__(self, shared: Exchanges, scope: Scope, receive: Receive, send: Send) -> None:
        self._shared, self._service = shared, shared.service
        self._scope, self._receive, self._send = scope, receive, send
        self._deadline = asyncio.timeout(shared.service.limits.client_timeout)
        self._error: ApiError | None = None
        self._begun = self._over = False

    def end(self, error: ApiError) -> None:
        """Stop whatever it waits for, and answer with `error`."""
        if not (self._over or self._error or self._deadline.expired()):
            self._error = error
            self._deadline.reschedule(0)

    async def run(self, kind: type[Body]) -> int:
        """However it ends, it gives back its places, and a client that is still there is told."""
        try:
            async with self._deadline:
                await self._answer(kind, await self._upload())
            return 200
        except TimeoutError:
            seconds = self._service.limits.client_timeout
            error = self._error or ApiError(408, f"the body took more than {seconds:g} seconds")
        except ApiError as refusal:
            error = refusal
        except LongreachError as mistake:
            error = ApiError(400, str(mistake))
        except Exception as fault:
            logging.getLogger("longreach").exception("a request failed")
            error = ApiError(500, f"{type(fault).__name__}: {fault}")
        finally:
            self._over = True
        if self._begun:
            await self._send(_server_sent_events([json.dumps(error.body)], last=True))
        else:
            await json_response(error.body, error.status)(self._scope, self._receive, self._send)
        return error.status

    async def _upload(self) -> bytes:
        """A body takes no place in the queue until all of it has come."""
        shared, most = self._shared, self._service.limits.max_body_bytes
        self._service.require_ready()
        declared = int(dict(self._scope["headers"]).get(b"content-length", 0))
        raw, more = bytearray(), True
        try:
            while more and max(declared, len(raw)) <= most:
                if len(raw) > _LARGE_BODY and shared.arriving_bytes > _UPLOADS * most:
                    raise ApiError(429, "too many large bodies are arriving; try again")
                message = await self._receive()
                if message["type"] == "http.disconnect":
                    raise _client_left()
                raw += message["body"]
                shared.arriving_bytes += len(message["body"])
                more = message["more_body"]
        finally:
            shared.arriving_bytes -= len(raw)
        if max(declared, len(raw)) > most:
            raise ApiError(413, f"the body exceeds the limit of {most:,} bytes")
        self._check_wanted()
        self._deadline.reschedule(None)
        return bytes(raw)

    async def _answer(self, kind: type[Body], raw: bytes) -> None:
        service, shared, arrived = self._service, self._shared, time.monotonic()
        threads = shared.slow_threads if len(raw) > _LARGE_BODY else shared.threads
        # After the body, all that can be received is word that the client has left.
        leaving = asyncio.ensure_future(self._receive())
        leaving.add_done_callback(lambda _: self.end(_client_left()))
        try:
            with service.holding(1):
                small = len(raw) <= _SMALL_BODY
                body = await _compute(None if small else threads, service.read, kind, raw)
                if isinstance(body, TokenizeBody):
                    return await self._whole(threads, lambda: json.dumps(service.tokenize(body)))
                if isinstance(body, DetokenizeBody):
                    return await self._whole(threads, lambda: json.dumps(service.detokenize(body)))
                assert isinstance(body, CompletionBody | ChatBody)
                # A template runs in another process, and a grammar may take long to compile.
                quick = small and isinstance(body, CompletionBody) and not body.response_format
                reply = await _compute(
                    None if quick else threads, service.prepare, body, arrived, self._check_wanted
                )
                with service.holding(len(reply.choices) - 1), service.worker.generating(reply):
                    await self._reply(reply)
        finally:
            leaving.cancel()

    async def _reply(self, reply: Reply) -> None:
        # A prompt's log-probabilities come all at once, and take a while to format.
        threads = self._shared.slow_threads if reply.scored else None
        if not reply.streamed:
            parts = await reply.take()
            return await self._whole(threads, lambda: reply.whole(parts))
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._begun, last = True, False
        while not last:
            parts = await reply.take()
            last = not reply.unfinished
            chunks = await _compute(threads, reply.chunks, parts, last)
            await self._send(_server_sent_events(chunks, last))

    async def _whole(self, threads: ThreadPoolExecutor | None, write: Callable[[], str]) -> None:
        response = Response(await _compute(threads, write), media_type="application/json")
        await response(self._scope, self._receive, self._send)

    def _check_wanted(self) -> None:
        if self._error:
            raise self._error


def _client_left() -> ApiError:
    return ApiError(_CLIENT_LEFT, "the client left")


def _server_sent_events(events: list[str], last: bool) -> Message:
    data = "".join(f"data: {event}\n\n" for event in events + ["[DONE]"] * last).encode()
    return {"type": "http.response.body", "body": data, "more_body": not last}


async def _compute(threads: ThreadPoolExecutor | None, work: Callable[..., T], *given: Any) -> T:
    """Slow work goes to `threads`, so that streams keep flowing. It is dropped if not yet begun
    when its request ends."""
    if threads is None:
        return work(*given)
    return await asyncio.wrap_future(threads.submit(work, *given))
