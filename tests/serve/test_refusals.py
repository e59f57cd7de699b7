import json
from threading import Event

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longreach.serve.protocol import ChatBody, CompletionBody
from tests.serve.servers import running, wait_until

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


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
        (TEXT, {"prompt": "a" * 100_000}, 400, "context limit of 100,000"),
        (TEXT, {"prompt": ["a", "b"], "n": 65}, 400, "limit of 128"),
        (TEXT, {"prompt": "a", "max_token": 1}, 400, "did you mean 'max_tokens'"),
        (TEXT, {"prompt": "a", "max_tokens": 1, "max_completion_tokens": 2}, 400, "disagree"),
        (TEXT, {"prompt": "a", "presence_penalty": 0.5}, 400, "presence_penalty is not supported"),
        (TEXT, {"prompt": "a", "steps": 2}, 400, "for diffusion models"),
        (CHAT, {"messages": HELLO, "tools": [{}]}, 400, "tools is not supported"),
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


def test_a_body_of_undeclared_length_meets_the_same_limit(server):
    assert server.http.post(TEXT, content=iter([b" " * 150_000] * 2)).status_code == 413


_scalars = st.sampled_from(
    [None, True, -1, 0, 1, 3, 2**63, 10**40, 0.5, 1e-300, 1e300, "", "a", "\0", "\udc00", "user"]
)
_keys = st.sampled_from(["role", "content", "text", "type", "name", "include_usage"])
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


def test_a_port_in_use_is_one_clear_error(server, cli):
    result = cli("serve", "anything", "--port", server.url.rsplit(":", 1)[1])
    assert result.code == 2
    assert "cannot listen on 127.0.0.1" in result.err
