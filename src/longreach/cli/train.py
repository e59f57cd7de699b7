"""`longreach train`."""

import os
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from longreach.cli.common import (
    CheckpointEveryOption,
    DeviceOverride,
    JsonOption,
    TokenizerOption,
    print_json,
    stderr,
    stdout,
)
from longreach.cli.plugins import command_line
from longreach.cli.values import given, parse_settings, tune_heap
from longreach.errors import LongreachError

if TYPE_CHECKING:
    from longreach.train import Result
    from longreach.train.run import RunFolder

_SAMPLE_TOKENS = 200
_PROMPT_TOKENS = 24


def command(
    context: typer.Context,
    config: Annotated[
        Path | None,
        typer.Argument(metavar="[CONFIG.yaml]", help="Settings; options override them."),
    ] = None,
    arch: Annotated[
        str | None, typer.Option(help="A preset or an architecture file. [default: sambay]")
    ] = None,
    size: Annotated[
        str | None, typer.Option(help="tiny, small, or a count such as 125m. [default: tiny]")
    ] = None,
    depth: Annotated[int | None, typer.Option(help="A depth in SambaY's scaling family.")] = None,
    objective: Annotated[str | None, typer.Option(help="ar or diffusion.")] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(
            help="A file, folder, glob, prepared corpus or hf:NAME. Repeat it to mix sources. "
            "[default: Python's help topics]"
        ),
    ] = None,
    tokenizer: TokenizerOption = None,
    steps: Annotated[int | None, typer.Option(help="Optimiser steps in all.")] = None,
    seed: Annotated[
        int | None, typer.Option(help="Fixes weights, data order and noise. [default: 0]")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The run folder. [default: a new one in runs/]")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in --out, or start it if it is new.")
    ] = False,
    origin: Annotated[
        Path | None,
        typer.Option("--from", metavar="RUN", help="Continue a copy of this run, in --out."),
    ] = None,
    init: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Start a new run from this model's weights.")
    ] = None,
    teacher: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Distil: learn this model's predictions.")
    ] = None,
    checkpoint_every: CheckpointEveryOption = None,
    device: DeviceOverride = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Any setting, as in batch.length=256."),
    ] = None,
    sample: Annotated[bool, typer.Option(help="End with text from the trained model.")] = True,
    as_json: JsonOption = False,
) -> None:
    """Train a model on text or conversations."""
    from longreach.train import load_config
    from longreach.train.run import RunFolder

    options = {
        "arch": arch,
        "size": size,
        "depth": depth,
        "objective": objective,
        "data.path": data or None,
        "tokenizer": tokenizer,
        "steps": steps,
        "seed": seed,
        "init": init,
        "teacher.model": teacher,
        "checkpoint.every": checkpoint_every,
        "system.device": device,
    }
    overrides = given(options) | parse_settings(assignments)
    settings = load_config(config, overrides)
    if out is None and (resume or "WORLD_SIZE" in os.environ):
        raise LongreachError(f"{'--resume' if resume else 'a run under torchrun'} needs --out")
    run = RunFolder(out or _new_folder())
    if resume and not (config or overrides or origin or run.holds_run):
        raise LongreachError(f"{run.path} holds no run to resume")

    from longreach.cli.progress import TrainingProgress
    from longreach.train import train
    from longreach.train.run import plot_loss

    tune_heap(settings.system.device)
    with TrainingProgress() as progress:
        result = train(settings, run.path, resume=resume, origin=origin, observer=progress)
    if int(os.environ.get("RANK", 0)):
        return

    plot_loss(run, run.path.resolve().name)
    if not as_json:
        _print_result(context, result, run)
    text = _sample(run) if sample else None
    if as_json:
        bits = result.held_out and result.held_out.bits_per_byte
        extras = {"bits_per_byte": bits, "out": str(run.path), "plot": str(run.plot)}
        print_json(result.model_dump() | extras | {"sample": text})
    elif text is not None:
        stdout.print("\nSample", style="bold")
        stdout.print(text, soft_wrap=True)


def _new_folder() -> Path:
    return next(path for n in count(1) if not (path := Path("runs", f"run-{n}")).exists())


def _print_result(context: typer.Context, result: "Result", run: "RunFolder") -> None:
    from longreach.train.run import open_run

    lines = [
        f"Trained {result.steps:,} steps, {result.tokens:,} tokens, in {result.seconds:,.0f} s "
        f"(median {result.tokens_per_second:,.0f} tokens/s)"
    ]
    if held := result.held_out:
        bound = "at most " * held.upper_bound
        error = f" ± {held.bits_per_byte_error:.3f}" if held.bits_per_byte_error else ""
        share = "all" if held.tokens == held.available_tokens else f"{held.tokens:,} of"
        lines.append(
            f"Held out: {bound}{held.bits_per_byte:.3f}{error} bits per byte, perplexity "
            f"{bound}{held.perplexity:,.2f}, on {share} {held.available_tokens:,} tokens"
            + (" (diffusion gives an upper bound)" if held.upper_bound else "")
        )
    for name, own in result.held_out_by_source.items():
        lines.append(
            f"  {name}: {own.bits_per_byte:.3f} bits per byte, perplexity {own.perplexity:,.2f}, "
            f"on {own.tokens:,} tokens"
        )
    text = open_run(run).text
    chats = text and any(s.training.corpus.manifest.conversations for s in text.splits.values())
    start = ["--chat"] if chats else ["--prompt", "The "]
    generate = command_line(context, "generate", run.path, *start)
    lines += [f"Loss plot: {run.plot}", f"Next: {generate}"]
    stdout.print("\n".join(lines), soft_wrap=True)


def _sample(run: "RunFolder") -> str | None:
    """A few held-out tokens, and how the model continues them."""
    import torch

    from longreach.api import load
    from longreach.train.run import open_run

    _, config, _, _, text = open_run(run)
    assert text is not None
    if config.system.parallel == "fsdp" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        stderr.print("no sample: it would take the whole model on one rank")
        return None
    first = next(iter(text.splits.values()))
    part = first.held_out if first.held_out.tokens else first.training
    corpus, (start, end) = part.corpus, next(part.pieces(0, _PROMPT_TOKENS))
    if corpus.manifest.conversations:  # Up to the first reply.
        scored = corpus.scored(*next(part.pieces(0, config.budget.length)))
        end = start + int(scored.argmax()) if scored.argmax() else end
    ids = corpus.read(start, end).tolist()
    try:
        model = load(run.model, device=config.system.device, dtype="auto")
        prompt = model.tokenizer.decode(ids).strip("\ufffd")
        sampling = model.sampling(max_tokens=_SAMPLE_TOKENS, temperature=0.8, seed=config.seed)
        rest = model.complete([ids if corpus.manifest.conversations else prompt], sampling)[0].text
    except torch.OutOfMemoryError:
        stderr.print("no sample: the whole model does not fit on one GPU")
        return None
    # A barely trained model writes control characters, which would garble a terminal.
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in prompt + rest)
