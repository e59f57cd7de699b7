"""`longreach prepare`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from longreach.cli.common import EncodingOption, FieldOption, JsonOption, print_json, stderr, stdout
from longreach.cli.values import token_count


def command(
    data: Annotated[
        str,
        typer.Argument(metavar="DATA", help="A file, folder, glob or hf:NAME[:CONFIG[:SPLIT]]."),
    ],
    out: Annotated[Path, typer.Option(help="A new folder for the corpus.")],
    tokenizer: Annotated[
        str, typer.Option(help="bytes, bpe:SIZE to learn one, or a Hugging Face tokenizer.")
    ] = "bytes",
    field: FieldOption = None,
    encoding: EncodingOption = None,
    max_tokens: Annotated[
        str | None, typer.Option(help="Stop reading at about this many tokens, such as 100m.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Threads that tokenise. [default: one a core]")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Tokenise text once, for any number of runs."""
    if workers:
        os.environ["RAYON_NUM_THREADS"] = str(workers)
    from longreach.data import Reading, prepare, tokenizer_for
    from longreach.data.stored import require_vacant

    out, reading = out.expanduser(), Reading.parse({"field": field, "encoding": encoding})
    limit = None if max_tokens is None else token_count(max_tokens, "--max-tokens")
    require_vacant(out)
    with stderr.status("reading") as status:
        chosen = tokenizer_for(tokenizer, data, reading)
        manifest = prepare(
            data,
            out,
            chosen,
            reading,
            max_tokens=limit,
            progress=lambda tokens: status.update(f"{tokens:,} tokens"),
        ).manifest
    if as_json:
        print_json(manifest.model_dump() | {"vocab_size": chosen.size, "out": str(out)})
        return
    plural = "" if manifest.documents == 1 else "s"
    stdout.print(
        f"{out}: {manifest.documents:,} document{plural}, {manifest.tokens:,} tokens from "
        f"{manifest.bytes:,} bytes, vocabulary {chosen.size:,}, fingerprint "
        f"{manifest.fingerprint[:16]}\nNext: longreach train --data {shlex.quote(str(out))}",
        soft_wrap=True,
    )
