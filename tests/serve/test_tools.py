"""Tools, schemas and thoughts, through the official client."""

import json
from contextlib import ExitStack
from functools import cache

import jsonschema
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion

from longreach.serve.chats import Chats
from longreach.serve.protocol import ChatBody
from tests.models import micro_model
from tests.serve.families import CALLS, FAMILIES, TOOLS, WEATHER, model_of, tokenizer_of
from tests.serve.servers import running

ASK = [{"role": "user", "content": "Weather?"}]
NO_THOUGHTS = {"reasoning_effort": "none"}
HISTORY = [
    *ASK,
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": name, "type": "function", "function": {"name": name, "arguments": json.dumps(a)}}
            for name, a in CALLS
        ],
    },
    {"role": "tool", "tool_call_id": "get-time", "content": "noon<|end|>"},
    {"role": "tool", "tool_call_id": "weather", "content": [{"type": "text", "text": "rain"}]},
]


@pytest.fixture(scope="module")
def serving():
    """The server of a family, whose model has random weights."""
    with ExitStack() as stack:

        @cache
        def of(name):
            model = model_of(name)
            served = stack.enter_context(running(model, warm_up=lambda: None))
            served.wait_until_ready()
            served.model = model
            return served

        yield of


def dictate(served, text, monkeypatch):
    """Have the model write `text`."""
    ids = served.model.tokenizer.encode_after(text, [])
    grammar = "start: " + " ".join(f"<[{token}]>" for token in ids)
    usual = type(served.model).sampling.__get__(served.model)
    monkeypatch.setattr(served.model, "sampling", lambda **given: usual(**given, grammar=grammar))


def ask_both_ways(served, **options):
    """The choices of a whole reply, once a streamed one has added up to the same."""
    completions = served.client.chat.completions
    options = {"model": "m", "messages": ASK, "seed": 0} | options
    whole = completions.create(**options)
    ChatCompletion.model_validate(whole.to_dict())
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in completions.create(**options, stream=True):
        state.handle_chunk(chunk)
    assert list(map(summary, state.current_completion_snapshot.choices)) == list(
        map(summary, whole.choices)
    )
    return whole.choices


def summary(choice):
    message = choice.message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or []]
    thoughts = getattr(message, "reasoning_content", "")
    return thoughts, message.content or "", calls, choice.finish_reason


def hurry(served, *texts):
    """A bias for the tokens that end free text."""
    ids = [served.model.tokenizer.encode_after(text, [])[-1] for text in texts]
    return {str(token): 6 for token in ids}


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "llama3", "jamba", "lfm2"])
def test_a_models_own_calls_reach_the_client(name, serving, monkeypatch):
    served, reply = serving(name), FAMILIES[name].reply
    dictate(served, reply, monkeypatch)
    thoughts = "hm" if "</think>" in reply else ""
    [choice] = ask_both_ways(served, tools=TOOLS)
    assert summary(choice) == (thoughts, "", CALLS, "tool_calls")
    assert choice.message.content is None
    assert len({call.id for call in choice.message.tool_calls}) == 2
    [first] = ask_both_ways(served, tools=TOOLS, parallel_tool_calls=False)
    assert summary(first) == (thoughts, "", CALLS[:1], "tool_calls")
    served.wait_until_idle()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_forced_call_fits_its_schema_in_every_format(name, serving):
    served = serving(name)
    named = {"type": "function", "function": {"name": "weather"}}
    options = {"tools": TOOLS, "logit_bias": hurry(served, '"', "<|end|>", "]"), **NO_THOUGHTS}
    for choice in ask_both_ways(served, tool_choice=named, n=2, stop="\n", **options):
        _, content, [(called, arguments)], finish = summary(choice)
        assert (content, called, finish) == ("", "weather", "tool_calls")
        jsonschema.validate(arguments, WEATHER | {"additionalProperties": False})


@pytest.mark.parametrize("name", FAMILIES)
def test_the_grammars_take_what_each_format_writes_and_no_broken_call(name, serving):
    served = serving(name)
    chats, tokenizer = served.service.chats, served.model.tokenizer
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]

    def takes(text, **fields):
        body = ChatBody(messages=ASK, tools=strict, **fields)
        _, constraint = chats.expect(body, chats.prompt(body, 4096))
        matcher = served.engine._grammars.compile(None, constraint["grammar"]).start()[0]
        return matcher.consume_tokens(tokenizer.encode_after(text, [])) and matcher.is_accepting()

    form = chats.format
    calls = [json.dumps({"name": n, form.key: a}, ensure_ascii=False) for n, a in CALLS]
    groups = [f"[{', '.join(calls)}]"] if form.listed else calls
    written = ("\n" if form.opening else "; ").join(
        form.padding.join([form.opening, group, form.closing]) for group in groups
    )
    thought = FAMILIES[name].reply.partition("\n\n")[0] + "\n\n" if chats.thinks else ""
    for choice in ("auto", "required"):
        assert takes(thought + written, tool_choice=choice)
        assert not takes(thought + written, tool_choice=choice, parallel_tool_calls=False)
        assert not takes(thought + written.replace(": 2", ": 0"), tool_choice=choice)
        assert takes(thought + "a < b", tool_choice=choice) == (choice == "auto")
    assert takes(f"{thought}Well.\n{written}") or not form.opening
    any_object = {"response_format": {"type": "json_object"}}
    assert takes(thought + written, **any_object) and takes(thought + '{"a": 1}', **any_object)
    assert not takes(thought + "a", **any_object)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_prompt_holds_the_tools_the_calls_and_their_results(name):
    tokenizer = tokenizer_of(name)
    chats = Chats(tokenizer, False, True)
    ids = chats.prompt(ChatBody(messages=HISTORY, tools=TOOLS), 4096).ids
    text = b"".join(map(tokenizer.spelling.bytes, ids)).decode()
    assert all(part in text for part in ("maxLength", "Now.", '"a \\"}é"', "noon<|end|>", "rain"))
    assert any("system message" in note for note in chats.notes()) == ("Never guess" in text)
    assert ("weather returned: rain" in text) == (name in ("described", "no-template"))
    if name in ("lfm2", "granite3", "phi4"):  # Their templates write no calls.
        written = FAMILIES[name].reply.replace("'a \"}é'", '"a \\"}é"')
        turn = f"<|start|>assistant:{written}<|end|>"
        assert str(tokenizer.encode(turn, special=True))[1:-1] in str(ids)
    if name == "llama3":
        assert text.index("noon") < text.index('"days": 2') < text.index("rain")
    if tokenizer.template:
        assert ids.count(tokenizer.eos_id) == text.count("<|end|>") - 1
    plain = chats.prompt(ChatBody(messages=ASK, tools=TOOLS, tool_choice="none"), 4096).ids
    assert plain == tokenizer.encode_chat(ASK)


def test_a_model_that_opens_a_described_call_is_held_to_real_tools(serving):
    served = serving("described")
    chats, tokenizer = served.service.chats, served.model.tokenizer

    def takes(messages, text):
        body = ChatBody(messages=messages, tools=TOOLS)
        grammar = chats.expect(body, chats.prompt(body, 4096))[1]["grammar"]
        matcher = served.engine._grammars.compile(None, grammar).start()[0]
        return matcher.consume_tokens(tokenizer.encode_after(text, []))

    call = '<tool_call>[{"name": "weather", "arguments": {"any": 1}}]</tool_call>'
    assert takes(ASK, "It rains.") and takes(ASK, call)
    assert not takes(ASK, call.replace("weather", "Weather"))
    assert not takes(ASK, call.replace("1", "..."))
    assert takes(HISTORY, f"It rains. {call}") and not takes(HISTORY, "<")


def test_thoughts_come_apart_on_request_and_precede_a_schema(serving, monkeypatch):
    served = serving("qwen3.5")

    class Answer(pydantic.BaseModel):
        sure: bool

    parsed = served.client.chat.completions.parse(
        model="m",
        messages=ASK,
        response_format=Answer,
        seed=1,
        logit_bias=hurry(served, "</think>"),
    )
    assert isinstance(parsed.choices[0].message.parsed, Answer)
    dictate(served, "Hm.\n</think>\n\nNo.", monkeypatch)
    apart = {"separate_reasoning": True}
    assert summary(*ask_both_ways(served, extra_body=apart)) == ("Hm.", "No.", [], "stop")
    assert summary(*ask_both_ways(served))[:2] == ("", "Hm.\n\n\nNo.")
    switched_off = apart | {"chat_template_kwargs": {"enable_thinking": False}}
    assert summary(*ask_both_ways(served, extra_body=switched_off))[0] == ""


def test_response_format_holds_on_both_routes(server):
    schema = {"type": "array", "items": {"enum": [1, "a"]}, "minItems": 2, "maxItems": 3}
    asked = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    texts = [c.message.content for c in ask_both_ways(server, response_format=asked, n=3)]
    body = {"prompt": "a", "response_format": asked}
    texts.append(server.http.post("/v1/completions", json=body).json()["choices"][0]["text"])
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
    closing = {str(ord("}")): 100}
    [choice] = ask_both_ways(server, response_format={"type": "json_object"}, logit_bias=closing)
    assert (choice.message.content, choice.finish_reason) == ("{}", "stop")


def test_a_diffusion_model_names_the_field_that_it_refuses():
    with running(micro_model("diffusion-hybrid"), warm_up=lambda: None) as served:
        served.wait_until_ready()
        create = served.client.chat.completions.create
        assert create(model="m", messages=ASK, tools=TOOLS, max_tokens=2).choices
        for field, options in {
            "response_format": {"response_format": {"type": "json_object"}},
            "tools": {"tools": TOOLS, "tool_choice": "required"},
        }.items():
            with pytest.raises(openai.BadRequestError, match=f"{field}: .*diffusion"):
                create(model="m", messages=ASK, **options)
