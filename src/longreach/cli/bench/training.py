"""`longreach bench train` and `coordinates`: a step's speed, and its effect as a model grows."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, cast, get_args

import typer
from rich.table import Table

from longreach.cli.common import DeviceOption, JsonOption, print_json, stderr, stdout
from longreach.errors import LongreachError, unknown
from longreach.spec import architecture
from longreach.spec.architecture_file import is_architecture_file
from longreach.spec.mup import Kind
from longreach.spec.presets.baselines import PAPER_DEVIATIONS


def train(
    arch: Annotated[
        str, typer.Option(help="Presets, YAML files or the peers' shapes, separated by commas.")
    ] = "mamba2-368m,mamba-372m,llama-375m",
    size: Annotated[str | None, typer.Option(help="The size of presets.")] = None,
    vocab_size: Annotated[int | None, typer.Option(help="The vocabulary of presets.")] = None,
    form: Annotated[
        str, typer.Option(help="For diffusion: all-blocks, single-frontier, or both with a comma.")
    ] = "all-blocks",
    batch: Annotated[int, typer.Option(min=1, help="Sequences in a step.")] = 16,
    length: Annotated[int, typer.Option(min=2, help="Tokens in a sequence.")] = 2048,
    steps: Annotated[int, typer.Option(min=1, help="Steps to time.")] = 5,
    compiled: Annotated[bool, typer.Option("--compile", help="Compile the blocks.")] = False,
    graphs: Annotated[bool, typer.Option("--graphs", help="Replay CUDA graphs.")] = False,
    recompute: Annotated[bool, typer.Option("--recompute", help="Recompute blocks.")] = False,
    optimizer: Annotated[str, typer.Option(help="adamw or muon.")] = "adamw",
    lora: Annotated[
        int | None, typer.Option(min=1, metavar="RANK", help="Train only adapters of this rank.")
    ] = None,
    peer: Annotated[
        bool,
        typer.Option("--peer", help="Also time a compiled Llama, or else transformers."),
    ] = False,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Time whole training steps on random tokens: bf16 autocast if the GPU has it, else fp32."""
    from longreach.bench import training
    from longreach.bench.timing import hardware, matrix_rate
    from longreach.objectives import DiffusionForm, training_flops
    from longreach.ops.placement import resolve_device, resolve_dtype
    from longreach.train.config import Lora, Optimizer, System
    from longreach.train.world import default_precision

    forms = cast(list[DiffusionForm], form.split(","))
    for name in forms:
        if name not in get_args(DiffusionForm):
            raise unknown("form", name, get_args(DiffusionForm))
    place, shapes = resolve_device(device), training.PEER_SHAPES
    specs = [
        shapes[name](name) if name in shapes else architecture(name, size, vocab_size=vocab_size)
        for name in arch.split(",")
    ]
    tuning = Optimizer.parse({"kind": optimizer}, lambda _: "--optimizer"), Lora(rank=lora)
    if peer and (lora or optimizer != "adamw"):
        raise LongreachError("--peer trains every weight with AdamW, so it is no match for these")
    peers = [training.peer(spec, place) if peer else {} for spec in specs]  # Refused before timing.
    precision = default_precision(place)
    manner = {"compile": compiled, "graphs": graphs, "recompute": recompute}
    system = System.parse({"precision": precision, **manner})
    matrix = matrix_rate(place, resolve_dtype(precision, place))
    rows = []
    for spec, others in zip(specs, peers, strict=True):
        ways = {
            name if spec.objective == "diffusion" else "": partial(
                training.our_step, spec, place, system, name, *tuning
            )
            for name in forms
        }
        for way, make in (ways | others).items():
            label = ", ".join(filter(None, [spec.name, way]))
            with stderr.status(f"Training {label}"):
                found = training.measure(spec, make, place, batch, length, steps)
            ceiling = matrix / training_flops(spec, length, way) / (2 / 3 if lora else 1)
            row = {"name": label, "parameters": spec.parameter_count(), "fits": found is not None}
            rows.append(row | {"ceiling_tokens_per_second": ceiling} | (found or {}))
    if as_json:
        settings = {
            "batch": batch,
            "length": length,
            "optimizer": optimizer,
            "lora": lora,
            **manner,
        }
        print_json({"hardware": hardware(place), **settings, "models": rows})
    else:
        _show(rows, f"{batch} × {length} tokens a step: {hardware(place)}, {precision}")


def _show(rows: list[dict[str, Any]], title: str) -> None:
    table = Table(
        "model", "parameters", "tokens/s", "ms/step", "of matrix rate", "peak GB",
        title=title, box=None,
    )  # fmt: skip
    for row in rows:
        if not row["fits"]:
            table.add_row(row["name"], f"{row['parameters']:,}", "out of memory")
            continue
        table.add_row(
            row["name"],
            f"{row['parameters']:,}",
            f"{row['tokens_per_second']:,.0f}",
            f"{row['step_ms']:.1f}",
            f"{row['tokens_per_second'] / row['ceiling_tokens_per_second']:.0%}",
            f"{row['peak_bytes'] / 1e9:.1f}" if row["peak_bytes"] else "-",
        )
    stdout.print(table)


def coordinates(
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

    from longreach.bench import coordinates as bench
    from longreach.ops.placement import resolve_device

    probe = bench.Probe(resolve_device(device), steps, learning_rate, range(seeds))
    sweeps: dict[str, dict[str, dict[int, bench.Coordinates]]] = {}
    with stderr.status("") as status:
        for (dimension, kind, value), spec in specs.items():
            status.update(f"{kind}, {dimension} {value}")
            sweeps.setdefault(dimension, {}).setdefault(kind, {})[value] = probe.measure(spec)
    if plot:
        bench.plot(sweeps, plot)
    table = Table("Varied", "Under", *bench.TITLES, title="Largest over smallest; 1 is level")
    results = []
    for dimension, curves in sweeps.items():
        for kind, curve in curves.items():
            spread = bench.spread(curve)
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
