"""The tools that a chat offers, and the grammar that holds a reply to them or to a schema."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from longreach.engine.grammar import with_spacing
from longreach.serve.parsing import END_THINK, THINK, Expected
from longreach.serve.protocol import ApiError, Json, MessagesBody
from longreach.text import Tokenizer
from longreach.text.tools import CallFormat, as_json

_NAME = re.compile(r"[\w.:/-]{1,128}")
_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


@dataclass(frozen=True)
class Offer:
    """The prompt shows the `tools`, and the reply may call those that `schemas` names.

    If the reply is `constrained`, the arguments of those in `exact` fit their schemas.
    """

    tools: Sequence[Json]
    schemas: dict[str, Json]
    exact: frozenset[str] = frozenset()
    constrained: bool = False
    required: bool = False
    single: bool = False

    @classmethod
    def of(cls, body: MessagesBody) -> "Offer":
        schemas, strict = {}, set()
        for index, tool in enumerate(body.tools):
            name = _name(tool, place := f"tools[{index}]")
            schema = tool["function"].get("parameters") or {"properties": {}}
            if not isinstance(schema, dict) or schema.get("type", "object") != "object":
                raise ApiError(400, f"{place}: parameters must be the schema of an object", place)
            if name in schemas:
                raise ApiError(400, f"{place}: two tools have the name {name!r}", place)
            schemas[name] = schema
            if tool["function"].get("strict"):
                strict.add(name)
        match body.tool_choice:
            case "none":
                return cls([], {})
            case "auto" | "required" as mode:
                chosen = list(schemas)
            case {"type": "function"}:
                mode, chosen = "named", [_name(body.tool_choice, "tool_choice")]
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
                chosen = [_name(tool, "tool_choice") for tool in allowed]
            case _:
                message = "tool_choice must be none, auto, required, a function or allowed_tools"
                raise ApiError(400, message, "tool_choice")
        required = mode != "auto"
        if missing := [name for name in chosen if name not in schemas]:
            raise ApiError(400, f"tool_choice: {missing[0]!r} is not in tools", "tool_choice")
        if required and not chosen:
            raise ApiError(400, "tool_choice requires a call, but has no tool", "tool_choice")
        exact = frozenset(chosen) if required else frozenset(chosen) & strict
        constrained = bool(exact) or 0 < len(chosen) < len(schemas)
        offered = {name: schemas[name] for name in chosen}
        return cls(body.tools, offered, exact, constrained, required, mode == "named")


def _name(tool: object, place: str) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}} if _NAME.fullmatch(name):
            return name
    shape = '{"type": "function", "function": {"name": NAME}}'
    message = f"{place} must be {shape}, where NAME has up to 128 letters, digits and _.:/-"
    raise ApiError(400, message, place)


class GrammarWriter:
    """Writes llguidance's Lark for one model. Every format gets its arguments as JSON."""

    def __init__(self, tokenizer: Tokenizer, calls: CallFormat) -> None:
        added = tokenizer.backend.get_added_tokens_decoder()
        self._added, self._format = {t.content: token for token, t in added.items()}, calls

    def write(
        self, expected: Expected, offer: Offer, schema: Json | None, words_first: bool
    ) -> str:
        """Any thoughts, and then calls or an answer, which is JSON if there is a `schema`.

        With `words_first`, a reply that may be text cannot open with a call.
        """
        opening = self._format.opening
        calls = f"{self._marker(opening)} calls"
        rules = {"SPACE": r"/[ \n]{1,6}/", "TEXT": "/(?s:.*)/", "SOME": "/(?s:.+)/"}
        if offer.schemas:
            rules |= self._calls(offer, expected.parallel)
        if offer.required:
            answer = f"SPACE? {calls}"
        elif schema is not None:
            rules["value"] = _json(schema)
            answer = f"SPACE? (value | {calls})" if offer.schemas else "SPACE? value"
        elif opening:
            rules |= self._text_before("prose", opening)
            answer = r"SPACE? /[^\s<\[{]/ " * words_first + "(prose calls | PROSE?)"
        else:
            answer = r"SPACE? calls | /\s*[^\s{](?s:.*)/"
        if expected.thoughts != "none":
            rules |= self._text_before("thought", END_THINK)
        start = {
            "none": "answer",
            "open": "thought answer",
            "optional": f"({self._marker(THINK)} thought)? answer",
        }[expected.thoughts]
        rules = {"start": start, "answer": answer} | rules
        return "".join(f"{name}: {rule}\n" for name, rule in rules.items())

    def _calls(self, offer: Offer, parallel: bool) -> dict[str, str]:
        """The rule `calls`, for all that follows the opening marker."""
        form, rules = self._format, {}
        for index, (name, schema) in enumerate(offer.schemas.items()):
            # Cut where JSON's own lexemes end, or an answer in JSON could not begin like a call.
            head = ["{", '"name"', ": ", as_json(name), ", ", as_json(form.key), ": "]
            arguments = _closed(schema) if name in offer.exact else {"type": "object"}
            rules[f"arguments{index}"] = _json(arguments)
            rules[f"call{index}"] = f'{" ".join(map(as_json, head))} arguments{index} "}}"'
        rules["call"] = " | ".join(f"call{index}" for index in range(len(offer.schemas)))
        opening, closing = self._marker(form.opening), self._marker(form.closing)
        end = f"SPACE? {closing}" if closing else ""
        if form.listed:
            more = '("," SPACE? call)*' * parallel
            return rules | {"calls": f'SPACE? "[" SPACE? call {more} SPACE? "]" {end}'}
        one, between = (f"SPACE? call {end}", f"SPACE? {opening}") if opening else ("call", '"; "')
        return rules | {"calls": f"{one} ({between} {one})* SPACE?" if parallel else one}

    def _text_before(self, name: str, marker: str) -> dict[str, str]:
        """The rule `name` is text and then `marker`. In capitals it is text that lacks it."""
        free = {name.upper(): f"SOME & ~(TEXT {as_json(marker)} TEXT)"}
        if marker in self._added:
            return free | {name: f"{name.upper()}? {self._marker(marker)}"}
        return free | {f"{name}[lazy]": f"TEXT {as_json(marker)}"}

    def _marker(self, text: str) -> str:
        return f"<[{self._added[text]}]>" if text in self._added else as_json(text) if text else ""


def _closed(schema: Json) -> Json:
    """A function takes only the arguments that it lists, unless its schema speaks of others."""
    properties, required = schema.get("properties"), schema.get("required", [])
    closed = (
        schema.keys() <= _PLAIN_OBJECT
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )
    return schema | {"type": "object"} | ({"additionalProperties": False} if closed else {})


def _json(schema: Json) -> str:
    return f"%json {json.dumps(with_spacing(schema))}"
