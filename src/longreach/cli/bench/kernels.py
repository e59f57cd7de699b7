"""`longreach bench kernels`."""

from typing import Annotated, Any

import typer
from rich.table import Table

from longreach.cli.common import DeviceOption, DtypeOption, JsonOption, print_json, stderr, stdout
from longreach.errors import LongreachError, unknown


def command(
    only: Annotated[str, typer.Option(help="Only kernels whose name holds this text.")] = "",
    peer: Annotated[
        bool, typer.Option("--peer", help="Also time cuDNN, FlexAttention and mamba-ssm, on a GPU.")
    ] = False,
    device: DeviceOption = "auto",
    dtype: DtypeOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Time the scans, the convolution and attention, forward and with backward."""
    from longreach.bench import kernels
    from longreach.bench.timing import hardware
    from longreach.ops.placement import resolve_device, resolve_dtype

    if not any(only in case.name for case in kernels.CASES):
        raise unknown("kernel", only, {case.name for case in kernels.CASES})
    place = resolve_device(device)
    precision = resolve_dtype(dtype, place)
    if peer and (place.type != "cuda" or precision.itemsize != 2):
        raise LongreachError("the kernels' peers need a GPU, and bfloat16 or float16")
    with stderr.status("Timing kernels"):
        rows = list(kernels.measure(place, precision, only, peer))
    dtype = str(precision).removeprefix("torch.")
    if as_json:
        print_json({"hardware": hardware(place), "dtype": dtype, "kernels": rows})
        return
    table = Table(
        "kernel", "batch × length", "ours", "ceiling", *["peer"] * peer,
        title=f"Milliseconds, forward / with backward: {hardware(place)}, {dtype}",
        caption="SSD's peer needs mamba-ssm on the path." if peer else None,
        box=None,
    )  # fmt: skip
    for row in rows:
        cells = [
            row["name"],
            f"{row['batch']} × {row['length']}",
            _pair(row),
            _pair(row["ceiling"]),
        ]
        table.add_row(*cells, *[f"{p['name']} {_pair(p)}" for p in [row["peer"]] if p])
    stdout.print(table)


def _pair(times: dict[str, Any]) -> str:
    return f"{times['forward_ms']:.2f} / {times['with_backward_ms']:.2f}"
