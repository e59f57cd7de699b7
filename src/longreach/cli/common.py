"""Options and output that the commands share."""

import json
from typing import Annotated

import typer
from rich.console import Console

from longreach.spec.summary import check_quantization

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run folder, a saved model or a hub name.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
DeviceOption = Annotated[str, typer.Option(help="cpu, cuda, cuda:N, or auto for a GPU if any.")]
DtypeOption = Annotated[
    str, typer.Option(help="float32, bfloat16, float16, or auto: bfloat16 on a GPU, else float32.")
]
QuantizeOption = Annotated[
    str | None,
    typer.Option(metavar="int8", callback=check_quantization, help="Hold the matrices in 8 bits."),
]
FieldOption = Annotated[str | None, typer.Option(help="The field that holds a record's text.")]
EncodingOption = Annotated[
    str | None,
    typer.Option(help="The encoding of files without a byte-order mark. [default: utf-8]"),
]
TokenizerOption = Annotated[
    str | None, typer.Option(help="bytes, bpe:SIZE, or a Hugging Face tokenizer. [default: bytes]")
]
CheckpointEveryOption = Annotated[int | None, typer.Option(metavar="N", help="Save every N steps.")]
# For commands in which a file may name the device instead.
DeviceOverride = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:N, or auto for a GPU if any. [default: auto]")
]

# Markup is off, so that names from users stay text. Style with `rich.text.Text`.
stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)


def print_note(text: str) -> None:
    stderr.print(f"note: {text}", soft_wrap=True)


def print_json(result: object) -> None:
    print(json.dumps(result, allow_nan=False))
