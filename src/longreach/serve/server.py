"""HTTP: the socket, the routes, and a request from its first byte to the last of its answer."""

import asyncio
import hmac
import json
import math
import signal
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from longreach.errors import LongreachError
from longreach.serve.protocol import ApiError, ChatBody, CompletionBody, Limits
from longreach.serve.replies import Json

try:
    import uvicorn
    from fastapi import FastAPI, Request, Response
    from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect
    from starlette.routing import Route
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

    from longreach.serve.service import Service
except ModuleNotFoundError as error:
    raise LongreachError(f"serving needs {error.name}: pip install 'longreach[serve]'") from None

__all__ = ["Server", "Service", "listen", "url_of"]

T = TypeVar("T")
Endpoint = Callable[[Request], Awaitable[ASGIApp]]
BodyKind = type[CompletionBody | ChatBody]

# Smaller bodies are tokenised on the event loop, where they never queue behind a long prompt.
_SMALL_BODY = 4096
_CLIENT_LEFT = 499  # nginx's status for it
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)
# The engine's thread gives up the interpreter's lock in every torch call, and by default would
# wait up to 5 ms each time to get it back from the event loop.
_SWITCH_SECONDS = 0.0002


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes any free one."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise LongreachError(f"cannot listen on {host} port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server:
    def __init__(
        self, service: Service, listener: socket.socket, api_key: str | None = None
    ) -> None:
        self._worker, self._listener = service.worker, listener
        config = uvicorn.Config(
            build_app(service, api_key),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than clients and load balancers keep theirs
            timeout_graceful_shutdown=math.ceil(service.limits.drain_timeout),
        )
        self._http = uvicorn.Server(config)

    def run(self, announce: Callable[[], None]) -> None:
        """Serve until SIGTERM, Ctrl-C or `stop` has come and open requests have finished.

        `announce` is called, in the engine's thread, when the model is ready.
        """
        if threading.current_thread() is threading.main_thread():
            # uvicorn raises the signal again after draining, which must not kill the process.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: self.stop())
        usual = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            asyncio.run(self._serve(announce))
        finally:
            sys.setswitchinterval(usual)

    @contextmanager
    def in_thread(self) -> Iterator[Future[None]]:
        """Serve while the block runs. The future ends when the model is ready, or cannot be."""
        ready: Future[None] = Future()
        with ThreadPoolExecutor(1) as thread:
            serving = thread.submit(self.run, lambda: ready.set_result(None))
            serving.add_done_callback(lambda _: ready.cancel())
            try:
                yield ready
            finally:
                self.stop()
                serving.result()

    def stop(self) -> None:
        self._http.should_exit = True

    async def _serve(self, announce: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        engine = loop.run_in_executor(None, self._worker.run, loop, announce)
        engine.add_done_callback(lambda _: self.stop())
        try:
            await self._http.serve([self._listener])
        finally:
            self._worker.stop()
            await engine


def build_app(service: Service, api_key: str | None) -> FastAPI:
    """Routes under /v1 need the key, if there is one. Probes and scrapers do not.

    Endpoints are plain functions of the request. FastAPI's injection of parameters would take a
    tenth of the time that the server spends on a request.
    """

    async def completions(request: Request) -> ASGIApp:
        return partial(_generate, service, CompletionBody)

    async def chat_completions(request: Request) -> ASGIApp:
        return partial(_generate, service, ChatBody)

    async def models(request: Request) -> Response:
        return _json_response({"object": "list", "data": [service.card]})

    async def model(request: Request) -> Response:
        service.require_name(request.path_params["name"])
        return _json_response(service.card)

    async def health(request: Request) -> Response:
        service.require_ready()
        return _json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        text = generate_latest(service.worker.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    app = FastAPI(
        openapi_url=None, exception_handlers={ApiError: _refuse, HTTPException: _no_route}
    )
    for method, path, endpoint in (
        ("POST", "/v1/completions", _guarded(completions, api_key)),
        ("POST", "/v1/chat/completions", _guarded(chat_completions, api_key)),
        ("GET", "/v1/models", _guarded(models, api_key)),
        ("GET", "/v1/models/{name:path}", _guarded(model, api_key)),
        ("GET", "/health", health),
        ("GET", "/metrics", metrics),
    ):
        app.router.routes.append(Route(path, endpoint, methods=[method]))
    return app


def _guarded(endpoint: Endpoint, api_key: str | None) -> Endpoint:
    if api_key is None:
        return endpoint

    async def with_key(request: Request) -> ASGIApp:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(given.strip().encode("latin-1"), api_key.encode())
        if not (right and scheme.lower() == "bearer"):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        return await endpoint(request)

    return with_key


async def _refuse(request: Request, error: ApiError) -> Response:
    return _json_response(error.body, error.status)


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
    return await _refuse(request, ApiError(error.status_code, message))


def _json_response(body: object, status: int = 200) -> Response:
    """ASCII only, since an error may quote a lone surrogate from the request."""
    headers = {"retry-after": "1"} if status in (429, 503) else None
    return Response(json.dumps(body), status, headers, "application/json")


async def _generate(
    service: Service, kind: BodyKind, scope: Scope, receive: Receive, send: Send
) -> None:
    """Serve one request. However it ends, it gives back its places, and its status is counted."""
    request, status, begun = Request(scope, receive), 500, False

    async def send_in_time(message: Message) -> None:
        nonlocal begun
        async with asyncio.timeout(service.limits.client_timeout):
            await send(message)
        begun = True

    try:
        try:
            with service.holding(1):
                raw = await _read(request, service.limits)
                await _unless_client_leaves(
                    _answer(service, kind, raw, request, send_in_time), receive
                )
            status = 200
        except (ApiError, LongreachError) as failure:
            error = failure if isinstance(failure, ApiError) else ApiError(400, str(failure))
            status = error.status
            if begun:
                await send_in_time(_server_sent_events([error.body], last=True))
            else:
                await _json_response(error.body, status)(scope, receive, send)
    except (ClientDisconnect, TimeoutError):
        status = _CLIENT_LEFT
    finally:
        service.worker.metrics.responses.labels(status).inc()


async def _read(request: Request, limits: Limits) -> bytes:
    raw = bytearray()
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


async def _unless_client_leaves(work: Awaitable[None], receive: Receive) -> None:
    """After the body, all that can be received is word that the client has left."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def _answer(
    service: Service, kind: BodyKind, raw: bytes, request: Request, send: Send
) -> None:
    prepare = partial(service.prepare, kind, raw, time.monotonic())
    reply = await _compute(prepare, len(raw) > _SMALL_BODY)
    # A prompt's log-probabilities come all at once, and take a while to format.
    bulky = reply.choices[0].sampling.logprobs is not None
    # The first choice has the place that was taken before the body was read.
    with service.holding(len(reply.choices) - 1), service.worker.generating(reply):
        if not reply.body.stream:
            events = await reply.take()
            response = await _compute(lambda: _json_response(reply.whole(events)), bulky)
            await response(request.scope, request.receive, send)
            return
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        last = False
        while not last:
            events = await reply.take()
            last = not reply.unfinished
            chunks = await _compute(partial(reply.chunks, events, last), bulky)
            await send(_server_sent_events(chunks, last))


def _server_sent_events(events: list[Json], last: bool) -> Message:
    lines = [json.dumps(event) for event in events] + (["[DONE]"] if last else [])
    data = "".join(f"data: {line}\n\n" for line in lines).encode()
    return {"type": "http.response.body", "body": data, "more_body": not last}


async def _compute(work: Callable[[], T], slow: bool) -> T:
    """Slow work goes to a thread, so that other streams keep flowing."""
    return await asyncio.to_thread(work) if slow else work()
