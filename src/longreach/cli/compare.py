"""`longreach compare`: which architecture is better on this text, with error bars."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from longreach.cli import values
from longreach.cli.common import JsonOption, print_json, stderr, stdout
from longreach.cli.plugins import load_plugin
from longreach.errors import LongreachError

if TYPE_CHECKING:
    from longreach.evals.compare import Comparison


def command(
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="The folder for the runs, results and report.")],
    sources: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[PLAN.yaml | RUN...]", help="A plan, or finished runs."),
    ] = None,
    arch: Annotated[
        str | None, typer.Option(help="Presets or architecture files, between commas.")
    ] = None,
    vary: Annotated[
        str | None, typer.Option(metavar="KEY=A,B", help="Compare the values of one setting.")
    ] = None,
    size: Annotated[
        str | None, typer.Option(help="tiny, small or a count. Several fit a scaling law.")
    ] = None,
    match: Annotated[str | None, typer.Option(help="parameters (default) or flops.")] = None,
    seeds: Annotated[int | None, typer.Option(help="Runs of each arm; 3 by default.")] = None,
    steps: Annotated[int | None, typer.Option(help="Steps of each run.")] = None,
    data: Annotated[str | None, typer.Option(help="Text, or a task's haystack.")] = None,
    task: Annotated[
        str | None, typer.Option(help="Train and test on a generated task, not on text.")
    ] = None,
    tokenizer: Annotated[str | None, typer.Option(help="As `train` takes it.")] = None,
    objective: Annotated[str | None, typer.Option(help="ar or diffusion.")] = None,
    learning_rates: Annotated[
        str | None, typer.Option(help="Rates for every arm to try first, such as 1e-3,3e-3,1e-2.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A key of the run config, for all arms."),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Runs at once, sharing the GPU or the cores.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue under the plan saved in --out.")
    ] = False,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Train architectures on equal terms over several seeds, and report how they differ.

    The same command continues an interrupted comparison.
    """
    from longreach.evals.compare import compare_runs, load_plan, run_plan, saved_plan
    from longreach.evals.compare.plan import dotted_keys
    from longreach.train.config import parse_overrides

    text = None if task else data
    shared = _given(steps=steps, data=text, tokenizer=tokenizer, objective=objective)
    shared = dotted_keys(shared | {"system": _given(device=device)})
    shared |= parse_overrides(settings or [])
    changes = _given(
        arms=_arms(arch, vary, shared),
        sizes=size and values.items(size, "--size"),
        match=match,
        seeds=seeds,
        task=task and {"name": task, "haystack": data},
        learning_rates=learning_rates and values.numbers(learning_rates, "--learning-rates"),
    )
    sources, out = sources or [], out.expanduser()
    file = sources[0] if len(sources) == 1 and sources[0].suffix in (".yaml", ".yml") else None
    if sources and file is None:
        if changes or shared or jobs or resume:
            raise LongreachError("finished runs are compared as they are: give only them and --out")
        comparison = compare_runs(sources, out)
    else:
        if file is not None or "arms" in changes:
            plan = load_plan(file, changes, shared)
        elif resume:
            plan = saved_plan(out).changed(changes, shared)
        else:
            raise LongreachError(
                "name what to compare: --arch a,b, --vary, a plan or finished runs"
            )
        plugins = context.find_root().params.get("plugins") or []
        note = partial(stderr.print, soft_wrap=True)
        comparison = run_plan(
            plan, out, jobs=jobs, note=note, prepare_worker=partial(_load, plugins)
        )
    if as_json:
        print_json(comparison.as_json())
    else:
        _show(comparison, out)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _arms(arch: str | None, vary: str | None, shared: dict[str, Any]) -> dict[str, Any] | None:
    """Every architecture with every value of the setting."""
    from longreach.train.config import parse_overrides
    from longreach.train.defaults import DEFAULT_ARCH

    if arch is None and vary is None:
        return None
    key, equals, listed = (vary or "").partition("=")
    if vary is not None and not equals:
        raise LongreachError(f"--vary needs key=a,b as in model.window=16,64; got {vary!r}")
    choices = [[f"{key}={value}"] for value in values.items(listed, "--vary")] if vary else [[]]
    names = [[name] for name in values.items(DEFAULT_ARCH if arch is None else arch, "--arch")]
    if arch is None and {"arch", "init"} & {key, *shared}:
        names = [[]]
    arms = {
        " ".join(name + choice): dict(zip(["arch"], name, strict=False)) | parse_overrides(choice)
        for name, choice in product(names, choices)
    }
    if len(arms) < len(names) * len(choices):
        raise LongreachError("--arch or --vary has an entry twice")
    return arms


def _load(plugins: Sequence[str | Path]) -> None:
    for path in plugins:
        load_plugin(Path(path))


def _show(comparison: "Comparison", out: Path) -> None:
    metric, table = comparison.metric, Table(box=None, pad_edge=False)
    table.add_column("arm", overflow="fold")
    for heading in (metric.label, "95% interval", "parameters", "tokens/s"):
        table.add_column(heading, justify="right")
    for group in (group for ranking in comparison.rankings.values() for group in ranking):
        score, speed = group.score, group.speed
        table.add_row(
            group.name,
            metric.shown(score.mean) if score else "diverged",
            metric.interval(score) if score else "",
            f"{group.runs[0].identity.spec.parameter_count():,}",
            f"{speed.mean:,.0f}" if speed else "",
        )
    stdout.print(table)
    warnings = [f"Warning: {text}" for text in comparison.warnings]
    for line in ["", *comparison.conclusions, *warnings, f"Report: {out / 'report.html'}"]:
        stdout.print(line, soft_wrap=True)
