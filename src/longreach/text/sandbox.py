"""Runs a chat template, which is a stranger's program, in bounded time and memory.

jinja's sandbox keeps a template from Python's internals, but any of a hundred operations can still
fill the memory or never return, where no thread can interrupt it. So `template.py` runs this file
as a process, which answers pickled jobs until its stdin closes. It imports only jinja.
"""

import faulthandler
import json
import os
import pickle
import sys
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

_MIB = 2**20
_TRACE = "longreach_trace"


def allowed_seconds(job_bytes: int) -> float:
    return 3 + job_bytes / _MIB


class _Refusal(Exception):
    """The template's own verdict on a conversation."""


class _Trace:
    """Notes where in its output a template is, as it goes through the messages."""

    def __init__(self, messages: list[Any]) -> None:
        self._indices = {id(message): index for index, message in enumerate(messages)}
        self.position = 0
        self.visits: list[tuple[int, int | None]] = []
        self.tagged: list[tuple[int, str]] = []

    def visit(self, item: object) -> None:
        self.visits.append((self.position, self._indices.get(id(item))))

    def generation(self, caller: Callable[[], str]) -> str:
        text = caller()
        self.tagged.append((self.position, text))
        return text


def _traced(method: str, *arguments: nodes.Expr) -> nodes.Call:
    function = nodes.Getattr(nodes.Name(_TRACE, "load"), method, "load")
    return nodes.Call(function, list(arguments), [], None, None)


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for trainers, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(_traced("generation"), [], [], body).set_lineno(line)


class _TracedLoops(NodeTransformer):
    """Has each outermost loop that writes straight to the output report its items, and its end."""

    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        if not isinstance(loop.target, nodes.Name):
            return [loop]
        loop.body.insert(0, nodes.ExprStmt(_traced("visit", nodes.Name(loop.target.name, "load"))))
        return [loop, nodes.ExprStmt(_traced("visit", nodes.Const(None)))]

    def visit_Macro(self, buffered: nodes.Node) -> nodes.Node:
        return buffered

    visit_AssignBlock = visit_CallBlock = visit_FilterBlock = visit_Macro


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """jinja's own filter would escape HTML and sort keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=16)
def _compiled(source: str) -> Template:
    """With the functions and filters that transformers gives a template."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    tree = _TracedLoops().visit(sandbox.parse(source))
    return sandbox.from_string(tree.set_lineno(1).set_environment(sandbox))


def _render(job: bytes) -> tuple[str, list[tuple[int, int | None]], list[tuple[int, int]]]:
    """The text, or its start once that is `enough`; each visit; and the tagged spans."""
    source, variables, enough = pickle.loads(job)
    trace, pieces, most = _Trace(variables["messages"]), [], _MIB + 16 * len(job)
    for piece in _compiled(source).generate(variables | {_TRACE: trace}):
        trace.position += len(piece)
        if trace.position > most:
            raise OverflowError(f"it writes more than {most:,} characters")
        pieces.append(piece)
        if enough is not None and trace.position > enough:
            return "".join(pieces), [], []
    text, end, tagged = "".join(pieces), 0, []
    # A block inside a macro is written only when the macro returns.
    for earliest, block in trace.tagged:
        if (start := text.find(block, max(earliest, end))) >= 0:
            tagged.append((start, end := start + len(block)))
    return text, trace.visits, tagged


def _answer(job: bytes) -> bytes:
    """What `_render` gives, or as a string why it failed."""
    memory = 256 * _MIB + 32 * len(job)
    try:
        _limit_memory(memory)
        return pickle.dumps(_render(job))
    except _Refusal as refusal:
        fault = f"refuses this conversation: {refusal!s:.1000}"
    except MemoryError:
        fault = f"needs more than {memory // _MIB:,} MiB of memory"
    except Exception as error:
        fault = f"failed: {type(error).__name__}: {error!s:.1000}"
    finally:
        _limit_memory(None)
    return pickle.dumps(fault)


def _limit_memory(size: int | None) -> None:
    if sys.platform == "linux":  # No other system enforces it.
        import resource

        _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
        if size is None or 0 <= ceiling < size:
            size = ceiling
        resource.setrlimit(resource.RLIMIT_AS, (size, ceiling))


def _serve() -> None:
    jobs, answers = sys.stdin.buffer, sys.stdout.buffer
    with open(os.devnull, "w") as nowhere:
        while True:
            job = pickle.load(jobs)
            # This watchdog needs no GIL, and so also ends a call that is stuck in C.
            faulthandler.dump_traceback_later(allowed_seconds(len(job)), exit=True, file=nowhere)
            answer = _answer(job)
            faulthandler.cancel_dump_traceback_later()
            answers.write(answer)
            answers.flush()


if __name__ == "__main__":
    try:
        _serve()
    except (BrokenPipeError, EOFError, pickle.UnpicklingError):  # The parent has gone.
        os._exit(0)
