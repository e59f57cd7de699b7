"""One load through the bare engine and through the server, to show what HTTP costs."""

import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import islice
from multiprocessing import get_context
from threading import Event
from typing import Any

from longreach.api import Model
from longreach.bench.load import Load, send
from longreach.engine import Engine, Sampling
from longreach.serve.limits import Limits
from longreach.serve.server import Server, Service, listen, url_of


def measure(model: Model, load: Load) -> dict[str, Any]:
    """The server listens on loopback in this process, and its clients run in another."""
    engine = model.engine(
        max_batch=load.concurrency, max_context=load.prompt_tokens + load.max_tokens
    )
    with (
        listen("127.0.0.1", 0) as listener,
        ProcessPoolExecutor(1, get_context("spawn")) as clients,
        ThreadPoolExecutor(1) as thread,
    ):
        server, ready = Server(Service(model, engine, "bench", Limits()), listener, None), Event()
        serving = thread.submit(server.run, ready.set)
        serving.add_done_callback(lambda _: ready.set())
        try:
            ready.wait()
            served = (
                {}
                if serving.done()
                else clients.submit(send, load, url_of(listener), None).result()
            )
        finally:
            server.stop()
        serving.result()
    engine.clear_prefixes()
    bare = _tokens_per_second(engine, load)
    share = served["tokens_per_second"] / bare
    return served | {"engine_tokens_per_second": bare, "share_of_engine": share}


def _tokens_per_second(engine: Engine, load: Load) -> float:
    sampling = Sampling(max_tokens=load.max_tokens, temperature=0, ignore_eos=True)
    prompts, tokens, began = load.prompts(), 0, time.perf_counter()
    for prompt in islice(prompts, load.concurrency):
        engine.submit(prompt, sampling)
    for event in engine.drain():
        tokens += len(event.token_ids)
        for prompt in islice(prompts, int(event.finish is not None)):
            engine.submit(prompt, sampling)
    return tokens / (time.perf_counter() - began)
