"""`longreach examples`: a generated task as a training set."""

import json
from itertools import cycle
from pathlib import Path
from typing import Annotated

import typer

from longreach.cli.common import EncodingOption, FieldOption, stderr
from longreach.cli.values import parse_settings, token_counts
from longreach.errors import LongreachError


def command(
    task: Annotated[str, typer.Argument(help="A generated task, as `eval --task` names it.")],
    out: Annotated[Path, typer.Option(help="The JSON Lines file to write.")],
    lengths: Annotated[str, typer.Option(help="Lengths in tokens, taken in turn.")] = "1k",
    samples: Annotated[int, typer.Option(min=1, help="Examples in all.")] = 1000,
    data: Annotated[str | None, typer.Option(help="Text for the haystack.")] = None,
    field: FieldOption = None,
    encoding: EncodingOption = None,
    tokenizer: Annotated[str, typer.Option(help="The tokenizer that counts tokens.")] = "bytes",
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A setting of the task.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Fixes the examples.")] = 0,
) -> None:
    """Write examples of a generated task to train on. `eval` never draws the same ones."""
    from longreach.data import Reading
    from longreach.data.stored import new_file
    from longreach.evals.tasks import Haystack, Materials, task_named
    from longreach.text import load_tokenizer

    chosen, out = task_named(task, parse_settings(settings)), out.expanduser()
    counts = token_counts(lengths, "--lengths")
    if out.exists():
        raise LongreachError(f"{out} already exists; choose another file")
    if data is not None and not chosen.has_haystack:
        raise LongreachError(f"--data does not apply to {task}")
    haystack = Haystack.of_source(data, Reading.parse({"field": field, "encoding": encoding}))
    materials = Materials(load_tokenizer(tokenizer), haystack)

    with new_file(out) as partial, partial.open("w", encoding="utf-8") as file:
        for index, length in zip(range(samples), cycle(counts)):
            example = chosen.example(materials, length, f"train/{seed}/{index}")
            file.write(json.dumps(chosen.record(example, materials)) + "\n")
    stderr.print(f"wrote {samples:,} examples to {out}", soft_wrap=True)
