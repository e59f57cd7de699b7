"""Conversations as text: a checkpoint's template in jinja's sandbox, or a plain transcript."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from longreach.errors import LongreachError, unknown

ROLES = ("system", "user", "assistant", "tool")
PLAIN_STOPS = tuple(f"\n{role.title()}:" for role in ROLES)


@dataclass(frozen=True)
class ChatTemplate:
    """A jinja template with the functions and filters that transformers gives one."""

    source: str

    def render(self, variables: Mapping[str, Any], reply: bool) -> str:
        given = {"tools": None, "documents": None, **variables, "add_generation_prompt": reply}
        try:
            return _compiled(self.source).render(given)
        except LongreachError:
            raise
        # A template is a program from the checkpoint, and can fail in any way.
        except Exception as error:
            raise LongreachError(
                f"the model's chat template failed: {type(error).__name__}: {error}"
            ) from None


def checked_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Messages with a known `role`, and `content` as one string. OpenAI's spellings are taken."""
    if not isinstance(messages, list | tuple) or not messages:
        raise LongreachError("a conversation is a list of at least one message")
    checked = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise LongreachError(f"message {index} must be a mapping with a role and content")
        role = "system" if message.get("role") == "developer" else message.get("role")
        if role not in ROLES:
            raise LongreachError(f"message {index}: {unknown('role', role, ROLES)}")
        content = message.get("content")
        if content is None and role == "assistant":
            content = ""
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise LongreachError(f"message {index}: content must be text, or a list of text parts")
        checked.append({**message, "role": role, "content": content})
    return checked


def plain_transcript(messages: Sequence[Mapping[str, Any]], reply: bool) -> str:
    """`User: …` and `Assistant: …` lines, for a model without a template."""
    lines = [f"{m['role'].title()}: {m['content'].removeprefix(' ')}\n" for m in messages]
    return "".join(lines) + "Assistant:" * reply


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for trainers, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise LongreachError(f"the model's chat template refuses this conversation: {message}")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """jinja's own filter would escape HTML and sort keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=16)
def _compiled(source: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox.from_string(source)
