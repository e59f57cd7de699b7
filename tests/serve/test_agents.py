"""Agents' clients against a real model, whose template knows no tools."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic
import pytest

from tests.hub import require
from tests.serve.servers import process

pytestmark = [pytest.mark.hub, pytest.mark.slow, pytest.mark.timeout(3600)]

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GREEDY = {"model": "m", "temperature": 0, "max_tokens": 40}
DESCRIBE = [{"role": "user", "content": "Describe Paris as JSON."}]
ASK = [{"role": "user", "content": "What is the weather in Oslo?"}]
RESULT = "Snowing, -7 C"


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def array(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


TEXT, COUNT = {"type": "string", "maxLength": 16}, {"type": "integer", "minimum": 0, "maximum": 99}
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {"properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
SCHEMAS = [
    record(name=TEXT, age=COUNT),
    record(open={"type": "boolean"}, note={"type": ["string", "null"], "maxLength": 8}),
    record(colour={"enum": ["red", "grün", "青", 3, None]}),
    record(kind={"const": 'a"b\\'}, size=COUNT),
    record(price={"type": "number", "exclusiveMinimum": -1.5, "maximum": 2.25}),
    record(step={"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 500}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}),
    record(address={"type": "string", "format": "ipv4"}),
    record(city={"type": "string", "minLength": 5, "maxLength": 7}),
    record(place=record(city=TEXT, at=record(x=COUNT))),
    record(value={"anyOf": [COUNT, array(TEXT, 1, 2)]}),
    record(pet={"oneOf": [record(cat=TEXT), record(legs=COUNT)]}),
    record(n={"allOf": [COUNT, {"minimum": 90}]}),
    record(v=COUNT, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    record(to={"$ref": "#/$defs/point"}) | {"$defs": {"point": array(COUNT, 2, 2)}},
    record(a=COUNT, b=TEXT, c=COUNT) | {"required": ["b"]},
    {"type": "object", "additionalProperties": COUNT, "minProperties": 1, "maxProperties": 2},
    {"type": "array", "prefixItems": [TEXT, COUNT], "items": False, "minItems": 2},
    array(record(id=COUNT), 1, 3),
]


class City(pydantic.BaseModel):
    name: str
    is_capital: bool


@pytest.fixture(scope="module")
def served():
    require(MODEL, "model.safetensors")
    with process(MODEL, "--max-context", "512", "--max-batch", "50", "--cache-gb", "2") as served:
        yield served


def test_parse_gives_an_object_streamed_or_not(served):
    completions, asked = served.client.chat.completions, GREEDY | {"response_format": City}
    with completions.stream(messages=DESCRIBE, **asked) as stream:
        replies = [stream.get_final_completion(), completions.parse(messages=DESCRIBE, **asked)]
    assert [reply.choices[0].message.parsed.name for reply in replies] == ["Paris"] * 2


def test_a_tool_is_called_and_its_result_is_told(served):
    completions = served.client.chat.completions

    def ask(streamed, **options):
        if not streamed:
            return completions.create(**GREEDY, tools=[WEATHER], **options).choices[0]
        with completions.stream(**GREEDY, tools=[WEATHER], **options) as stream:
            return stream.until_done().current_completion_snapshot.choices[0]

    def round_trip(streamed, tool_choice):
        first = ask(streamed, messages=ASK, tool_choice=tool_choice)
        [call] = first.message.tool_calls
        assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
        return ask(streamed, messages=[*ASK, first.message, result]).message.content

    with ThreadPoolExecutor(6) as clients:
        for answer in clients.map(round_trip, [False, True] * 3, ["auto", "required", WEATHER] * 2):
            assert "snow" in answer.lower()


def test_langchain_binds_tools_and_structures_output(served):
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(base_url=f"{served.url}/v1", api_key="key", **GREEDY)
    agent = chat.bind_tools([WEATHER])
    first, *chunks = agent.stream(ASK)
    for message in (sum(chunks, first), agent.invoke(ASK)):
        [call] = message.tool_calls
        assert (call["name"], call["args"]) == ("get_weather", {"city": "Oslo"})
    answer = agent.invoke([*ASK, message, ToolMessage(RESULT, tool_call_id=call["id"])])
    assert "snow" in answer.content.lower()
    for method in ("json_schema", "function_calling"):
        assert chat.with_structured_output(City, method=method).invoke(DESCRIBE).name == "Paris"


def test_sampled_replies_that_end_fit_their_schemas(served):
    def ended(schema):
        reply = served.client.with_options(timeout=3600).chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": "Make up some JSON."}],
            response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
            n=11,
            seed=0,
            temperature=1,
            max_tokens=64,
        )
        texts = [c.message.content for c in reply.choices if c.finish_reason == "stop"]
        for text in texts:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        return len(texts)

    with ThreadPoolExecutor(len(SCHEMAS)) as clients:
        counts = list(clients.map(ended, SCHEMAS))
    assert min(counts) > 0 and sum(counts) >= 200
