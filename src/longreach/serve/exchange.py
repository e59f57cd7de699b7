"""One generation request, from the first byte of its body to the last of its answer."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from longreach.engine import Event
from longreach.errors import LongreachError
from longreach.serve.bodies import ChatBody, CompletionBody
from longreach.serve.errors import ApiError
from longreach.serve.replies import Reply
from longreach.serve.service import Service
from longreach.serve.worker import Job

T = TypeVar("T")
# Smaller bodies are tokenised on the event loop, where they never queue behind a long prompt.
_SMALL_BODY = 4096
_CLIENT_LEFT = 499  # nginx's status for it


def json_response(body: object, status: int = 200) -> Response:
    """ASCII only, since an error may quote a lone surrogate from the request."""
    headers = {"retry-after": "1"} if status in (429, 503) else None
    return Response(json.dumps(body), status, headers, "application/json")


class Exchange(Response):
    """However it ends, in whichever phase, it gives back its place in the queue and its job."""

    def __init__(self, service: Service, kind: type[CompletionBody | ChatBody]) -> None:
        super().__init__()
        self._service, self._kind = service, kind
        self._places, self._streaming = 0, False
        self._job: Job | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = 500
        self._send = send
        try:
            try:
                await self._serve(Request(scope, receive))
                status = 200
            except (ApiError, LongreachError) as failure:
                error = failure if isinstance(failure, ApiError) else ApiError(400, str(failure))
                status = error.status
                self._release()
                if self._streaming:
                    await self._send_events([error.body], last=True)
                else:
                    await json_response(error.body, status)(scope, receive, send)
        except (ClientDisconnect, TimeoutError):
            status = _CLIENT_LEFT
        finally:
            self._release()
            self._service.worker.metrics.responses.labels(status).inc()

    def _release(self) -> None:
        if self._job and self._job.unfinished:
            self._service.worker.cancel(self._job)
        self._service.leave(self._places)
        self._job, self._places = None, 0

    def _hold(self, places: int) -> None:
        """Hold this many places in all, or raise if the queue has no room for them."""
        self._service.enter(places - self._places)
        self._places = places

    async def _serve(self, request: Request) -> None:
        self._hold(1)
        raw = await self._read(request)
        # After the body, all that can arrive is word that the client has left.
        answering = asyncio.create_task(self._answer(raw, request))
        leaving = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not answering.done():
                raise ClientDisconnect
            answering.result()
        finally:
            answering.cancel()
            leaving.cancel()

    async def _read(self, request: Request) -> bytes:
        limits, raw = self._service.limits, bytearray()
        declared, pieces = int(request.headers.get("content-length", 0)), request.stream()
        while max(declared, len(raw)) <= limits.max_body_bytes:
            try:
                async with asyncio.timeout(limits.client_timeout):
                    raw += await anext(pieces)
            except StopAsyncIteration:
                return bytes(raw)
            except TimeoutError:
                message = f"the body stalled for {limits.client_timeout:g} seconds"
                raise ApiError(408, message) from None
        raise ApiError(413, f"the body exceeds the limit of {limits.max_body_bytes:,} bytes")

    async def _answer(self, raw: bytes, request: Request) -> None:
        service, arrived = self._service, time.monotonic()
        body, reply = await _compute(partial(service.plan, self._kind, raw), len(raw) > _SMALL_BODY)
        self._hold(len(reply.orders))
        job = self._job = Job(reply.orders, arrived)
        service.worker.submit(job)
        # A prompt's log-probabilities come all at once, and take a while to format.
        bulky = reply.orders[0].sampling.logprobs is not None
        if body.stream:
            await self._stream(job, reply, bulky, bool(body.stream_options.get("include_usage")))
            return
        events: dict[int, list[Event]] = defaultdict(list)
        while job.unfinished:
            for index, news in (await job.news()).items():
                events[index] += news
        response = await _compute(lambda: json_response(reply.whole(events)), bulky)
        await response(request.scope, request.receive, self._send_in_time)

    async def _stream(self, job: Job, reply: Reply, bulky: bool, with_usage: bool) -> None:
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        await self._send_in_time({"type": "http.response.start", "status": 200, "headers": headers})
        self._streaming = True
        no_usage_yet = {"usage": None} if with_usage else {}
        while job.unfinished:
            chunks = await _compute(partial(reply.chunks, await job.news()), bulky)
            chunks = [chunk | no_usage_yet for chunk in chunks]
            if with_usage and not job.unfinished:
                chunks.append(reply.usage_chunk())
            await self._send_events(chunks, last=not job.unfinished)

    async def _send_events(self, events: list[dict[str, Any]], last: bool) -> None:
        lines = [json.dumps(event) for event in events] + (["[DONE]"] if last else [])
        data = "".join(f"data: {line}\n\n" for line in lines).encode()
        await self._send_in_time(
            {"type": "http.response.body", "body": data, "more_body": not last}
        )

    async def _send_in_time(self, message: Message) -> None:
        async with asyncio.timeout(self._service.limits.client_timeout):
            await self._send(message)


async def _compute(work: Callable[[], T], slow: bool) -> T:
    """Slow work goes to a thread, so that other streams keep flowing."""
    return await asyncio.to_thread(work) if slow else work()
