"""`longreach bench serve`."""

from typing import Annotated, Any

import typer
from rich.table import Table

from longreach.cli.common import DeviceOption, DtypeOption, JsonOption, print_json, stderr, stdout
from longreach.cli.values import token_count
from longreach.errors import LongreachError
from longreach.spec import preset, preset_names


def command(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]", help="A model to serve here, or a preset with random weights."
        ),
    ] = None,
    url: Annotated[str | None, typer.Option(help="A running server, instead of MODEL.")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="LONGREACH_API_KEY", help="That server's key.")
    ] = None,
    size: Annotated[str | None, typer.Option(help="The size of a preset.")] = None,
    requests: Annotated[int, typer.Option(min=1, max=10**6, help="Requests in all.")] = 128,
    concurrency: Annotated[int, typer.Option(min=1, max=1000, help="Streams at once.")] = 32,
    prompt_tokens: Annotated[str, typer.Option(help="A prompt's length, such as 4k.")] = "128",
    max_tokens: Annotated[int, typer.Option(min=1, help="The length of an answer.")] = 256,
    timeout: Annotated[
        float, typer.Option(min=1, max=1e6, help="Give up after these seconds.")
    ] = 600,
    device: DeviceOption = "auto",
    dtype: DtypeOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Load a server with streamed completions. With MODEL, time the bare engine too."""
    if (source is None) == (url is None):
        raise LongreachError("give either MODEL or the --url of a running server")
    from longreach.bench.load import Load, send

    length = token_count(prompt_tokens, "--prompt-tokens")
    load = Load(requests, concurrency, length, max_tokens, timeout)
    with stderr.status(f"Sending {requests} requests"):
        if source is None:
            result = send(load, url or "", api_key)
        else:
            from longreach import api
            from longreach.bench import decoding, serving, timing
            from longreach.ops.placement import resolve_device, resolve_dtype

            place, is_preset = resolve_device(device), source in preset_names()
            precision = resolve_dtype(dtype, place)
            model = (
                api.Model(decoding.random_network(preset(source, size), place, precision))
                if is_preset
                else api.load(source, place, precision)
            )
            setting = {"hardware": timing.hardware(place), "random_weights": is_preset}
            result = setting | serving.measure(model, load)
    if as_json:
        print_json(result)
    else:
        _show(result)


def _show(result: dict[str, Any]) -> None:
    stdout.print(
        f"{result['requests']} requests in {result['seconds']:.1f} s, {result['failed']} failed: "
        f"{result['tokens_per_second']:,.0f} tokens/s, "
        f"{result['requests_per_second']:.1f} requests/s"
    )
    if "share_of_engine" in result:
        weights = "random" if result["random_weights"] else "saved"
        stdout.print(
            f"{result['share_of_engine']:.0%} of the bare engine's "
            f"{result['engine_tokens_per_second']:,.0f} tokens/s; "
            f"{result['hardware']}, {weights} weights"
        )
    table = Table("milliseconds", "median", "p99", box=None)
    for name in ("first_token", "per_token", "request"):
        table.add_row(name.replace("_", " "), *(f"{v:.1f}" for v in result[f"{name}_ms"].values()))
    stdout.print(table)
