import json
import time
from threading import Event

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longreach.serve.protocol import ApiError, ChatBody, CompletionBody, Limits
from longreach.serve.service import Service
from tests.serve.families import model_of
from tests.serve.servers import running, wait_until

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
SET = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
UNIQUE = {"type": "json_schema", "json_schema": {"schema": SET}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SET}}


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        (TEXT, b"{", 400, "not valid JSON"),
        (TEXT, b"\xff\xfe\xfd", 400, "not valid JSON"),
        (TEXT, b"[" * 100_000, 400, "not valid JSON"),
        (TEXT, b"[]", 400, "JSON object"),
        (TEXT, b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        (TEXT, b" " * 200_001, 413, "200,000 bytes"),
        (TEXT, {}, 400, "prompt: a value is required"),
        (TEXT, {"prompt": "\ud83d"}, 400, "lone surrogate"),
        (TEXT, {"prompt": "a", "\ud83d": 1}, 400, "unknown key"),
        (TEXT, {"prompt": [999]}, 400, "outside the vocabulary"),
        (TEXT, {"prompt": [10**30]}, 400, "token id"),
        (TEXT, {"prompt": [[]]}, 400, "none empty"),
        (TEXT, {"prompt": "a" * 100_000}, 400, "This model's maximum context length is 100000"),
        (TEXT, {"prompt": "a" * 150_000}, 400, "This model's maximum context length is 100000"),
        (TEXT, {"prompt": ["a"] * 20, "n": 10**4299}, 400, "n: "),
        (TEXT, {"prompt": "a", "max_tokens": 10**4300 - 1}, 400, "max_tokens: "),
        (TEXT, {"prompt": ["a", "b"], "n": 65}, 400, "limit of 128"),
        (TEXT, {"prompt": "a", "max_token": 1}, 400, "did you mean 'max_tokens'"),
        (TEXT, {"prompt": "a", "max_tokens": 1, "max_completion_tokens": 2}, 400, "disagree"),
        (TEXT, {"prompt": "a", "presence_penalty": 2.5}, 400, "presence_penalty"),
        (TEXT, {"prompt": "a", "logit_bias": {"a": 1}}, 400, "logit_bias"),
        (TEXT, {"prompt": "a", "logit_bias": {"999": 1}}, 400, "the id 999"),
        (TEXT, {"prompt": "a", "suffix": "b"}, 400, "suffix is not supported"),
        (TEXT, {"prompt": "a", "tools": [TOOL]}, 400, "tools is not supported"),
        (TEXT, {"prompt": "a", "response_format": {"type": "xml"}}, 400, "must have the type"),
        (TEXT, {"prompt": "a", "response_format": UNIQUE}, 400, "response_format: "),
        (TEXT, {"prompt": "a", "steps": 2}, 400, "for diffusion models"),
        (CHAT, {"messages": HELLO, "tools": [{}]}, 400, "tools[0] must be"),
        (CHAT, {"messages": HELLO, "tools": [TOOL] * 2}, 400, "two tools have the name"),
        (CHAT, {"messages": HELLO, "tool_choice": "required"}, 400, "has no tool"),
        (CHAT, {"messages": HELLO, "tool_choice": TOOL}, 400, "'f' is not in tools"),
        (CHAT, {"messages": HELLO, "tools": [TOOL], "tool_choice": TOOL}, 400, "uniqueItems"),
        (CHAT, {"messages": HELLO, "reasoning_effort": "high"}, 400, "no such setting"),
        (CHAT, {"messages": HELLO, "chat_template_kwargs": {"a": 1}}, 400, "no use for 'a'"),
        ("/tokenize", {}, 400, "either prompt or messages"),
        ("/detokenize", {"tokens": [999]}, 400, "outside the vocabulary"),
        (CHAT, {"messages": HELLO, "top_logprobs": 2}, 400, "needs logprobs"),
        (CHAT, {"messages": [{"role": "king", "content": "a"}]}, 400, "unknown role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "text"),
        ("/v1/embeddings", {}, 404, "/v1/embeddings"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_is_told_why(server, route, body, status, message):
    response = server.http.post(
        route, content=body if isinstance(body, bytes) else json.dumps(body)
    )
    error = response.json()["error"]
    assert (response.status_code, set(error)) == (status, {"message", "type", "param", "code"})
    assert message in error["message"]


def test_langchain_knows_an_overlong_prompt(server):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    with pytest.raises(ContextOverflowError):
        ChatOpenAI(base_url=f"{server.url}/v1", api_key="key", model="m").invoke("a" * 100_000)


def test_a_body_of_undeclared_length_meets_the_same_limit(server):
    assert server.http.post(TEXT, content=iter([b" " * 150_000] * 2)).status_code == 413


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "1," * 2**22},
        {"prompt": [1] * 2**22},
        {"prompt": "a", "metadata": [[]] * 2**21},
        {"messages": [{"role": "user", "content": ""}] * 2**17},
        {"messages": [{"role": "user", "content": "<|end|>" * 2**18}]},
    ],
    ids=["text", "ids", "lists", "messages", "special-tokens"],
)
def test_a_huge_body_is_refused_before_the_work(body):
    model = model_of("described")
    service = Service(model, model.engine(max_context=8192, memory=2**24), "m", Limits())
    raw, kind = json.dumps(body).encode(), ChatBody if "messages" in body else CompletionBody
    began = time.thread_time()
    with pytest.raises(ApiError, match=r"context limit|strings, lists and objects"):
        service.prepare(service.read(kind, raw), 0, lambda: None)
    assert time.thread_time() - began < 0.5


_scalars = st.sampled_from(
    [None, True, -1, 0, 1, 3, 2**63, 10**40, 0.5, 1e-300, 1e300, "", "a", "\0", "\udc00", "user"]
)
_keys = st.sampled_from(
    ["role", "content", "text", "type", "name", "include_usage", "function", "tool_calls", "schema"]
)
_values = st.recursive(_scalars, lambda v: st.lists(v, max_size=2) | st.dictionaries(_keys, v))
_fields = st.sampled_from(sorted({*ChatBody.model_fields, *CompletionBody.model_fields}))


@settings(max_examples=300)
@given(chat=st.booleans(), changes=st.dictionaries(_fields, _values, max_size=2))
def test_no_json_causes_a_server_error(server, chat, changes):
    body = ({"messages": HELLO} if chat else {"prompt": "a"}) | changes
    body = {"max_tokens": 1} | {key: value for key, value in body.items() if value is not None}
    response = server.http.post(CHAT if chat else TEXT, content=json.dumps(body))
    assert response.status_code in (200, 400, 404), response.text
    assert "server_error" not in response.text


def test_routes_wait_for_the_warm_up_and_need_the_key(hybrid):
    warm = Event()
    key, body = {"authorization": "Bearer secret"}, {"prompt": "a", "max_tokens": 1}
    with running(hybrid, api_key="secret", warm_up=lambda: warm.wait(60)) as served:
        http = served.http
        early = [http.get("/health"), http.post(TEXT, json=body, headers=key)]
        warm.set()
        assert [response.status_code for response in early] == [503, 503]
        wait_until(lambda: http.get("/health").status_code == 200)
        assert http.post(TEXT, json=body, headers=key).status_code == 200
        for wrong in (b"", b"Bearer secre", b"Basic secret", b"Bearer \xff"):
            assert http.post(TEXT, json=body, headers={"authorization": wrong}).status_code == 401
        assert http.get("/v1/models").status_code == 401
        assert http.post("/tokenize", json={"prompt": "a"}).status_code == 401


def test_a_port_in_use_is_one_clear_error(server, cli):
    result = cli("serve", "anything", "--port", server.url.rsplit(":", 1)[1])
    assert result.code == 2
    assert "cannot listen on 127.0.0.1" in result.err
