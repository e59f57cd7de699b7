"""`longreach bench cpu`."""

from dataclasses import asdict
from typing import Annotated

import typer
from rich.table import Table

from longreach.cli.common import JsonOption, print_json, stderr, stdout
from longreach.errors import LongreachError


def command(
    threads: Annotated[int | None, typer.Option(min=1, help="By default, torch's choice.")] = None,
    width: Annotated[int, typer.Option(min=32, help="A multiple of 32.")] = 768,
    depth: Annotated[int, typer.Option(min=1)] = 24,
    vocab_size: Annotated[int, typer.Option(min=2)] = 50_288,
    as_json: JsonOption = False,
) -> None:
    """Prefill, decode and train Mamba-1 and Mamba-2 on the CPU, against its ceilings."""
    if width % 32:
        raise LongreachError(f"--width must be a multiple of 32, got {width}")
    import torch

    from longreach.bench.cpu import mamba_specs, measure
    from longreach.bench.timing import hardware

    if threads:
        torch.set_num_threads(threads)
    results = []
    for spec in mamba_specs(width, depth, vocab_size):
        for result in measure(spec):
            stderr.print(f"{result.model} {result.work}: {result.tokens_per_second:.1f} tokens/s")
            results.append(result)
    machine = hardware(torch.device("cpu"))
    if as_json:
        rows = [asdict(result) | {"share": result.share} for result in results]
        shape = {"width": width, "depth": depth, "vocab_size": vocab_size}
        print_json({"hardware": machine, "weights": "random", **shape, "results": rows})
        return
    table = Table("Model", "Work", title=f"{machine}; fp32, random weights")
    for heading in ("Tokens/s", "Ceiling", "Share"):
        table.add_column(heading, justify="right")
    for result in results:
        figures = f"{result.tokens_per_second:.1f}", f"{result.ceiling:.1f}", f"{result.share:.0%}"
        table.add_row(result.model, result.work, *figures)
    stdout.print(table)
