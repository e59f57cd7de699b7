"""Chat templates that treat tools as each family's does, and what its model then writes."""

from typing import NamedTuple

from tokenizers import AddedToken

from longreach import Model
from longreach.testing import random_model
from longreach.text import SubwordTokenizer
from longreach.text.template import ChatTemplate
from tests.models import micro_spec
from tests.text.folders import KINDS

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "units": {"$ref": "#/$defs/units"},
    },
    "required": ["city", "days"],
    "$defs": {"units": {"enum": ["C", "F"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "get-time", "description": "Now."}},
]
CALLS = [("weather", {"city": 'a "}é', "days": 2}), ("get-time", {})]

_FIRST = '{"name": "weather", "arguments": {"city": "a \\"}é", "days": 2}}'
_SECOND = '{"name": "get-time", "arguments": {}}'
_LIST = f"[{_FIRST}, {_SECOND}]"


def _template(tools="", calls="", prompt=""):
    tools = tools and f"{{% if tools %}}{tools}{{{{ tools | tojson }}}}{{% endif %}}"
    calls = calls and f"{{% for c in m.tool_calls %}}{calls}{{% endfor %}}"
    return (
        f"{tools}{{% for m in messages %}}<|start|>{{{{ m.role }}}}:{{{{ m.content }}}}{calls}"
        "<|end|>{% endfor %}"
        f"{{% if add_generation_prompt %}}<|start|>assistant:{prompt}{{% endif %}}"
    )


class Family(NamedTuple):
    """`special` and `added` are its tokens. It writes `CALLS` as `reply`."""

    template: str | None
    reply: str
    special: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    kind: str = "byte-level"


_JSON = "{{ c.function | tojson }}"
_THINKS = "{% if enable_thinking is false %}<think></think>{% else %}<think> {% endif %}"
FAMILIES = {
    "qwen3": Family(
        _template(
            "<tool_call>", _JSON, "{% if enable_thinking is false %}<think></think>{% endif %}"
        ),
        f"<think>\nhm\n</think>\n\n<tool_call>\n{_FIRST}\n</tool_call>\n<tool_call>\n{_SECOND}\n</tool_call>",
        added=("<tool_call>", "</tool_call>", "<think>", "</think>"),
    ),
    "qwen3.5": Family(
        _template("<tool_call><function=", _JSON, _THINKS),
        'hm\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\na "}é\n</parameter>\n'
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=get-time>\n</function>\n</tool_call>",
        special=("<think>", "</think>"),
        added=("<tool_call>", "</tool_call>"),
    ),
    "falcon-h1": Family(
        _template("<tool_call>"),
        "<tool_call>\n{'arguments': {'city': 'a \"}é', 'days': 2}, 'name': 'weather'}\n"
        '</tool_call>\n<tool_call>\n{"arguments": {}, "name": "get-time"}\n</tool_call>',
    ),
    "llama3": Family(
        _template(
            '"parameters": ',
            "{% if loop.length > 1 %}{{ raise_exception('one call') }}{% endif %}" + _JSON,
        ),
        f"<|python_tag|>{_FIRST}; {_SECOND}".replace("arguments", "parameters"),
        special=("<|python_tag|>",),
    ),
    "nemotron": Family(
        _template("<TOOLCALL>", _JSON, _THINKS), f"hm\n</think>\n\n<TOOLCALL>{_LIST}</TOOLCALL>\n"
    ),
    "granite3": Family(_template("<|tool_call|>"), f"<|tool_call|>{_LIST}", ("<|tool_call|>",)),
    "jamba": Family(
        _template("<tool_calls>", _JSON),
        f"<tool_calls>\n[\n    {_FIRST},\n    {_SECOND}\n]\n</tool_calls>",
        special=("<tool_calls>", "</tool_calls>"),
        kind="prepend",
    ),
    "lfm2": Family(
        _template("List of tools: "),
        "<|tool_call_start|>[weather(city='a \"}é', days=2), get-time()]<|tool_call_end|>",
        special=("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "phi4": Family(
        _template().replace(
            "<|end|>", "{% if m['tools'] %}<|tool|>{{ m['tools'] }}<|/tool|>{% endif %}<|end|>"
        ),
        f"<|tool_call|>{_LIST}<|/tool_call|>",
        added=("<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>"),
    ),
    "described": Family(
        _template(), f"<tool_call>{_FIRST}</tool_call><tool_call>{_SECOND}</tool_call>"
    ),
    "no-template": Family(None, f" {_LIST}", kind="sentencepiece"),
}


def tokenizer_of(name):
    family = FAMILIES[name]
    backend = KINDS[family.kind]()
    backend.add_special_tokens(list(family.special))
    backend.add_tokens([AddedToken(text, normalized=False) for text in family.added])
    tokenizer = SubwordTokenizer(backend, backend.token_to_id("<|end|>"))
    tokenizer.template = family.template and ChatTemplate(family.template)
    return tokenizer


def model_of(name):
    tokenizer = tokenizer_of(name)
    spec = micro_spec("transformer", vocab_size=tokenizer.size)
    return Model(random_model(spec, 0).network, tokenizer)
