"""`longreach eval`: perplexity, generated tasks and lm-evaluation-harness tasks."""

from pathlib import Path
from typing import Annotated

import typer

from longreach.cli.common import (
    DeviceOption,
    DtypeOption,
    EncodingOption,
    FieldOption,
    JsonOption,
    ModelArgument,
    QuantizeOption,
    print_json,
)

_TASK_HELP = (
    "ppl; gen-ppl; kl; a generated task: mqar, phonebook, passkey, needle, multi-key, multi-value, "
    "multi-query, variable-tracking; a suite: short, longbench; or harness, with --tasks."
)


def command(
    model: ModelArgument,
    task: Annotated[str, typer.Option(help=_TASK_HELP)] = "ppl",
    data: Annotated[
        str | None,
        typer.Option(help="The text to score, or a haystack. [default: a run's held-out text]"),
    ] = None,
    field: FieldOption = None,
    encoding: EncodingOption = None,
    context: Annotated[
        str | None,
        typer.Option(help="Tokens in a window, or a prompt's limit. [default: as in training]"),
    ] = None,
    max_tokens: Annotated[
        str | None, typer.Option(help="Score only this many tokens, from the start.")
    ] = None,
    lengths: Annotated[
        str | None, typer.Option(help="A task's lengths in tokens, such as 512,1k,4k.")
    ] = None,
    depths: Annotated[
        str | None, typer.Option(help="Where the fact lies, from 0 to 1, such as 0,0.5,1.")
    ] = None,
    samples: Annotated[
        int | None, typer.Option(min=1, help="Examples a cell, texts to judge, or items a task.")
    ] = None,
    judge: Annotated[str | None, typer.Option(help="The model that scores gen-ppl.")] = None,
    teacher: Annotated[str | None, typer.Option(help="The model that kl is taken from.")] = None,
    tasks: Annotated[
        str | None, typer.Option(help="lm-eval's task names, or task files, between commas.")
    ] = None,
    shots: Annotated[int | None, typer.Option(min=0, help="Few-shot examples.")] = None,
    truncation: Annotated[
        str | None, typer.Option(help="What a prompt over --context loses: left or middle.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Put lm-eval's prompts in the chat template.")
    ] = False,
    set: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A setting of the task, or of sampling."),
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Write a plot: .png, .svg or .pdf.")] = None,
    ntk_factor: Annotated[
        float | None, typer.Option(help="Stretch RoPE's context by this factor, with no training.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Sequences at once.")] = 8,
    seed: Annotated[int, typer.Option(min=0, help="Fixes examples, samples and noise.")] = 0,
    device: DeviceOption = "auto",
    dtype: DtypeOption = "auto",
    quantize: QuantizeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a model, with standard errors."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    from longreach.cli.evaluations import EvalOptions, evaluate

    outcome = evaluate(EvalOptions(**options))
    if as_json:
        print_json({"model": model, "task": task} | outcome.figures)
    else:
        outcome.show()
