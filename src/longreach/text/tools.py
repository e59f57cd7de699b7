"""How each family writes a call of a tool, and tools in a conversation whose template lacks them.

Serving and training both go through `ToolWriter`, so a model is tuned on the prompts it will get.
"""

import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from longreach.errors import LongreachError
from longreach.text.chat import Chat
from longreach.text.template import ChatTemplate, Rendering
from longreach.text.tokenizer import Tokenizer

Json = dict[str, Any]

# A small model copies its example, so that names a real tool. After a result it repeats its call,
# unless it has to begin with words. A larger one can go on from those to its next call.
_DESCRIPTION = """You can call these functions:
{tools}

Never guess what a function can tell you. Call it, by starting your reply with <tool_call>:
<tool_call>[{{"name": {name}, "arguments": {{{arguments}}}}}]</tool_call>"""
_AFTER_RESULTS = "Begin by telling me what this means for my request, in a sentence."


@dataclass(frozen=True)
class CallFormat:
    """Calls stand between `opening` and `closing`, each alone or all `listed` in brackets.

    A template that holds one of `signs` teaches the format. A reply may also open its calls with
    one of `variants`, or if it is `bare` begin with them. The body of a call is read alike in every
    format: JSON, Python or XML.
    """

    name: str
    signs: tuple[str, ...]
    opening: str
    closing: str = ""
    listed: bool = True
    padding: str = ""
    variants: tuple[str, ...] = ()
    bare: bool = False
    key: str = "arguments"
    pythonic: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opening, self.closing, *self.variants)))

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Earlier calls as the model wrote them, for a template that cannot."""
        bodies = [self._body(call["name"], call["arguments"]) for call in calls]
        groups = [f"[{', '.join(bodies)}]"] if self.listed else bodies
        return "\n".join(self.padding.join([self.opening, text, self.closing]) for text in groups)

    def _body(self, name: str, arguments: Mapping[str, Any]) -> str:
        if not self.pythonic:
            return as_json({"name": name, self.key: arguments})
        values = (as_json(v) if isinstance(v, str) else repr(v) for v in arguments.values())
        return f"{name}({', '.join(map('{}={}'.format, arguments, values))})"


# Qwen 2 to 3.5, Granite 4, Falcon-H1, Nemotron 3 and Jamba 2.
HERMES = CallFormat(
    "Hermes", ("<tool_call>",), "<tool_call>", "</tool_call>", listed=False, padding="\n"
)
LFM2 = CallFormat(
    "LFM2",
    ("<|tool_call_start|>", "List of tools: "),
    "<|tool_call_start|>",
    "<|tool_call_end|>",
    pythonic=True,
)
PHI = CallFormat(
    "Phi-4", ("<|/tool|>",), "<|tool_call|>", "<|/tool_call|>", variants=("functools",), bare=True
)
LLAMA = CallFormat(
    "Llama 3",
    ('"parameters": ',),
    "",
    listed=False,
    variants=("<|python_tag|>",),
    bare=True,
    key="parameters",
)
_FORMATS = (
    HERMES,
    CallFormat("Nemotron", ("<TOOLCALL>",), "<TOOLCALL>", "</TOOLCALL>"),
    CallFormat("Jamba", ("<tool_calls>",), "<tool_calls>", "</tool_calls>", padding="\n"),
    LFM2,
    PHI,
    CallFormat("Granite 3", ("<|tool_call|>",), "<|tool_call|>", variants=("<tool_call>",)),
    LLAMA,
)
# What the system message teaches a model whose template teaches none of those.
DESCRIBED = CallFormat("described", (), "<tool_call>", "</tool_call>", bare=True)


class ToolWriter:
    """Render what `written` returns, and pass that through `revealed` before encoding it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        template = tokenizer.template
        self.format = _call_format(template)
        self._native_calls = self.format is not DESCRIBED and bool(
            template and template.knows_tool_calls
        )
        # A special token spelled in a message stays text. So in the calls that are written here,
        # a secret of the same length stands for each marker until the template has run.
        self._secrets = {
            marker: secrets.token_hex(len(marker))[: len(marker)]
            for marker in (self.format.opening, self.format.closing)
            if tokenizer.spells_special(marker) and template and not self._native_calls
        }

    def written(self, chat: Chat) -> Chat:
        """Whatever the template cannot say of tools and calls is written into the messages."""
        messages, variables, tools = chat.messages, chat.variables, chat.variables.get("tools")
        called = any("tool_calls" in message for message in messages)
        if called and self.format is LLAMA:
            messages = list(_one_call_a_turn(messages))
        if (called or tools) and self.format is DESCRIBED:
            messages = list(_results_from_the_user(messages))
        if called and not self._native_calls:
            messages = [self._with_written_calls(message) for message in messages]
        if tools and self.format in (DESCRIBED, PHI):
            absent = messages[0]["role"] != "system"
            system, *rest = [{"role": "system", "content": ""}] * absent + messages
            functions = [_shown(tool) for tool in tools]
            if self.format is PHI:
                system = system | {"tools": as_json(functions)}
            else:
                description = _description(functions)
                system = system | {"content": f"{system['content']}\n\n{description}".lstrip()}
            messages = [system, *rest]
            variables = {name: value for name, value in variables.items() if name != "tools"}
        return replace(chat, messages=messages, variables=variables)

    def revealed(self, rendering: Rendering) -> Rendering:
        for marker, secret in self._secrets.items():
            rendering = rendering._replace(text=rendering.text.replace(secret, marker))
        return rendering

    def _with_written_calls(self, message: Json) -> Json:
        if "tool_calls" not in message:
            return message
        form, hidden = self.format, self._secrets
        form = replace(
            form,
            opening=hidden.get(form.opening, form.opening),
            closing=hidden.get(form.closing, form.closing),
        )
        calls = form.write([call.get("function", call) for call in message["tool_calls"]])
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": f"{message['content']}\n{calls}".lstrip("\n")}


def _call_format(template: ChatTemplate | None) -> CallFormat:
    if template:
        source = template.tool_source or template.source
        # Phi's template has no variable for tools, and takes them from the system message.
        for known in _FORMATS if template.knows_tools else [PHI]:
            if any(sign in source for sign in known.signs):
                return known
    return DESCRIBED


def _shown(tool: Mapping[str, Any]) -> Json:
    function = tool.get("function", tool)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise LongreachError("a tool needs a function with a name")
    return {key: value for key, value in function.items() if key != "strict"}


def _description(functions: Sequence[Json]) -> str:
    match functions[0]:
        case {"parameters": {"required": list(keys)}}:
            arguments = ", ".join(f"{as_json(key)}: ..." for key in keys)
        case _:
            arguments = ""
    tools, name = "\n".join(map(as_json, functions)), as_json(functions[0]["name"])
    return _DESCRIPTION.format(tools=tools, name=name, arguments=arguments)


def _results_from_the_user(messages: Sequence[Json]) -> Iterator[Json]:
    names: dict[str, str] = {}
    for role, run in groupby(messages, lambda message: message["role"]):
        if role == "tool":
            results = [
                f"{names.get(m.get('tool_call_id', ''), 'The call')} returned: {m['content']}"
                for m in run
            ]
            yield {"role": "user", "content": "\n\n".join([*results, _AFTER_RESULTS])}
            continue
        for message in run:
            for call in message.get("tool_calls", ()):
                names[str(call.get("id"))] = call.get("function", call)["name"]
            yield message


def _one_call_a_turn(messages: Sequence[Json]) -> Iterator[Json]:
    """Llama's template refuses parallel calls, so each gets a turn, followed by its result."""
    waiting: list[Json] = []
    for message in messages:
        if message["role"] != "tool":
            yield from waiting
            waiting = [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())]
        elif waiting:
            ids = [turn["tool_calls"][0].get("id") for turn in waiting[:128]]
            answered = message.get("tool_call_id")
            yield waiting.pop(ids.index(answered) if answered in ids else 0)
        if "tool_calls" not in message:
            yield message
    yield from waiting


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
