import io
import json
import re
from types import SimpleNamespace

import pytest
from rich.console import Console

from longreach.cli.denoising import show
from longreach.text import ByteTokenizer
from tests.models import micro_model

WIDTH = 10


def screen_of(output):
    """The rows that a terminal of `WIDTH` columns shows after `output`."""
    rows, row, column = [""], 0, 0
    for piece in re.findall(r"\x1b\[[?\d;]*[a-zA-Z]|.", output, re.DOTALL):
        if piece == "\r":
            column = 0
        elif piece == "\x1b[1A":
            row -= 1
        elif piece == "\x1b[2K":
            rows[row] = ""
        elif len(piece) == 1:
            if piece == "\n" or column == WIDTH:
                row, column = row + 1, 0
                rows += [""] * (row == len(rows))
            if piece != "\n":
                rows[row] = rows[row][:column] + piece + rows[row][column + 1 :]
                column += 1
    return "\n".join(rows).rstrip().split("\n")


@pytest.fixture
def console():
    settings = {"force_terminal": True, "width": WIDTH, "height": 9, "_environ": {"TERM": "xterm"}}
    return Console(file=io.StringIO(), **settings)


def event(text="", block=None):
    return SimpleNamespace(text=text, block=block and [None if c == "_" else ord(c) for c in block])


def test_a_block_fills_in_after_the_finished_text(console):
    screens = []

    def events():
        for each in [event("To be, or "), event("", "n_t\n__ be"), event("not\nto be", "_" * 8)]:
            yield each
            screens.append(screen_of(console.file.getvalue()))

    show(events(), ByteTokenizer(), console)
    assert screens[1] == ["To be, or ", "n░t↵░░ be"]
    assert screens[2] == ["To be, or ", "not", "to be░░░░░", "░░░"]
    assert screen_of(console.file.getvalue()) == ["To be, or ", "not", "to be"]


def test_an_interruption_erases_the_draft_and_restores_the_cursor(console):
    def events():
        yield event("kept", "l_st" * 4)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        show(events(), ByteTokenizer(), console)
    assert screen_of(console.file.getvalue()) == ["kept"]
    assert console.file.getvalue().endswith("\x1b[?25h")


def test_generated_control_characters_do_not_reach_the_terminal(console):
    show([event("a\x1b[2Jb", "\x1bc")], ByteTokenizer(), console)
    assert screen_of(console.file.getvalue()) == ["a\ufffd[2Jb"]


def test_piped_output_is_the_plain_text(cli, tmp_path):
    micro_model("diffusion-mamba").save(tmp_path / "model")
    arguments = ("generate", tmp_path / "model", "-p", "To be", "--max-tokens", 9, "--seed", 1)
    assert cli(*arguments).out == json.loads(cli(*arguments, "--json").out)["text"] + "\n"
