"""A checkpoint's chat template: what it knows, and the text that it makes in the sandbox."""

import os
import pickle
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from queue import LifoQueue
from subprocess import PIPE, Popen
from typing import Any, NamedTuple

from jinja2 import Environment, TemplateSyntaxError

from longreach.errors import LongreachError
from longreach.text import sandbox

Span = tuple[int, int]

_PROCESSES = 4


class Rendering(NamedTuple):
    """A conversation's text, and places in it.

    `turns` has what was written for each message, by its index, and `tagged` what stood between
    generation tags. Each of `quoted` lies inside a special token that a message only spells.
    """

    text: str
    turns: Mapping[int, Span] = {}
    tagged: Sequence[Span] = ()
    quoted: Sequence[int] = ()

    def moved(self, text: str, move: Callable[[int], int]) -> "Rendering":
        turns = {index: (move(start), move(end)) for index, (start, end) in self.turns.items()}
        return Rendering(text, turns, [(move(start), move(end)) for start, end in self.tagged])


@dataclass(frozen=True)
class ChatTemplate:
    """jinja source. Some checkpoints have a second one for conversations with tools."""

    source: str
    tool_source: str | None = None

    def reads(self, variable: str) -> bool:
        return variable in self._names

    @property
    def knows_tools(self) -> bool:
        """Whether it describes the `tools` that it is given."""
        return self.reads("tools")

    @property
    def knows_tool_calls(self) -> bool:
        """Whether it writes the `tool_calls` of the assistant's messages."""
        return "tool_calls" in self._sources

    def has_generation_tags(self, tools: object) -> bool:
        return re.search(r"{%[-+]?\s*generation\s*[-+]?%}", self._source_for(tools)) is not None

    def render(self, variables: Mapping[str, Any], enough: int | None = None) -> Rendering:
        """The text may stop short once it has more than `enough` characters."""
        given = {"tools": None, "documents": None, **variables}
        try:
            job = pickle.dumps((self._source_for(given["tools"]), given, enough))
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise LongreachError(f"a chat template takes plain data: {error}") from None
        answer = _run(job)
        if isinstance(answer, str):
            raise LongreachError(f"the model's chat template {answer}")
        text, visits, tagged = answer
        turns = {
            index: (start, end)
            for (start, index), (end, _) in pairwise(visits)
            if index is not None and start < end
        }
        return Rendering(text, turns, tagged)

    def _source_for(self, tools: object) -> str:
        return self.source if tools is None else self.tool_source or self.source

    @property
    def _sources(self) -> str:
        return self.source + (self.tool_source or "")

    @cached_property
    def _names(self) -> frozenset[str]:
        """The names in its code that are not attributes."""
        try:
            tokens = [t[1:] for t in Environment().lex(self._sources) if t[1] != "whitespace"]
        except TemplateSyntaxError as error:
            raise LongreachError(
                f"the model's chat template failed: TemplateSyntaxError: {error}"
            ) from None
        return frozenset(
            name
            for before, (kind, name) in pairwise(tokens)
            if kind == "name" and before != ("operator", ".")
        )


@cache
def _sandboxes(pid: int) -> LifoQueue[Popen[bytes] | None]:
    """Idle processes, and places for ones not yet needed. A fork must not share its parent's."""
    idle: LifoQueue[Popen[bytes] | None] = LifoQueue()
    for _ in range(_PROCESSES):
        idle.put(None)
    return idle


def _run(job: bytes) -> Any:
    idle = _sandboxes(os.getpid())
    process, began = idle.get(), time.monotonic()
    try:
        if process is None or process.poll() is not None:
            process = Popen(
                [sys.executable, "-P", "-S", sandbox.__file__],
                stdin=PIPE,
                stdout=PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent.
            )
        assert process.stdin and process.stdout
        pickle.dump(job, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)
    except BaseException as error:
        if process is None:
            raise
        # Left alive, it would give this job's answer to the next.
        with suppress(BrokenPipeError), process:
            process.kill()
        if not isinstance(error, EOFError | BrokenPipeError | pickle.UnpicklingError):
            raise
        seconds = sandbox.allowed_seconds(len(job))
        if time.monotonic() - began >= seconds:
            return f"did not finish in {seconds:.0f} seconds"
        return f"ended its process, with status {process.returncode}"
    finally:
        idle.put(process)
