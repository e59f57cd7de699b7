"""`longreach prepare`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from longreach.cli.common import JsonOption, print_json, stderr, stdout


def command(
    data: Annotated[
        str,
        typer.Argument(metavar="DATA", help="A file, folder, glob or hf:NAME[:CONFIG[:SPLIT]]."),
    ],
    out: Annotated[Path, typer.Option(help="A new folder for the corpus.")],
    tokenizer: Annotated[
        str, typer.Option(help="bytes, bpe:SIZE to learn one, or a Hugging Face tokenizer.")
    ] = "bytes",
    field: Annotated[str | None, typer.Option(help="The field that holds a record's text.")] = None,
    encoding: Annotated[
        str | None, typer.Option(help="Of files that are not UTF-8, UTF-16 or UTF-32.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Stop reading at about this many tokens.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Threads that tokenise. [default: one a core]")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Tokenise text once, for any number of runs."""
    if workers:
        os.environ["RAYON_NUM_THREADS"] = str(workers)
    from longreach.data import Reading, prepare
    from longreach.data.preparation import require_vacant
    from longreach.data.vocabulary import tokenizer_for

    out, reading = out.expanduser(), Reading.parse({"field": field, "encoding": encoding})
    require_vacant(out)
    with stderr.status("reading") as status:
        chosen = tokenizer_for(tokenizer, data, reading)
        manifest = prepare(
            data,
            out,
            chosen,
            reading,
            max_tokens=max_tokens,
            progress=lambda tokens: status.update(f"{tokens:,} tokens"),
        ).manifest
    if as_json:
        print_json(manifest.model_dump() | {"vocab_size": chosen.size, "out": str(out)})
        return
    plural = "" if manifest.documents == 1 else "s"
    stdout.print(
        f"{out}: {manifest.documents:,} document{plural}, {manifest.tokens:,} tokens from "
        f"{manifest.bytes:,} bytes, vocabulary {chosen.size:,}, fingerprint "
        f"{manifest.fingerprint[:16]}\nNext: longreach train --data {out}",
        soft_wrap=True,
    )
