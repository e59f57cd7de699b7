"""Which of a conversation's tokens the assistant wrote, for a loss on its turns alone.

Generation tags say so where a template has them. Otherwise a turn is what the template writes while
its loop is at an assistant's message, after the prompt for a reply and through the token that ends
a reply. That is read off the one rendering, so a template may rewrite earlier turns as it likes.
One that has no such loop must instead only ever append to its text, as the conversation grows.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from longreach.errors import LongreachError
from longreach.text.chat import Chat
from longreach.text.template import Rendering, Span
from longreach.text.tokenizer import Tokenizer, shared_length
from longreach.text.tools import DESCRIBED, ToolWriter

_PROBE = [{"role": role, "content": f"{role}'s words"} for role in ("user", "assistant") * 2]


class Conversation(NamedTuple):
    """`variables` go to the template."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    variables: Mapping[str, Any] | None = None


class Turns(NamedTuple):
    """A conversation's ids, and for each whether the assistant wrote it."""

    ids: list[int]
    assistant: np.ndarray


class _Headers(NamedTuple):
    """The prompt for a reply, and as much of it as also opens a turn in the history."""

    prompt: str
    history: str


class BadConversation(LongreachError):
    """`index` is the conversation's place in its batch."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


def encode_conversations(
    tokenizer: Tokenizer,
    conversations: Sequence[Conversation],
    *,
    special: bool = False,
    everything: bool = False,
) -> list[Turns]:
    """The ids that `encode_chat` gives with `reply=False`, tokenised on all cores, with masks.

    Tools and calls that the template cannot write are written as for serving. With `everything`,
    all tokens count as the assistant's.
    """
    template, writer, renderings, spans = tokenizer.template, ToolWriter(tokenizer), [], []
    # A template may teach a format that the server cannot read. Training keeps to that.
    has_own_format = template and template.knows_tools and writer.format is DESCRIBED
    headers: dict[str, _Headers | None] = {}
    for index, (messages, tools, variables) in enumerate(conversations):
        try:
            chat = Chat.of(messages, False, {"tools": tools, "chat_template_kwargs": variables})
            chat = chat if has_own_format else writer.written(chat)
            rendering = tokenizer.render(chat, special=special)
            if not everything:
                spans.append(_assistant_spans(tokenizer, chat, rendering, headers))
        except LongreachError as error:
            raise BadConversation(str(error), index) from None
        renderings.append(writer.revealed(rendering))
    encoded = tokenizer.encode_rendered(renderings, special=special)
    if everything:
        return [Turns(ids, np.ones(len(ids), bool)) for ids, _ in encoded]
    return [
        Turns(ids, _mask(tokenizer, ids, places, *found))
        for (ids, places), found in zip(encoded, spans, strict=True)
    ]


def _assistant_spans(
    tokenizer: Tokenizer, chat: Chat, rendering: Rendering, headers: dict[str, _Headers | None]
) -> tuple[Sequence[Span], bool]:
    """The assistant's turns, and whether tags marked them. `headers` is a cache, by variables."""
    template, tools = tokenizer.template, chat.variables.get("tools")
    if template is None or template.has_generation_tags(tools):
        if not rendering.tagged and any(m["role"] == "assistant" for m in chat.messages):
            raise _not_found("its generation tags enclose none of this conversation")
        return rendering.tagged, True
    if (key := repr(chat.variables | {"tools": tools is None})) not in headers:
        headers[key] = _headers(tokenizer, chat)
    looped = _looped_turns(chat, rendering, headers[key])
    return looped or _appended_turns(tokenizer, chat, rendering.text), False


def _headers(tokenizer: Tokenizer, chat: Chat) -> _Headers | None:
    history = tokenizer.render(Chat(_PROBE, chat.variables, "closed"))
    prompt = tokenizer.render(Chat(_PROBE[:3], chat.variables, "reply")).text
    turns = history.turns
    if 1 not in turns or turns.keys().isdisjoint({2, 3}):
        return None
    earlier, last = history.text[slice(*turns[1])], turns[3][0] if 3 in turns else turns[2][1]
    # A template may hold a question back, and write it with the answer.
    if _PROBE[0]["content"] in earlier or prompt[:last] != history.text[:last]:
        return None
    return _Headers(prompt[last:], earlier[: shared_length(prompt[last:], earlier)])


def _looped_turns(chat: Chat, rendering: Rendering, headers: _Headers | None) -> Sequence[Span]:
    """None at all, unless each reply and each tool's result was written in a turn of its own."""
    text, turns, spans = rendering.text, dict(rendering.turns), []
    # Some templates leave the last reply out of their loop, and write it afterwards.
    last = len(chat.messages) - 1
    if last not in turns and last - 1 in turns:
        after = turns[last - 1][1]
        if (content := chat.messages[last]["content"].strip()) and content in text[after:]:
            turns[last] = after, len(text)
    for index, message in enumerate(chat.messages):
        if headers is None or (index not in turns and message["role"] in ("assistant", "tool")):
            return []
        if message["role"] == "assistant":
            start, end = turns[index]
            turn = text[start:end]
            header = headers.prompt if turn.startswith(headers.prompt) else headers.history
            spans.append((start + shared_length(header, turn), end))
    return spans


def _appended_turns(tokenizer: Tokenizer, chat: Chat, text: str) -> Sequence[Span]:
    spans = []
    for index, message in enumerate(chat.messages):
        if message["role"] == "assistant":
            if not index:
                raise _not_found("nothing prompts for message 0")
            prompt = tokenizer.render(Chat(chat.messages[:index], chat.variables, "reply")).text
            turn = tokenizer.render(Chat(chat.messages[: index + 1], chat.variables, "closed")).text
            if not (text.startswith(turn) and turn.startswith(prompt) and turn != prompt):
                raise _not_found(f"it neither writes message {index} in a loop nor appends it")
            spans.append((len(prompt), len(turn)))
    return spans


def _mask(
    tokenizer: Tokenizer, ids: list[int], places: list[Span], spans: Sequence[Span], tagged: bool
) -> np.ndarray:
    """A token that lies partly in a turn is the assistant's."""
    mask, stops = np.zeros(len(ids), bool), tokenizer.stop_ids
    for start, end in spans:
        first = bisect_right(places, start, key=itemgetter(1))
        last = bisect_left(places, end, key=itemgetter(0)) if start < end else first
        stop = next((at for at in range(first, min(last + 1, len(ids))) if ids[at] in stops), None)
        if stop is not None and (stop == last or not tagged):
            last = stop + 1
        elif not tagged:
            last = _without_separator(tokenizer, ids, first, last)
        mask[first:last] = True
    return mask


def _without_separator(tokenizer: Tokenizer, ids: list[int], first: int, last: int) -> int:
    """White space after a turn's closing special token is the template's."""
    for at in reversed(range(first, last)):
        if ids[at] in tokenizer.specials.names:
            return at + 1
        if tokenizer.spelling.pieces[ids[at]].strip():
            break
    return last


def _not_found(cause: str) -> LongreachError:
    return LongreachError(
        f"cannot find the assistant's turns under the model's chat template: {cause}; enclose "
        "them in {% generation %} and {% endgeneration %} there"
    )
