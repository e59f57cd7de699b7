"""The server: its socket, its connections and its routes, and how it starts and stops."""

import asyncio
import hmac
import signal
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from longreach.errors import LongreachError
from longreach.serve.protocol import (
    ApiError,
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)

try:
    import uvicorn
    from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
    from starlette.applications import Starlette
    from starlette.exceptions import HTTPException
    from starlette.middleware import Middleware
    from starlette.middleware.cors import CORSMiddleware
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.routing import Route
    from starlette.types import ASGIApp
    from uvicorn.protocols.http.h11_impl import H11Protocol

    from longreach.serve.exchange import Exchanges, json_response
    from longreach.serve.service import Service
except ModuleNotFoundError as error:
    raise LongreachError(f"serving needs {error.name}: pip install 'longreach[serve]'") from None

__all__ = ["Server", "Service", "listen", "url_of"]

Endpoint = Callable[[Request], Awaitable[ASGIApp]]

_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep theirs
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


class _Connection(H11Protocol):
    """Drops a client that takes `patience` seconds over a request's head, or stops reading."""

    def __init__(self, patience: float, **others: Any) -> None:
        super().__init__(**others)
        self._patience, self._unsent = patience, 0
        self._head_due = time.monotonic() + patience
        self._timer = self.loop.call_later(patience, self._check)

    def on_response_complete(self) -> None:
        self._head_due = time.monotonic() + _KEEP_ALIVE_SECONDS + self._patience
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _check(self) -> None:
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        idle = not (self._unsent or (self.cycle and not self.cycle.response_complete))
        if 0 < before == self._unsent or (idle and time.monotonic() >= self._head_due):
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(self._patience, self._check)


class _Http(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, exchanges: Exchanges) -> None:
        super().__init__(config)
        self._exchanges = exchanges

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that outlast the drain, or a second Ctrl-C, are told so. uvicorn cuts them."""
        draining = asyncio.ensure_future(super().shutdown(sockets))
        end = time.monotonic() + self._exchanges.service.limits.drain_timeout
        while not (draining.done() or self.force_exit or time.monotonic() >= end):
            await asyncio.wait([draining], timeout=0.1)
        self._exchanges.end_all(ApiError(503, "the server is shutting down", code="shutting_down"))
        await asyncio.wait([draining, *self.server_state.tasks], timeout=1)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([draining, *self.server_state.tasks])


class Server:
    """Pages from `origins` may call it from a browser."""

    def __init__(
        self,
        service: Service,
        listener: socket.socket,
        api_key: str | None = None,
        origins: Sequence[str] = (),
    ) -> None:
        self._worker, self._listener = service.worker, listener
        exchanges = Exchanges(service)
        config = uvicorn.Config(
            build_app(exchanges, api_key, origins),
            http=partial(_Connection, service.limits.client_timeout),  # type: ignore[arg-type]
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._http = _Http(config, exchanges)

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


def build_app(exchanges: Exchanges, api_key: str | None, origins: Sequence[str] = ()) -> Starlette:
    """Every route needs the key, if there is one, but those for probes and scrapers."""
    service = exchanges.service

    def posted(kind: type[Body]) -> Endpoint:
        async def endpoint(request: Request) -> ASGIApp:
            return partial(exchanges.serve, kind)

        return _guarded(endpoint, api_key)

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": [service.card]})

    async def model(request: Request) -> Response:
        service.require_name(request.path_params["name"])
        return json_response(service.card)

    async def health(request: Request) -> Response:
        service.require_ready()
        return json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        text = generate_latest(service.worker.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    routes = [
        Route("/v1/completions", posted(CompletionBody), methods=["POST"]),
        Route("/v1/chat/completions", posted(ChatBody), methods=["POST"]),
        Route("/tokenize", posted(TokenizeBody), methods=["POST"]),
        Route("/detokenize", posted(DetokenizeBody), methods=["POST"]),
        Route("/v1/models", _guarded(models, api_key)),
        Route("/v1/models/{name:path}", _guarded(model, api_key)),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    cors = Middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["retry-after"],
    )
    handlers: dict[Any, Any] = {ApiError: _refuse, HTTPException: _no_route}
    return Starlette(routes=routes, middleware=[cors] * bool(origins), exception_handlers=handlers)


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
    return json_response(error.body, error.status)


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
    return await _refuse(request, ApiError(error.status_code, message))
