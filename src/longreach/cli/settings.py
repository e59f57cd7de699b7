"""Options that several commands share."""

import shlex
from collections.abc import Iterable
from typing import Annotated, Any

import typer
import yaml

from longreach.errors import LongreachError

FieldOption = Annotated[str | None, typer.Option(help="The field that holds a record's text.")]
EncodingOption = Annotated[
    str | None,
    typer.Option(help="The encoding of files without a byte-order mark. [default: utf-8]"),
]


def parse_settings(assignments: Iterable[str] | None) -> dict[str, Any]:
    """The `key=value` pairs of `--set`, with values read as YAML."""
    settings = {}
    for assignment in assignments or ():
        key, equals, text = assignment.partition("=")
        if not (key.strip() and equals):
            raise LongreachError(f"{assignment!r} is not key=value, as in batch.length=256")
        try:
            settings[key.strip()] = yaml.safe_load(text)
        except (yaml.YAMLError, ValueError):
            settings[key.strip()] = text  # A glob such as *.txt is not YAML.
    return settings


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user set."""
    return {name: value for name, value in options.items() if value is not None}


def plugin_paths(context: typer.Context) -> list[str]:
    return [str(path) for path in context.find_root().params.get("plugins") or []]


def command_line(context: typer.Context, *arguments: object) -> str:
    """A command to suggest, with the plugins that this one was given."""
    plugins = [word for path in plugin_paths(context) for word in ("--plugin", path)]
    return shlex.join(["longreach", *plugins, *map(str, arguments)])
