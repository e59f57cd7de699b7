"""A terminal's view of generation, in which each block fills in as it is denoised.

Finished text is written once and scrolls as any output does. The unfinished block follows it as a
draft, which the next frame erases.
"""

import unicodedata
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.console import Console
from rich.control import Control
from rich.segment import ControlType
from rich.text import Text

from longreach.cli.common import stdout

if TYPE_CHECKING:
    from longreach.engine import Event
    from longreach.text import Tokenizer

MASK = "░"
_ERASE_ROW = (ControlType.ERASE_IN_LINE, 2)

Block = Sequence[int | None]


def show(events: Iterable["Event"], tokenizer: "Tokenizer", console: Console = stdout) -> None:
    """Draw one request's events, from the start of a line, and leave only the finished text."""
    screen = _Screen(console)
    previous: Block = ()
    console.show_cursor(False)
    try:
        for event in events:
            block = event.block or ()
            screen.draw(event.text, _draft(block, previous, tokenizer))
            previous = block
    finally:
        screen.close()
        console.show_cursor(True)


def _draft(block: Block, previous: Block, tokenizer: "Tokenizer") -> Text:
    """The block on one line, with what the last step revealed in bold."""

    def style(place: int) -> str:
        if block[place] is None:
            return "dim"
        return "cyan" if place < len(previous) and previous[place] == block[place] else "bold cyan"

    draft = Text()
    for name, places in groupby(range(len(block)), style):
        run = [block[place] for place in places]
        known, _ = tokenizer.spelling.join((t for t in run if t is not None), opening=False)
        text = known.decode(errors="replace")
        text = MASK * run.count(None) + text.replace("\n", "↵").replace("\t", " ")
        draft.append(_printable(text), name)
    return draft


def _printable(text: str) -> str:
    """`text` without the control characters by which a model could move the cursor."""
    return "".join(
        "\ufffd" if unicodedata.category(character) == "Cc" and character != "\n" else character
        for character in text
    )


class _Screen:
    """Remembers the last row of finished text, and how far below it the draft left the cursor."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._row = ""
        self._below = 0

    def draw(self, finished: str, draft: Text) -> None:
        console = self._console
        if console.is_dumb_terminal:
            console.out(finished, end="")
            self._row = (self._row + finished).rpartition("\n")[2]
            return
        width, height = console.size
        text = _printable((self._row + finished.replace("\r", "")).expandtabs())
        self._row = _rows(text.rpartition("\n")[2], width)[-1]
        # A draft that scrolled off the top could not be erased.
        rows = _rows(self._row + draft.plain, width)[:height]
        draft = draft[: sum(map(len, rows)) - len(self._row)]
        with console:  # One write, so that a frame does not flicker.
            console.control(Control(ControlType.CARRIAGE_RETURN, _ERASE_ROW))
            console.control(*[Control((ControlType.CURSOR_UP, 1), _ERASE_ROW)] * self._below)
            console.out(text, end="")
            console.print(draft, end="", soft_wrap=True)
        self._below = len(rows) - 1

    def close(self) -> None:
        self.draw("", Text())
        if self._row:
            self._console.line()


def _rows(line: str, width: int) -> list[str]:
    """`line` as a terminal wraps it."""
    rows, used = [""], 0
    for character in line:
        cells = cell_len(character)
        if used + cells > width:
            rows.append("")
            used = 0
        rows[-1] += character
        used += cells
    return rows
