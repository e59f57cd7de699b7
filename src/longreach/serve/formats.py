"""How each family writes a call of a tool, and which way a model's template teaches."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from longreach.text import Tokenizer

THINK, END_THINK = "<think>", "</think>"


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


def call_format(tokenizer: Tokenizer) -> CallFormat:
    if template := tokenizer.template:
        source = template.tool_source or template.source
        # Phi's template has no variable for tools, and takes them from the system message.
        for known in _FORMATS if template.knows_tools else [PHI]:
            if any(sign in source for sign in known.signs):
                return known
    return DESCRIBED


def thinks(tokenizer: Tokenizer) -> bool:
    """Whether the template knows of thoughts."""
    return bool(tokenizer.template and THINK[1:] in tokenizer.template.source)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
