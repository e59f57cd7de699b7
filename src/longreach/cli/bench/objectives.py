"""`longreach bench objectives`: an all-blocks training step against a single-frontier one."""

from typing import Annotated

import typer

from longreach.cli.common import DeviceOption, JsonOption, print_json, stdout
from longreach.errors import LongreachError


def command(
    arch: Annotated[str, typer.Argument(help="A preset or a YAML file.")] = "diffusion-hybrid",
    size: Annotated[str | None, typer.Option(help="tiny, small, or a count such as 320m.")] = None,
    vocab_size: Annotated[int | None, typer.Option(help="With the mask token.")] = None,
    block_size: Annotated[int | None, typer.Option(help="[default: 32]")] = None,
    rows: Annotated[int, typer.Option(min=1, help="Sequences in the batch.")] = 4,
    length: Annotated[int, typer.Option(min=1, help="Tokens in each.")] = 1024,
    steps: Annotated[int, typer.Option(min=1, help="Steps to time.")] = 5,
    compile: Annotated[bool, typer.Option(help="Compile each block.")] = False,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Time a training step of block diffusion under both forms of its loss."""
    from longreach.spec import architecture

    settings = {"vocab_size": vocab_size, "block_size": block_size, "objective": "diffusion"}
    spec = architecture(arch, size, **{k: v for k, v in settings.items() if v is not None})

    import torch

    from longreach.bench.objectives import step_costs
    from longreach.bench.timing import hardware
    from longreach.ops.placement import resolve_device

    where = resolve_device(device)
    try:
        costs = step_costs(spec, rows, length, steps, compile, where)
    except torch.OutOfMemoryError:
        raise LongreachError(f"{rows} × {length:,} tokens do not fit; lower --rows") from None
    every, one = costs
    if as_json:
        print_json({
            "model": spec.name, "parameters": spec.parameter_count(), "rows": rows,
            "length": length, "compiled": compile, "hardware": hardware(where),
            "forms": [cost._asdict() for cost in costs], "ratio": every.step_ms / one.step_ms,
        })  # fmt: skip
        return
    stdout.print(f"{spec.name}, {spec.parameter_count():,} parameters, {rows} × {length:,} tokens")
    stdout.print(hardware(where))
    for cost in costs:
        peak = f"{cost.peak_bytes / 1e9:8.1f} GB" if cost.peak_bytes else ""
        stdout.print(f"{cost.form:16}{cost.step_ms:9.1f} ms{cost.targets:9,} targets{peak}")
    stdout.print(
        f"All blocks: {every.targets / one.targets:.1f} times the targets "
        f"in {every.step_ms / one.step_ms:.2f} times the time"
    )
