"""`longreach inspect`: an architecture's layers and what they cost, from its spec alone."""

from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from longreach.cli.common import JsonOption, QuantizeOption, print_json, stdout
from longreach.cli.values import given, names_architecture, parse_settings, token_count
from longreach.errors import LongreachError, unknown
from longreach.spec import ModelSpec, architecture
from longreach.spec.summary import repeats, summarize

_ITEMSIZES = {"bfloat16": 2, "bf16": 2, "float16": 2, "fp16": 2, "float32": 4, "fp32": 4}


def command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="ARCH|MODEL",
            help="A preset, a YAML file, a run folder, a saved model or a hub name.",
        ),
    ],
    size: Annotated[str | None, typer.Option(help="tiny, small, or a count such as 125m.")] = None,
    depth: Annotated[
        int | None, typer.Option(help="The depth in the SambaY paper's scaling family.")
    ] = None,
    objective: Annotated[str | None, typer.Option(help="ar or diffusion.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A setting, such as window=512."),
    ] = None,
    context: Annotated[str, typer.Option(help="Tokens in the cache; 64k is 65,536.")] = "4k",
    dtype: Annotated[str, typer.Option(help="bfloat16, float16 or float32.")] = "bfloat16",
    quantize: QuantizeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the layers with their parameters, FLOPs and cache. Allocates no weights."""
    if dtype not in _ITEMSIZES:
        raise unknown("dtype", dtype, _ITEMSIZES)
    chosen = {"size": size, "depth": depth, "objective": objective}
    chosen |= {key.removeprefix("model."): value for key, value in parse_settings(settings).items()}
    spec, stored = _resolve(source, given(chosen))
    summary = {"dtype": dtype} | summarize(
        spec, token_count(context, "--context"), _ITEMSIZES[dtype]
    )
    if quantization := quantize or stored:
        from longreach.network.quantization import quantized_bytes

        held = quantized_bytes(spec, _ITEMSIZES[dtype])
        summary |= {"quantization": quantization, "weight_bytes": held}
    if as_json:
        print_json(summary)
    else:
        show_architecture(spec, summary, stdout)


def _resolve(source: str, chosen: dict[str, Any]) -> tuple[ModelSpec, str | None]:
    """The spec, and a saved model's quantization."""
    if names_architecture(source):
        return architecture(source, **chosen), None
    if chosen:
        raise LongreachError(f"{source} is a model, so its {next(iter(chosen))} cannot be set")
    from longreach.checkpoint.folder import read_quantization
    from longreach.interop import identify
    from longreach.source import open_source

    files = open_source(source)
    return identify(files)[0], read_quantization(files)


def show_architecture(spec: ModelSpec, summary: dict[str, Any], console: Console) -> None:
    blocks = f"diffusion in blocks of {spec.block_size}"
    console.print(
        f"{spec.name}: width {spec.width:,}, {spec.depth} blocks, "
        f"{blocks if spec.objective == 'diffusion' else 'autoregressive'}, "
        f"{spec.parameterization.kind}"
    )
    console.print(_stack(spec, summary))
    held = f"int8 and {summary['dtype']}" if summary["quantization"] else summary["dtype"]
    console.print(
        f"Parameters  {summary['parameters']:,} with the norms, "
        f"{summary['parameters'] - spec.embedding_count:,} outside the embeddings\n"
        f"Weights     {_bytes(summary['weight_bytes'])} in {held}\n"
        f"FLOPs       {_count(summary['flops_per_token'])} for one token's forward pass, "
        f"after {summary['context']:,} others\n"
        f"Cache       {_bytes(summary['state_bytes'])} in {summary['dtype']}: "
        f"{_bytes(summary['state_bytes_fixed'])} fixed, "
        f"and {summary['state_bytes_per_token']:,} bytes per token"
    )


def _stack(spec: ModelSpec, summary: dict[str, Any]) -> Table:
    """One row a layer, from the input on. A bracket holds a pattern that repeats."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("blocks", justify="right", no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column("layer", overflow="fold")
    for heading in ("params", "FLOPs", "cache"):
        table.add_column(heading, justify="right", no_wrap=True)
    matrix = spec.vocab_size * spec.width
    table.add_row("", "", f"embedding ({spec.vocab_size:,} ids)", _count(matrix))
    for start, period, times in repeats(spec.blocks):
        layers = [
            (role, layer)
            for block in summary["blocks"][start : start + period]
            for role, layer in block.items()
        ]
        label = f"{start}-{start + period * times - 1} {times}x" if times > 1 else str(start)
        bracket = "╭" + "│" * (len(layers) - 2) + "╰" if len(layers) > 1 else "─"
        for row, (role, layer) in enumerate(layers):
            exports = "".join(f" → {name}" for name in layer["exports"])
            table.add_row(
                "" if row else label,
                bracket[row],
                layer["description"] + exports,
                _count(layer["parameters"]),
                _count(layer["flops_per_token"]),
                _bytes(layer["state_bytes"]) if layer["state_bytes"] else "",
                style="dim" if role == "ffn" else None,
            )
    head = ("head (tied)", "") if spec.tie_embeddings else ("head", _count(matrix))
    table.add_row("", "", *head, _count(2 * matrix))
    return table


def _count(number: int) -> str:
    return _scaled(number, 1000, ["", "k", "M", "G", "T"])


def _bytes(number: int) -> str:
    return _scaled(number, 1024, [" B", " KiB", " MiB", " GiB", " TiB"])


def _scaled(number: int, base: int, units: list[str]) -> str:
    power = sum(number >= base**step for step in range(1, len(units)))
    value = number / base**power
    return f"{value:.{0 if power == 0 or value >= 100 else 1 if value >= 10 else 2}f}{units[power]}"
