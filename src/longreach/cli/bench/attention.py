"""`longreach bench attention`: dynamic mask attention against plain causal attention."""

from typing import Annotated

import typer

from longreach.cli.common import DeviceOption, DtypeOption, JsonOption, print_json, stdout
from longreach.errors import LongreachError


def command(
    rows: Annotated[
        int | None, typer.Option(min=1, help="Sequences. [default: 8; on a CPU, 1]")
    ] = None,
    length: Annotated[
        int | None, typer.Option(min=1, help="Tokens in each. [default: 4096; on a CPU, 512]")
    ] = None,
    heads: Annotated[int, typer.Option(min=1, help="Heads, each with its own gate.")] = 16,
    head_dim: Annotated[int, typer.Option(min=1, help="Channels of a head.")] = 128,
    keep_window: Annotated[
        int | None, typer.Option(min=1, help="Keys that a query keeps. [default: half the length]")
    ] = None,
    device: DeviceOption = "auto",
    dtype: DtypeOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Time the gates of dynamic mask attention against plain causal attention."""
    import torch

    from longreach.bench.attention import gate_costs
    from longreach.bench.timing import hardware
    from longreach.ops.placement import resolve_device, resolve_dtype

    where = resolve_device(device)
    kind, gpu = resolve_dtype(dtype, where), where.type == "cuda"
    rows, length = rows or (8 if gpu else 1), length or (4096 if gpu else 512)
    shape = {"rows": rows, "length": length, "heads": heads, "head_dim": head_dim}
    shape["keep_window"] = keep_window or max(1, length // 2)
    try:
        costs = gate_costs(**shape, device=where, dtype=kind)
    except torch.OutOfMemoryError:
        raise LongreachError(f"{rows} × {length:,} tokens do not fit; lower --rows") from None
    setting = {**shape, "dtype": str(kind).removeprefix("torch."), "hardware": hardware(where)}
    if as_json:
        print_json({**setting, "results": [cost._asdict() for cost in costs]})
        return
    stdout.print(", ".join(f"{name} {value}" for name, value in setting.items()), soft_wrap=True)
    stdout.print(f"{'':16}{'forward':>12}{'with backward':>16}{'against causal':>16}{'eager':>12}")
    for name, forward, both, eager in costs:
        ratio = both / costs[0].with_backward_ms
        stdout.print(f"{name:16}{forward:9.2f} ms{both:13.2f} ms{ratio:15.2f}×{eager:9.2f} ms")
