"""`longreach bench kernels` and `experts`: the time of single operations and layers."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from longreach.cli.common import (
    DeviceOption,
    DtypeOption,
    JsonOption,
    QuantizeOption,
    print_json,
    stderr,
    stdout,
)
from longreach.cli.values import items, placement, token_count
from longreach.errors import LongreachError, unknown


def kernels(
    only: Annotated[str, typer.Option(help="Only kernels whose name holds this text.")] = "",
    peer: Annotated[
        bool,
        typer.Option("--peer", help="Also time cuDNN, FlexAttention, mamba-ssm and fla, on a GPU."),
    ] = False,
    device: DeviceOption = "auto",
    dtype: DtypeOption = "auto",
    quantize: QuantizeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time the scans, the convolution and attention, forward and with backward.

    With --quantize, time its matrix products instead; their peer is the product in --dtype.
    """
    from longreach.bench import kernels as bench
    from longreach.bench.timing import hardware

    cases = bench.INT8_CASES if quantize else bench.CASES
    if not any(only in case.name for case in cases):
        raise unknown("kernel", only, {case.name for case in cases})
    place, precision = placement(device, dtype)
    if peer and (place.type != "cuda" or precision.itemsize != 2):
        raise LongreachError("the kernels' peers need a GPU, and bfloat16 or float16")
    with stderr.status("Timing kernels"):
        rows = list(bench.measure(place, precision, only, peer, bool(quantize)))
    dtype = str(precision).removeprefix("torch.")
    if as_json:
        print_json({"hardware": hardware(place), "dtype": dtype, "kernels": rows})
        return
    table = Table(
        "kernel", "batch × length", "ours", "queued", "ceiling", *["peer"] * peer,
        title=f"Milliseconds, forward / with backward: {hardware(place)}, {dtype}",
        caption="Queued is ours with backward, when no launch waits for the host."
        + " The scans' peers need mamba-ssm and fla-core on the path." * peer,
        box=None,
    )  # fmt: skip
    for row in rows:
        cells = [
            row["name"],
            f"{row['batch']} × {row['length']}",
            _pair(row),
            "-" if row["queued_ms"] is None else f"{row['queued_ms']:.2f}",
            _pair(row["ceiling"]),
        ]
        table.add_row(*cells, *[f"{p['name']} {_pair(p)}" for p in [row["peer"]] if p])
    stdout.print(table)


def _pair(times: dict[str, Any]) -> str:
    pair = times["forward_ms"], times["with_backward_ms"]
    return " / ".join("-" if time is None else f"{time:.2f}" for time in pair)


def experts(
    experts: Annotated[
        str | None,
        typer.Option(
            help="Square numbers, separated by commas. "
            "[default: powers of 4 from 64 to 262144; on a CPU, to 4096]"
        ),
    ] = None,
    active: Annotated[int, typer.Option(min=4, help="Experts a token, a multiple of 4.")] = 32,
    width: Annotated[
        int | None, typer.Option(min=1, help="The model's width. [default: 1024; on a CPU, 256]")
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(help="Tokens in one call. [default: 16k; on a CPU, 512]")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Draw the times to this PNG file.")
    ] = None,
    device: DeviceOption = "auto",
    dtype: DtypeOption = "auto",
    quantize: QuantizeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time each kind of expert layer against its number of experts."""
    if quantize:
        raise LongreachError(
            "this times training, which quantised weights are not for; use bench decode --quantize"
        )
    import torch

    from longreach.bench import experts as bench
    from longreach.bench.timing import hardware

    place, precision = placement(device, dtype)
    gpu = place.type == "cuda"
    counts = (
        _counts(experts)
        if experts is not None
        else [4**power for power in range(3, 10 if gpu else 7)]
    )
    if active % bench.HEADS:
        raise LongreachError(
            f"--active must be a multiple of the {bench.HEADS} heads, not {active}"
        )
    if plot and not plot.parent.is_dir():
        raise LongreachError(f"there is no folder {plot.parent} for --plot")
    shape = {
        "active": active,
        "width": width or (1024 if gpu else 256),
        "tokens": token_count(tokens or ("16k" if gpu else "512"), "--tokens"),
    }
    setting = {**shape, "dtype": str(precision).removeprefix("torch."), "hardware": hardware(place)}
    console = stderr if as_json else stdout
    points: list[bench.Timing] = []
    try:
        for point in bench.expert_costs(counts, **shape, device=place, dtype=precision):
            if not points:
                console.print(", ".join(f"{k} {v}" for k, v in setting.items()), soft_wrap=True)
                console.print(
                    f"{'':24}{'experts':>8}{'forward':>12}{'with backward':>16}{'eager':>12}"
                )
            console.print("{:24}{:8,}{:9.2f} ms{:13.2f} ms{:9.2f} ms".format(*point))
            points.append(point)
    except torch.OutOfMemoryError:
        raise LongreachError("the layers do not fit; lower --tokens or --experts") from None
    if plot:
        bench.plot(points, plot)
    if as_json:
        print_json({**setting, "results": [point._asdict() for point in points]})


def _counts(text: str) -> list[int]:
    entries = items(text, "--experts")
    if not all(entry.isdecimal() for entry in entries):
        raise LongreachError(f"--experts takes numbers separated by commas, not {text!r}")
    return sorted(set(map(int, entries)))
