"""`longreach generate --chat`: a conversation in the terminal, or one message a line from stdin."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from longreach.api import Model
from longreach.cli.common import print_json, stderr
from longreach.engine import Completion, Sampling
from longreach.errors import LongreachError
from longreach.text import MessageText
from longreach.text.chat import OPENING_TOKENS

_REPLY_TOKENS = 512
_HELP = "/clear forgets the conversation, and /exit or Ctrl-D ends it. Ctrl-C stops a reply."


class Session:
    """The messages so far, and an engine whose snapshots hold their state between turns."""

    def __init__(
        self, model: Model, sampling: Sampling, system: str | None, **options: Any
    ) -> None:
        self._tokenizer = model.tokenizer
        self._engine = model.engine(max_batch=1, snapshots=4, **options)
        longer = {} if "max_tokens" in sampling.model_fields_set else {"max_tokens": _REPLY_TOKENS}
        self._sampling = sampling.replace(
            stop=(*sampling.stop, *self._tokenizer.chat_stops), **longer
        )
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.clear()

    def clear(self) -> None:
        self.messages = list(self._opening)

    def reply(self, text: str, show: Callable[[str], None]) -> Completion:
        """Answer `text`. A turn that fails or is interrupted leaves no trace."""
        messages = [*self.messages, {"role": "user", "content": text}]
        ids = self._tokenizer.encode_chat(messages)
        shared = [len(ids) - OPENING_TOKENS] if len(ids) > OPENING_TOKENS else []
        request = self._engine.submit(ids, self._sampling, boundaries=shared)
        events, message, content = [], MessageText(self._tokenizer), ""
        try:
            for event in self._engine.drain():
                events.append(event)
                piece = message.add(event.text, event.token_ids)
                content += piece
                show(piece)
        finally:
            self._engine.cancel(request)
        self.messages = [*messages, {"role": "assistant", "content": content}]
        return Completion.of(events)


def converse(
    model: Model,
    sampling: Sampling,
    first: str | None,
    system: str | None,
    show: Callable[[str], None] | None,
    **options: Any,
) -> None:
    """Answer `first`, then each line of stdin. Without `show`, print it all as JSON at the end."""
    session = Session(model, sampling, system, **options)
    as_json, show = show is None, show or (lambda piece: None)
    interactive = sys.stdin is not None and sys.stdin.isatty() and not as_json
    if model.tokenizer.template is None:
        stderr.print("This model has no chat template; it continues a plain transcript.")
    if interactive:
        stderr.print(_HELP, style="dim")
    turns = []
    for text in _messages(first, interactive, session.clear):
        try:
            reply = session.reply(text, show)
        except (KeyboardInterrupt, LongreachError) as error:
            if not interactive:
                raise
            stderr.print(f"\n{str(error) or 'Stopped.'} (This turn is forgotten.)", style="dim")
            continue
        show("\n")
        if reply.finish == "length" and not as_json:
            stderr.print("(The reply was cut off; raise --max-tokens.)", style="dim")
        turns.append({
            "text": session.messages[-1]["content"],
            "token_ids": reply.token_ids,
            "finish_reason": reply.finish,
            "cached_tokens": reply.cached_tokens,
        })  # fmt: skip
    if not turns and not interactive:
        raise LongreachError("there is no message: give --prompt, or lines on stdin")
    if as_json:
        print_json(turns[-1] | {"turns": turns, "messages": session.messages})


def _messages(first: str | None, interactive: bool, clear: Callable[[], None]) -> Iterator[str]:
    if first is not None:
        yield first
    for line in _typed() if interactive else _piped():
        if line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            clear()
        elif line.strip():
            yield line


def _typed() -> Iterator[str]:
    with suppress(ImportError):
        import_module("readline")  # Gives `input` line editing and history.
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> ")
    print()


def _piped() -> Iterator[str]:
    if sys.stdin is None or sys.stdin.isatty() or not sys.stdin.readable():
        return
    try:
        for line in sys.stdin:
            yield line.rstrip("\r\n").removeprefix("\ufeff")
    except UnicodeDecodeError:
        raise LongreachError(f"stdin is not {sys.stdin.encoding} text") from None
