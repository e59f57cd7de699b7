"""Servers on loopback for the tests: in a thread, or as the command's own process."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import openai

from longreach.serve.protocol import Limits
from longreach.serve.server import Server, Service, listen, url_of


class Served:
    def __init__(self, url, **parts):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0)
        vars(self).update(parts)

    def metrics(self):
        lines = (line for line in self.http.get("/metrics").text.splitlines() if line[0] != "#")
        pairs = (line.removeprefix("longreach_").rsplit(" ", 1) for line in lines)
        return {name: float(value) for name, value in pairs}

    def wait_for(self, **expected):
        wait_until(lambda: expected.items() <= self.metrics().items())

    def wait_until_ready(self):
        wait_until(lambda: self.http.get("/health").status_code == 200)

    def wait_until_idle(self):
        self.wait_for(queue_depth=0, slots_used=0, pages_used=0)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


@contextmanager
def running(model, max_batch=4, max_context=4096, api_key=None, warm_up=None, origins=(), **limits):
    engine = model.engine(max_batch=max_batch, max_context=max_context, memory=2**28)
    if warm_up:
        engine.warm_up = warm_up
    service = Service(model, engine, "m", Limits(**limits))
    with (
        listen("127.0.0.1", 0) as listener,
        Server(service, listener, api_key, origins).in_thread() as ready,
    ):
        if not warm_up:
            ready.result(300)
        yield Served(url_of(listener), engine=engine, service=service)


@contextmanager
def process(source, *options):
    command = [sys.executable, "-m", "longreach", "serve", source, "--port", "0", "--name", "m"]
    arguments = [*command, "--device", "cpu", *options]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as child:
        try:
            said = []
            for line in child.stderr:
                said.append(line)
                if ready := re.match(r"Ready at (\S+)/v1", line):
                    break
            assert ready, "".join(said)
            yield Served(ready[1], child=child)
        finally:
            child.kill()
