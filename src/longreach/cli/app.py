"""The table of commands, and how they end."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from longreach import __version__
from longreach.cli.plugins import load_plugins
from longreach.errors import LongreachError

# Each names a module of this package that has `command`: a function, or a Typer of subcommands.
COMMANDS = [
    "convert",
    "train",
    "prepare",
    "generate",
    "serve",
    "eval",
    "compare",
    "examples",
    "inspect",
    "export",
    "bench",
    "doctor",
]


class _Commands(TyperGroup):
    def invoke(self, context: Any) -> Any:
        try:
            return super().invoke(context)
        except Exception as error:  # typer does not export the class for an unknown option.
            if getattr(error, "option_name", None) != "--plugin":
                raise
            raise LongreachError(
                "--plugin goes before the command: "
                f"longreach --plugin FILE.py {context.invoked_subcommand} ..."
            ) from None


def _print_version(asked: bool) -> None:
    if asked:
        print(f"longreach {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    plugins: Annotated[
        list[Path] | None,
        typer.Option(
            "--plugin",
            metavar="FILE.py",
            envvar="LONGREACH_PLUGIN",
            help="Run a Python file first, for the layers that it registers.",
        ),
    ] = None,
) -> None:
    """Train, compare and serve language models whose memory barely grows with context."""
    load_plugins(plugins or [])


def build_app() -> typer.Typer:
    app = typer.Typer(
        cls=_Commands,
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in COMMANDS:
        command = import_module(f"longreach.cli.{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
            _summarize(command)
        else:
            app.command(name)(command)
    _summarize(app)
    return app


def _summarize(group: typer.Typer) -> None:
    """List each command with its whole first sentence, which would otherwise be cut to a line."""
    for command in group.registered_commands:
        text = " ".join((command.callback.__doc__ or "").split())
        command.short_help = text.partition(". ")[0].removesuffix(".") + "."


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 2 and one message on a user's mistake."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A terminal's encoding may lack ± or ×.
            stream.reconfigure(errors="replace")
    logging.basicConfig(format="%(name)s: %(message)s")
    try:
        build_app()(arguments, prog_name="longreach")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (LongreachError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
