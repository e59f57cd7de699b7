"""Reads a reply as it is written, and parts it into thoughts, content and calls of tools.

The reader is one generator, which yields whenever it needs more text. So a reply is read alike
however it is cut into pieces, and what has been handed out is never taken back. Whatever turns out
not to be a call of an offered tool stays in the content.
"""

import ast
import json
import re
import secrets
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from longreach.serve.protocol import Json
from longreach.text.tools import as_json

THINK, END_THINK = "<think>", "</think>"

T = TypeVar("T")
Reading = Generator[None, None, T]

_SPACE = re.compile(r"\s*")
_BRACE = re.compile(r"[{}]")
_HEAD = re.compile(
    r'\{\s*(?:"type":\s*"function",\s*)?"name"\s*:\s*("(?:\\.|[^"\\])*")\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
# What matters outside a string, and inside each kind.
_SIGNIFICANT = {quote: re.compile(rf"[\\{quote}]") for quote in "\"'"}
_SIGNIFICANT[""] = re.compile(r"""[][(){}"'<]""")
_PYTHON = re.compile(
    r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|\b([\w-]+)\s*=|\b(true|false|null)\b""", re.DOTALL
)
_TYPES = {
    type(None): {"null"}, bool: {"boolean"}, int: {"integer", "number"}, float: {"number"},
    str: {"string"}, list: {"array"}, dict: {"object"},
}  # fmt: skip


@dataclass(frozen=True)
class Expected:
    """What a reply may hold. `tools` maps the names that may be called to their schemas.

    Calls follow one of `openings`, or begin the answer with one of `bare`. Unless they may come
    `anywhere`, an answer that begins otherwise has none. Without `content`, other text is the start
    of a call that was cut short.
    """

    thoughts: Literal["none", "optional", "open"] = "none"
    tools: Mapping[str, Json] = field(default_factory=dict)
    openings: tuple[str, ...] = ()
    closing: str = ""
    bare: tuple[str, ...] = ()
    anywhere: bool = True
    parallel: bool = True
    content: bool = True


class MessageParser:
    """`calls` counts those begun. It is `full` after its one call, if no more are allowed."""

    def __init__(self, expected: Expected) -> None:
        self._expected, self.calls, self.full = expected, 0, False
        self._text, self._at, self._ended = "", 0, False
        self._delta: Json = {}
        self._reader = self._message()

    def feed(self, text: str, last: bool) -> None:
        self._text, self._ended = self._text + text, last
        next(self._reader, None)

    def take(self) -> Json:
        """What is new since the last time, as the delta of a chunk."""
        delta, self._delta = self._delta, {}
        return delta

    def _message(self) -> Reading[None]:
        expected = self._expected
        if expected.thoughts == "open" or (
            expected.thoughts == "optional" and (yield from self._skip(THINK))
        ):
            yield from self._skip_space()
            yield from self._until([END_THINK], self._add_thought)
            yield from self._skip_space()
        start = self._at
        if (yield from self._peek(*expected.bare)) or (yield from self._skip(*expected.openings)):
            self._at = self._at if (yield from self._calls()) else start
        openings = expected.openings if expected.anywhere else ()
        while not self.full and (passed := (yield from self._until(openings, self._add_content))):
            if not (yield from self._calls()):
                self._add_content(passed)

    def _calls(self) -> Reading[bool]:
        """Read a run of calls with its closing marker, or if there is none nothing."""
        before, end = self.calls, self._at
        yield from self._skip("[")
        while (yield from self._call()):
            if not self._expected.parallel:
                self.full = True
                return True
            end = self._at
            yield from self._skip(",", ";")
        self._at = end
        if self.calls == before:
            return False
        yield from self._skip("]")
        yield from self._skip(*filter(None, [self._expected.closing]))
        end = self._at
        yield from self._skip_space()
        if self._at < len(self._text):
            self._at = end
        return True

    def _call(self) -> Reading[bool]:
        if (yield from self._peek("{")):
            return (yield from self._json_call())
        names = self._expected.tools
        heads = {head: name for name in names for head in (f"<function={name}>", f"{name}(")}
        if not (head := (yield from self._skip(*heads))):
            return False
        if head.endswith(">"):
            self._open_call(heads[head])
            yield from self._xml_arguments(names[heads[head]])
            return True
        pieces: list[str] = []
        closed = yield from self._brackets(1, pieces.append)
        return closed and self._whole_call(heads[head], _literal(f"{{{''.join(pieces)[:-1]}}}"))

    def _json_call(self) -> Reading[bool]:
        """Arguments that follow their name are passed on as they come."""
        yield from self._skip_space()
        while not (self._ended or _BRACE.search(self._text, self._at + 1)):
            yield
        head = _HEAD.match(self._text, self._at)
        if head and (name := _literal(head[1])) in self._expected.tools:
            self._at = head.end()
            self._open_call(name)
            yield from self._brackets(0, self._add_arguments)
            if (yield from self._skip("}", ",")) == ",":
                yield from self._brackets(1, lambda text: None)
            return True
        pieces: list[str] = []
        yield from self._brackets(0, pieces.append)
        if not isinstance(call := _literal("".join(pieces)), dict):
            return False
        arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
        arguments = _literal(arguments) if isinstance(arguments, str) else arguments
        return self._whole_call(call.get("name"), arguments)

    def _xml_arguments(self, schema: Json) -> Reading[None]:
        """`<parameter=NAME>`s hold bare values, so only the schema tells 7 from "7"."""
        ends, separator = ["\n</parameter>", "</parameter>"], ""
        self._add_arguments("{")
        while (yield from self._skip("<parameter=")):
            pieces: list[str] = []
            yield from self._until([">"], pieces.append)
            name, pieces = "".join(pieces), []
            yield from self._skip("\n", spaced=False)
            self._add_arguments(f"{separator}{as_json(name)}: ")
            types, separator = _types(_member(schema, "properties", name), schema), ", "
            if types == {"string"}:
                self._add_arguments('"')
                escaped = lambda text: self._add_arguments(as_json(text)[1:-1])  # noqa: E731
                if (yield from self._until(ends, escaped, spaced=False)):
                    self._add_arguments('"')
            elif (yield from self._until(ends, pieces.append, spaced=False)):
                self._add_arguments(as_json(_typed("".join(pieces), types)))
        if (yield from self._skip("</function>")):
            self._add_arguments("}")

    def _peek(self, *markers: str, spaced: bool = True) -> Reading[str]:
        """The marker that comes next, after any white space if `spaced`; or else nothing."""
        while markers:
            at = self._after_space() if spaced else self._at
            for marker in markers:
                if self._text.startswith(marker, at):
                    return marker
            rest = self._text[at : at + max(map(len, markers))]
            if self._ended or not any(marker.startswith(rest) for marker in markers):
                break
            yield
        return ""

    def _skip(self, *markers: str, spaced: bool = True) -> Reading[str]:
        if marker := (yield from self._peek(*markers, spaced=spaced)):
            self._at = self._text.index(marker, self._at) + len(marker)
        return marker

    def _skip_space(self) -> Reading[None]:
        while self._after_space() == len(self._text) and not self._ended:
            yield
        self._at = self._after_space()

    def _after_space(self) -> int:
        return _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]

    def _until(
        self, markers: Sequence[str], add: Callable[[str], None], spaced: bool = True
    ) -> Reading[str]:
        """Pass on the text up to the first marker, or to the end.

        Returns the marker, and if `spaced` the white space before it, which is not passed on.
        """
        while True:
            rest = self._text[self._at :]
            found = [(at, marker) for marker in markers if (at := rest.find(marker)) >= 0]
            end, marker = min(found) if found else (len(rest), "")
            if not (marker or self._ended):
                end -= max((_begun(rest, marker) for marker in markers), default=0)
            trimmed = spaced and markers and (marker or not self._ended)
            if text := rest[:end].rstrip() if trimmed else rest[:end]:
                add(text)
            if marker or self._ended:
                self._at += end + len(marker)
                return rest[len(text) : end + len(marker)]
            self._at += len(text)
            yield

    def _brackets(self, depth: int, add: Callable[[str], None]) -> Reading[bool]:
        """Pass on text until all brackets have closed. False if a tag or the end comes first."""
        quote, at, closed = "", self._at, None
        while True:
            while closed is None and (match := _SIGNIFICANT[quote].search(self._text, at)):
                letter, at = match[0], match.end()
                if letter == "\\":
                    at += 1
                elif letter in "\"'":
                    quote = "" if quote else letter
                elif letter == "<":
                    at, closed = at - 1, False
                elif not (depth := depth + (1 if letter in "[({" else -1)):
                    closed = True
            if closed is None:
                at = max(at, len(self._text))
            if text := self._text[self._at : at]:
                self._at += len(text)
                add(text)
            if closed is not None or self._ended:
                return bool(closed)
            yield

    def _add_thought(self, text: str) -> None:
        self._delta["reasoning_content"] = self._delta.get("reasoning_content", "") + text

    def _add_content(self, text: str) -> None:
        if self._expected.content:
            self._delta["content"] = self._delta.get("content", "") + text

    def _open_call(self, name: str) -> None:
        call = {"index": self.calls, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
        call["function"] = {"name": name, "arguments": ""}
        self._delta.setdefault("tool_calls", []).append(call)
        self.calls += 1

    def _add_arguments(self, text: str) -> None:
        continued = {"index": self.calls - 1, "function": {"arguments": ""}}
        self._delta.setdefault("tool_calls", [continued])[-1]["function"]["arguments"] += text

    def _whole_call(self, name: object, arguments: object) -> bool:
        if not (isinstance(name, str) and name in self._expected.tools):
            return False
        if isinstance(arguments, dict):
            self._open_call(name)
            self._add_arguments(as_json(arguments))
        return isinstance(arguments, dict)


def _begun(text: str, marker: str) -> int:
    """How much of the marker's start ends the text."""
    if marker[0] not in text[-len(marker) :]:
        return 0
    return next((n for n in range(len(marker) - 1, 0, -1) if text.endswith(marker[:n])), 0)


def _literal(text: str) -> Any:
    """The value that JSON or Python spells, with `key=` for `"key":`; or else `...`."""

    def as_python(match: re.Match[str]) -> str:
        string, key, word = match.groups()
        if string:
            return string.replace("\n", r"\n")
        return f"{key!r}:" if key else repr(json.loads(word))

    for read in (json.loads, lambda text: ast.literal_eval(_PYTHON.sub(as_python, text).strip())):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(read(text), allow_nan=False))
    return ...


def _typed(text: str, types: set[str]) -> object:
    """The value that `text` spells, unless it is better read as a string."""
    value = _literal(text)
    if value is ... or ("string" in types and not _TYPES[type(value)] & (types - {"string"})):
        return text
    return value


def _types(schema: object, root: Json, depth: int = 4) -> set[str]:
    """The JSON types that a schema names. It is a client's, and may be anything."""
    if not isinstance(schema, dict) or not depth:
        return set()

    def listed(key: str) -> list[Any]:
        found = schema.get(key, [])
        return found if isinstance(found, list) else [found]

    types = {name for name in listed("type") if isinstance(name, str)}
    types = types.union(*(_TYPES[type(value)] for value in listed("enum") + listed("const")))
    referred = [_member(root, *str(ref).split("/")[1:]) for ref in listed("$ref")]
    parts = (referred + listed("anyOf") + listed("oneOf") + listed("allOf"))[:8]
    return types.union(*(_types(part, root, depth - 1) for part in parts))


def _member(data: object, *path: str) -> object:
    for key in path:
        data = data.get(key) if isinstance(data, dict) else None
    return data
