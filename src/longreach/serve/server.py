"""Runs the service on a socket, and winds it down."""

import asyncio
import math
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from longreach.errors import LongreachError

try:
    import uvicorn

    from longreach.serve.app import build_app
    from longreach.serve.service import Service
except ModuleNotFoundError as error:
    raise LongreachError(f"serving needs {error.name}: pip install 'longreach[serve]'") from None

__all__ = ["Server", "Service", "listen", "url_of"]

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
