"""Clients that leave, stall, fail or crowd, and what the others see of it."""

import gc
import json
import random
import socket
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPResponse
from select import select
from threading import Event

import httpx
import pytest

from longreach.serve.protocol import ChatBody, CompletionBody
from tests.collector import references
from tests.serve.servers import running, wait_until

TEXT = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 90_000, "ignore_eos": True}
SHORT = {"prompt": "b", "max_tokens": 3}
LEFT = 'responses_total{status="499"}'


@contextmanager
def sent(served, body, withheld=0):
    """A connection that has sent a request, less its last bytes, and reads nothing."""
    raw = json.dumps(body).encode()
    head = f"POST {TEXT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(raw)}\r\n\r\n".encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", httpx.URL(served.url).port))
        connection.sendall(head + raw[: len(raw) - withheld])
        yield connection


@pytest.mark.parametrize(
    "body",
    [ENDLESS, ENDLESS | {"stream": True}, {"prompt": "ab" * 45_000}],
    ids=["decoding", "streaming", "prefilling"],
)
def test_a_client_that_leaves_frees_its_slot(server, body):
    server.wait_until_idle()
    before = server.metrics()
    with sent(server, body):
        server.wait_for(slots_used=1)
        assert server.http.post(TEXT, json=SHORT).status_code == 200
    server.wait_until_idle()
    after = server.metrics()
    assert after[LEFT] == before.get(LEFT, 0) + 1
    for total in ("generated_tokens_total", "prefilled_tokens_total"):
        assert after[total] - before[total] < 80_000


@pytest.mark.parametrize(
    ("kind", "prompt"),
    [
        (CompletionBody, {"prompt": "a" * 50_000}),
        (CompletionBody, {"prompt": [1] * 50_000}),
        (ChatBody, {"messages": [{"role": "user", "content": "a" * 50_000}]}),
    ],
    ids=["text", "ids", "chat"],
)
def test_a_long_prompt_adds_nothing_to_the_collectors_pause(server, kind, prompt):
    before = references()
    body = server.service.read(kind, json.dumps(prompt).encode())
    reply = server.service.prepare(body, 0.0, lambda: None)
    assert references() - before < 25_000
    assert len(reply.choices[0].ids) >= 50_000


def test_a_full_queue_is_refused_until_a_waiting_client_leaves(hybrid):
    with running(hybrid, max_batch=1, max_context=100_000, max_queue=1) as served:
        with sent(served, ENDLESS):
            with sent(served, ENDLESS):
                served.wait_for(slots_used=1, queue_depth=1)
                refused = served.http.post(TEXT, json=SHORT)
            served.wait_for(slots_used=1, queue_depth=0)
        never = served.http.post(TEXT, json=SHORT | {"n": 3})
        assert (never.status_code, "limit of 2" in never.text) == (400, True)
        assert (refused.status_code, "limit of 1" in refused.text) == (429, True)
        assert served.http.post(TEXT, json=SHORT).status_code == 200


def test_clients_that_stall_are_dropped(hybrid):
    with running(hybrid, max_context=100_000, client_timeout=0.3) as served:
        with sent(served, SHORT, withheld=3) as connection:
            assert connection.recv(12) == b"HTTP/1.1 408"
        # Echoed log-probabilities are enough bytes to fill the buffers between the two ends.
        flood = {"prompt": "abc" * 1500, "echo": True, "logprobs": 20, "n": 2, "max_tokens": 40_000}
        with sent(served, ENDLESS | flood | {"stream": True}):
            wait_until(lambda: served.metrics().get(LEFT) == 1)
            served.wait_until_idle()
            assert served.http.post(TEXT, json=SHORT).status_code == 200


def test_slow_senders_hold_no_place_and_meet_a_deadline(hybrid):
    limits = {"max_batch": 1, "max_queue": 0, "client_timeout": 1.5}
    with running(hybrid, warm_up=lambda: None, **limits) as served, ExitStack() as stack:
        served.wait_until_ready()
        port = httpx.URL(served.url).port
        head = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))
        head.sendall(b"POST /")
        body = stack.enter_context(sent(served, {"prompt": "a" * 1000}, withheld=900))
        assert served.http.post(TEXT, json=SHORT).status_code == 200
        with suppress(ConnectionError):
            for _ in range(600):
                head.sendall(b"a")
                if not select([body], [], [], 0)[0]:
                    body.sendall(b"a")
                time.sleep(0.1)
            pytest.fail("a head that never ends was not dropped")
        served.wait_for(**{'responses_total{status="408"}': 1})


def test_the_work_of_clients_that_left_is_dropped(hybrid, monkeypatch):
    encoded, released, usual = [], Event(), hybrid.tokenizer.encode_prompt

    def held_up(text, limit):
        encoded.append(text)
        released.wait(60)
        return usual("a")

    monkeypatch.setattr(hybrid.tokenizer, "encode_prompt", held_up)
    with running(hybrid, warm_up=lambda: None) as served:
        served.wait_until_ready()
        with ExitStack() as stack:
            for _ in range(5):
                stack.enter_context(sent(served, {"prompt": ["a" * 2**16] * 8}))
            wait_until(lambda: len(encoded) == 2)
            assert served.http.post(TEXT, json={"prompt": [1]}).status_code == 200
        served.wait_for(**{LEFT: 5})
        released.set()
        assert served.http.post(TEXT, json={"prompt": [1], "user": "a" * 2**19}).status_code == 200
    assert len(encoded) == 2


def test_a_server_that_has_stopped_lets_its_engine_go(hybrid):
    with running(hybrid) as served:
        assert served.http.post(TEXT, json=SHORT).status_code == 200
    engine = weakref.ref(served.engine)
    del served
    gc.collect()
    assert engine() is None


def test_requests_that_outlast_the_drain_are_told(hybrid, caplog):
    with ExitStack() as stack:
        with running(
            hybrid, max_context=100_000, warm_up=lambda: None, drain_timeout=0.2
        ) as served:
            served.wait_until_ready()
            whole, streamed, unsent = (
                stack.enter_context(sent(served, ENDLESS | {"stream": stream}, withheld))
                for stream, withheld in ((False, 0), (True, 0), (False, 1))
            )
            served.wait_for(slots_used=2)
        for connection, status in ((whole, 503), (streamed, 200), (unsent, 503)):
            (response := HTTPResponse(connection)).begin()
            assert (response.status, b"shutting down" in response.read()) == (status, True)
    assert not caplog.records


def test_a_long_prompt_is_tokenised_beside_other_requests(server, hybrid, monkeypatch):
    encode, begun, released = hybrid.tokenizer.encode, Event(), Event()

    def slow_when_long(text, **options):
        if len(text) > 5000:
            begun.set()
            released.wait(60)
        return encode(text, **options)

    monkeypatch.setattr(hybrid.tokenizer, "encode", slow_when_long)
    with sent(server, {"prompt": "a" * 6000}):
        assert begun.wait(60)
        assert server.http.post(TEXT, json=SHORT, timeout=30).status_code == 200
    released.set()


def test_one_failed_request_leaves_the_others_running(server, monkeypatch):
    prefill = server.engine._prefill

    def failing_on_x(chunks):
        if any(request.prompt[0] == ord("x") for request, _ in chunks):
            raise RuntimeError("broken on purpose")
        prefill(chunks)

    monkeypatch.setattr(server.engine, "_prefill", failing_on_x)
    server.wait_until_idle()
    with sent(server, ENDLESS):
        server.wait_for(slots_used=1)
        whole = server.http.post(TEXT, json={"prompt": "xyz"})
        streamed = server.http.post(TEXT, json={"prompt": "xyz", "stream": True})
        assert (whole.status_code, "broken on purpose" in whole.text) == (500, True)
        assert streamed.text.startswith('data: {"error"')
        generated = server.metrics()["generated_tokens_total"]
        wait_until(lambda: server.metrics()["generated_tokens_total"] > generated)


def test_a_crowd_of_good_and_bad_requests(server, hybrid):
    """64 clients send 2,000 requests, a fifth of them malformed, oversized or abandoned."""
    rng = random.Random(0)
    prompts = ["".join(rng.choices("abcdefgh", k=rng.randint(1, 24))) for _ in range(100)]
    expected = dict(zip(prompts, hybrid.generate(prompts, max_tokens=4, seed=7), strict=True))
    assert len(set(expected.values())) > 20
    kinds = ["whole"] * 8 + ["streamed"] * 4 + ["malformed", "oversized", "abandoned"]
    plan = iter([(rng.choice(kinds), rng.choice(prompts)) for _ in range(2000)])
    failures = server.metrics().get('responses_total{status="500"}')

    def ask(connection, kind, prompt):
        body = {"prompt": prompt, "max_tokens": 4, "seed": 7, "stream": kind != "whole"}
        changes = {"oversized": {"prompt": "a" * 200_000}, "abandoned": {"max_tokens": 500}}
        text = json.dumps(body | changes.get(kind, {}))
        connection.request("POST", TEXT, (text[:-1] if kind == "malformed" else text).encode())
        response = connection.getresponse()
        assert response.status == {"malformed": 400, "oversized": 413}.get(kind, 200)
        if kind == "abandoned":
            connection.close()
            return
        lines = response.read().decode().split("\n\n")
        if kind in ("whole", "streamed"):
            parts = [json.loads(line.removeprefix("data: ")) for line in lines if "{" in line]
            assert "".join(part["choices"][0]["text"] for part in parts) == expected[prompt]

    def client(_):
        with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=120)) as connection:
            return len([ask(connection, kind, prompt) for kind, prompt in plan])

    with ThreadPoolExecutor(64) as clients:
        assert sum(clients.map(client, range(64))) == 2000
    server.wait_until_idle()
    assert server.metrics().get('responses_total{status="500"}') == failures
    wait_until(lambda: server.service._free_places == 16 + 1024)
    assert not server.service.worker._choices
