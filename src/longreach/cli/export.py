"""`longreach export`: write a model as a checkpoint for transformers."""

from pathlib import Path
from typing import Annotated

import typer

from longreach.cli.common import JsonOption, ModelArgument, print_json, stderr, stdout
from longreach.errors import LongreachError


def command(
    source: ModelArgument,
    folder: Annotated[
        Path | None, typer.Argument(metavar="OUT", help="A new or empty folder.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The same as OUT.")] = None,
    format: Annotated[
        str,
        typer.Option(help="wrapper, a family such as llama, or auto: a family if one is exact."),
    ] = "auto",
    dtype: Annotated[
        str | None, typer.Option(help="float32, bfloat16 or float16. [default: as stored]")
    ] = None,
    shard_gb: Annotated[float, typer.Option(help="The largest file, in GB.")] = 5.0,
    as_json: JsonOption = False,
) -> None:
    """Write a model for transformers: in its own family's layout, or for Longreach's wrapper."""
    destination = folder or out
    if destination is None or (folder and out):
        raise LongreachError("name one folder to write, as in `longreach export MODEL OUT`")
    if not 0 < shard_gb < 1e6:
        raise LongreachError(f"--shard-gb must be a positive size, not {shard_gb}")

    from longreach.api import load
    from longreach.checkpoint.weights import stored_dtype
    from longreach.interop.export import check_destination, export, plan_export
    from longreach.interop.registry import identify
    from longreach.source import open_source

    check_destination(destination)
    files = open_source(source)
    plan = plan_export(identify(files)[0], format)
    model = load(source, dtype=dtype or stored_dtype(files))
    export(model.network, model.tokenizer, destination, plan, int(shard_gb * 1e9))
    if as_json:
        print_json({"out": str(destination), "format": plan.format, "note": plan.note})
        return
    if plan.note:
        stderr.print(f"note: {plan.note}", soft_wrap=True)
    stdout.print(f"Wrote {destination} in the {plan.format} format.", soft_wrap=True)
    if not plan.family or not plan.family.caveat():
        trust = "" if plan.family else ", trust_remote_code=True"
        usage = f"  AutoModelForCausalLM.from_pretrained({str(destination)!r}{trust})"
        stdout.print(usage, soft_wrap=True)
