"""`longreach bench decode`, `serve` and `cpu`: the engine alone, behind HTTP, and on a CPU."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.table import Column, Table

from longreach.cli.common import (
    DeviceOption,
    DtypeOption,
    JsonOption,
    QuantizeOption,
    print_json,
    print_note,
    stderr,
    stdout,
)
from longreach.cli.values import (
    given,
    items,
    names_architecture,
    placement,
    token_count,
    token_counts,
)
from longreach.errors import LongreachError
from longreach.spec import ModelSpec, architecture, preset, preset_names

if TYPE_CHECKING:
    from longreach.bench.decoding_report import Point, Sweep

_COLUMNS = ["context", "batch", "ms/step", "tok/s", "bandwidth", "memory GB", "prefill s"]


def decode(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="Presets or YAML files, which get random weights; saved models; or the "
            "decode.json of earlier runs, to plot beside them.",
        ),
    ],
    size: Annotated[str | None, typer.Option(help="A preset's size, such as 125m.")] = None,
    vocab_size: Annotated[int | None, typer.Option(help="A preset's vocabulary.")] = None,
    objective: Annotated[str | None, typer.Option(help="A preset's: ar or diffusion.")] = None,
    block_size: Annotated[int | None, typer.Option(help="A diffusion preset's block.")] = None,
    context: Annotated[
        str | None,
        typer.Option(help="Prompt lengths. [default: 1k,4k,16k,64k,256k; on a CPU 1k,4k]"),
    ] = None,
    batch: Annotated[str, typer.Option(help="Batch sizes; max is the largest that fits.")] = "1,8",
    steps: Annotated[int, typer.Option(min=1, help="Steps to time at each point.")] = 64,
    steps_per_block: Annotated[
        int | None, typer.Option(min=1, help="Under diffusion. [default: half the block]")
    ] = None,
    prefill: Annotated[
        bool, typer.Option(help="Really prefill, or save the time and fill the cache with noise.")
    ] = True,
    peer: Annotated[
        bool, typer.Option("--peer", help="Time transformers too; on a GPU, also compiled.")
    ] = False,
    out: Annotated[Path, typer.Option(help="The folder for JSON and plots.")] = Path("runs/decode"),
    device: DeviceOption = "auto",
    dtype: DtypeOption = "auto",
    quantize: QuantizeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Sweep the engine over context and batch size, and write JSON and plots."""
    from longreach.bench.decoding_report import Report, plot
    from longreach.data.stored import read_record, write_record

    contexts = None if context is None else sorted(set(token_counts(context, "--context")))
    batches = [_batch_size(item) for item in dict.fromkeys(items(batch, "--batch"))]
    settings = {"vocab_size": vocab_size, "objective": objective, "block_size": block_size}
    earlier = [Path(name) for name in models if name.endswith(".json")]
    sweeps = [sweep for path in earlier for sweep in read_record(Report, path).sweeps]
    specs = {name: _spec(name, size, settings) for name in models if not name.endswith(".json")}
    out.mkdir(parents=True, exist_ok=True)

    if specs:
        from longreach import load
        from longreach.bench.decoding import DecodingBench, Method, random_network
        from longreach.bench.decoding_peer import peer_sweeps
        from longreach.bench.peers import transformers_config
        from longreach.bench.timing import copy_bandwidth, release_memory
        from longreach.interop import read_spec

        where, precision = placement(device, dtype)
        shapes = {name: spec or read_spec(name) for name, spec in specs.items()} if peer else {}
        for shape in shapes.values():
            transformers_config(shape)
        lengths = contexts or [1024 * 4**power for power in range(2 if where.type == "cpu" else 5)]
        method, bandwidth = Method(steps, steps_per_block, prefill), copy_bandwidth(where)

        def measure(name: str, spec: ModelSpec | None) -> Iterator["Sweep"]:
            """Only the sweep holds the network, so it cannot add to the next one's peak."""
            release_memory()
            network = (
                random_network(spec, where, precision, quantize)
                if spec
                else load(name, where, precision, quantize=quantize).network
            )
            bench = DecodingBench(network, method, bandwidth)
            return bench.sweep(name, spec is not None, lengths, batches)

        for name, spec in specs.items():
            for sweep in measure(name, spec):
                write_record(out / "decode.json", Report(sweeps=(*sweeps, sweep)))
                stderr.print(f"{name}: {_progress(sweep, len(lengths) * len(batches))}")
            sweeps.append(sweep)
            for theirs in peer_sweeps(shapes[name], sweep, where, steps) if peer else ():
                sweeps.append(theirs)
                write_record(out / "decode.json", Report(sweeps=tuple(sweeps)))
                stderr.print(f"{theirs.model}: {_progress(theirs, len(sweep.points))}")

    report = Report(sweeps=tuple(sweeps))
    write_record(out / "decode.json", report)
    if as_json:
        print_json(report.model_dump())
    else:
        for sweep in sweeps:
            _show_sweep(sweep)
    if any(sweep.points for sweep in sweeps):
        plot(report, out)
    stderr.print(f"results are in {out}")


def _batch_size(text: str) -> int | Literal["max"]:
    if text == "max":
        return "max"
    if not text.isdecimal() or not int(text):
        raise LongreachError(f"--batch needs positive counts or max, got {text!r}")
    return int(text)


def _spec(name: str, size: str | None, settings: dict[str, Any]) -> ModelSpec | None:
    """The architecture to give random weights, or None for a saved model that can be opened."""
    from longreach.interop import read_spec

    if names_architecture(name):
        return architecture(name, size, **given(settings))
    read_spec(name)
    return None


def _progress(sweep: "Sweep", settings: int) -> str:
    done = f"{len(sweep.points) + len(sweep.out_of_memory)} of {settings}"
    if not sweep.points:
        return done
    last = sweep.points[-1]
    return f"{done}; {last.step_ms:.2f} ms a step at context {last.context:,}, batch {last.batch}"


def _show_sweep(sweep: "Sweep") -> None:
    from longreach.bench.decoding_report import tokens_label

    notes = [
        f"{sweep.parameters:,} parameters",
        "random weights" if sweep.random_weights else "saved weights",
        sweep.dtype,
        "CUDA graphs" if any(point.graphs for point in sweep.points) else "no CUDA graphs",
    ]
    if sweep.block_size > 1:
        notes.append(f"{sweep.steps_per_block} steps a block of {sweep.block_size}")
    stdout.print(f"{sweep.model}: {', '.join(notes)}", soft_wrap=True)
    stdout.print(f"{sweep.hardware}, copying {sweep.copy_bytes_per_second / 1e9:,.0f} GB/s")
    table = Table(*(Column(name, justify="right") for name in _COLUMNS), box=None)
    for point in sweep.points:
        table.add_row(tokens_label(point.context), str(point.batch), *_figures(sweep, point))
    for setting in sweep.out_of_memory:
        table.add_row(tokens_label(setting.context), str(setting.batch), "no room")
    stdout.print(table, "")


def _figures(sweep: "Sweep", point: "Point") -> list[str]:
    return [
        f"{point.step_ms:.2f}",
        f"{point.tokens_per_second:,.0f}",
        f"{point.bandwidth_share:.0%}",
        f"{sweep.memory(point) / 1e9:.3g}",
        f"{point.prefill_seconds:.3f}" if point.prefill_seconds else "skipped",
    ]


def serve(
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
    tokenizer: Annotated[
        str | None, typer.Option(help="A preset's, and so its vocabulary. [default: bytes]")
    ] = None,
    requests: Annotated[int, typer.Option(min=1, max=10**6, help="Requests in all.")] = 128,
    concurrency: Annotated[int, typer.Option(min=1, max=1000, help="Streams at once.")] = 32,
    prompt_tokens: Annotated[str, typer.Option(help="A prompt's length, such as 4k.")] = "128",
    max_tokens: Annotated[int, typer.Option(min=1, help="The length of an answer.")] = 256,
    schema_share: Annotated[
        float, typer.Option(min=0, max=1, help="The share of requests under a JSON schema.")
    ] = 0,
    timeout: Annotated[
        float, typer.Option(min=1, max=1e6, help="Give up after these seconds.")
    ] = 600,
    device: DeviceOption = "auto",
    dtype: DtypeOption = "auto",
    quantize: QuantizeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Load a server with streamed completions. With MODEL, time the bare engine too."""
    if (source is None) == (url is None):
        raise LongreachError("give either MODEL or the --url of a running server")
    if url and quantize:
        raise LongreachError("--quantize needs a MODEL; a running server has its weights already")
    is_preset = source in preset_names()
    if tokenizer and not is_preset:
        raise LongreachError("--tokenizer is for a preset; a saved model has its own")
    from longreach.bench.load import Load, send

    length = token_count(prompt_tokens, "--prompt-tokens")
    load = Load(requests, concurrency, length, max_tokens, timeout, schema_share)
    with stderr.status(f"Sending {requests} requests"):
        if source is None:
            result = send(load, url or "", api_key)
        else:
            from longreach import api
            from longreach.bench import decoding, serving, timing
            from longreach.text import load_tokenizer

            place, precision = placement(device, dtype)
            if is_preset:
                reader = load_tokenizer(tokenizer) if tokenizer else None
                spec = preset(source, size, **given({"vocab_size": reader and reader.size}))
                model = api.Model(decoding.random_network(spec, place, precision, quantize), reader)
            else:
                model = api.load(source, place, precision, quantize=quantize)
            setting = {"hardware": timing.hardware(place), "random_weights": is_preset}
            result = setting | serving.measure(model, load)
    if as_json:
        print_json(result)
    else:
        _show_load(result)


def _show_load(result: dict[str, Any]) -> None:
    stdout.print(
        f"{result['requests']} requests in {result['seconds']:.1f} s, {result['failed']} failed: "
        f"{result['tokens_per_second']:,.0f} tokens/s, "
        f"{result['requests_per_second']:.1f} requests/s; "
        f"the clients used {result['clients_core_share']:.0%} of a core"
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


def cpu(
    threads: Annotated[
        int | None, typer.Option(min=1, help="Threads to compute with. [default: torch's choice]")
    ] = None,
    peer: Annotated[
        bool, typer.Option("--peer", help="Also time llama.cpp, and for minutes transformers.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Prefill, decode and train a Mamba-1, a Mamba-2 and a Llama of 130M on the CPU."""
    import torch

    from longreach.bench import cpu as bench
    from longreach.bench.timing import hardware

    if threads:
        torch.set_num_threads(threads)
    results, found = [], bench.available_peers() if peer else {}
    peers = [name for name in found if found[name]]
    if peer and not peers:
        raise LongreachError(
            "--peer needs transformers, from Longreach's `hf` extra, or llama.cpp's llama-bench on "
            "the PATH"
        )
    for name in found.keys() - peers:
        print_note(f"{name} was not found, so it is not timed")
    for spec in [*bench.mamba_specs(), bench.llama_spec()]:
        with stderr.status(f"Timing {spec.name}"):
            for result in bench.measure(spec, peers):
                speed = f"{result.tokens_per_second:.1f} tokens/s"
                stderr.print(f"{spec.name} {result.work}: {speed}, {result.share:.0%} of ceiling")
                results.append(result)
    machine = hardware(torch.device("cpu"))
    if as_json:
        rows = [asdict(result) | {"share": result.share} for result in results]
        print_json({"hardware": machine, "weights": "random", "results": rows})
        return
    table = Table("model", "work", title=f"Tokens a second: {machine}", box=None)
    for heading in ("ours", "ceiling", "share", *peers):
        table.add_column(heading, justify="right")
    for result in results:
        cells = [f"{result.tokens_per_second:.1f}", f"{result.ceiling:.1f}", f"{result.share:.0%}"]
        theirs = {"transformers": result.peer, "llama.cpp": result.llama_cpp}
        cells += [f"{theirs[name]:.1f}" if theirs[name] else "-" for name in peers]
        table.add_row(result.model, result.work, *cells)
    stdout.print(table)
