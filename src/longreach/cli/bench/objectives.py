"""`longreach bench objectives`: an all-blocks training step against a single-frontier one."""

from typing import Annotated, get_args

import typer

from longreach.cli.common import DeviceOption, JsonOption, print_json, stdout
from longreach.errors import LongreachError


def command(
    arch: Annotated[str, typer.Argument(help="A preset or a YAML file.")] = "diffusion-hybrid",
    size: Annotated[str | None, typer.Option(help="tiny, small, or a count such as 320m.")] = None,
    vocab_size: Annotated[int | None, typer.Option(help="With the mask token.")] = None,
    block_size: Annotated[int | None, typer.Option(help="[default: 32]")] = None,
    batch: Annotated[int, typer.Option(min=1, help="Sequences in the batch.")] = 4,
    length: Annotated[int, typer.Option(min=1, help="Tokens in each.")] = 1024,
    steps: Annotated[int, typer.Option(min=1, help="Steps to time.")] = 5,
    compiled: Annotated[bool, typer.Option("--compile", help="Compile the blocks.")] = False,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Time a training step of block diffusion under both forms of its loss."""
    from longreach.spec import architecture

    spec = architecture(
        arch, size, vocab_size=vocab_size, block_size=block_size, objective="diffusion"
    )

    import torch

    from longreach.bench.decoding import release_memory
    from longreach.bench.timing import hardware
    from longreach.bench.training import measure
    from longreach.objectives.choice import DiffusionForm
    from longreach.ops.placement import resolve_device
    from longreach.train.config import System

    where = resolve_device(device)
    system = System(precision="bf16" if where.type == "cuda" else "fp32", compile=compiled)
    forms = {}
    for form in get_args(DiffusionForm):
        release_memory()
        torch.manual_seed(0)  # The same weights and the same batches for both.
        try:
            forms[form] = measure(spec, where, batch, length, steps, system, form)
        except torch.OutOfMemoryError:
            raise LongreachError(f"{batch} × {length:,} tokens do not fit; lower --batch") from None
    ratio = forms["all-blocks"]["step_ms"] / forms["single-frontier"]["step_ms"]
    if as_json:
        settings = {"batch": batch, "length": length, "compile": compiled}
        print_json({"hardware": hardware(where), **settings, "forms": forms, "ratio": ratio})
        return
    stdout.print(f"{spec.name}, {spec.parameter_count():,} parameters, {batch} × {length:,} tokens")
    stdout.print(hardware(where))
    for form, found in forms.items():
        peak = f"{found['peak_bytes'] / 1e9:8.1f} GB" if found["peak_bytes"] else ""
        stdout.print(f"{form:16}{found['step_ms']:9.1f} ms a step{peak}")
    blocks = -(-length // spec.block_size)
    stdout.print(f"All blocks: {blocks} times the targets in {ratio:.2f} times the time")
