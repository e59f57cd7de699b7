"""`longreach convert`."""

import os
import time
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from longreach.cli.common import (
    CheckpointEveryOption,
    DeviceOverride,
    JsonOption,
    print_json,
    stderr,
    stdout,
)
from longreach.cli.inspect import show_architecture
from longreach.cli.plugins import command_line
from longreach.cli.values import given, parse_settings, tune_heap
from longreach.spec.summary import summarize

if TYPE_CHECKING:
    from longreach.convert.config import ConvertConfig
    from longreach.convert.outline import Outline


def command(
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="A new folder, which then opens as a MODEL.")],
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="The teacher: a hub name, a saved model or a run."),
    ] = None,
    to: Annotated[str | None, typer.Option(help="hybrid, sambay or doge.")] = None,
    objective: Annotated[str | None, typer.Option(help="ar or diffusion. [default: ar]")] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(help="Text or conversations to mix with what the teacher writes; may repeat."),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(help="Optimiser steps of all stages; 0 only initialises.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE.yaml", help="Settings; options override them.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Fixes text and weights. [default: 0]")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue what is in --out, or start if it is new.")
    ] = False,
    checkpoint_every: CheckpointEveryOption = None,
    device: DeviceOverride = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Any setting, as in model.window=256."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Turn a pretrained transformer into a hybrid, a SambaY, a Doge or a diffusion model."""
    began = time.monotonic()
    from longreach.cli.progress import TrainingProgress
    from longreach.convert.config import ConvertConfig
    from longreach.convert.conversion import ConversionObserver, convert

    options = {
        "teacher.model": model,
        "to": to,
        "objective": objective,
        "data.path": data or None,
        "steps": steps,
        "seed": seed,
        "checkpoint.every": checkpoint_every,
        "system.device": device,
    }
    overrides = given(options) | parse_settings(assignments)
    settings = ConvertConfig.read(config, overrides)
    tune_heap(settings.system.device)

    class Progress(TrainingProgress, ConversionObserver):
        outlined = staticmethod(_print_outline)

    with Progress() as progress:
        report = convert(settings, out, resume=resume, observer=progress)
    if int(os.environ.get("RANK", 0)):
        return
    seconds = time.monotonic() - began
    if as_json:
        extras = {"caveats": report.caveats(), "out": str(out), "seconds": seconds}
        print_json(report.model_dump() | extras)
        return
    table = Table("", "teacher", "student", box=None, pad_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in report.table():
        table.add_row(*row)
    stdout.print(table, "", f"{report.prompts[0]}", sep="\n")
    for name, side in ("teacher", report.teacher), ("student", report.student):
        stdout.print(f"  {name}: {side.replies[0]!r}", soft_wrap=True)
    generate = command_line(context, "generate", out, "--prompt", "The ")
    took = f"Took {timedelta(seconds=round(seconds))}. Report: {out / 'report.html'}"
    stdout.print("", *report.caveats(), took, f"Next: {generate}", sep="\n", soft_wrap=True)


def _print_outline(config: "ConvertConfig", outline: "Outline") -> None:
    teacher, student = outline.teacher, outline.student
    size, dtype = (4, "float32") if config.system.precision == "fp32" else (2, "bfloat16")
    summary = {"dtype": dtype} | summarize(student, config.report.context or 0, size)
    show_architecture(student, summary, stderr)
    rows, length = config.shape
    stages = ", ".join(f"{stage} {steps:,}" for stage, steps in outline.stages.items())
    lines = [
        f"Teacher     {teacher.token_bytes(size):,} bytes per token",
        *["Layers      evenly spaced here; measurement will place them"] * outline.measured,
        f"Steps       {stages}, of {rows} × {length:,} tokens",
        f"Time        about {max(round(outline.seconds / 60), 1):,} min, and then the report\n",
    ]
    stderr.print(*lines, sep="\n", soft_wrap=True)
