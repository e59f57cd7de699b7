"""One load through the server and through the bare engine, to show what HTTP costs."""

import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from typing import Any

from longreach.api import Model
from longreach.bench.load import Load, send
from longreach.engine import Engine, Sampling
from longreach.serve.protocol import Limits
from longreach.serve.server import Server, Service, listen, url_of


def measure(model: Model, load: Load) -> dict[str, Any]:
    """The server listens on loopback in this process, and its clients run in another."""
    engine = model.engine(
        max_batch=load.concurrency, max_context=load.prompt_tokens + load.max_tokens
    )
    with (
        ProcessPoolExecutor(1, get_context("spawn")) as clients,
        listen("127.0.0.1", 0) as listener,
        Server(Service(model, engine, "bench", Limits()), listener).in_thread() as ready,
    ):
        ready.result()
        served = clients.submit(send, load, url_of(listener), None).result()
    engine.clear_prefixes()
    bare = engine_tokens_per_second(engine, load)
    share = served["tokens_per_second"] / bare
    return served | {"engine_tokens_per_second": bare, "share_of_engine": share}


def engine_tokens_per_second(engine: Engine, load: Load) -> float:
    """Each request that ends is replaced at once, with no client to wait for and no text."""
    plain = Sampling(max_tokens=load.max_tokens, temperature=0, ignore_eos=True)
    schemas = map(load.schema, range(load.requests))
    unsent = iter([plain.replace(json_schema=schema) if schema else plain for schema in schemas])

    def submit(count: int) -> None:
        for sampling in islice(unsent, count):
            engine.submit(load.prompt(), sampling, text=False)

    tokens, began = 0, time.perf_counter()
    submit(load.concurrency)
    for event in engine.drain(everything=False):
        tokens += len(event.token_ids)
        if event.finish:
            submit(1)
    return tokens / (time.perf_counter() - began)
