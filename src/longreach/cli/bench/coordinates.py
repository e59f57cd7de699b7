"""`longreach bench coordinates`: whether activations stay level as a model grows."""

from pathlib import Path
from typing import Annotated, get_args

import typer
from rich.table import Table

from longreach.cli.common import DeviceOption, JsonOption, print_json, stderr, stdout
from longreach.errors import LongreachError
from longreach.spec import architecture
from longreach.spec.lookup import is_architecture_file
from longreach.spec.mup import Kind
from longreach.spec.presets.scaling_family import PAPER_DEVIATIONS


def command(
    arch: Annotated[str, typer.Option(help="A preset, or a YAML file (widths only).")] = "sambay",
    width: Annotated[int, typer.Option(min=8, help="The least width.")] = 32,
    depth: Annotated[int, typer.Option(min=1, help="The least depth.")] = 8,
    doublings: Annotated[int, typer.Option(min=1, max=6, help="Of each, in turn.")] = 3,
    tied: Annotated[bool, typer.Option("--tied/--untied", help="Embedding and head.")] = False,
    steps: Annotated[int, typer.Option(min=2, help="Of AdamW.")] = 4,
    learning_rate: Annotated[float, typer.Option(min=1e-8, max=1, help="The base rate.")] = 1e-3,
    seeds: Annotated[int, typer.Option(min=1, help="Runs to average.")] = 1,
    plot: Annotated[Path | None, typer.Option(help="Write a PNG here.")] = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """The coordinate check: the size of activations and of their updates, by width and depth."""
    if plot and not plot.parent.is_dir():
        raise LongreachError(f"there is no folder {plot.parent} for the plot")
    least = {"width": width} | ({} if is_architecture_file(arch) else {"depth": depth})
    base = {"base_width": width, "base_depth": depth} | PAPER_DEVIATIONS
    specs = {
        (dimension, kind, value): architecture(
            arch,
            parameterization=base | {"kind": kind},
            tie_embeddings=tied,
            **least | {dimension: value},
        )
        for dimension, start in least.items()
        for kind in get_args(Kind)
        for value in (start << doubling for doubling in range(doublings + 1))
    }

    from longreach.bench import coordinates
    from longreach.ops.placement import resolve_device

    probe = coordinates.Probe(resolve_device(device), steps, learning_rate, range(seeds))
    sweeps: dict[str, dict[str, dict[int, coordinates.Coordinates]]] = {}
    with stderr.status("") as status:
        for (dimension, kind, value), spec in specs.items():
            status.update(f"{kind}, {dimension} {value}")
            sweeps.setdefault(dimension, {}).setdefault(kind, {})[value] = probe.measure(spec)
    if plot:
        coordinates.plot(sweeps, plot)
    table = Table("Varied", "Under", *coordinates.TITLES, title="Largest over smallest; 1 is level")
    results = []
    for dimension, curves in sweeps.items():
        for kind, curve in curves.items():
            spread = coordinates.spread(curve)
            table.add_row(dimension, kind, *(f"{ratio:.2f}" for ratio in spread))
            points = [{dimension: value} | point._asdict() for value, point in curve.items()]
            results.append(
                {
                    "varied": dimension,
                    "parameterization": kind,
                    "spread": spread._asdict(),
                    "points": points,
                }
            )
    if as_json:
        print_json({"arch": arch, "sweeps": results})
    else:
        stdout.print(table)
