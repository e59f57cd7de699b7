"""`longreach bench cpu`."""

from dataclasses import asdict
from typing import Annotated

import typer
from rich.table import Table

from longreach.cli.common import JsonOption, print_json, stderr, stdout


def command(
    threads: Annotated[
        int | None, typer.Option(min=1, help="Threads to compute with. [default: torch's choice]")
    ] = None,
    peer: Annotated[
        bool, typer.Option("--peer", help="Also time transformers' models, which takes minutes.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Prefill, decode and train the 130M Mamba-1 and Mamba-2 on the CPU, against its ceilings."""
    import torch

    from longreach.bench import cpu
    from longreach.bench.timing import hardware

    if threads:
        torch.set_num_threads(threads)
    results = []
    for spec in cpu.mamba_specs():
        with stderr.status(f"Timing {spec.name}"):
            for result in cpu.measure(spec, peer):
                speed = f"{result.tokens_per_second:.1f} tokens/s"
                stderr.print(f"{spec.name} {result.work}: {speed}, {result.share:.0%} of ceiling")
                results.append(result)
    machine = hardware(torch.device("cpu"))
    if as_json:
        rows = [asdict(result) | {"share": result.share} for result in results]
        print_json({"hardware": machine, "weights": "random", "results": rows})
        return
    table = Table("model", "work", title=f"Tokens a second: {machine}, float32", box=None)
    for heading in ("ours", "ceiling", "share", *["transformers"] * peer):
        table.add_column(heading, justify="right")
    for result in results:
        cells = [f"{result.tokens_per_second:.1f}", f"{result.ceiling:.1f}", f"{result.share:.0%}"]
        table.add_row(result.model, result.work, *cells, *[f"{result.peer:.1f}"] if peer else [])
    stdout.print(table)
