"""A conversation with its options, checked; and its text, by a template or as a transcript."""

import json
import secrets
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal

from longreach.errors import LongreachError, unknown
from longreach.text.special import SpecialTokens
from longreach.text.template import ChatTemplate, Rendering

ROLES = ("system", "user", "assistant", "tool")
PLAIN_STOPS = tuple(f"\n{role.title()}:" for role in ROLES)
# A template that opens a reply with a tag for thoughts drops it once the reply is history. So the
# next turn shares a prompt only up to its opening, which lies within this many tokens of its end.
OPENING_TOKENS = 33
# Shows where a place in a message ends up. No text has it, and no filter alters digits.
_MARK = str(10**23 + secrets.randbelow(9 * 10**23))


@dataclass(frozen=True)
class Chat:
    """`ending` is the opening of a reply, nothing, or the last message left open."""

    messages: list[dict[str, Any]]
    variables: dict[str, Any]
    ending: Literal["reply", "closed", "open"]

    @classmethod
    def of(
        cls, messages: Sequence[Mapping[str, Any]], reply: bool, options: Mapping[str, Any]
    ) -> "Chat":
        """`options` are those of transformers' `apply_chat_template`. None counts as not given."""
        variables = _variables(options)
        prompted = _switch(variables, "add_generation_prompt")
        continued = _switch(variables, "continue_final_message")
        if prompted and (continued or not reply):
            other = "continue_final_message" if continued else "reply=False"
            raise LongreachError(f"add_generation_prompt contradicts {other}")
        checked = _checked_messages(messages)
        if continued:
            return cls(checked, variables, "open")
        return cls(checked, variables, "reply" if reply and prompted is not False else "closed")

    def render(
        self, template: ChatTemplate | None, named: Mapping[str, str], enough: int | None = None
    ) -> Rendering:
        """`named` spells the special tokens by role."""
        self._refuse_ignored(template)
        if template is None:
            return self._transcript()
        given = {**named, **self.variables, "add_generation_prompt": self.ending == "reply"}
        if self.ending != "open":
            return template.render(given | {"messages": self.messages}, enough)
        # The space shows whether the template trims the message.
        *earlier, last = self.messages
        tail = f"{_MARK[::-1]} "
        last = last | {"content": last["content"] + tail}
        text = template.render(given | {"messages": [*earlier, last]}).text
        begun, found, rest = text.rpartition(tail.strip())
        if not found:
            raise LongreachError("the chat template drops the message that is to be continued")
        return Rendering(begun if rest.startswith(" ") else begun.rstrip())

    def render_quoting(
        self, template: ChatTemplate, named: Mapping[str, str], specials: SpecialTokens
    ) -> Rendering | None:
        """The text with its `quoted` places, or None if no message spells a special token."""
        data = [self.messages, self.variables]
        marked = _map_strings(data, lambda text: specials.marked(text, _MARK))
        if marked == data:
            return None
        whole = replace(self, messages=marked[0], variables=marked[1]).render(template, named)
        pieces = whole.text.split(_MARK)
        quoted = list(accumulate(map(len, pieces[:-1])))
        marks = [place + count * len(_MARK) for count, place in enumerate(quoted)]
        unmarked = whole.moved("".join(pieces), lambda at: at - len(_MARK) * bisect_left(marks, at))
        return unmarked._replace(quoted=quoted)

    def _refuse_ignored(self, template: ChatTemplate | None) -> None:
        lacks = "the model's chat template" if template else "a model without a chat template"
        for name, value in self.variables.items():
            if value != [] and not (template and template.reads(name)):
                raise LongreachError(f"{lacks} has no use for {name!r:.80}")
        calls = [index for index, message in enumerate(self.messages) if "tool_calls" in message]
        if calls and not (template and template.knows_tool_calls):
            raise LongreachError(f"message {calls[0]}: {lacks} cannot write tool calls")

    def _transcript(self) -> Rendering:
        """`User: …` and `Assistant: …` lines. The next role's name is what ends a reply."""
        names = [f"{message['role'].title()}:" for message in self.messages]
        lines = [
            f"{name} {message['content'].removeprefix(' ')}\n"
            for name, message in zip(names, self.messages, strict=True)
        ]
        names.append("Assistant:" * (self.ending == "reply"))
        starts = [0, *accumulate(map(len, lines))]
        tagged = [
            (starts[index] + len(names[index]), starts[index + 1] + len(names[index + 1]))
            for index, message in enumerate(self.messages)
            if message["role"] == "assistant"
        ]
        text = "".join(lines) + names[-1]
        return Rendering(text[:-1]) if self.ending == "open" else Rendering(text, tagged=tagged)


def _variables(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    extra = given.pop("chat_template_kwargs", {})
    if not isinstance(extra, Mapping) or not all(isinstance(name, str) for name in extra):
        raise LongreachError("chat_template_kwargs must map names to values")
    if repeated := extra.keys() & {*given, "messages"}:
        raise LongreachError(f"{min(repeated)} is given twice, once in chat_template_kwargs")
    given |= {name: value for name, value in extra.items() if value is not None}
    for name in given.keys() & {"tools", "documents"}:
        if not _is_list_of_mappings(given[name]):
            raise LongreachError(f"{name} must be a list of JSON objects")
        given[name] = list(given[name])
    return given


def _switch(variables: dict[str, Any], name: str) -> bool | None:
    if not isinstance(value := variables.pop(name, None), bool | None):
        raise LongreachError(f"{name} must be true or false, got {value!r:.60}")
    return value


def _checked_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise LongreachError("a conversation is a list of at least one message")
    checked = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise LongreachError(f"message {index} must be a mapping with a role and content")
        try:
            checked.append(_checked_message(message))
        except LongreachError as error:
            raise LongreachError(f"message {index}: {error}") from None
    return checked


def _checked_message(message: Mapping[str, Any]) -> dict[str, Any]:
    """A known `role`, and `content` as one string. OpenAI's spellings are taken."""
    role = "system" if message.get("role") == "developer" else message.get("role")
    if role not in ROLES:
        raise unknown("role", role, ROLES)
    content = message.get("content")
    if content is None and role == "assistant":
        content = ""
    if isinstance(content, list):
        parts = [
            p.get("text", p.get("refusal")) if isinstance(p, Mapping) else None for p in content
        ]
        texts = [part for part in parts if isinstance(part, str)]
        content = "".join(texts) if len(texts) == len(parts) else None
    if not isinstance(content, str):
        raise LongreachError("content must be text, or a list of text parts")
    # Templates ask whether a key is there, where clients and tables give every key.
    checked = {key: value for key, value in message.items() if value is not None}
    if calls := checked.pop("tool_calls", None):
        if role != "assistant" or not _is_list_of_mappings(calls):
            raise LongreachError("tool_calls must be a list of objects, in an assistant's message")
        checked["tool_calls"] = [_checked_call(call) for call in calls]
    return checked | {"role": role, "content": content}


def _checked_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """Templates want the arguments as an object, and OpenAI's clients send them as JSON text."""
    function = call.get("function", call)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise LongreachError("a tool call needs a function with a name")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise LongreachError(f"the arguments of {function['name']!r:.80} are not a JSON object")
    parsed = {**function, "arguments": arguments}
    return parsed if function is call else {**call, "function": parsed}


def _is_list_of_mappings(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value)


def _map_strings(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, str):
        return change(data)
    if isinstance(data, Mapping):
        return {_map_strings(k, change): _map_strings(v, change) for k, v in data.items()}
    if isinstance(data, list | tuple):
        items = [_map_strings(item, change) for item in data]
        return tuple(items) if isinstance(data, tuple) else items
    return data
