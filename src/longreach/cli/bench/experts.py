"""`longreach bench experts`: time against the number of experts."""

from pathlib import Path
from typing import Annotated

import typer

from longreach.cli.common import DeviceOption, DtypeOption, JsonOption, print_json, stderr, stdout
from longreach.cli.values import items, token_count
from longreach.errors import LongreachError


def command(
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
    as_json: JsonOption = False,
) -> None:
    """Time each kind of expert layer against its number of experts."""
    import torch

    from longreach.bench import experts as bench
    from longreach.bench.timing import hardware
    from longreach.ops.placement import resolve_device, resolve_dtype

    where = resolve_device(device)
    kind, gpu = resolve_dtype(dtype, where), where.type == "cuda"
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
    setting = {**shape, "dtype": str(kind).removeprefix("torch."), "hardware": hardware(where)}
    console = stderr if as_json else stdout
    points: list[bench.Point] = []
    try:
        for point in bench.expert_costs(counts, **shape, device=where, dtype=kind):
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
