"""`longreach prepare`."""

import os
import shlex
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from longreach.cli.common import EncodingOption, FieldOption, JsonOption, print_json, stderr, stdout
from longreach.cli.values import token_count
from longreach.errors import LongreachError

if TYPE_CHECKING:
    from longreach.data import Corpus

_SHOWN_TOKENS = 2048


def command(
    data: Annotated[
        str,
        typer.Argument(metavar="DATA", help="A file, folder, glob or hf:NAME[:CONFIG[:SPLIT]]."),
    ],
    out: Annotated[Path | None, typer.Option(help="A new folder for the corpus.")] = None,
    tokenizer: Annotated[
        str, typer.Option(help="bytes, bpe:SIZE to learn one, or a Hugging Face tokenizer.")
    ] = "bytes",
    field: FieldOption = None,
    encoding: EncodingOption = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Leave out files or folders, as in '*.png'."),
    ] = None,
    special_tokens: Annotated[
        bool | None, typer.Option(help="Read special tokens in the text as those tokens.")
    ] = None,
    loss_on: Annotated[
        str | None,
        typer.Option(help="A conversation's scored tokens: assistant or all. [default: assistant]"),
    ] = None,
    max_tokens: Annotated[
        str | None, typer.Option(help="Stop reading at about this many tokens, such as 100m.")
    ] = None,
    show: Annotated[
        int,
        typer.Option(min=0, metavar="N", help="Show N documents, with the scored tokens marked."),
    ] = 0,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Threads that tokenise. [default: one a core]")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Tokenise text or conversations once, for any number of runs."""
    if workers:
        os.environ["RAYON_NUM_THREADS"] = str(workers)
    from longreach.data import Reading, prepare, tokenizer_for
    from longreach.data.documents import is_named_source
    from longreach.data.stored import require_vacant

    settings = {"field": field, "encoding": encoding, "exclude": exclude or None}
    reading = Reading.parse(settings | {"special_tokens": special_tokens, "loss_on": loss_on})
    limit = None if max_tokens is None else token_count(max_tokens, "--max-tokens")
    if is_named_source(data) and (encoding or exclude):
        raise LongreachError(f"{data} has no files for --encoding or --exclude to apply to")
    if out is None and not show:
        raise LongreachError("give --out for the corpus, or --show N to only look at documents")
    with ExitStack() as stack:
        folder = out.expanduser() if out else Path(stack.enter_context(TemporaryDirectory()), "c")
        require_vacant(folder)
        with stderr.status("reading") as status:
            chosen = tokenizer_for(tokenizer, data, reading)
            corpus = prepare(
                data,
                folder,
                chosen,
                reading,
                max_tokens=limit,
                max_documents=None if out else show,
                progress=lambda tokens: status.update(f"{tokens:,} tokens"),
            )
        examples = _examples(corpus, show) if show else []
        report = _report(corpus, chosen.size) if out else {}
    if as_json:
        print_json(report | ({"examples": examples} if show else {}))
        return
    for number, example in enumerate(examples, 1):
        _print_example(number, example)
    if out:
        _print_report(report)


def _examples(corpus: "Corpus", count: int) -> list[dict[str, Any]]:
    """The first documents, as stretches that are scored or not."""
    spell, examples = corpus.tokenizer().spelling.bytes, []
    for document in range(min(count, corpus.manifest.documents)):
        start, end = corpus.span(document)
        shown = start, min(end, start + _SHOWN_TOKENS)
        pairs = zip(corpus.read(*shown).tolist(), corpus.scored(*shown).tolist(), strict=True)
        stretches = [
            {"text": b"".join(spell(t) for t, _ in run).decode(errors="replace"), "scored": scored}
            for scored, run in groupby(pairs, lambda pair: pair[1])
        ]
        scored_tokens = int(corpus.scored(start, end).sum())
        examples.append(
            {"tokens": end - start, "scored_tokens": scored_tokens, "stretches": stretches}
        )
    return examples


def _print_example(number: int, example: dict[str, Any]) -> None:
    tokens = example["tokens"]
    heading = f"{number}. {tokens:,} tokens, {example['scored_tokens']:,} ⟦scored⟧"
    stdout.print(
        heading + f"; the first {_SHOWN_TOKENS:,}" * (tokens > _SHOWN_TOKENS), style="bold"
    )
    shown = Text()
    for stretch in example["stretches"]:
        # Control characters would garble a terminal.
        text = "".join(
            c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in stretch["text"]
        )
        shown.append(*((f"⟦{text}⟧", "green") if stretch["scored"] else (text, "dim")))
    stdout.print(shown, "", sep="\n", soft_wrap=True)


def _report(corpus: "Corpus", vocab_size: int) -> dict[str, Any]:
    import numpy as np

    report = corpus.manifest.model_dump() | {"vocab_size": vocab_size, "out": str(corpus.folder)}
    if corpus.manifest.conversations:
        lengths = np.diff(corpus.ends, prepend=0)
        report |= {"median_tokens": int(np.median(lengths)), "longest_tokens": int(lengths.max())}
    return report


def _print_report(report: dict[str, Any]) -> None:
    kind = ("conversation" if report["conversations"] else "document") + "s" * (
        report["documents"] > 1
    )
    lines = [
        "{out}: {documents:,} {kind}, {tokens:,} tokens from {bytes:,} bytes, vocabulary "
        "{vocab_size:,}, fingerprint {fingerprint:.16}".format(kind=kind, **report)
    ]
    if report["conversations"]:
        lines.append(
            "The median has {median_tokens:,} tokens, and the longest {longest_tokens:,}".format(
                **report
            )
        )
    lines.append(f"Next: longreach train --data {shlex.quote(report['out'])}")
    stdout.print("\n".join(lines), soft_wrap=True)
