"""`longreach bench kernels`."""

from typing import Annotated

import typer
from rich.table import Table

from longreach.cli.common import DeviceOption, DtypeOption, JsonOption, print_json, stderr, stdout
from longreach.errors import unknown


def command(
    only: Annotated[str, typer.Option(help="Only kernels whose name holds this text.")] = "",
    device: DeviceOption = "auto",
    dtype: DtypeOption = "auto",
    json: JsonOption = False,
) -> None:
    """Time the scans, the convolution and attention, forward and with backward."""
    from longreach.bench import kernels
    from longreach.bench.timing import hardware
    from longreach.ops.placement import resolve_device, resolve_dtype

    if not any(only in case.name for case in kernels.CASES):
        raise unknown("kernel", only, {case.name for case in kernels.CASES})
    place = resolve_device(device)
    precision = resolve_dtype(dtype, place)
    with stderr.status("Timing kernels"):
        rows = list(kernels.measure(place, precision, only))
    if json:
        print_json({"hardware": hardware(place), "dtype": str(precision), "kernels": rows})
        return
    table = Table(
        "kernel", "batch × length", "forward", "with backward", "copy", "peer",
        title=f"Milliseconds: {hardware(place)}, {precision}",
        caption="copy: moving the forward pass's inputs and output once. "
        "peer: recorded on an H100 in bf16, not in this run.",
        box=None,
    )  # fmt: skip
    for row in rows:
        times = (f"{row[key]:.2f}" for key in ("forward_ms", "with_backward_ms", "copy_ms"))
        peer = " / ".join(map(str, row["peer_ms"] or "-"))
        table.add_row(row["name"], f"{row['batch']} × {row['length']}", *times, peer)
    stdout.print(table)
