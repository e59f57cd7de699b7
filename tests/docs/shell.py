"""Finds the `longreach` commands in a shell example, parses them, and makes them quick."""

import re
import shlex
from dataclasses import dataclass
from functools import cache

import typer

from longreach.cli.app import build_app

# What may stand before the program's name.
_LAUNCHER = re.compile(r"(do |then |timeout \S+ |\w+=\S* |(python3?|torchrun) (.* )?-m )*")

MICRO_RUN = {
    "steps": 2,
    "batch.rows": 1,
    "batch.micro_rows": 1,
    "batch.length": 128,
    "validation.tokens": 128,
    "validation.final_tokens": 128,
    "system.device": "cpu",
    "system.compile": False,
}


@dataclass(frozen=True)
class Command:
    """The words after `longreach`, and the name of the command that they call."""

    words: list[str]
    name: str

    def value(self, flag):
        """The word after `flag`, if it is given."""
        return self.words[self.words.index(flag) + 1] if flag in self.words else None


def commands(script):
    """Every call of `longreach` in `script`. A loop's variable gets its first value."""
    for name, first in re.findall(r"\bfor (\w+) in (\S+?);? ", script):
        script = re.sub(rf"\$\(\(.*?{name}.*?\)\)|\${name}\b|\${{{name}}}", first, script)
    found = []
    for line in script.replace("\\\n", " ").splitlines():
        for words in _simple_commands(line):
            if "longreach" in words:
                at = words.index("longreach")
                if _LAUNCHER.fullmatch("".join(f"{word} " for word in words[:at])):
                    found.append(parse(words[at + 1 :]))
    return found


def parse(words):
    """Raises the command line's own error for an unknown command or flag, or a bad value."""
    chosen = _parser().main(words, "longreach", standalone_mode=False)
    return Command(words, chosen or "")


def quick(command):
    """The command's words and more that shrink it, or None if it cannot be made quick."""
    given, shrink = command.words, []
    match command.name:
        case "train" if "--resume" in given:  # The run is already small.
            shrink = ["--no-sample"]
        case "train":
            shrink = [*_micro_run(given), "--no-sample"]
        case "compare":
            if not given[given.index("compare") + 1].startswith("runs/"):  # Those are finished.
                shrink = [*_micro_run(given), "--seeds=1", "--jobs=1"]
        case "generate":
            shrink = ["--max-tokens=4", "--device=cpu"]
        case "eval":
            task = command.value("--task") or "ppl"
            if task in ("harness", "short", "longbench"):  # These download their data sets.
                return None
            usual = ["--samples=1", "--lengths=256"]
            by_task = {"ppl": [], "gen-ppl": ["--samples=2", "--set=max_tokens=8"]}
            shrink = [*by_task.get(task, usual), "--device=cpu"]
        case "examples":
            shrink = ["--samples=4"]
        case "prepare" | "inspect" | "export":
            pass
        case _:
            return None
    return given + shrink


def leaves(group, prefix=""):
    """The commands under `group` by name, such as `bench decode`."""
    found = {}
    for name, command in group.commands.items():
        nested = hasattr(command, "commands")
        found |= leaves(command, f"{prefix}{name} ") if nested else {prefix + name: command}
    return found


def command_line():
    return typer.main.get_command(build_app())


@cache
def _parser():
    """The real command line, whose commands only return their name."""
    root = command_line()
    root.callback = None
    for name, command in leaves(root).items():
        command.callback = lambda name=name, /, **options: name
    return root


def _micro_run(given):
    settings = MICRO_RUN | ({"steps": 2 * MICRO_RUN["steps"]} if "--from" in given else {})
    # A size of `tiny` stays, because a page may use the folders that are named after it.
    has_shape = {"--init", "--resume", "--from", "--depth", "tiny"} & {*given}
    words = [f"--set={key}={value}" for key, value in settings.items()]
    return words if has_shape else [*words, "--size=200k"]


def _simple_commands(line):
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    found = [[]]
    for word in lexer:
        if set(word) <= set(lexer.punctuation_chars) and word:
            found.append([])
        else:
            found[-1].append(word)
    return found
