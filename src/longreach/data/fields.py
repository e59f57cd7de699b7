"""What a record holds, by the names of its fields: a text, or a conversation in a usual layout."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from longreach.data.files import first_surrogate
from longreach.data.records import MESSAGES, Located, Row
from longreach.errors import LongreachError
from longreach.text import Conversation

_TEXTS = ("content", "body", "document", "article")
_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS, _INPUTS = ("instruction", "prompt"), ("input", "context")
_REPLIES = ("completion", "output", "response")
_SYSTEM = ("system", "system_prompt")
_EXTRAS = (*_SYSTEM, "tools", "history", "chat_template_kwargs")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}

_log = logging.getLogger("longreach")

Fields = Mapping[str, Any]


class Dialogue(NamedTuple):
    """A conversation in a file. `taught` says of each reply whether the loss counts it."""

    place: str
    conversation: Conversation
    taught: list[bool]

    @property
    def text(self) -> str:
        """What the messages say, without a template's own words."""
        said = (m.get(key) for m in self.conversation.messages for key in ("content", "tool_calls"))
        return "\n".join(
            part if isinstance(part, str) else json.dumps(part, default=str)
            for part in said
            if part
        )


def contents(records: Iterable[Located], field: str | None) -> Iterator[tuple[str, str | Dialogue]]:
    """Each record's place and content. Without a `field`, the first record's fields decide."""
    reader = _Reader(field)
    for place, record in records:
        try:
            content = reader.content(place, record)
        except _Fault as fault:
            at, cause = fault.args
            raise LongreachError(f"{place}{f', field {at!r}' if at else ''}: {cause}") from None
        yield place, content


class _Fault(Exception):
    """Has the field at fault, if any, and the cause."""


class _Reader:
    def __init__(self, field: str | None) -> None:
        self._field, self._first = field, ""
        self._text: str | None = None
        self._said: set[str] = set()

    def content(self, place: str, record: Any) -> str | Dialogue:
        self._first = self._first or place
        if isinstance(record, list) and record and isinstance(record[0], Mapping):
            return _dialogue(place, _messages("", record), {})
        if not isinstance(record, Mapping):
            if self._field is not None:
                raise _Fault(None, f"no field {self._field!r}: the record is not an object")
            return _text(None, record)
        keys = self._named(self._field, record) if self._field else self._guessed(place, record)
        if isinstance(record, Row) and self._text is None:
            lists = {key: _decoded(key, record[key]) for key in keys if MESSAGES.match(record[key])}
            record = record | lists
        if len(keys) > 1:
            if all(isinstance(record[key], str) and not record[key].strip() for key in keys[:-1]):
                self._say(place, f"{_listed(keys[:-1])} gives an empty prompt, first here")
            return _dialogue(place, _exchange(keys, record), record)
        [key] = keys
        if _normal(key) in _MESSAGES or (self._field and _is_messages(record[key])):
            return _dialogue(place, _messages(key, record[key]), record)
        return _text(key, record[key])

    def _named(self, field: str, record: Fields) -> list[str]:
        names = [field] if _find(record, [field]) else field.split(",")
        if missing := [name for name in names if not _find(record, [name])]:
            raise _Fault(None, f"no field {missing[0]!r} among {_listed(record)}")
        return [name if name in record else _find(record, [name])[0] for name in names]

    def _guessed(self, place: str, record: Fields) -> list[str]:
        """One key for a text or a list of messages, or several for a prompt and its reply."""
        text = ["text"] if "text" in record else _find(record, ["text"])[:1]
        talk = _conversation_keys(record)
        keys = text or talk or _find(record, _TEXTS)
        if self._text is not None:
            if keys and self._text != "text" and not set(keys) & {*_find(record, [self._text])}:
                raise LongreachError(
                    f"{self._first}: no field {keys[0]!r}, which {place} has; name the one to read "
                    "with data.field or --field"
                )
            return self._named(self._text, record)
        if talk and not text:
            known = {*talk, *_find(record, _EXTRAS)}
            unread = [key for key, value in record.items() if key not in known and _is_prose(value)]
            if unread and len(talk) > 1:
                self._say(place, f"reading {_listed(talk)}, and not {_listed(unread)}")
            return talk
        if not text and _find(record, ["role"]):
            raise _Fault(None, "a lone message; a conversation is a record with 'messages'")
        keys = keys or _only_prose(record)
        if len(keys) != 1:
            raise _Fault(
                None,
                f"no field 'text' among {_listed(record)}; name the one to read with data.field or "
                "--field, or two for a prompt and its reply, as in question,answer",
            )
        if talk or not text:
            other = f"; data.field or --field {','.join(talk)} reads conversations" * bool(talk)
            self._say(place, f"reading the text from the field {keys[0]!r}{other}")
        self._text = _normal(keys[0]) if text else keys[0]
        return keys

    def _say(self, place: str, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            _log.warning("%s: %s", place, notice)


def _conversation_keys(record: Fields) -> list[str]:
    """Tables give every record every field, so one that is null counts as absent."""
    if lists := [key for key in _find(record, _MESSAGES) if record[key] is not None]:
        return lists[:1]
    prompts, replies = _find(record, _PROMPTS), _find(record, _REPLIES)
    if len(prompts) == len(replies) == 1:
        return [*prompts, *_find(record, _INPUTS), *replies]
    return _find(record, _MESSAGES)[:1]


def _only_prose(record: Fields) -> list[str]:
    """A record's one field besides numbers, unless that looks like an id, a name or an address."""
    keys = [key for key, value in record.items() if not isinstance(value, int | float)]
    return keys if all(_is_prose(record[k]) for k in keys) and not isinstance(record, Row) else []


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and re.search(r"[^!-~]", value) is not None


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value)


def _exchange(keys: list[str], record: Fields) -> list[dict[str, Any]]:
    """The last key has the reply. The others have the user's words, a paragraph each."""
    *asked, answered = keys
    messages: list[dict[str, Any]] = []
    for key in _find(record, ["history"]):  # Earlier pairs, in Alpaca's layout.
        for pair in _decoded(key, record[key]) or ():
            if not (isinstance(pair, list) and len(pair) == 2):
                raise _Fault(key, "expected pairs of a prompt and its reply")
            messages.append({"role": "user", "content": _text(key, pair[0])})
            messages.append({"role": "assistant", "content": _text(key, pair[1])})
    if len(asked) == 1 and _is_messages(record[asked[0]]):
        messages += [message | {"weight": 0} for message in _messages(asked[0], record[asked[0]])]
    else:
        parts = [_text(k, record[k]) for k in asked if k == asked[0] or record[k] is not None]
        messages.append({"role": "user", "content": "\n\n".join(filter(None, parts))})
    if _is_messages(record[answered]):
        return messages + _messages(answered, record[answered])
    return [*messages, {"role": "assistant", "content": _text(answered, record[answered])}]


def _messages(key: str, value: Any) -> list[dict[str, Any]]:
    """OpenAI's messages, from those or from ShareGPT's."""
    if not _is_messages(turns := _decoded(key, value)):
        raise _Fault(key, f"expected a list of messages, found {_described(turns)}")
    messages: list[dict[str, Any]] = []
    for turn in turns:
        message = {_normal(name): item for name, item in turn.items() if item is not None}
        role = str(message.pop("from", message.get("role", "")))
        message["role"] = _SHAREGPT_ROLES.get(role := _normal(role), role)
        if "value" in message:
            message["content"] = message.pop("value")
        if role == "function_call":
            calls = _decoded(key, message.pop("content", None))
            calls = [{"type": "function", "function": call} for call in _as_list(calls)]
            message |= {"role": "assistant", "tool_calls": calls}
        if "function_call" in message:  # OpenAI's older spelling.
            message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
        if not message["role"] or not message.keys() & {"content", "tool_calls"}:
            needed = "'role' and 'content', or 'from' and 'value'"
            raise _Fault(key, f"message {len(messages)} needs {needed}; it has {_listed(turn)}")
        messages.append(message)
    return messages


def _dialogue(place: str, messages: list[dict[str, Any]], record: Fields) -> Dialogue:
    extras = {_normal(key): record[key] for key in _find(record, _EXTRAS) if record[key]}
    for name in extras.keys() & _SYSTEM:
        system = {"role": "system", "content": _text(name, extras[name])}
        if not (messages and messages[0]["role"] == "system"):
            messages.insert(0, system)
        elif messages[0].get("content") != system["content"]:
            raise _Fault(name, "the messages have another system prompt")
    taught = []
    for message in messages:
        if (weight := message.pop("weight", 1)) not in (0, 1):
            raise _Fault(None, f"a message's weight must be 0 or 1, not {weight!r:.40}")
        if message["role"] == "assistant":
            taught.append(bool(weight and (message.get("content") or message.get("tool_calls"))))
    tools, variables = (_decoded(k, extras.get(k)) for k in ("tools", "chat_template_kwargs"))
    dialogue = Dialogue(place, Conversation(messages, tools or None, variables), taught)
    _text(None, dialogue.text)
    return dialogue


def _decoded(key: str, value: Any) -> Any:
    """A table keeps a list or an object as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value or "null", strict=False)
    except (ValueError, RecursionError):
        raise _Fault(key, f"expected a list or JSON text, found {_described(value)}") from None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(key: str | None, value: Any) -> str:
    if not isinstance(value, str):
        raise _Fault(key, f"expected text, found {_described(value)}")
    if first_surrogate(value) is not None:
        raise _Fault(key, "the text holds half of a surrogate pair")
    return value


def _described(value: Any) -> str:
    return "null" if value is None else f"{type(value).__name__} {value!r:.40}"


def _normal(name: str) -> str:
    return name.strip().lower()


def _find(record: Fields, names: Iterable[str]) -> list[str]:
    """The record's keys that spell any of `names`, in any case."""
    wanted = set(map(_normal, names))
    return [key for key in record if _normal(key) in wanted]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "(none)"
