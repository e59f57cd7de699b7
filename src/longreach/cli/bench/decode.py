"""`longreach bench decode`: latency, throughput and memory against context and batch size."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from longreach.cli.common import DeviceOption, DtypeOption, JsonOption, print_json, stderr, stdout
from longreach.cli.values import items, token_counts
from longreach.errors import LongreachError

if TYPE_CHECKING:
    from longreach.bench.decoding_report import Point, Sweep
    from longreach.spec import ModelSpec

_COLUMNS = ["context", "batch", "ms/step", "tok/s", "bandwidth", "memory GB", "prefill s"]


def command(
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
    out: Annotated[Path, typer.Option(help="The folder for JSON and plots.")] = Path("runs/decode"),
    device: DeviceOption = "auto",
    dtype: DtypeOption = "auto",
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
        from longreach.bench.timing import copy_bandwidth, release_memory
        from longreach.ops.placement import resolve_device, resolve_dtype

        where = resolve_device(device)
        precision = resolve_dtype(dtype, where)
        lengths = contexts or [1024 * 4**power for power in range(2 if where.type == "cpu" else 5)]
        method, bandwidth = Method(steps, steps_per_block, prefill), copy_bandwidth(where)

        def measure(name: str, spec: "ModelSpec | None") -> Iterator["Sweep"]:
            """Only the sweep holds the network, so it cannot add to the next one's peak."""
            release_memory()
            network = (
                random_network(spec, where, precision)
                if spec
                else load(name, where, precision).network
            )
            bench = DecodingBench(network, method, bandwidth)
            return bench.sweep(name, spec is not None, lengths, batches)

        for name, spec in specs.items():
            for sweep in measure(name, spec):
                write_record(out / "decode.json", Report(sweeps=(*sweeps, sweep)))
                stderr.print(f"{name}: {_progress(sweep, len(lengths) * len(batches))}")
            sweeps.append(sweep)

    report = Report(sweeps=tuple(sweeps))
    write_record(out / "decode.json", report)
    if as_json:
        print_json(report.model_dump())
    else:
        for sweep in sweeps:
            _print(sweep)
    if any(sweep.points for sweep in sweeps):
        plot(report, out)
    stderr.print(f"results are in {out}")


def _batch_size(text: str) -> int | Literal["max"]:
    if text == "max":
        return "max"
    if not text.isdecimal() or not int(text):
        raise LongreachError(f"--batch needs positive counts or max, got {text!r}")
    return int(text)


def _spec(name: str, size: str | None, settings: dict[str, Any]) -> "ModelSpec | None":
    """The architecture to give random weights, or None for a saved model that can be opened."""
    from longreach.interop import read_spec
    from longreach.spec import architecture, preset_names
    from longreach.spec.lookup import is_architecture_file

    saved = "/" in name or Path(name).exists()
    if name in preset_names() or is_architecture_file(name) or not saved:
        return architecture(name, size, **{k: v for k, v in settings.items() if v is not None})
    read_spec(name)
    return None


def _progress(sweep: "Sweep", settings: int) -> str:
    done = f"{len(sweep.points) + len(sweep.out_of_memory)} of {settings}"
    if not sweep.points:
        return done
    last = sweep.points[-1]
    return f"{done}; {last.step_ms:.2f} ms a step at context {last.context:,}, batch {last.batch}"


def _print(sweep: "Sweep") -> None:
    from rich.table import Column, Table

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
