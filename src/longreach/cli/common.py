"""Options and output that the commands share."""

import json
from typing import Annotated

import typer
from rich.console import Console

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run folder, a saved model or a hub name.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
DeviceOption = Annotated[str, typer.Option(help="cpu, cuda, cuda:N, or auto for a GPU if any.")]
DtypeOption = Annotated[
    str, typer.Option(help="float32, bfloat16, float16, or auto: bfloat16 on a GPU, else float32.")
]

# Markup is off, so that names from users stay text. Style with `rich.text.Text`.
stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)


def print_json(result: object) -> None:
    print(json.dumps(result, allow_nan=False))
