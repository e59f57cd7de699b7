"""`longreach bench train`."""

import gc
from typing import Annotated

import typer
from rich.table import Table

from longreach.cli.common import DeviceOption, JsonOption, print_json, stderr, stdout
from longreach.spec import architecture


def command(
    arch: Annotated[
        str,
        typer.Option(help="Presets, YAML files or the peers' shapes, separated by commas."),
    ] = "mamba2-368m,mamba-372m,llama-375m",
    size: Annotated[str | None, typer.Option(help="The size of presets.")] = None,
    vocab_size: Annotated[int | None, typer.Option(help="The vocabulary of presets.")] = None,
    batch: Annotated[int, typer.Option(min=1, help="Sequences in a step.")] = 16,
    length: Annotated[int, typer.Option(min=2, help="Tokens in a sequence.")] = 2048,
    steps: Annotated[int, typer.Option(min=1, help="Steps to time.")] = 5,
    compiled: Annotated[bool, typer.Option("--compile", help="Compile the blocks.")] = False,
    recompute: Annotated[bool, typer.Option("--recompute", help="Recompute blocks.")] = False,
    device: DeviceOption = "auto",
    json: JsonOption = False,
) -> None:
    """Time whole training steps on random tokens: bf16 autocast on a GPU, fp32 on a CPU."""
    import torch

    from longreach.bench import training
    from longreach.bench.timing import hardware, matrix_rate
    from longreach.ops.placement import resolve_device, resolve_dtype
    from longreach.train.config import System

    place = resolve_device(device)
    shapes = training.PEER_SHAPES
    specs = [
        shapes[name](name) if name in shapes else architecture(name, size, vocab_size=vocab_size)
        for name in arch.split(",")
    ]
    precision = "bf16" if place.type == "cuda" else "fp32"
    system = System.parse({"precision": precision, "compile": compiled, "recompute": recompute})
    ceiling = matrix_rate(place, resolve_dtype("auto", place))
    rows = []
    for spec in specs:
        with stderr.status(f"Training {spec.name}"):
            rows.append(training.measure(spec, place, batch, length, steps, system))
        gc.collect()
        torch.cuda.empty_cache()
    if json:
        settings = {"batch": batch, "length": length, "compile": compiled, "recompute": recompute}
        machine = {"hardware": hardware(place), "matrix_flops_per_second": ceiling}
        print_json(machine | settings | {"models": rows})
        return
    table = Table(
        "model", "parameters", "tokens/s", "ms/step", "of matrix rate", "peak GB",
        title=f"{batch} × {length} tokens a step: {hardware(place)}, {precision}",
        box=None,
    )  # fmt: skip
    for row in rows:
        table.add_row(
            row["name"],
            f"{row['parameters']:,}",
            f"{row['tokens_per_second']:,.0f}",
            f"{row['step_ms']:.1f}",
            f"{row['model_flops_per_second'] / ceiling:.0%}",
            f"{row['peak_bytes'] / 1e9:.1f}" if row["peak_bytes"] else "-",
        )
    stdout.print(table)
